"""Run by test_triton.py, because the interpreter must be chosen before Triton is imported."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from hf_mhc.cli import main
from hf_mhc.core.mhc_manifolds import Sinkhorn
from hf_mhc.kernels import selfcheck
from hf_mhc.kernels.triton import backward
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


@triton.jit
def wrong_sigmoid(z):
    return 1.0 / (1.1 + tl.exp(-z))


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_command_finds_a_wrong_kernel(is_wrong, monkeypatch, capsys):
    if is_wrong:
        monkeypatch.setattr(backward, "sigmoid", wrong_sigmoid)
    assert main(["check-kernels", "--dtype", "bfloat16", "--expansion-rate", "2"]) == is_wrong
    output = capsys.readouterr().out
    assert "with the backend triton" in output and "ok     forward" in output
    assert ("FAILED gradient of phi" in output) == is_wrong


@pytest.mark.parametrize(
    "changes",
    [
        {"n": 2, "mixing_logits": 4, "width": 2100},
        {"n": 2, "mixing_logits": 4, "width": 4200, "dtype": torch.bfloat16},
        {"n": 1, "mixing_logits": 1, "reads_whole": True, "dtype": torch.bfloat16},
        {"has_sinkhorn_eps": True, "unit_sums": False, "dtype": torch.float16},
        {"has_sinkhorn": False, "mixing_logits": 24, "dtype": torch.bfloat16},
        {"is_gated": True, "width": 1100, "dtype": torch.bfloat16},
    ],
    ids=["wide fp32", "wide bf16", "one stream", "eps", "outside", "gated"],
)
def test_the_check_passes_with_room_to_spare(changes):
    """A wide row takes several tiles in every kernel."""
    case = selfcheck.Case(torch.device("cpu"), torch.float32, 4, 40, 16)._replace(**changes)
    assert [
        str(each) for each in selfcheck.compare("triton", case) if not (each.repeats and 2 * each.error <= each.limit)
    ] == []
