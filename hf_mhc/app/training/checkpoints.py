"""Record and prune the checkpoints that a run writes. A user's files are never removed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from hf_mhc import migrations
from hf_mhc.app import output

# A checkpoint's record holds the run's settings, what else a resume must know, and two lists of files: those that were
# in the folder before the save ("found"), and those that the save added ("written").
RECORD = "run.json"


class CheckpointPruner(TrainerCallback):
    """A callback that writes each checkpoint's record, with any further `facts`, and keeps `limit` checkpoints."""

    def __init__(self, folder: Path, settings: dict[str, Any], limit: int | None, **facts: object) -> None:
        self.folder, self.limit = folder, limit
        self.facts = {"settings": settings, **facts}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        """Raise if a save of this run could overwrite a checkpoint that no run has recorded."""
        for path in set(all_in(self.folder)) - set(recorded(self.folder)):
            is_reached = args.save_strategy != "no" and state.global_step < step(path) <= state.max_steps
            if is_reached and any(file.suffix in (".safetensors", ".bin", ".pt") for file in path.iterdir()):
                raise ValueError(f"{str(path)!r} is not this run's, and a save could write over it. Move it elsewhere.")

    def before_save(self, checkpoint: Path) -> None:
        """Record the files that the checkpoint's folder already holds. `RecipeTrainer` calls this."""
        _write(checkpoint, self.facts | {"found": record(checkpoint).get("found", output.files_below(checkpoint))})

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        """Record what the save wrote, and remove the oldest checkpoints, but never the newest or the best."""
        if not args.should_save:
            return
        newest = self.folder / f"checkpoint-{state.global_step}"
        _write(newest, record(newest) | {"written": _written(newest)})
        kept = {newest.name, Path(state.best_model_checkpoint or newest).name}
        others = [path for path in recorded(self.folder) if path.name not in kept]
        if self.limit and self.limit > 0:
            for path in others[: max(0, len(others) - max(0, self.limit - len(kept)))]:
                remove(path)


def recorded(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder` that a run has recorded as its own, in the order of their steps."""
    return [path for path in all_in(folder) if "found" in record(path)]


def last_complete(checkpoints: list[Path]) -> Path | None:
    return next(filter(is_complete, reversed(checkpoints)), None)


def record(checkpoint: Path) -> dict[str, Any]:
    """Return the checkpoint's record, or a stand-in if it has none."""
    path = checkpoint / RECORD
    return dict(json.loads(path.read_bytes())) if path.is_file() else migrations.checkpoint_record(checkpoint)


def remove(checkpoint: Path) -> None:
    """Remove the files that the run wrote into a checkpoint, and the folder if that leaves it empty."""
    # Trainer's state goes first, so that a half-removed checkpoint is never resumed. The record goes last, so that the
    # next run can finish the removal.
    output.remove_files(checkpoint, [TRAINER_STATE_NAME, *_written(checkpoint), output.LEDGER, RECORD])
    with contextlib.suppress(OSError):
        checkpoint.rmdir()


def step(path: Path) -> int:
    """Return the step in a checkpoint's name, or -1 if it has none."""
    number = path.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else -1


def is_complete(checkpoint: Path) -> bool:
    """Return whether the checkpoint was saved to the end, which shows in Trainer's state, the last file written."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def has_optimizer(checkpoint: Path) -> bool:
    """Return whether the checkpoint holds the optimizer and the scheduler."""
    if any(checkpoint.glob("global_step*")):  # DeepSpeed keeps both in this folder.
        return True
    return any(checkpoint.glob("optimizer*")) and (checkpoint / "scheduler.pt").exists()


def all_in(folder: Path) -> list[Path]:
    """Return every folder that is named like a checkpoint, in the order of the steps."""
    return sorted((path for path in folder.glob("checkpoint-*") if path.is_dir() and step(path) >= 0), key=step)


def _write(checkpoint: Path, content: dict[str, Any]) -> None:
    output.write_file(checkpoint / RECORD, json.dumps(content))


def _written(checkpoint: Path) -> list[str]:
    """Return the files that the save wrote. If it was interrupted, those are all that were not there before it."""
    stored = record(checkpoint)
    not_ours = {*stored.get("found", ()), RECORD}
    return list(stored.get("written") or (name for name in output.files_below(checkpoint) if name not in not_ours))
