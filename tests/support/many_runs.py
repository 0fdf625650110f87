"""Several runs of a recipe in one launch, which saves each its imports. The arguments are JSON lists of overrides."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from accelerate.state import AcceleratorState

from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training import job
from hf_mhc.integrations.trainer import muon
from tests.support import ring_on_cpu
from tests.support.launch_on_cpu import posing_as_gpus

if __name__ == "__main__":
    muon._product_dtype = lambda _: torch.float32  # In bf16, the order of a sum shows.
    ring_on_cpu.register()
    with contextlib.nullcontext() if torch.cuda.is_available() else posing_as_gpus():
        for overrides in map(json.loads, sys.argv[2:]):
            print("Running", *overrides, flush=True)
            with mock.patch.dict(os.environ):  # accelerate notes its engine there.
                job.train(load_recipe(Path(sys.argv[1]), overrides))
            AcceleratorState._reset_state()
    torch.distributed.destroy_process_group()
