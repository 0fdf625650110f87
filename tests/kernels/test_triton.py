"""The Triton kernels without a GPU: in the interpreter, and by what they launch."""

import contextlib
import shutil
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import StaticCache

from hf_mhc import retrofit
from hf_mhc.kernels.triton import phi
from tests.support import kernels, models, processes, triton_compiler

# Together these take every path of every kernel. The interpreter needs minutes for the rest.
CHIEF_CHECKS = (
    "3-131 or every_manifold and (Simplex or Identity) or native or one_token or autocast and 17"
    " or wrong_kernel and True or 3-3-3-20 or 2-17-2-300"
)


def interpret(*arguments):
    command = (sys.executable, "-m", "pytest", "-q", "tests/kernels/interpreted_triton.py", *arguments)
    processes.run(*command, cwd=processes.ROOT, TRITON_INTERPRET=1, HF_MHC_BACKEND="triton")


def test_the_chief_kernel_checks_pass_in_the_interpreter():
    interpret("-k", CHIEF_CHECKS)


# In one process, they would come close to its time limit.
@pytest.mark.slow
@pytest.mark.parametrize("part", ["any_stream_count", "room_to_spare", "not (any_stream_count or room_to_spare)"])
def test_the_other_kernel_checks_pass_in_the_interpreter(part):
    interpret("-k", f"{part} and not ({CHIEF_CHECKS})")


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("gcc"), reason="needs gcc, and no real driver")
def test_the_real_launcher_hands_every_argument_to_the_driver():
    processes.run(sys.executable, "-m", "pytest", "-q", "tests/kernels/stubbed_triton.py", cwd=processes.ROOT)


def test_a_decoding_step_is_three_launches_a_layer():
    launches = []
    counting = triton_compiler.instead_of_launching(lambda kernel, *_, **__: launches.append(kernel.__name__))
    with counting, kernels.backend("triton"), torch.no_grad():
        kernels.layer(kernels.inputs((4, 1), width=4096, dtype=torch.bfloat16))
    assert launches == ["read_few", "read_few", "write"]


def test_so_is_that_of_a_grouped_layer_whose_later_read_goes_back_in_one_pass():
    launches, leaves = [], kernels.grouped_inputs(tokens=(4, 1), n=2, width=64)
    counting = triton_compiler.instead_of_launching(lambda kernel, *_, **__: launches.append(kernel.__name__))
    with counting, kernels.backend("triton"):
        kernels.grouped_layer(leaves).sum().backward()
    assert launches[:3] == ["read_few", "read", "write"]
    assert launches.count("through_streams") == launches.count("split_phi") == 1


def test_only_sinkhorns_rounds_get_a_launch_of_their_own():
    launches = []
    counting = triton_compiler.instead_of_launching(lambda kernel, *_: launches.append(kernel.__name__))
    with counting, kernels.backend("triton"), torch.no_grad():
        kernels.grouped_layer(kernels.grouped_inputs(n=2))
        assert launches == ["split_phi", "read", "read", "write"]
        kernels.layer(kernels.inputs())
        assert launches.count("find_gates") == 2


@contextlib.contextmanager
def operations_outside_the_kernels():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[op] += 1
            return op(*args, **kwargs or {})

    seen = Counter()
    # Unwatched, the kernels' own Python runs under the mode.
    unwatched = mock.patch("hf_mhc.kernels.ops.is_watched", lambda: False)
    idle = triton_compiler.instead_of_launching(lambda *_, **__: None)
    with idle, unwatched, kernels.backend("triton"), Recorder():
        yield seen


def test_a_decoding_step_reads_no_value_back():
    model = models.moved()
    cache = StaticCache(config=model.config, max_cache_len=4)
    with torch.no_grad(), operations_outside_the_kernels() as seen:
        model(input_ids=models.IDS[:, :1], attention_mask=torch.zeros(2, 1, 1, 4), past_key_values=cache)
    assert torch.ops.aten.empty.memory_format in seen
    assert [op for op in seen if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}] == []


def test_outside_the_kernels_a_connections_backward_pass_is_two_products():
    def backward_pass(layers, convert):
        model = convert(models.plain(num_hidden_layers=layers)).train()
        with operations_outside_the_kernels() as seen:
            loss = model(input_ids=models.IDS, labels=models.IDS).loss
            seen.clear()
            loss.backward()
        return seen

    ours, plain = (backward_pass(3, convert) - backward_pass(2, convert) for convert in (retrofit, lambda model: model))
    work = {op: count for op, count in (ours - plain).items() if not op.is_view and "empty" not in op.__name__}
    assert work == {torch.ops.aten.mm.out: 4}


def test_a_product_in_fp16_avoids_what_cublas_refuses(request):
    """It gives no result in fp32 from fp16 inputs while it may sum those in fp16."""
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    factor = torch.ones(8, 8, dtype=torch.float16, device="meta")
    for allowed, operands in ((False, torch.float16), (True, torch.float32)):
        torch.backends.cuda.matmul.allow_fp16_accumulation = allowed
        with mock.patch.object(torch, "mm", wraps=torch.mm) as product:
            assert phi.product_in_fp32(factor, factor).dtype is torch.float32
        assert [each.dtype for each in product.call_args.args] == [operands] * 2


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_product_with_phi_is_in_fp32_even_under_autocast(device, dtype):
    # The meta device takes a GPU's branch.
    left, right = torch.ones(3, 1001, dtype=dtype, device=device), torch.ones(1001, 2, dtype=dtype, device=device)
    with torch.autocast("cpu", torch.bfloat16):
        found = phi.product_in_fp32(left, right)
    assert (found.dtype, found.shape) == (torch.float32, (3, 2))
    assert found.is_meta or (found == 1001).all()
