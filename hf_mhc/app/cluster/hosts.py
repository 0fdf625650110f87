"""Share an output folder between machines. The main process decides and writes, so the others need not see its disk."""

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

_RECEIVED = ".received"  # The folder in which a machine keeps its copy of the checkpoint to resume.
_CHUNK_BYTES = 1 << 26


def from_main(work: Callable[[], _Value]) -> _Value:
    """Run `work` in the main process, and return its result or raise its error in every process."""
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
    """Gather every process's value into a list in the main process. The other processes get an empty list."""
    state = PartialState()
    values = [value] * state.num_processes if state.is_main_process else []
    if state.num_processes > 1:
        torch.distributed.gather_object(value, values or None)
    return values


class CheckpointTransfer(TrainerCallback):
    """A callback that copies checkpoints to and from the machines that do not share the main process's `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = PartialState()
        name = from_main(lambda: self._touch(f"{output.SCRATCH}{uuid.uuid4().hex}"))
        # A machine shares the folder if it sees that new file. On a network disk, a listing is fresher than a `stat`.
        self.is_unshared = not any(folder.glob(f"{name}*"))
        # On each machine that does not, the first process sends and receives the files.
        is_agent = self.is_unshared and self.state.is_local_main_process
        self.agent_ranks = gather_object([self.state.process_index] if is_agent else [])
        if self.state.is_main_process:
            (folder / name).unlink()

    def fetch(self, checkpoint: Path | None) -> Path | None:
        """Send the main process's checkpoint to the machines that cannot see it, and return its path on this one."""
        if checkpoint is None or not self.agent_ranks:
            return checkpoint
        copy = self.folder / _RECEIVED / checkpoint.name
        receives = self.state.process_index in self.agent_ranks
        if receives:
            shutil.rmtree(copy.parent, ignore_errors=True)
        self._send(0, checkpoint, copy if receives else None)
        return copy if self.is_unshared else checkpoint

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        """Collect what the other machines have saved locally: random states and, with some engines, shards."""
        checkpoint = self.folder / f"checkpoint-{state.global_step}"
        for sender in self.agent_ranks:
            self._send(sender, checkpoint, checkpoint if self.state.is_main_process else None)
        if self.state.process_index in self.agent_ranks and not (self.folder / output.LEDGER).exists():
            shutil.rmtree(checkpoint, ignore_errors=True)
            shutil.rmtree(self.folder / _RECEIVED, ignore_errors=True)

    def _touch(self, name: str) -> str:
        (self.folder / name).touch()
        return name

    def _send(self, sender: int, source: Path, target: Path | None) -> None:
        """Copy the folder `source` of rank `sender` to `target` on the ranks that give one. Every rank calls this."""
        self.state.wait_for_everyone()
        sends = self.state.process_index == sender
        sizes = {name: (source / name).stat().st_size for name in output.files_below(source)} if sends else None
        for name, size in broadcast_object_list([sizes], sender)[0].items():
            for start in range(0, max(size, 1), _CHUNK_BYTES):
                [chunk] = broadcast_object_list([_read_chunk(source / name, start) if sends else None], sender)
                if target is not None:
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    with (target / name).open("ab" if start else "wb") as file:
                        file.write(chunk)
        self.state.wait_for_everyone()


def _read_chunk(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK_BYTES)
