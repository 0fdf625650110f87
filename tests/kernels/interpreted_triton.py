"""Run by test_triton.py, because the interpreter must be chosen before Triton is imported."""

import pytest
import torch
from triton.runtime import interpreter

from hf_mhc.manifolds.sinkhorn import Sinkhorn
from tests.support.kernel_checks import KernelChecks


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It patches Triton's language again for each call within a kernel, which is nine tenths of its time."""
    call, launch, patched = interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run, set()

    def call_quickly(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda *a, **k: patched.clear() or launch(*a, **k))


class TestKernels(KernelChecks):
    backend = "triton"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    manifold = Sinkhorn(3)  # The interpreter is slow.
