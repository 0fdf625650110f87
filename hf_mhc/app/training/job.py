"""Carry out a recipe, from its output folder to the Hub."""

import shlex
from pathlib import Path
from typing import Any

from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import checkpoints
from hf_mhc.app.training.run import Run
from hf_mhc.integrations import hub


def train(recipe: Recipe, overwrite: bool = False) -> dict[str, Any]:
    """Train, and leave the model, `recipe.yaml` and `metrics.json` in the output folder. Returns the metrics.

    An unfinished run of the same recipe in that folder is resumed.
    """
    folder = Path(recipe.training["output_dir"])
    start = checkpoints.starting_point(folder, recipe, overwrite)
    run = Run(recipe)
    is_main = run.trainer.is_world_process_zero()
    if is_main:
        checkpoints.begin(folder, recipe, start)
    metrics = run.fit(start)
    run.export(folder, metrics)
    if is_main:
        checkpoints.finish(folder)
    if is_main and recipe.training.get("push_to_hub"):
        _push(folder, recipe.training)
    return metrics


def _push(folder: Path, settings: dict[str, Any]) -> None:
    repo, private = settings.get("hub_model_id") or folder.resolve().name, settings.get("hub_private_repo")
    try:
        hub.push_folder(folder, repo, private, settings.get("hub_token"))
    except Exception as error:
        retry = shlex.join(["hf-mhc", "push", str(folder), repo, *["--private"] * bool(private)])
        raise OSError(f"The model is saved, but the push failed: {error}\nTo try again, run: {retry}") from error
