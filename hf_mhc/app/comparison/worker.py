"""The processes in which a comparison's runs are made. Only the first pays for importing PyTorch."""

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
    """Run the task apart from the other runs, so that its peak memory is its own."""
    is_accelerated = torch.accelerator.is_available() and not trial.recipe.training.get("use_cpu")
    if processes() > 1:
        if is_accelerated:
            return launcher.together(functools.partial(_on_cleared_accelerator, task))
        # The peak of a process that makes every run says nothing of one.
        return {name: None if name == "peak_mib" else value for name, value in launcher.together(task).items()}
    if not trial.needs_own_process:
        if is_accelerated:
            return _host().submit(_on_cleared_accelerator, task).result()
        if _can_fork():
            return _host().submit(_in_forks, [task]).result()[0]
    return _in_children([task], "spawn")[0]


def run_in_turns(tasks: Sequence[Task]) -> list[Figures]:
    """Each in a process of its own, all at once. Each task has its `interleaving.Turn`."""
    return _host().submit(_in_forks, tasks).result() if _can_fork() else _in_children(tasks, "spawn")


def stop() -> None:
    _host().shutdown()
    _host.cache_clear()


def _can_fork() -> bool:
    """Neither CUDA nor the libraries of macOS outlast a fork."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


@functools.cache
def _host() -> ProcessPoolExecutor:
    """It starts with the first task. Unlike the command's own process, it has never used a pool of threads."""
    return _processes(1, "spawn")


def _on_cleared_accelerator(task: Task) -> Figures:
    gc.collect()
    torch.empty(1, device=torch.accelerator.current_accelerator())  # The allocator has no figures until it has begun.
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    return task()


def _in_forks(tasks: Sequence[Task]) -> list[Figures]:
    gc.freeze()  # Or a child's first collection would walk, and so copy, every library's objects.
    try:
        return _in_children(tasks, "fork")
    finally:
        gc.unfreeze()


def _in_children(tasks: Sequence[Task], method: str) -> list[Figures]:
    with _processes(len(tasks), method) as children:
        return list(children.map(operator.call, tasks))


def _processes(count: int, method: str) -> ProcessPoolExecutor:
    context = multiprocessing.get_context(method)
    return ProcessPoolExecutor(count, context, _begin, (plugins.registered(), context.Barrier(count)))


def _begin(registered: bytes, barrier: Barrier) -> None:
    interleaving.Shared.barrier = barrier
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # Standard output carries the result alone.
    plugins.restore(registered)


def _end_with_parent() -> None:
    """A run that outlived a killed command would write over the checkpoints of the next."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
