"""Time whole models on a CPU whose speed drifts within one step, as a shared machine's does.

Each contender has a process, and so a heap, of its own. Only one runs at a time, and it hands over to the next every
few layers, forward and backward. A round's time is the sum of each leg's median over that round's steps.
"""

import dataclasses
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.measure import WARM_UP_TURNS, Work, order_in_turn, time_figures
from hf_mhc.app.bench.model import build_models
from hf_mhc.app.comparison.interleaving import SPIN_SECONDS

Prepare = Callable[[Settings, PreTrainedModel], Work]

_LAYERS_A_LEG = 3
# A virtual machine's page faults take a tenth of a step or a third, at random. So every heap keeps what is freed.
KEPT_HEAP = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x7fffffffffff:glibc.malloc.hugetlb=1"


def relay(measure: str, prepare: Prepare, settings: Settings, checkouts: dict[str, Path] | None = None) -> list[Figure]:
    """A contender that `checkouts` names runs the code in that folder."""
    context, threads, pipes, processes = multiprocessing.get_context("spawn"), torch.get_num_threads(), {}, []
    try:
        for name in ("plain", *settings.variants):
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_contend, args=(theirs, name, settings, prepare, threads)))
            with mock.patch.dict(os.environ, GLIBC_TUNABLES=KEPT_HEAP), from_checkout((checkouts or {}).get(name)):
                processes[-1].start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        pause, count = SPIN_SECONDS * (threads > 1), settings.rounds * settings.turns
        turns = [_turn(pipes, index, pause) for index in range(WARM_UP_TURNS + count)][WARM_UP_TURNS:]
    finally:
        for process in processes:
            process.terminate()
            process.join()
    rounds = [turns[first : first + settings.turns] for first in range(0, count, settings.turns)]
    return time_figures(measure, {name: [typical([turn[name] for turn in each]) for each in rounds] for name in pipes})


def from_checkout(folder: Path | None) -> AbstractContextManager[object]:
    """A process that is spawned meanwhile imports this package from there."""
    return mock.patch.object(sys, "path", [str(folder), *sys.path] if folder else sys.path)


def typical(steps: list[list[float]]) -> float:
    return sum(map(statistics.median, zip(*steps, strict=True)))


def _turn(pipes: dict[str, Connection], index: int, pause: float) -> dict[str, list[float]]:
    """One step of each contender, as the milliseconds of its legs."""
    legs: dict[str, list[float]] = {name: [] for name in pipes}
    waiting = order_in_turn(list(pipes), index)
    while waiting:
        name = waiting.pop(0)
        time.sleep(pause)
        pipes[name].send(None)
        seconds, is_done = pipes[name].recv()
        legs[name].append(1e3 * seconds)
        if not is_done:
            waiting.append(name)
    return legs


def _contend(pipe: Connection, name: str, settings: Settings, prepare: Prepare, threads: int) -> None:
    variants = {key: options for key, options in settings.variants.items() if key == name}
    model = build_models(dataclasses.replace(settings, variants=variants))[name]
    work, start = prepare(settings, model), 0.0

    def hand_over(is_done: bool) -> None:
        nonlocal start
        pipe.send((time.perf_counter() - start, is_done))
        pipe.recv()
        start = time.perf_counter()

    def end_leg(state: Tensor) -> None:
        hand_over(False)
        if state.requires_grad:
            state.register_hook(lambda _: hand_over(False))

    head: Any = model.get_output_embeddings()
    for module in (*model.get_decoder().layers[::_LAYERS_A_LEG], head):
        module.register_forward_pre_hook(lambda _, args: end_leg(args[0]))
    head.register_forward_hook(lambda _, args, logits: end_leg(logits))
    # Cores drift apart, so all contenders use the same ones.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    torch.set_num_threads(threads)
    while True:
        hand_over(True)
        work()
