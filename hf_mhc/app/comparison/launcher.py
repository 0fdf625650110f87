"""Run a comparison under torchrun or accelerate launch. Rank 0 leads, and all ranks make each run together."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import distributed

from hf_mhc.app.comparison.trial import Trial, processes
from hf_mhc.app.training.run import arguments

Result = TypeVar("Result")


class _Ranks:
    are_in_sync = True  # After a task has failed, the other ranks may be in any collective, so nothing can be sent.


@contextlib.contextmanager
def process_group(trial: Trial) -> Iterator[bool]:
    """Start the process group, and yield whether this rank leads. The others first run its tasks until it is done."""
    if processes() == 1:
        yield True
        return
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise ValueError("A comparison keeps a whole model in each process. Launch it with DDP.")
    arguments(trial.recipe)  # Building `TrainingArguments` starts the process group.
    if not distributed.is_initialized():
        raise ValueError("The launcher's processes found no GPU to share. On a CPU, set training.use_cpu to true.")
    is_leader = distributed.get_rank() == 0
    while not is_leader and (task := _broadcast(None)):
        task()
    try:
        yield is_leader
    finally:
        if _Ranks.are_in_sync:
            if is_leader:
                _broadcast(None)
            distributed.destroy_process_group()


def run_on_all_ranks(task: Callable[[], Result]) -> Result:
    """Send the task from the leader to the other ranks, and run it along with them."""
    _Ranks.are_in_sync = False
    _broadcast(task)
    result = task()
    _Ranks.are_in_sync = True
    return result


def _broadcast(task: Callable[[], object] | None) -> Callable[[], object] | None:
    """Return the leader's task on every rank. None tells the other ranks to stop."""
    box = [task]
    distributed.broadcast_object_list(box)
    return box[0]
