"""The worker processes of a comparison's runs. Where it is possible, they share one import of PyTorch."""

import functools
import gc
import multiprocessing
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier

import torch

from hf_mhc.app import plugins
from hf_mhc.app.comparison import interleaving, launcher
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.trial import Trial, processes

Task = Callable[[], Figures]


def run(task: Task, trial: Trial) -> Figures:
    """Run the task in isolation from the other runs, so that its peak memory can be measured, and return its result."""
    is_accelerated = torch.accelerator.is_available() and not trial.recipe.training.get("use_cpu")
    if processes() > 1:
        if is_accelerated:
            return launcher.run_on_all_ranks(functools.partial(_on_cleared_accelerator, task))
        # A process's peak memory cannot be reset, so it says nothing of one run among the many that it makes.
        figures = launcher.run_on_all_ranks(task)
        return {name: None if name == "peak_mib" else value for name, value in figures.items()}
    if not trial.needs_own_process:
        if is_accelerated:
            return _host().submit(_on_cleared_accelerator, task).result()
        if _can_fork():
            return _host().submit(_in_forks, [task]).result()[0]
    return _in_children([task], "spawn")[0]


def run_interleaved(tasks: Sequence[Task]) -> list[Figures]:
    """Run the tasks at once, each in a process of its own. They coordinate through their `interleaving.Turn`."""
    return _host().submit(_in_forks, tasks).result() if _can_fork() else _in_children(tasks, "spawn")


def stop() -> None:
    _host().shutdown()
    _host.cache_clear()


def _can_fork() -> bool:
    """Return whether forking is safe. Neither CUDA nor the system libraries of macOS survive a fork."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


@functools.cache
def _host() -> ProcessPoolExecutor:
    """Return the long-lived worker. Unlike the command's own process it has used no thread pool, so it can fork."""
    return _processes(1, "spawn")


def _on_cleared_accelerator(task: Task) -> Figures:
    """Run the task after freeing the accelerator's cached memory and resetting its peak."""
    gc.collect()
    # The allocator's statistics cannot be reset before its first allocation.
    torch.empty(1, device=torch.accelerator.current_accelerator())
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    return task()


def _in_forks(tasks: Sequence[Task]) -> list[Figures]:
    gc.freeze()  # Otherwise a child's first garbage collection would touch, and so copy, every library's objects.
    try:
        return _in_children(tasks, "fork")
    finally:
        gc.unfreeze()


def _in_children(tasks: Sequence[Task], method: str) -> list[Figures]:
    with _processes(len(tasks), method) as children:
        return list(children.map(operator.call, tasks))


def _processes(count: int, method: str) -> ProcessPoolExecutor:
    context = multiprocessing.get_context(method)
    return ProcessPoolExecutor(count, context, _initialise_worker, (plugins.registered(), context.Barrier(count)))


def _initialise_worker(registered: bytes, barrier: Barrier) -> None:
    interleaving.Shared.barrier = barrier
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # Standard output is reserved for the command's result.
    plugins.restore(registered)


def _end_with_parent() -> None:
    """Exit when the parent does. A run that outlived a killed command would overwrite the next one's checkpoints."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
