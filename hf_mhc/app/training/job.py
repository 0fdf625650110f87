"""Carry out a recipe, from its output folder to the Hub."""

import contextlib
import json
import shlex
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_mhc.app import output
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import checkpoints, model, start
from hf_mhc.app.training.defaults import with_defaults, with_defaults_of_format_1
from hf_mhc.app.training.run import Run, arguments
from hf_mhc.integrations import hub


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
        settings = recipe.settings()
        # Other processes cannot know of it, and go through the last checkpoint again.
        if was_written and args.world_size == 1 and start.is_same_run(folder, recipe, settings):
            metrics = json.loads((folder / "metrics.json").read_bytes())
        else:
            metrics = _train(folder, recipe, args, settings, overwrite)
        if is_main:
            start.finish(folder)
        if is_main and recipe.training.get("push_to_hub"):
            _push(folder, recipe.training)
    return dict(metrics)


def _train(folder: Path, recipe: Recipe, args: TrainingArguments, settings: dict[str, Any], overwrite: bool) -> Any:
    checkpoint = start.starting_point(folder, recipe, settings, overwrite)
    origin = {"began_in_format_1": True} if checkpoint and checkpoints.began_in_format_1(checkpoint) else {}
    run = Run(with_defaults_of_format_1(recipe) if origin else recipe, args, checkpoint)
    run.trainer.add_callback(checkpoints.Keeper(folder, settings | origin, run.recipe.training["save_total_limit"]))
    if run.trainer.is_world_process_zero():
        start.begin(folder, settings, checkpoint)
    run.trainer.accelerator.wait_for_everyone()
    metrics = run.fit(checkpoint)
    run.export(folder, metrics)
    return metrics


def _push(folder: Path, settings: dict[str, Any]) -> None:
    repo, private = settings.get("hub_model_id") or folder.resolve().name, settings.get("hub_private_repo")
    try:
        hub.push_folder(folder, repo, private, settings.get("hub_token"))
    except Exception as error:
        retry = shlex.join(["hf-mhc", "push", str(folder), repo, *["--private"] * bool(private)])
        raise OSError(f"The model is saved, but the push failed: {error}\nTo try again, run: {retry}") from error
