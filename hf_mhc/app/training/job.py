"""Carry out a recipe, from its output folder to the Hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_mhc.app import output, publishing
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import checkpoints, model
from hf_mhc.app.training.defaults import with_defaults
from hf_mhc.app.training.run import Run, arguments
from hf_mhc.app.training.start import MARKER, Start


def train(recipe: Recipe, overwrite: bool = False) -> dict[str, Any]:
    """Train, and leave the model, `recipe.yaml` and `metrics.json` in the output folder. Returns the metrics.

    An unfinished run of the same recipe in that folder is resumed.
    """
    folder, args = Path(recipe.training["output_dir"]), arguments(recipe)
    is_main = args.process_index == 0
    model.prepare(with_defaults(recipe))
    with contextlib.ExitStack() as stack:
        with args.main_process_first(local=False):
            was_written = is_main and stack.enter_context(output.locked(folder))
        start = Start(recipe)
        # Other processes cannot know of it, and go through the last checkpoint again.
        if was_written and args.world_size == 1 and start.unfinished == start.settings:
            metrics = json.loads((folder / "metrics.json").read_bytes())
        else:
            metrics = _train(start, args, start.checkpoint(overwrite))
        if is_main:
            (folder / MARKER).unlink()
        if is_main and recipe.training.get("push_to_hub"):
            publishing.push_run(folder, recipe.training)
    return dict(metrics)


def _train(start: Start, args: TrainingArguments, checkpoint: Path | None) -> dict[str, Any]:
    recipe, has_other_data = start.resumed(checkpoint, args) if checkpoint else (start.recipe, False)
    run = Run(recipe, args, checkpoint)
    facts = {"data_version": recipe.data.version, "sequences_a_step": checkpoints.sequences_a_step(args)}
    limit = run.recipe.training["save_total_limit"]
    run.trainer.add_callback(checkpoints.Keeper(start.folder, start.settings, limit, held_out=run.data.chosen, **facts))
    if checkpoint:
        run.trainer.go_on_from(checkpoint, has_other_data)
    if run.trainer.is_world_process_zero():
        start.begin(checkpoint)
    run.trainer.accelerator.wait_for_everyone()
    metrics = run.fit(checkpoint)
    run.export(start.folder, metrics)
    return metrics
