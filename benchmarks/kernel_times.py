"""Each kernel's time in a layer's forward and backward pass, beside that of a copy."""

import statistics
from collections import defaultdict

import torch
from torch.autograd import DeviceType

from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.measure import WARM_UP_RUNS, Work
from hf_mhc.app.bench.sublayer import connections, random_streams


def kernel_times(settings: Settings) -> list[Figure]:
    """Time each kernel of a layer, as a ratio to one copy of the streams, which reads and writes them once."""
    streams = random_streams(settings)
    target = torch.empty_like(streams)
    copy = statistics.median(_launches(lambda: target.copy_(streams), settings)[0][1])
    figures = [Figure("a copy of the streams", "bandwidth", 2 * streams.nbytes / copy / 1e6, "GB/s", 1.0, 1.0, 1.0)]
    launches = _launches(connections(settings, count=2), settings)
    # The profiler may drop a launch, so the lists of times can differ in length.
    totals = [sum(each) for each in zip(*(times for _, times in launches), strict=False)]
    for name, times in [("a copy of the streams", [copy] * 2), *launches, ("all", totals)]:
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        figures.append(Figure("a layer's kernels", name, median, "ms", median / copy, low / copy, high / copy))
    return figures


def _launches(work: Work, settings: Settings) -> list[tuple[str, list[float]]]:
    """Return the kernels that `work` launches, in order, each with its milliseconds in every round.

    On a CPU, PyTorch's outermost operations stand in for the kernels.
    """
    synchronize = torch.get_device_module(settings.device).synchronize
    for _ in range(WARM_UP_RUNS):
        work()
    synchronize()
    with torch.profiler.profile() as profile:
        for _ in range(settings.rounds):
            work()
        synchronize()
    where = DeviceType.CUDA if settings.device.type == "cuda" else DeviceType.CPU
    events = [event for event in profile.events() if event.device_type == where and event.cpu_parent is None]
    seen = defaultdict(list)
    for event in sorted(events, key=lambda event: event.time_range.start):
        seen[event.name].append(event)
    if not seen:
        raise RuntimeError("PyTorch's profiler saw no kernel on this device.")
    rows = []
    for launches in seen.values():
        # A kernel may run several times in a round. Its first launch of each round is one row, its second another.
        in_a_round = round(len(launches) / settings.rounds)
        rows += [launches[index::in_a_round] for index in range(in_a_round)]
    rows.sort(key=lambda row: row[0].time_range.start)
    return [(row[0].name[:80], [event.time_range.elapsed_us() / 1e3 for event in row]) for row in rows]
