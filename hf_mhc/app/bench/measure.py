"""Time and memory of contenders that do the same work."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

Work = Callable[[], object]

WARM_UP_TURNS = 2


class Figure(NamedTuple):
    """One contender's median, and the quartiles of its ratio to the first contender."""

    measure: str
    contender: str
    value: float
    unit: str
    ratio: float
    ratio_low: float
    ratio_high: float


def race(
    measure: str, contenders: Mapping[str, Work], rounds: int, device: torch.device, turns: int = 1
) -> list[Figure]:
    """Run the contenders in turn. Ratios are taken within a turn, so a drift in the machine's speed cancels.

    A round's ratio is the median of its turns', so more turns bring the quartiles of the rounds together.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for index in tqdm(range(-WARM_UP_TURNS, rounds * turns), desc=measure, leave=False, disable=None):
        for name in order_in_turn(list(contenders), index):
            elapsed = _milliseconds(contenders[name], device)
            if index >= 0:
                times[name].append(elapsed)
    return time_figures(measure, times, turns)


def order_in_turn(names: list[str], index: int) -> list[str]:
    """The order rotates, since each contender inherits the caches and the free memory of the one before."""
    first = index % len(names)
    return names[first:] + names[:first]


def time_figures(measure: str, times: Mapping[str, list[float]], turns: int = 1) -> list[Figure]:
    """From each contender's milliseconds in each turn."""
    figures, firsts = [], next(iter(times.values()))
    for name in times:
        ratios = [own / first for own, first in zip(times[name], firsts, strict=True)]
        by_round = [statistics.median(ratios[first : first + turns]) for first in range(0, len(ratios), turns)]
        low, median, high = statistics.quantiles(by_round, n=4, method="inclusive")
        figures.append(Figure(measure, name, statistics.median(times[name]), "ms", median, low, high))
    return figures


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that the tensors made by `work` hold at one time."""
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
    first = next(iter(peaks.values()))
    return [Figure(measure, name, peak / 2**20, "MiB", *[peak / first] * 3) for name, peak in peaks.items()]


def _milliseconds(work: Work, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return 1e3 * (time.perf_counter() - start)
