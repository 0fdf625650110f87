"""Where a run starts: afresh, or from the last checkpoint that was saved whole."""

import json
import shutil
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from hf_mhc.app import output
from hf_mhc.app.recipe import Recipe

# Holds the settings of a run, from its first step until its result is saved.
_MARKER = ".unfinished.json"


def starting_point(folder: Path, recipe: Recipe, overwrite: bool) -> Path | None:
    """The checkpoint to resume, if any. Refuses a run that would destroy something that it was not told to."""
    if any(Path(recipe.model.name_or_path or "").resolve() == path.resolve() for path in _all(folder)):
        raise ValueError("model.name_or_path is a checkpoint that this run would delete. Set another output_dir.")
    asked, last = recipe.training.get("resume_from_checkpoint"), _last_whole(folder)
    if isinstance(asked, str):
        if not _is_whole(Path(asked)):
            raise ValueError(f"{asked!r} is not a whole checkpoint. Set resume_from_checkpoint=true for the last one.")
        output.refuse_occupied(folder, overwrite or (last is not None and Path(asked).resolve() == last.resolve()))
        return Path(asked)
    marker = folder / _MARKER
    if (marker.is_file() and marker.read_text(encoding="utf-8") == _settings(recipe)) or (asked and last):
        return last
    if last and marker.is_file() and not overwrite:
        raise ValueError(
            f"{str(folder)!r} holds an unfinished run with other settings or data. Pass "
            "training.resume_from_checkpoint=true to continue it with these, or --overwrite to start again."
        )
    is_debris = marker.is_file() and set(folder.glob("[!.]*")) <= set(_all(folder))
    output.refuse_occupied(folder, overwrite or is_debris)
    return None


def begin(folder: Path, recipe: Recipe, start: Path | None) -> None:
    """Remove the checkpoints that a later start could mistake for this run's, and mark the run as unfinished."""
    is_own = start is not None and start.resolve().parent == folder.resolve()
    for path in _all(folder):
        if start is None or not is_own or _step(path) > _step(start):
            shutil.rmtree(path)
    output.remove_scratch(folder)
    output.write_file(folder / _MARKER, _settings(recipe))


def finish(folder: Path) -> None:
    (folder / _MARKER).unlink()


def _settings(recipe: Recipe) -> str:
    return json.dumps(recipe.settings(), sort_keys=True)


def _all(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if path.is_dir() and _step(path) >= 0), key=_step)


def _step(path: Path) -> int:
    number = path.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else -1


def _last_whole(folder: Path) -> Path | None:
    return next(filter(_is_whole, reversed(_all(folder))), None)


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last, and only then deletes older checkpoints."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True
