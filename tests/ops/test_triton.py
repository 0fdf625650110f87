"""The Triton kernels without a GPU: in the interpreter, and through the compiler."""

import re
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import hf_mhc.ops.triton
from hf_mhc.ops import dispatch
from tests.support import ops, processes


def test_every_kernel_check_passes_in_the_interpreter():
    command = (sys.executable, "-m", "pytest", "-q", "tests/ops/interpreted_triton.py")
    processes.run(*command, cwd=processes.ROOT, TRITON_INTERPRET=1, HF_MHC_BACKEND="triton")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernels_compile_without_spills_at_width_4096(capability, dtype, monkeypatch, tmp_path):
    target, usage = GPUTarget("cuda", capability, 32), {}
    compiler = make_backend(target)

    def compile_instead(kernel, grid, *arguments, **constants):
        """Specialise the arguments as a launch would."""
        constants = {"num_warps": 8} | constants
        bound = create_function_from_signature(kernel.signature, kernel.params, compiler)(*arguments, **constants)
        options, *source = kernel._pack_args(compiler, constants, *bound)
        built = triton.compile(ASTSource(kernel, *source), target, vars(options))
        (tmp_path / "kernel.cubin").write_bytes(built.asm["cubin"])
        report = processes.run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin")
        spilled = sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", report.stdout).groups()))
        usage[kernel.__name__] = max(spilled, usage.get(kernel.__name__, 0))
        assert built.metadata.shared <= 99 * 1024, "the shared memory of the smallest sm_8x GPU"

    monkeypatch.setattr(hf_mhc.ops.triton, "_launch", compile_instead)
    monkeypatch.setattr(dispatch, "_triton_objection", lambda *_: None)
    leaves = ops.inputs(tokens=(1, 64), width=4096, dtype=dtype)
    ops.results("triton", leaves)
    ops.results("triton", {name: leaf.requires_grad_("phi" not in name) for name, leaf in leaves.items()})
    assert len(usage) == 8
    assert usage == dict.fromkeys(usage, 0)
