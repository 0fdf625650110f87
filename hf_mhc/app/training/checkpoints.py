"""Which checkpoints in a folder are a run's own, and how they are pruned. A user's files are never removed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from hf_mhc import migrations
from hf_mhc.app import output

# In a checkpoint: the run's settings, what else a resume must know, and the files that the save found and wrote.
RECORD = "run.json"


class CheckpointPruner(TrainerCallback):
    """Writes each checkpoint's record, with any further `facts`, and prunes to `limit` checkpoints."""

    def __init__(self, folder: Path, settings: dict[str, Any], limit: int | None, **facts: object) -> None:
        self.folder, self.facts, self.limit = folder, {"settings": settings, **facts}, limit

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        for path in set(named(self.folder)) - set(own(self.folder)):
            is_reached = args.save_strategy != "no" and state.global_step < step(path) <= state.max_steps
            if is_reached and any(file.suffix in (".safetensors", ".bin", ".pt") for file in path.iterdir()):
                raise ValueError(f"{str(path)!r} is not this run's, and a save could write over it. Move it elsewhere.")

    def before_save(self, checkpoint: Path) -> None:
        _write(checkpoint, self.facts | {"found": record(checkpoint).get("found", output.files_below(checkpoint))})

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if not args.should_save:
            return
        newest = self.folder / f"checkpoint-{state.global_step}"
        _write(newest, record(newest) | {"written": _written(newest)})
        kept = {newest.name, Path(state.best_model_checkpoint or newest).name}
        others = [path for path in own(self.folder) if path.name not in kept]
        if self.limit and self.limit > 0:
            for path in others[: max(0, len(others) - max(0, self.limit - len(kept)))]:
                remove(path)


def own(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder` that a run has recorded as its own, from the earliest step."""
    return [path for path in named(folder) if "found" in record(path)]


def last_whole(checkpoints: list[Path]) -> Path | None:
    return next(filter(is_whole, reversed(checkpoints)), None)


def record(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / RECORD
    return dict(json.loads(path.read_bytes())) if path.is_file() else migrations.checkpoint_record(checkpoint)


def remove(checkpoint: Path) -> None:
    # The state goes first and the record last, so that a checkpoint that is half removed is never resumed or orphaned.
    output.remove_files(checkpoint, [TRAINER_STATE_NAME, *_written(checkpoint), output.LEDGER, RECORD])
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


def has_optimizer(checkpoint: Path) -> bool:
    """DeepSpeed keeps it, with the schedule, in a folder of its own."""
    return any(checkpoint.glob("global_step*")) or all(any(checkpoint.glob(x)) for x in ("optimizer*", "scheduler.pt"))


def named(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if path.is_dir() and step(path) >= 0), key=step)


def _write(checkpoint: Path, content: dict[str, Any]) -> None:
    output.write_file(checkpoint / RECORD, json.dumps(content))


def _written(checkpoint: Path) -> list[str]:
    """Of a save that was cut short, all that was not there before it."""
    found = {*(stored := record(checkpoint)).get("found", ()), RECORD}
    return list(stored.get("written") or (name for name in output.files_below(checkpoint) if name not in found))
