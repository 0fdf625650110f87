"""Run a plan's trials, and keep the figures of each."""

import json
import math
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from hf_mhc.comparison.plan import Plan, Trial
from hf_mhc.training import data, output
from hf_mhc.training.run import Run


def run_unfinished(plan: Plan, folder: Path) -> list[dict[str, Any]]:
    """Every trial's figures. Those that `folder` does not hold yet are measured, and added to it."""
    rows = []
    for trial in tqdm(plan.trials, desc="Runs"):
        path = folder / f"{trial.key()}.json"
        if not path.is_file():
            record = {"settings": trial.settings}
            # A new process for each, so that its peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                record["figures"] = process.submit(_measure, trial).result()
            with output.staged(folder) as scratch:
                (scratch / path.name).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        figures = json.loads(path.read_text(encoding="utf-8"))["figures"]
        rows.append({"method": trial.method, "seed": trial.seed, **figures})
    return rows


def _measure(trial: Trial) -> dict[str, Any]:
    recipe, second, figures = trial.recipe, trial.second_text, {}
    with tempfile.TemporaryDirectory() as unused, redirect_stdout(sys.stderr):
        if second:
            texts = data.load_texts(second.source, second.template, second.split, second.subset)
        recipe.training["output_dir"] = unused
        run = Run(recipe)
        if second:
            texts = data.first_rows(texts, second.max_rows)
            tokens = data.tokenize(texts, run.tokenizer, recipe.data.max_length, recipe.data.pack)
            figures["second_loss_before"] = run.loss(tokens)
        metrics = run.fit()
        if second:
            figures["second_loss"] = run.loss(tokens)
    figures |= {key: metrics[key] for key in ("eval_loss_before", "eval_loss", "trained_parameters")}
    figures |= {"seconds": metrics["train_runtime"], "peak_mib": _peak_bytes(run.trainer.args.device) / 2**20}
    return {key: value if math.isfinite(value) else None for key, value in figures.items()}


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    import resource  # Here, because Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
