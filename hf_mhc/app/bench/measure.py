"""Time and memory of contenders, which are functions that do the same work in different ways."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

Work = Callable[[], object]

WARM_UP_RUNS = 2


class Figure(NamedTuple):
    """One contender's median, and the median and quartiles of its ratio to the first contender."""

    measure: str
    contender: str
    value: float
    unit: str
    ratio: float
    ratio_low: float
    ratio_high: float


def time_interleaved(
    measure: str, contenders: Mapping[str, Work], rounds: int, device: torch.device, repeats: int = 1
) -> list[Figure]:
    """Run the contenders interleaved, and return each one's time and its ratio to the first.

    A ratio compares runs that follow one another, so a drift in the machine's speed cancels. A round's ratio is the
    median of `repeats` of them, which steadies the timing of very short work.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for index in tqdm(range(-WARM_UP_RUNS, rounds * repeats), desc=measure, leave=False, disable=None):
        for name in rotated(list(contenders), index):
            elapsed = milliseconds(contenders[name], device)
            if index >= 0:
                times[name].append(elapsed)
    return time_figures(measure, times, repeats)


def rotated(names: list[str], index: int) -> list[str]:
    """Return the contenders' order in one run. It rotates, since each inherits the caches of the one before it."""
    first = index % len(names)
    return names[first:] + names[:first]


def milliseconds(work: Work, device: torch.device) -> float:
    """Return how long one call of `work` takes, until the device has finished it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return 1e3 * (time.perf_counter() - start)


def time_figures(measure: str, times: Mapping[str, list[float]], repeats: int = 1) -> list[Figure]:
    """Summarise each contender's milliseconds in each run as medians and quartiles."""
    figures = []
    baseline = next(iter(times.values()))
    for name in times:
        ratios = [elapsed / base for elapsed, base in zip(times[name], baseline, strict=True)]
        by_round = [statistics.median(ratios[first : first + repeats]) for first in range(0, len(ratios), repeats)]
        low, median, high = statistics.quantiles(by_round, n=4, method="inclusive")
        figures.append(Figure(measure, name, statistics.median(times[name]), "ms", median, low, high))
    return figures


def peak_bytes(work: Work, device: torch.device) -> int:
    """Return the most memory that the tensors which `work` creates hold at one time."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def memory_figures(measure: str, peaks: Mapping[str, int]) -> list[Figure]:
    """Return each contender's bytes as a figure in MiB."""
    return single_figures(measure, "MiB", {name: peak / 2**20 for name, peak in peaks.items()})


def single_figures(measure: str, unit: str, values: Mapping[str, float]) -> list[Figure]:
    """Return figures for values that are measured only once, whose quartiles therefore equal their ratio."""
    baseline = next(iter(values.values()))
    figures = []
    for name, value in values.items():
        ratio = value / baseline
        figures.append(Figure(measure, name, value, unit, ratio, ratio_low=ratio, ratio_high=ratio))
    return figures
