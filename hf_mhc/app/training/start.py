"""Where a run starts: afresh, or from the last checkpoint that was saved whole."""

import json
from pathlib import Path
from typing import Any

from hf_mhc.app import output
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import checkpoints
from hf_mhc.app.training.checkpoints import MARKER
from hf_mhc.app.training.defaults import LORA_DEFAULTS

# A checkpoint's weights and optimizer state are those of these settings, whatever a later recipe says.
_FIXED = ("tune", "model.config", "model.mhc.enabled", "training.optim", "lora.r", "lora.target_modules")
# And so is its place in a stream.
_FIXED_IN_A_STREAM = "train eval template documents chat_template loss_on max_length pack isolate_documents streaming"


def is_same_run(folder: Path, recipe: Recipe, settings: dict[str, Any]) -> bool:
    """Whether the folder holds an unfinished run with these settings."""
    if not (folder / MARKER).is_file():
        return False
    stored = json.loads((folder / MARKER).read_bytes())
    for part in ("train", "eval"):
        # Format 1 knows a folder of data by its name.
        if "data" in stored and stored["data"][part] == getattr(recipe.data, part):
            stored["data"][part] = settings["data"][part]
    return bool(stored == json.loads(json.dumps(settings)))


def starting_point(folder: Path, recipe: Recipe, settings: dict[str, Any], overwrite: bool) -> Path | None:
    """The checkpoint to resume, if any. Refuses a run that would destroy something that it was not told to."""
    own = checkpoints.own(folder)
    if any(Path(recipe.model.name_or_path or "").resolve() == path.resolve() for path in own):
        raise ValueError("model.name_or_path is a checkpoint that this run would delete. Set another output_dir.")
    asked, last = recipe.training.get("resume_from_checkpoint"), next(filter(checkpoints.is_whole, own[::-1]), None)
    if isinstance(asked, str):
        if not checkpoints.is_whole(Path(asked)):
            raise ValueError(f"{asked!r} is not a whole checkpoint. Set resume_from_checkpoint=true for the last one.")
        output.refuse_occupied(folder, overwrite or (last is not None and Path(asked).resolve() == last.resolve()))
        return _fitting(Path(asked), settings)
    if is_same_run(folder, recipe, settings):
        return last
    if asked and last and not overwrite:
        return _fitting(last, settings)
    is_unfinished = (folder / MARKER).is_file()
    if last and is_unfinished and not overwrite:
        raise ValueError(
            f"{str(folder)!r} holds an unfinished run with other settings or data. Pass "
            "training.resume_from_checkpoint=true to continue it with these, or --overwrite to start again."
        )
    output.refuse_occupied(folder, overwrite or (is_unfinished and set(folder.glob("[!.]*")) <= set(own)))
    return None


def begin(folder: Path, settings: dict[str, Any], start: Path | None) -> None:
    """Remove the checkpoints that a later start could mistake for this run's, and mark the run as unfinished."""
    is_own = start is not None and start.resolve().parent == folder.resolve()
    for path in checkpoints.own(folder):
        checkpoints.adopt(path)
        if start is None or not is_own or checkpoints.step(path) > checkpoints.step(start):
            checkpoints.remove(path)
    if start is None and any((folder / name).is_file() for name in (MARKER, "metrics.json")):
        output.remove_files(
            folder, [str(path.relative_to(folder)) for path in folder.glob("runs/*/events.out.tfevents.*")]
        )
    if not (folder / output.LEDGER).is_file():
        output.write_file(folder / output.LEDGER, "[]")
    output.write_file(folder / MARKER, json.dumps(settings, sort_keys=True))


def finish(folder: Path) -> None:
    (folder / MARKER).unlink()


def _fitting(checkpoint: Path, settings: dict[str, Any]) -> Path:
    if not (earlier := checkpoints.settings(checkpoint)):
        return checkpoint
    keys = [
        *_FIXED,
        *(
            f"model.mhc.{name}"
            for name in earlier["model"]["mhc"].keys() & settings["model"]["mhc"].keys() - {"checkpoint"}
        ),
    ]
    if earlier["data"].get("streaming") or settings["data"].get("streaming"):
        keys += [f"data.{name}" for name in _FIXED_IN_A_STREAM.split()]
    # The base may have been moved, or downloaded.
    old, new = (Path(each["model"]["name_or_path"] or "") for each in (earlier, settings))
    if old.resolve() != new.resolve() and old.exists():
        keys.append("model.name_or_path")
    for key in keys:
        if _at(earlier, key) != _at(settings, key):
            raise ValueError(
                f"{str(checkpoint)!r} was trained with another {key}, which a resumed run cannot change. "
                "Set it back, or pass --overwrite to start again."
            )
    return checkpoint


def _at(settings: Any, key: str) -> Any:
    """A saved recipe spells out what the first one left to its default."""
    for name in key.split("."):
        settings = settings.get(name)
    if key == "training.optim":
        return (settings or "adamw_torch").removesuffix("_fused")
    return LORA_DEFAULTS.get(name) if settings is None and key.startswith("lora") else settings
