"""The steps of `benchmarks.gpu_check`, which runs each as `python -m benchmarks.gpu_steps STEP ARGUMENTS`."""

import argparse
import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import gpu_check, peers
from benchmarks.graphed import graphed_decoding
from benchmarks.kernel_times import kernel_times
from hf_mhc import cli
from hf_mhc.app.bench import Figure, Settings, model, native
from hf_mhc.app.bench.measure import time_interleaved
from hf_mhc.app.bench.settings import on_reference
from hf_mhc.app.bench.sublayer import Contender, sublayer
from hf_mhc.kernels import dispatch

_MOST_WORKERS = 12
_BOTH_KINDS = {"mHC": {}, "grouped": {"connection": "grouped"}}
_COMPILED_REFERENCE = "reference, compiled"
_WITHOUT_BACKEND = ("plain", "plain, compiled", "eager", "bandwidth", "a copy of the streams")


def checkpointed_step(settings: Settings) -> list[Figure]:
    """Time a training step with activation checkpointing."""
    return model.time_models("checkpointed training step", settings, model.checkpointed_work)


def compiled_step(settings: Settings) -> list[Figure]:
    """Time a training step on the kernels against one in plain PyTorch, with each layer under `torch.compile`."""
    eager, compiled = model.build_models(settings), model.build_models(settings)
    for each in compiled.values():
        for layer in each.get_decoder().layers:
            layer.compile()
    contenders = {name: model.training_work(settings, each) for name, each in eager.items()}
    contenders["plain, compiled"] = model.training_work(settings, compiled["plain"])
    contenders[_COMPILED_REFERENCE] = on_reference(model.training_work(settings, compiled["mHC"]))
    # Past its limit, the compiler would leave the remaining layers eager, and the rows would not say so.
    with torch.compiler.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        return time_interleaved("training step", contenders, settings.rounds, settings.device)


class Steps:
    """A method for each step, which adds its rows to the table and sets `has_failed` if anything went wrong."""

    def __init__(self, step: str, args: argparse.Namespace) -> None:
        self.args = args
        device = torch.device(args.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else args.device
        self.add = functools.partial(gpu_check.Table(args.out).add, device=name, step=step)
        self.whole = Settings(str(args.model), device, torch.bfloat16, args.tokens, batch_size=4, rounds=args.rounds)
        self.wide = dataclasses.replace(self.whole, model=str(args.wide_model))
        self.has_failed = False

    def check(self) -> None:
        command = ["check-kernels", "--device", self.args.device]
        self.has_failed = any(
            [cli.main(command), cli.main([*command, "--connection", "grouped", "--dtype", "bfloat16"])]
        )
        self.add(measure="hf-mhc check-kernels", error="failed" if self.has_failed else None)

    def kernels(self) -> None:
        for name in ("bfloat16", "float32"):
            settings = dataclasses.replace(self.wide, dtype=getattr(torch, name))
            self._measure(name, kernel_times, settings)
            self._measure(name, sublayer, settings)

    def train(self) -> None:
        self._measure("bfloat16", model.training_step, dataclasses.replace(self.whole, variants=_BOTH_KINDS))

    def autocast(self) -> None:
        settings = dataclasses.replace(self.whole, dtype=torch.float32, autocast=True)
        self._measure("float32 under autocast", model.training_step, settings)

    def small(self) -> None:
        settings = dataclasses.replace(self.whole, tokens=max(2, self.args.tokens // 8), variants=_BOTH_KINDS)
        self._measure(f"{settings.batch_size * settings.tokens} tokens", model.training_step, settings)

    def checkpointed(self) -> None:
        self._measure("bfloat16", checkpointed_step, dataclasses.replace(self.whole, variants=_BOTH_KINDS))

    def decode(self) -> None:
        self._measure("eager", model.decoding, dataclasses.replace(self.whole, batch_size=1, variants=_BOTH_KINDS))

    def graphed(self) -> None:
        for settings in (self.whole, self.wide):
            self._measure(Path(settings.model).stem, graphed_decoding, settings)

    def fuse(self) -> None:
        # The batch is one row, because the eager layer keeps many copies of its streams in fp32.
        settings = dataclasses.replace(self.whole, model=str(self.args.native_model), batch_size=1)
        self._measure(self.args.native_model.stem, native.connections, settings)

    def tests(self) -> None:
        workers = min(_MOST_WORKERS, os.cpu_count() or 1)
        self.has_failed = bool(pytest.main(["-v", "-n", str(workers), str(self.args.tests)], plugins=[self]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(report.longreprtext)  # Pytest would print it at its end, which may lie past the deadline.
            self.add(measure=report.nodeid, error=report.longreprtext.strip().rpartition("\n")[2])

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for outcome in ("passed", "failed", "error", "skipped"):
            self.add(measure=outcome, value=len(terminalreporter.stats.get(outcome, ())), unit="tests")

    def compiled(self) -> None:
        self._measure("bfloat16", compiled_step, self.whole)

    def liger(self) -> None:
        self._against("Liger-Kernel", peers.liger)

    def peers(self) -> None:
        for name, peer in sorted(peers.peers().items(), key=lambda item: "compiled" in item[0]):
            if self.args.peers is None or name in self.args.peers:
                self._against(name, peer)

    def _against(self, name: str, peer: Contender) -> None:
        self._measure(f"against {name}", functools.partial(sublayer, peers={name: peer}), self.wide, peer=name)

    def _measure(
        self, label: str, benchmark: Callable[[Settings], list[Figure]], settings: Settings, peer: str | None = None
    ) -> None:
        """Run a benchmark and add its rows, or add one row that says why it failed."""
        in_use = os.environ.get(dispatch.BACKEND_VARIABLE)
        try:
            with mock.patch.object(dispatch, "_chosen", {}) as chosen:
                figures = benchmark(settings)
        except Exception as error:
            traceback.print_exc()
            is_missing = peer is not None and isinstance(error, ModuleNotFoundError)
            self.add(measure=label, error=f"skipped: {error}" if is_missing else repr(error))
            self.has_failed |= not is_missing
            return
        # Each row names the backend that ran, because after a failed self-check the reference would be timed as mHC.
        ours = " and ".join(sorted({backend for (wanted, *_), backend in chosen.items() if wanted == in_use}))
        of_others = dict.fromkeys((*_WITHOUT_BACKEND, peer)) | {_COMPILED_REFERENCE: "reference"}
        for figure in figures:
            backend = of_others.get(figure.contender, ours)
            self.add(**figure._asdict() | {"measure": f"{figure.measure}, {label}", "backend": backend})


if __name__ == "__main__":
    steps = Steps(sys.argv[1], gpu_check.parser().parse_args(sys.argv[2:]))
    getattr(steps, sys.argv[1])()
    sys.exit(steps.has_failed)
