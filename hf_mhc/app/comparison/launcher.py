"""A comparison under a launcher. The first process leads, and all of them make each run together."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import distributed

from hf_mhc.app.comparison.trial import Trial, processes
from hf_mhc.app.training.run import arguments

Result = TypeVar("Result")


class _Team:
    is_in_step = True  # After a task has failed, the others may be anywhere, and nothing more can be sent.


@contextlib.contextmanager
def joined(trial: Trial) -> Iterator[bool]:
    """Yields whether this process leads. The others get there only once the leader has ended."""
    if processes() == 1:
        yield True
        return
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise ValueError("A comparison keeps a whole model in each process. Launch it with DDP.")
    arguments(trial.recipe)  # It starts the process group.
    if not distributed.is_initialized():
        raise ValueError("The launcher's processes found no GPU to share. On a CPU, set training.use_cpu to true.")
    is_leader = distributed.get_rank() == 0
    while not is_leader and (task := _sent(None)):
        task()
    try:
        yield is_leader
    finally:
        if _Team.is_in_step:
            if is_leader:
                _sent(None)
            distributed.destroy_process_group()


def together(task: Callable[[], Result]) -> Result:
    _Team.is_in_step = False
    _sent(task)
    result = task()
    _Team.is_in_step = True
    return result


def _sent(task: Callable[[], object] | None) -> Callable[[], object] | None:
    """The leader's task, in every process."""
    distributed.broadcast_object_list(box := [task])
    return box[0]
