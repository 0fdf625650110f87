"""Which checkpoints in a folder are a run's own, and how they are pruned. A user's files are never removed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from hf_mhc.app import output

# Holds the settings of a run, from its first step until its result is saved.
MARKER = ".unfinished.json"


class Keeper(TrainerCallback):
    """Notes what each save writes, and prunes to `limit` checkpoints."""

    def __init__(self, folder: Path, settings: dict[str, Any], limit: int | None) -> None:
        self.folder, self.settings, self.limit = folder, settings, limit

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        for path in set(_named(self.folder)) - set(own(self.folder)):
            is_reached = args.save_strategy != "no" and state.global_step < step(path) <= state.max_steps
            if is_reached and any(file.suffix in (".safetensors", ".bin", ".pt") for file in path.iterdir()):
                raise ValueError(f"{str(path)!r} is not this run's, and a save could write over it. Move it elsewhere.")

    def before_save(self, checkpoint: Path) -> None:
        found = _ledger(checkpoint).get("found", output.files_below(checkpoint))
        _write_ledger(checkpoint, {"settings": self.settings, "found": found})

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if not args.should_save:
            return
        newest = self.folder / f"checkpoint-{state.global_step}"
        _write_ledger(newest, _ledger(newest) | {"written": _written(newest)})
        kept = {newest.name, Path(state.best_model_checkpoint or newest).name}
        others = [path for path in own(self.folder) if path.name not in kept]
        if self.limit and self.limit > 0:
            for path in others[: max(0, len(others) - max(0, self.limit - len(kept)))]:
                remove(path)


def own(folder: Path) -> list[Path]:
    """From the earliest step."""
    return [path for path in _named(folder) if (path / output.LEDGER).is_file() or _is_of_format_1(path)]


def adopt(checkpoint: Path) -> None:
    """Give one of format 1 a ledger, while the files beside it still show whose it is."""
    if not _ledger(checkpoint):
        _write_ledger(checkpoint, {"found": []})


def remove(checkpoint: Path) -> None:
    # First what makes it whole, and last what makes it ours.
    output.remove_files(checkpoint, [TRAINER_STATE_NAME, *_written(checkpoint), output.LEDGER])
    with contextlib.suppress(OSError):
        checkpoint.rmdir()


def step(path: Path) -> int:
    number = path.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else -1


def is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def settings(checkpoint: Path) -> dict[str, Any]:
    """Those of the run that wrote it. Empty for one of format 1."""
    return dict(_ledger(checkpoint).get("settings", {}))


def began_in_format_1(checkpoint: Path) -> bool:
    return not (earlier := settings(checkpoint)) or "began_in_format_1" in earlier


def _named(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if path.is_dir() and step(path) >= 0), key=step)


def _is_of_format_1(checkpoint: Path) -> bool:
    folder = checkpoint.parent
    is_run = (folder / MARKER).is_file() or (folder / "recipe.yaml").is_file()
    if not is_run or (folder / output.LEDGER).is_file():
        return False
    return is_whole(checkpoint) and json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()).get(
        "global_step"
    ) == step(checkpoint)


def _ledger(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / output.LEDGER
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _write_ledger(checkpoint: Path, content: dict[str, Any]) -> None:
    output.write_file(checkpoint / output.LEDGER, json.dumps(content))


def _written(checkpoint: Path) -> list[str]:
    """Of a save that was cut short, all that was not there before it."""
    ledger = _ledger(checkpoint)
    found = {*ledger.get("found", ()), output.LEDGER}
    return list(ledger.get("written") or (name for name in output.files_below(checkpoint) if name not in found))
