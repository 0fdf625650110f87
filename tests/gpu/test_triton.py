import pytest
import torch

import hf_mhc.ops
from tests.support import ops
from tests.support.kernel_checks import KernelChecks
from tests.support.models import assert_near, assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class TestKernels(KernelChecks):
    backend = "triton"
    device = "cuda"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)


def test_a_full_size_layer_matches_the_reference():
    ops.assert_matches_reference("triton", ops.inputs((2, 1024), width=4096, dtype=torch.bfloat16, device="cuda"))


def test_a_cuda_graph_replays_forward_and_backward():
    leaves = ops.inputs(device="cuda")

    def layer(*values):
        return ops.layer(dict(zip(leaves, values, strict=True)))

    def results(function, values):
        output = function(*values)
        return [each.clone() for each in (output, *torch.autograd.grad(output.square().sum(), values))]

    graphed = torch.cuda.make_graphed_callables(layer, tuple(leaves.values()))
    others = list(ops.inputs(device="cuda").values())
    assert_same(results(graphed, others), results(layer, others))


def test_offsets_beyond_32_bits():
    weights = ops.weights(ops.inputs(width=4096, device="cuda"), 0)
    streams = torch.randn(2**17 + 16, 4, 4096, dtype=torch.bfloat16, device="cuda")

    def last_tokens(streams):
        hidden, route = hf_mhc.ops.read(streams.requires_grad_(), weights, 1e-5, ops.SINKHORN)
        output = hf_mhc.ops.write(route, hidden)
        return {"output": output[-16:], "grad": torch.autograd.grad(output, streams, output)[0][-16:]}

    assert_near(last_tokens(streams), last_tokens(streams[-16:].detach()), 4 * torch.finfo(torch.bfloat16).eps)
