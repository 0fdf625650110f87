"""Where a run starts: afresh, or from the last checkpoint that was saved whole."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_mhc import migrations
from hf_mhc.app import output
from hf_mhc.app.cluster import layout
from hf_mhc.app.data import corpus, files
from hf_mhc.app.recipe import Recipe, Source
from hf_mhc.app.training import checkpoints
from hf_mhc.app.training.defaults import LORA_DEFAULTS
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
        settings = recipe.settings(_identity) | {"chat_template": recipe.data.chat_template_text()}
        self.settings = json.loads(json.dumps(settings))
        self.own = checkpoints.own(self.folder)
        self.last = next(filter(checkpoints.is_whole, self.own[::-1]), None)
        # The settings of the folder's unfinished run. A copy of the folder may lack its hidden files.
        self.unfinished = None
        if (self.folder / MARKER).is_file():
            self.unfinished = self._migrated(json.loads((self.folder / MARKER).read_bytes()))
        elif self.last and not (self.folder / "metrics.json").exists():
            self.unfinished = self._migrated(checkpoints.record(self.last).get("settings", {}))

    def checkpoint(self, overwrite: bool) -> Path | None:
        """The one to resume, if any. Refuses a run that would destroy something that it was not told to."""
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
        """The recipe with what it leaves to the checkpoint, and whether its data has changed. Also fits `args`."""
        record, recipe, name = checkpoints.record(checkpoint), self.recipe.model_copy(deep=True), repr(str(checkpoint))
        if not checkpoints.has_optimizer(checkpoint):
            raise ValueError(
                f"{name} has no optimizer or no schedule, as with save_only_model, so its run cannot go on. Give it as "
                f"model.name_or_path of a new run, {_OR_AFRESH}"
            )
        earlier = self._migrated(record.get("settings", self.settings))
        recipe.data.version = record.get("data_version", recipe.data.version)
        has_other_data = any(earlier["data"][part] != self.settings["data"][part] for part in ("train", "eval"))
        changed = [key for key in self._fixed(earlier) if _at(earlier, key) != _at(self.settings, key)]
        # Version 1 knows neither which rows it held out, nor what it has streamed.
        if has_other_data and recipe.data.version == 1 and (recipe.data.streaming or not recipe.data.eval):
            changed.append("data.train or data.eval")
        if changed:
            raise ValueError(f"{name} was trained with another {changed[0]}. Set it back, {_OR_AFRESH}")
        size = record.get("sequences_a_step") or migrations.sequences_a_step(checkpoint, earlier["training"])
        _keep_size_of_steps(args, size, all(_at(earlier, key) == _at(self.settings, key) for key in _BATCH_KEYS))
        if recipe.model.config is not None and recipe.model.mhc_enabled:
            used = registry.in_effect(recipe.model.mhc_options)
            recipe.model.mhc = migrations.start_options(checkpoint, used) | recipe.model.mhc
        return recipe, has_other_data

    def begin(self, start: Path | None) -> None:
        """Remove the checkpoints that a later start could mistake for this run's, and mark the run as unfinished."""
        folder, is_own = self.folder, start is not None and start.resolve().parent == self.folder.resolve()
        for path in self.own:
            checkpoints.adopt(path)
            if start is None or not is_own or checkpoints.step(path) > checkpoints.step(start):
                checkpoints.remove(path)
        if start is None and any((folder / name).is_file() for name in (MARKER, "metrics.json")):
            logs = folder.glob("runs/*/events.out.tfevents.*")
            output.remove_files(folder, [str(path.relative_to(folder)) for path in logs])
        if not (folder / output.LEDGER).is_file():
            output.write_file(folder / output.LEDGER, "[]")
        output.write_file(folder / MARKER, json.dumps(self.settings, sort_keys=True))

    def _migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        earlier = functools.partial(self.recipe.settings, files.earlier_identity)
        return migrations.run_settings(stored, self.settings, self.recipe.data.model_dump(), earlier)

    def _fixed(self, earlier: dict[str, Any]) -> list[str]:
        both = earlier["model"]["mhc"].keys() & self.settings["model"]["mhc"].keys() - {"checkpoint"}
        keys = [*_FIXED, *(f"model.mhc.{name}" for name in both)]
        if earlier["data"].get("streaming") or self.recipe.data.streaming:
            keys += ["chat_template", *(f"data.{name}" for name in _FIXED_IN_A_STREAM.split())]
        # The base may have been moved, or downloaded.
        old, new = (Path(each["model"]["name_or_path"] or "") for each in (earlier, self.settings))
        return keys + ["model.name_or_path"] * (old.resolve() != new.resolve() and old.exists())


def _identity(source: Source, streaming: bool) -> str:
    with corpus.naming_the_cache() if files.is_on_hub(source) else contextlib.nullcontext():
        return files.identity(source, streaming)


def _keep_size_of_steps(args: TrainingArguments, size: int, is_same_recipe: bool) -> None:
    """The budget, the schedule and the place in the data are all counted in steps."""
    share, rest = divmod(size, layout.data_size(args) * max(args.n_gpu, 1))
    if layout.sequences_a_step(args) != size and (rest or not is_same_recipe):
        raise ValueError(
            f"A step of this run has {size} sequences, which its budget and schedule depend on. Make that the product "
            f"of the data's processes, per_device_train_batch_size and gradient_accumulation_steps, {_OR_AFRESH}"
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
