"""The Triton kernels without a GPU: in the interpreter, and through the compiler."""

import contextlib
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import StaticCache

from hf_mhc import retrofit
from hf_mhc.kernels import gated
from hf_mhc.kernels.triton import launcher
from tests.support import kernels, models, processes, triton_compiler

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Together these take every path of every kernel. The interpreter needs minutes for the rest.
CHIEF_CHECKS = (
    "any_stream_count and (1-7 or 3-131) or every_manifold and (Simplex or Identity) or native or one_token or tuners"
)


def interpret(*arguments):
    command = (sys.executable, "-m", "pytest", "-q", "tests/kernels/interpreted_triton.py", *arguments)
    processes.run(*command, cwd=processes.ROOT, TRITON_INTERPRET=1, HF_MHC_BACKEND="triton")


def test_the_chief_kernel_checks_pass_in_the_interpreter():
    interpret("-k", CHIEF_CHECKS)


# In one process, they would come close to its time limit.
@pytest.mark.slow
@pytest.mark.parametrize("half", ["any_stream_count", "not any_stream_count"])
def test_the_other_kernel_checks_pass_in_the_interpreter(half):
    interpret("-k", f"{half} and not ({CHIEF_CHECKS})")


def train_and_decode(n, dtype, tokens=1024):
    leaves = kernels.inputs((1, tokens), n, 4096, dtype)
    with kernels.backend("triton"):
        output = kernels.layer(leaves)
        torch.autograd.grad(output, list(leaves.values()), output, allow_unused=True)
        with torch.no_grad():
            kernels.layer(kernels.inputs((1, 1), n, 4096, dtype))


def slow_but(quick, values):
    return [pytest.param(*each, marks=[] if each == quick else [pytest.mark.slow]) for each in values]


# The tiles change with the number of tokens.
NVIDIA = [(target, tokens) for target in ("sm_80", "sm_90", "sm_100") for tokens in (256, 1024, 4096)]


@pytest.mark.parametrize(("target", "tokens"), slow_but(("sm_90", 1024), NVIDIA))
def test_every_choice_of_the_tuner_fits_128_registers_at_width_4096(target, tokens):
    with triton_compiler.compiling(target, every_choice=True) as found:
        train_and_decode(4, torch.bfloat16, tokens)
    assert len({built.kernel for built in found}) == 8
    assert [built for built in found if built.spilled or built.registers > 128] == []


EVERYTHING = [(target, n, dtype) for target in triton_compiler.TARGETS for n in range(1, 9) for dtype in DTYPES]


@pytest.mark.parametrize(("target", "n", "dtype"), slow_but(("gfx942", 2, "fp16"), EVERYTHING))
def test_all_that_auto_accepts_compiles(target, n, dtype):
    with triton_compiler.compiling(target) as found:
        train_and_decode(n, DTYPES[dtype])
    # The smallest sm_8x GPU has 99 KiB of shared memory.
    assert max(built.shared for built in found) <= (64 if target == "gfx942" else 99) * 1024


@pytest.mark.parametrize(("target",), slow_but(("sm_90",), [(target,) for target in triton_compiler.TARGETS]))
def test_the_gated_read_compiles_at_its_real_width(target):
    streams, weight = torch.ones(1, 256, 4, 2048, dtype=torch.bfloat16, requires_grad=True), torch.ones(4, 2048)
    with triton_compiler.compiling(target) as found, kernels.backend("triton"):
        gated.gated_mean(gated.norm_streams(streams, weight, 1e-6), streams).sum().backward()
    assert [built.spilled for built in found] == [0] * 4


def test_a_decoding_step_is_three_launches_a_layer():
    launches = []
    counting = triton_compiler.instead_of_launching(lambda kernel, *_, **__: launches.append(kernel.__name__))
    with counting, kernels.backend("triton"), torch.no_grad():
        kernels.layer(kernels.inputs((4, 1), width=4096, dtype=torch.bfloat16))
    assert launches == ["read_few", "read_few", "write"]


@contextlib.contextmanager
def operations_outside_the_kernels():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[op] += 1
            return op(*args, **kwargs or {})

    seen = Counter()
    # Unwatched, the kernels' own Python runs under the mode.
    unwatched = mock.patch("hf_mhc.kernels.library.is_watched", lambda: False)
    idle = triton_compiler.instead_of_launching(lambda *_, **__: None)
    with idle, unwatched, kernels.backend("triton"), Recorder():
        yield seen


def test_a_decoding_step_reads_no_value_back():
    model = models.moved()
    cache = StaticCache(config=model.config, max_cache_len=4)
    with torch.no_grad(), operations_outside_the_kernels() as seen:
        model(input_ids=models.IDS[:, :1], attention_mask=torch.zeros(2, 1, 1, 4), past_key_values=cache)
    assert torch.ops.aten.new_empty.default in seen
    assert [op for op in seen if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}] == []


def test_outside_the_kernels_a_layers_backward_pass_only_allocates():
    def backward_pass(layers, convert):
        model = convert(models.plain(num_hidden_layers=layers).to(torch.bfloat16)).train()
        with operations_outside_the_kernels() as seen:
            loss = model(input_ids=models.IDS, labels=models.IDS).loss
            seen.clear()
            loss.backward()
        return seen

    ours, plain = (backward_pass(3, convert) - backward_pass(2, convert) for convert in (retrofit, lambda model: model))
    assert {op for op in ours - plain if not op.is_view} == {torch.ops.aten.new_empty.default}


def test_products_follow_pytorchs_precision():
    before = torch.get_float32_matmul_precision()
    try:
        for setting, expected in (("high", "tf32"), ("highest", "tf32x3")):
            torch.set_float32_matmul_precision(setting)
            assert launcher.precision() == expected
    finally:
        torch.set_float32_matmul_precision(before)
