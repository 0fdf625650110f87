"""Where a run starts: afresh, or from the last checkpoint that was saved whole."""

import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_mhc import migrations
from hf_mhc.app import output
from hf_mhc.app.cluster import layout
from hf_mhc.app.data import corpus
from hf_mhc.app.recipe import DataSection, Recipe
from hf_mhc.app.training import checkpoints
from hf_mhc.app.training.defaults import LORA_DEFAULTS, rules_for_rates, with_defaults
from hf_mhc.connections import registry

# Holds the settings of a run, from its first step until its result is saved.
MARKER = ".unfinished.json"
# A checkpoint's weights and optimizer state are those of these settings, whatever a later recipe says.
_FIXED = ("tune", "model.config", "model.mhc.enabled", "training.optim", "lora.r", "lora.target_modules")
# And so is its place in a stream.
_FIXED_IN_A_STREAM = "train subset train_split template documents loss_on max_length pack isolate_documents streaming"
_BATCH_KEYS = ("training.per_device_train_batch_size", "training.gradient_accumulation_steps")
_OR_AFRESH = "or pass --overwrite to start again."


class Start:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder = recipe, Path(recipe.training["output_dir"])
        settings = recipe.settings(corpus.identity) | {"chat_template": recipe.data.chat_template_text()}
        self.settings = json.loads(json.dumps(settings))
        self.own = checkpoints.own(self.folder)
        self.last = checkpoints.last_whole(self.own)
        # In a folder with a ledger, a checkpoint without a record is a stranger's, unless the user asks for it.
        if recipe.training.get("resume_from_checkpoint") or not (self.folder / output.LEDGER).is_file():
            self.last = self.last or checkpoints.last_whole(checkpoints.named(self.folder))
        # The settings of the folder's unfinished run. A copy of the folder may lack its hidden files.
        self._stored = None
        if (self.folder / MARKER).is_file():
            self._stored = json.loads((self.folder / MARKER).read_bytes())
        elif self.last and not (self.folder / "metrics.json").exists():
            self._stored = checkpoints.record(self.last).get("settings", {})
        self.unfinished = self._stored and self._migrated(self._stored)

    def checkpoint(self, overwrite: bool) -> Path | None:
        """Return the checkpoint to resume, if any. Refuse a run that would destroy something unasked."""
        folder, last, asked = self.folder, self.last, self.recipe.training.get("resume_from_checkpoint")
        if any(Path(self.recipe.model.name_or_path or "").resolve() == path.resolve() for path in self.own):
            raise ValueError("model.name_or_path is a checkpoint that this run would delete. Set another output_dir.")
        if isinstance(asked, str):
            if not checkpoints.is_whole(Path(asked)):
                raise ValueError(f"{asked!r} is not a whole checkpoint. For the last, set resume_from_checkpoint=true.")
            output.refuse_occupied(folder, overwrite or (last is not None and Path(asked).resolve() == last.resolve()))
            return Path(asked)
        if self.unfinished == self.settings or (asked and last and not overwrite):
            return None if overwrite and last and not checkpoints.has_optimizer(last) else last
        if last and self.unfinished is not None and not overwrite:
            raise ValueError(
                f"{str(folder)!r} holds an unfinished run with other settings or data. Pass "
                f"training.resume_from_checkpoint=true to continue it with these, {_OR_AFRESH}"
            )
        has_only_checkpoints = self.unfinished is not None and set(folder.glob("[!.]*")) <= set(self.own)
        output.refuse_occupied(folder, overwrite or has_only_checkpoints)
        return None

    def resumed(self, checkpoint: Path, args: TrainingArguments) -> tuple[Recipe, bool]:
        """Return the recipe with what it leaves to the checkpoint, and whether its data has changed. Fit `args` too."""
        record, recipe, name = checkpoints.record(checkpoint), self.recipe.model_copy(deep=True), repr(str(checkpoint))
        if not checkpoints.has_optimizer(checkpoint):
            raise ValueError(
                f"{name} has no optimizer or no schedule, as with save_only_model, so its run cannot go on. Give it as "
                f"model.name_or_path of a new run, {_OR_AFRESH}"
            )
        stored = record.get("settings") or (checkpoint == self.last and self._stored) or self.settings
        earlier = self._migrated(stored)
        parts = migrations.identified_data(stored)
        has_other_data = any(earlier["data"][part] != self.settings["data"][part] for part in parts)
        changed = [key for key in self._fixed(earlier) if _at(earlier, key) != _at(self.settings, key)]
        # Such a checkpoint knows neither which rows it held out, nor what it has streamed.
        is_lost = migrations.has_first_data_rules(record) and (recipe.data.streaming or not recipe.data.eval)
        if has_other_data and is_lost:
            changed.append("data.train or data.eval")
        if changed:
            raise ValueError(f"{name} was trained with another {changed[0]}. Set it back, {_OR_AFRESH}")
        size = record.get("sequences_a_step") or migrations.sequences_a_step(checkpoint, earlier["training"])
        _keep_size_of_steps(args, size, all(_at(earlier, key) == _at(self.settings, key) for key in _BATCH_KEYS))
        if recipe.model.config is not None and recipe.model.mhc_enabled:
            used = registry.in_effect(recipe.model.mhc_options)
            recipe.model.mhc = migrations.start_options(checkpoint, used) | recipe.model.mhc
        if isinstance(recipe.connection_lr, dict) and isinstance(named := earlier["connection_lr"], dict):
            full = with_defaults(recipe)
            kept = migrations.default_rates(checkpoint, rules_for_rates(full), full.training["learning_rate"], named)
            recipe.connection_lr = kept | recipe.connection_lr
        migrations.announce_data_rules(checkpoint, record)
        return recipe, has_other_data

    def begin(self, start: Path | None) -> None:
        """Remove the checkpoints that a later start could mistake for this run's, and mark the run as unfinished."""
        folder, is_own = self.folder, start is not None and start.resolve().parent == self.folder.resolve()
        for path in self.own:
            if start is None or not is_own or checkpoints.step(path) > checkpoints.step(start):
                checkpoints.remove(path)
        if start is None and any((folder / name).is_file() for name in (MARKER, "metrics.json")):
            logs = folder.glob("runs/*/events.out.tfevents.*")
            output.remove_files(folder, [str(path.relative_to(folder)) for path in logs])
        # With a ledger, a checkpoint that has no record would not be resumed a second time.
        if not (folder / output.LEDGER).is_file() and (self.own or not is_own):
            output.write_file(folder / output.LEDGER, "[]")
        output.write_file(folder / MARKER, json.dumps(self.settings, sort_keys=True))

    def _migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        defaults = {name: field.default for name, field in DataSection.model_fields.items()}
        return migrations.run_settings(stored, defaults, self.settings["chat_template"])

    def _fixed(self, earlier: dict[str, Any]) -> list[str]:
        both = earlier["model"]["mhc"].keys() & self.settings["model"]["mhc"].keys() - {"checkpoint"}
        keys = [*_FIXED, *(f"model.mhc.{name}" for name in both)]
        if earlier["data"].get("streaming") or self.recipe.data.streaming:
            keys += ["chat_template", *(f"data.{name}" for name in _FIXED_IN_A_STREAM.split())]
        # The base may have been moved, or downloaded.
        old, new = (Path(each["model"]["name_or_path"] or "") for each in (earlier, self.settings))
        return [*keys, "model.name_or_path"] if old.resolve() != new.resolve() and old.exists() else keys


def _keep_size_of_steps(args: TrainingArguments, size: int, is_same_recipe: bool) -> None:
    """Fit the batch to `size` sequences a step, since the budget, the schedule and the data are counted in steps."""
    share, rest = divmod(size, layout.data_size(args) * max(args.n_gpu, 1))
    if layout.sequences_a_step(args) != size and (rest or not is_same_recipe):
        raise ValueError(
            f"A step of this run has {size} sequences, which its budget and schedule depend on. Make the data-parallel "
            f"processes, per_device_train_batch_size and gradient_accumulation_steps multiply to {size}, {_OR_AFRESH}"
        )
    batch = max(each for each in range(1, args.per_device_train_batch_size + 1) if share % each == 0)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = batch, share // batch


def _at(settings: Any, key: str) -> Any:
    """A saved recipe spells out what the first one left to its default."""
    value = settings
    for name in key.split("."):
        value = value.get(name)
    if key == "training.optim":
        return (value or "adamw_torch").removesuffix("_fused")
    if key == "data.train":  # The stream itself checks whether new contents keep its place.
        return isinstance(value, list) and [each | {"source": None} for each in value]
    return settings["tune"] == "lora" and (value or LORA_DEFAULTS[name]) if key.startswith("lora") else value
