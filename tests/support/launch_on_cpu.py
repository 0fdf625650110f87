"""The command line, for `accelerate launch`. accelerate shards only across GPUs, so CPU processes pose as those."""

import contextlib
import os
import sys
from unittest import mock

import torch
from accelerate import DistributedType, PartialState

from hf_mhc.cli import main


@contextlib.contextmanager
def posing_as_gpus():
    barrier = torch.distributed.barrier
    with (
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU)),
        mock.patch.object(PartialState, "set_device", lambda state: setattr(state, "device", torch.device("cpu"))),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
        mock.patch("accelerate.accelerator.is_bf16_available", return_value=True),
        mock.patch.object(torch.distributed, "barrier", lambda group=None, **_: barrier(group)),
    ):
        yield


if __name__ == "__main__":
    with posing_as_gpus():
        status = main()
    # On a busy machine, Gloo's threads can abort a process while Python shuts down (pytorch/pytorch#190489).
    sys.stdout.flush()
    os._exit(status)
