"""The processes in which a comparison's runs are made. Only the first pays for importing PyTorch."""

import functools
import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from hf_mhc.app import plugins
from hf_mhc.app.comparison import launcher
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.trial import Trial, processes

Task = Callable[[], Figures]


def run(task: Task, trial: Trial) -> Figures:
    """So that its peak memory is its own."""
    is_accelerated = torch.accelerator.is_available() and not trial.recipe.training.get("use_cpu")
    if processes() > 1:
        if is_accelerated:
            return launcher.together(functools.partial(_on_cleared_accelerator, task))
        # The peak of a process that makes every run says nothing of one.
        return {name: None if name == "peak_mib" else value for name, value in launcher.together(task).items()}
    if not trial.needs_own_process:
        if is_accelerated:
            return _host().submit(_on_cleared_accelerator, task).result()
        # Neither CUDA nor the libraries of macOS outlast a fork.
        if sys.platform == "linux" and not torch.accelerator.is_available():
            return _host().submit(_in_fork, task).result()
    return _in_child(task, "spawn")


def stop() -> None:
    _host().shutdown()
    _host.cache_clear()


@functools.cache
def _host() -> ProcessPoolExecutor:
    """It starts with the first task. Unlike the command's own process, it has never used a pool of threads."""
    return _process("spawn")


def _on_cleared_accelerator(task: Task) -> Figures:
    gc.collect()
    torch.empty(1, device=torch.accelerator.current_accelerator())  # The allocator has no figures until it has begun.
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    return task()


def _in_fork(task: Task) -> Figures:
    gc.freeze()  # Or the child's first collection would walk, and so copy, every library's objects.
    try:
        return _in_child(task, "fork")
    finally:
        gc.unfreeze()


def _in_child(task: Task, method: str) -> Figures:
    with _process(method) as child:
        return child.submit(task).result()


def _process(method: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context(method), _begin, (plugins.registered(),))


def _begin(registered: bytes) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # Standard output carries the result alone.
    plugins.restore(registered)


def _end_with_parent() -> None:
    """A run that outlived a killed command would write over the checkpoints of the next."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
