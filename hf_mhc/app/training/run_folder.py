"""Decide whether a run begins afresh or resumes a checkpoint, and check that the recipe can resume it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_mhc import migrations
from hf_mhc.app import output
from hf_mhc.app.cluster import layout
from hf_mhc.app.data import corpus
from hf_mhc.app.ignored_keys import value_at
from hf_mhc.app.recipe import DataSection, Recipe
from hf_mhc.app.training import checkpoints
from hf_mhc.app.training.defaults import LORA_DEFAULTS, rules_for_rates, with_defaults
from hf_mhc.connections import registry

# This file holds the settings of a run, from its first step until its result is saved.
MARKER = ".unfinished.json"
# A checkpoint's weights and optimizer state depend on these settings, so a resume cannot change them.
_FIXED = ("tune", "model.config", "model.mhc.enabled", "training.optim", "lora.r", "lora.target_modules")
# The position in a streaming dataset depends on these as well.
_FIXED_WHEN_STREAMING = (
    "chat_template",
    "data.train",
    "data.subset",
    "data.train_split",
    "data.template",
    "data.documents",
    "data.loss_on",
    "data.max_length",
    "data.pack",
    "data.isolate_documents",
    "data.streaming",
)
_BATCH_KEYS = ("training.per_device_train_batch_size", "training.gradient_accumulation_steps")
_OR_AFRESH = "or pass --overwrite to start again."


class RunFolder:
    """A recipe's output folder as the run finds it, with its checkpoints and the settings of any unfinished run."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.path = Path(recipe.training["output_dir"])
        settings = recipe.settings(corpus.identity) | {"chat_template": recipe.data.chat_template_text()}
        self.settings = json.loads(json.dumps(settings))  # After a round trip, they compare equal to stored settings.
        self.recorded = checkpoints.recorded(self.path)
        self.last = checkpoints.last_complete(self.recorded)
        # In a folder with a ledger, a checkpoint without a record is someone else's. It is resumed only on request.
        if recipe.training.get("resume_from_checkpoint") or not (self.path / output.LEDGER).is_file():
            self.last = self.last or checkpoints.last_complete(checkpoints.all_in(self.path))
        # A copy of the folder may lack the hidden marker. The last checkpoint's record then has the settings.
        self._stored = None
        if (self.path / MARKER).is_file():
            self._stored = json.loads((self.path / MARKER).read_bytes())
        elif self.last and not (self.path / "metrics.json").exists():
            self._stored = checkpoints.record(self.last).get("settings", {})
        self.unfinished = self._stored and self._migrated(self._stored)

    def checkpoint_to_resume(self, overwrite: bool) -> Path | None:
        """Return the checkpoint to resume, if any. Refuse a run that would destroy something unasked."""
        folder = self.path
        last = self.last
        asked = self.recipe.training.get("resume_from_checkpoint")
        if any(Path(self.recipe.model.name_or_path or "").resolve() == path.resolve() for path in self.recorded):
            raise ValueError("model.name_or_path is a checkpoint that this run would delete. Set another output_dir.")
        if isinstance(asked, str):
            if not checkpoints.is_complete(Path(asked)):
                raise ValueError(
                    f"{asked!r} is not a whole checkpoint: it has no readable trainer_state.json. To resume the last "
                    "complete one, set training.resume_from_checkpoint=true."
                )
            output.refuse_occupied(folder, overwrite or (last is not None and Path(asked).resolve() == last.resolve()))
            return Path(asked)
        if self.unfinished == self.settings or (asked and last and not overwrite):
            return None if overwrite and last and not checkpoints.has_optimizer(last) else last
        if last and self.unfinished is not None and not overwrite:
            raise ValueError(
                f"{str(folder)!r} holds an unfinished run with other settings or data. Pass "
                f"training.resume_from_checkpoint=true to continue it with these, {_OR_AFRESH}"
            )
        has_only_checkpoints = self.unfinished is not None and set(folder.glob("[!.]*")) <= set(self.recorded)
        output.refuse_occupied(folder, overwrite or has_only_checkpoints)
        return None

    def prepare_resume(self, checkpoint: Path, args: TrainingArguments) -> tuple[Recipe, bool]:
        """Check that the recipe can resume `checkpoint`, and adjust the batch in `args` to its global batch size.

        Returns the recipe, with the checkpoint's own defaults filled in, and whether the data has changed since.
        """
        record = checkpoints.record(checkpoint)
        recipe = self.recipe.model_copy(deep=True)
        name = repr(str(checkpoint))
        if not checkpoints.has_optimizer(checkpoint):
            raise ValueError(
                f"{name} has no optimizer or no schedule, as with save_only_model, so it cannot be resumed. Give it as "
                f"model.name_or_path of a new run, {_OR_AFRESH}"
            )
        stored = record.get("settings") or (checkpoint == self.last and self._stored) or self.settings
        previous = self._migrated(stored)
        parts = migrations.identified_data(stored)
        has_other_data = any(previous["data"][part] != self.settings["data"][part] for part in parts)
        changed = self._changed(previous, self._fixed_keys(previous))
        # An old checkpoint (see `migrations`) records neither its held-out rows nor a checksum of streamed ones.
        needs_same_data = migrations.is_data_version_1(record) and (recipe.data.streaming or not recipe.data.eval)
        if has_other_data and needs_same_data:
            changed.append("data.train or data.eval")
        if changed:
            raise ValueError(f"{name} was trained with another {changed[0]}. Set it back, {_OR_AFRESH}")
        size = record.get("sequences_a_step") or migrations.sequences_a_step(checkpoint, previous["training"])
        _keep_global_batch_size(args, size, may_adjust=not self._changed(previous, _BATCH_KEYS))
        if recipe.model.config is not None and recipe.model.mhc_enabled:
            used = registry.in_effect(recipe.model.mhc_options)
            recipe.model.mhc = migrations.start_options(checkpoint, used) | recipe.model.mhc
        if isinstance(recipe.connection_lr, dict) and isinstance(named := previous["connection_lr"], dict):
            full = with_defaults(recipe)
            kept = migrations.default_rates(checkpoint, rules_for_rates(full), full.training["learning_rate"], named)
            recipe.connection_lr = kept | recipe.connection_lr
        migrations.announce_data_rules(checkpoint, record)
        return recipe, has_other_data

    def begin(self, checkpoint: Path | None) -> None:
        """Remove the checkpoints that a later resume could mistake for this run's, and mark the run as unfinished."""
        folder = self.path
        resumes_here = checkpoint is not None and checkpoint.resolve().parent == folder.resolve()
        for path in self.recorded:
            if checkpoint is None or not resumes_here or checkpoints.step(path) > checkpoints.step(checkpoint):
                checkpoints.remove(path)
        if checkpoint is None and any((folder / name).is_file() for name in (MARKER, "metrics.json")):
            logs = folder.glob("runs/*/events.out.tfevents.*")
            output.remove_files(folder, [str(path.relative_to(folder)) for path in logs])
        # While the run depends on a checkpoint without a record, a ledger would keep that from being resumed again.
        if not (folder / output.LEDGER).is_file() and (self.recorded or not resumes_here):
            output.write_file(folder / output.LEDGER, "[]")
        output.write_file(folder / MARKER, json.dumps(self.settings, sort_keys=True))

    def _migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        defaults = {name: field.default for name, field in DataSection.model_fields.items()}
        return migrations.run_settings(stored, defaults, self.settings["chat_template"])

    def _changed(self, previous: dict[str, Any], keys: Iterable[str]) -> list[str]:
        """Return those of the dotted `keys` whose setting differs from the `previous` one."""
        return [key for key in keys if _comparable(previous, key) != _comparable(self.settings, key)]

    def _fixed_keys(self, previous: dict[str, Any]) -> list[str]:
        """Return the dotted keys that must be the same now as in the `previous` settings."""
        both = previous["model"]["mhc"].keys() & self.settings["model"]["mhc"].keys() - {"checkpoint"}
        keys = [*_FIXED, *(f"model.mhc.{name}" for name in both)]
        if previous["data"].get("streaming") or self.recipe.data.streaming:
            keys += _FIXED_WHEN_STREAMING
        # Another path is accepted if the old one does not exist, since the base may have been moved or downloaded.
        old, new = (Path(each["model"]["name_or_path"] or "") for each in (previous, self.settings))
        return [*keys, "model.name_or_path"] if old.resolve() != new.resolve() and old.exists() else keys


def _keep_global_batch_size(args: TrainingArguments, size: int, may_adjust: bool) -> None:
    """Adjust `args` to `size` sequences a step, since the budget, the schedule and the data are counted in steps."""
    share, rest = divmod(size, layout.data_size(args) * max(args.n_gpu, 1))
    if layout.global_batch_size(args) != size and (rest or not may_adjust):
        raise ValueError(
            f"A step of this run has {size} sequences, which its budget and schedule depend on. Make the data-parallel "
            f"processes, per_device_train_batch_size and gradient_accumulation_steps multiply to {size}, {_OR_AFRESH}"
        )
    batch = max(each for each in range(1, args.per_device_train_batch_size + 1) if share % each == 0)
    args.per_device_train_batch_size = batch
    args.gradient_accumulation_steps = share // batch


def _comparable(settings: Any, key: str) -> Any:
    """Return the setting at a dotted key, normalised so that a default equals the same value spelt out."""
    value = value_at(settings, key)
    if key == "training.optim":
        return (value or "adamw_torch").removesuffix("_fused")
    if key == "data.train":  # The contents are left out: the streaming dataset checks those when it is restored.
        return isinstance(value, list) and [each | {"source": None} for each in value]
    if key.startswith("lora."):
        return settings["tune"] == "lora" and (value or LORA_DEFAULTS[key.removeprefix("lora.")])
    return value
