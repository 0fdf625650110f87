"""One output folder for many machines. The main process decides and writes, so the others need not see its disk."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_mhc.app import output

_Value = TypeVar("_Value")

_RECEIVED, _PIECE = ".received", 1 << 26


def from_main(work: Callable[[], _Value]) -> _Value:
    """What `work` gives or raises in the main process, in every process."""
    if PartialState().num_processes == 1:
        return work()
    value, problem = None, None
    try:
        value = work() if PartialState().is_main_process else None
    except (OSError, ValueError) as error:
        problem = str(error)
    value, problem = broadcast_object_list([value, problem])
    if problem:
        raise ValueError(problem)
    return value


def to_main(value: _Value) -> list[_Value]:
    """Every process's value in the main process, and none in the others."""
    state = PartialState()
    values = [value] * state.num_processes * state.is_main_process
    if state.num_processes > 1:
        torch.distributed.gather_object(value, values or None)
    return values


class Hosts(TrainerCallback):
    """Carries checkpoints between `folder` and the machines that have a folder of their own in its place."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, PartialState()
        name = from_main(lambda: self._touch(f"{output.SCRATCH}{uuid.uuid4().hex}"))
        self.is_apart = not any(folder.glob(f"{name}*"))  # A listing is fresher than a look-up on a network's disk.
        self.senders = gather_object([self.state.process_index] * (self.is_apart and self.state.is_local_main_process))
        if self.state.is_main_process:
            (folder / name).unlink()

    def fetched(self, checkpoint: Path | None) -> Path | None:
        """The main process's checkpoint, or this machine's copy of it."""
        if checkpoint is None or not self.senders:
            return checkpoint
        copy, receives = self.folder / _RECEIVED / checkpoint.name, self.state.process_index in self.senders
        if receives:
            shutil.rmtree(copy.parent, ignore_errors=True)
        self._send(0, checkpoint, copy if receives else None)
        return copy if self.is_apart else checkpoint

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        """Each process has written its random state, and with some engines its shards, to its own machine."""
        checkpoint = self.folder / f"checkpoint-{state.global_step}"
        for sender in self.senders:
            self._send(sender, checkpoint, checkpoint if self.state.is_main_process else None)
        if self.state.process_index in self.senders and not (self.folder / output.LEDGER).exists():
            shutil.rmtree(checkpoint, ignore_errors=True)
            shutil.rmtree(self.folder / _RECEIVED, ignore_errors=True)

    def _touch(self, name: str) -> str:
        (self.folder / name).touch()
        return name

    def _send(self, sender: int, source: Path, target: Path | None) -> None:
        self.state.wait_for_everyone()
        sends = self.state.process_index == sender
        sizes = {name: (source / name).stat().st_size for name in output.files_below(source)} if sends else None
        for name, size in broadcast_object_list([sizes], sender)[0].items():
            for start in range(0, max(size, 1), _PIECE):
                [piece] = broadcast_object_list([_piece_of(source / name, start) if sends else None], sender)
                if target is not None:
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    with (target / name).open("ab" if start else "wb") as file:
                        file.write(piece)
        self.state.wait_for_everyone()


def _piece_of(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_PIECE)
