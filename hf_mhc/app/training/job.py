"""`hf-mhc train`: lock the output folder, train or resume, save the result, and push it to the Hub."""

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
from hf_mhc.app.training.run_folder import MARKER, RunFolder


def train(recipe: Recipe, overwrite: bool = False) -> dict[str, Any]:
    """Train, and leave the model, `recipe.yaml` and `metrics.json` in the output folder. Returns the metrics.

    An unfinished run of the same recipe in that folder is resumed.
    """
    folder = Path(recipe.training["output_dir"])
    args = arguments(recipe)
    is_main = args.process_index == 0
    model.prepare(with_defaults(recipe))
    with contextlib.ExitStack() as stack:
        was_saved = hosts.from_main(lambda: stack.enter_context(output.locked(folder)))
        run_folder = hosts.from_main(lambda: RunFolder(recipe))
        if was_saved and run_folder.unfinished == run_folder.settings:
            # This run was killed while its result was being moved into place, which `locked` has now completed.
            metrics = hosts.from_main(lambda: json.loads((folder / "metrics.json").read_bytes()))
        else:
            metrics = _train(run_folder, args, hosts.from_main(lambda: run_folder.checkpoint_to_resume(overwrite)))
        if is_main:
            (folder / MARKER).unlink()
        if is_main and recipe.training.get("push_to_hub"):
            publishing.push_run(folder, recipe.training)
    return dict(metrics)


def _train(folder: RunFolder, args: TrainingArguments, checkpoint: Path | None) -> dict[str, Any]:
    transfer = hosts.CheckpointTransfer(folder.path)
    checkpoint = transfer.fetch(checkpoint)
    recipe, has_other_data = folder.prepare_resume(checkpoint, args) if checkpoint else (folder.recipe, False)
    run = Run(recipe, args, checkpoint)
    facts = {"held_out": run.data.held_out_hashes, "sequences_a_step": layout.global_batch_size(args)}
    limit = run.recipe.training["save_total_limit"]
    run.trainer.add_callback(transfer)
    run.trainer.add_callback(checkpoints.CheckpointPruner(folder.path, folder.settings, limit, **facts))
    if checkpoint:
        run.resume(checkpoint, has_other_data)
    if run.trainer.is_world_process_zero():
        folder.begin(checkpoint)
    run.trainer.accelerator.wait_for_everyone()
    metrics = run.fit(checkpoint)
    run.export(folder.path, metrics)
    return metrics
