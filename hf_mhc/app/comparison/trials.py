"""Run a plan's trials, and keep the figures of each."""

import json
import math
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from hf_mhc.app import output, plugins
from hf_mhc.app.comparison.plan import Plan, Trial, key_of
from hf_mhc.app.data import corpus, encoding
from hf_mhc.app.data.sequences import Sequences
from hf_mhc.app.training.run import DivergedError, Run, arguments

Figures = dict[str, Any]


def run_unfinished(plan: Plan, folder: Path) -> list[Figures]:
    """Every trial's figures. Those that `folder` does not hold yet are measured, and added to it."""
    return [
        {"method": trial.method, "seed": trial.seed}
        | _once(_measure_start, trial, trial.start_settings, folder / "untrained")
        | _once(_measure_training, trial, trial.settings, folder)
        for trial in tqdm(plan.trials, desc="Runs")
    ]


def _once(measure: Callable[[Trial], Figures], trial: Trial, settings: dict[str, Any], folder: Path) -> Figures:
    path = folder / f"{key_of(settings)}.json"
    if not path.is_file():
        # A new process for each, so that its peak memory is its own.
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), plugins.restore, (plugins.registered(),)
        ) as process:
            figures = process.submit(measure, trial).result()
        record = {"settings": settings, "figures": json.loads(json.dumps(figures), parse_constant=lambda _: None)}
        output.write_file(path, json.dumps(record, indent=2) + "\n")
    return dict(json.loads(path.read_text(encoding="utf-8"))["figures"])


def _measure_start(trial: Trial) -> Figures:
    with _prepared(trial) as (run, texts):
        return {f"{name}_before": run.loss(tokens) for name, tokens in texts.items()}


def _measure_training(trial: Trial) -> Figures:
    with _prepared(trial) as (run, texts):
        try:
            seconds = run.train()["train_runtime"]
            losses = {name: run.loss(tokens) for name, tokens in texts.items()}
        except DivergedError:
            seconds, losses = math.nan, dict.fromkeys(texts, math.nan)
        return losses | {
            "trained_parameters": run.trained_parameters,
            "seconds": seconds,
            "peak_mib": _peak_bytes(run.trainer.args.device) / 2**20,
            "curve": [_point(entry) for entry in run.trainer.state.log_history if "loss" in entry],
        }


@contextmanager
def _prepared(trial: Trial) -> Iterator[tuple[Run, dict[str, Sequences]]]:
    """The trial's run, and the tokens of each loss."""
    recipe, second = trial.recipe, trial.second_text
    with tempfile.TemporaryDirectory() as unused, redirect_stdout(sys.stderr):
        corpora = [corpus.Corpus(second.as_source())] if second else []
        recipe.training["output_dir"] = unused
        run = Run(recipe, arguments(recipe), trial.tokenizer)
        if recipe.model.config is not None and recipe.model.tokenizer is None:
            with output.staged(trial.tokenizer) as scratch:
                run.tokenizer.save_pretrained(scratch)
        texts = {"eval_loss": run.held_out}
        if second:
            documents = corpus.tokenized(corpora, encoding.Encoder(run.tokenizer), second.max_rows)
            texts["second_loss"] = Sequences(documents, run.data.shape)
        yield run, texts


def _point(entry: dict[str, float]) -> Figures:
    point = {name: entry.get(name) for name in ("step", "loss", "grad_norm")}
    if "mhc/forward_gain" in entry:
        point["gain"] = max(entry["mhc/forward_gain"], entry["mhc/backward_gain"])
    return point


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    import resource  # Here, because Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
