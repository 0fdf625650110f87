import pytest
import torch

from tests.support import kernels
from tests.support.kernel_checks import KernelChecks
from tests.support.models import assert_near, assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class TestKernels(KernelChecks):
    backend = "triton"
    device = "cuda"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_full_size_layer_matches_the_reference(dtype):
    kernels.assert_matches_reference("triton", kernels.inputs((2, 1024), width=4096, dtype=dtype, device="cuda"))


def test_so_does_a_full_size_grouped_layer():
    leaves = kernels.grouped_inputs(tokens=(2, 1024), n=2, width=4096, dtype=torch.bfloat16, device="cuda")
    kernels.assert_matches_reference("triton", leaves, kernels.IDENTITY, function=kernels.grouped_layer)


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_programs_of_a_decoding_read_never_race(tokens):
    first, second = (kernels.inputs((1, tokens), width=4096, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    kernels.assert_matches_reference("triton", first, in_fp64=True)
    with torch.no_grad():
        # In turns, so that shares left over from the last launch would be wrong.
        found = torch.stack([torch.stack([kernels.layer(first), kernels.layer(second)]) for _ in range(300)])
    assert_same(found, found[:1].expand_as(found))


def test_a_cuda_graph_replays_forward_and_backward():
    leaves = kernels.inputs(device="cuda")

    def layer(*values):
        return kernels.layer(dict(zip(leaves, values, strict=True)))

    def results(function, values):
        output = function(*values)
        return [each.clone() for each in (output, *torch.autograd.grad(output.square().sum(), values))]

    graphed = torch.cuda.make_graphed_callables(layer, tuple(leaves.values()))
    others = list(kernels.inputs(device="cuda").values())
    assert_same(results(graphed, others), results(layer, others))


def test_offsets_beyond_32_bits():
    weights = kernels.weights(kernels.inputs(width=4096, device="cuda"), 0)
    streams = torch.randn(2**17 + 16, 4, 4096, dtype=torch.bfloat16, device="cuda")

    def last_tokens(streams):
        hidden, route = kernels.read(streams.requires_grad_(), weights, kernels.formula(), kernels.SINKHORN)
        output = kernels.write(kernels.Unwritten(route, hidden))
        return {"output": output[-16:], "grad": torch.autograd.grad(output, streams, output)[0][-16:]}

    assert_near(last_tokens(streams), last_tokens(streams[-16:].detach()), 4 * torch.finfo(torch.bfloat16).eps)
