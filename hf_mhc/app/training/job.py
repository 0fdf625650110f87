"""Carry out a recipe, from its output folder to the Hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_mhc.app import output, publishing
from hf_mhc.app.cluster import hosts, layout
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
        was_written = hosts.from_main(lambda: stack.enter_context(output.locked(folder)))
        start = hosts.from_main(lambda: Start(recipe))
        if was_written and start.unfinished == start.settings:
            metrics = hosts.from_main(lambda: json.loads((folder / "metrics.json").read_bytes()))
        else:
            metrics = _train(start, args, hosts.from_main(lambda: start.checkpoint(overwrite)))
        if is_main:
            (folder / MARKER).unlink()
        if is_main and recipe.training.get("push_to_hub"):
            publishing.push_run(folder, recipe.training)
    return dict(metrics)


def _train(start: Start, args: TrainingArguments, checkpoint: Path | None) -> dict[str, Any]:
    machines = hosts.Hosts(start.folder)
    checkpoint = machines.fetched(checkpoint)
    recipe, has_other_data = start.resumed(checkpoint, args) if checkpoint else (start.recipe, False)
    run = Run(recipe, args, checkpoint)
    facts = {"held_out": run.data.chosen, "sequences_a_step": layout.sequences_a_step(args)}
    limit = run.recipe.training["save_total_limit"]
    run.trainer.add_callback(machines)
    run.trainer.add_callback(checkpoints.CheckpointPruner(start.folder, start.settings, limit, **facts))
    if checkpoint:
        run.go_on_from(checkpoint, has_other_data)
    if run.trainer.is_world_process_zero():
        start.begin(checkpoint)
    run.trainer.accelerator.wait_for_everyone()
    metrics = run.fit(checkpoint)
    run.export(start.folder, metrics)
    return metrics
