"""Run by test_triton.py, because the interpreter must be chosen before Triton is imported."""

import torch

from hf_mhc.manifolds.sinkhorn import Sinkhorn
from tests.support.kernel_checks import KernelChecks


class TestKernels(KernelChecks):
    backend = "triton"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    manifold = Sinkhorn(3)  # The interpreter is slow.
