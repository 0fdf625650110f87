"""Measure each trial once, in a process of its own, and keep its figures."""

import contextlib
import functools
import json
import multiprocessing
import os
import shutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from hf_mhc.app import output, plugins
from hf_mhc.app.comparison import measure
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.plan import Trial, key_of

FINISHED, _UNFINISHED = "finished-runs", "unfinished-runs"


def untrained(trial: Trial) -> Figures:
    return _once(functools.partial(measure.start, trial), trial.start_settings, trial.folder / FINISHED / "untrained")


def trained(trial: Trial, follows_loss: bool = False, needs_costs: bool = False) -> Figures:
    """With `needs_costs`, a run that was stored without its tokens is made again, and kept beside it."""
    folder = trial.folder / _UNFINISHED / key_of(trial.settings)
    task = functools.partial(measure.training, trial, folder, follows_loss)
    figures = _once(task, trial.settings, trial.folder / FINISHED)
    if needs_costs and "tokens" not in figures:
        figures = _once(task, trial.settings | {"with_costs": True}, trial.folder / FINISHED)
    with contextlib.suppress(OSError):
        shutil.rmtree(folder)
        folder.parent.rmdir()
    return {"method": trial.method, "seed": trial.seed} | figures


def _once(task: Callable[[], Figures], settings: dict[str, Any], folder: Path) -> Figures:
    path = folder / f"{key_of(settings)}.json"
    if not path.is_file():
        figures = json.loads(json.dumps(_in_new_process(task)), parse_constant=lambda _: None)
        output.write_file(path, json.dumps({"settings": settings, "figures": figures}, indent=2) + "\n")
    return dict(json.loads(path.read_text(encoding="utf-8"))["figures"])


def _in_new_process(task: Callable[[], Figures]) -> Figures:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin, (plugins.registered(),)) as process:
        return process.submit(task).result()


def _begin(registered: bytes) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # Standard output carries the result alone.
    plugins.restore(registered)


def _end_with_parent() -> None:
    """A run that outlived a killed command would write over the checkpoints of the next."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
