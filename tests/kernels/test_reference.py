import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from hf_mhc.core.mhc_manifolds import Sinkhorn
from hf_mhc.kernels import Formula, Weights, reference
from tests.support.models import assert_near


@pytest.mark.parametrize("n", [2, 4, 5])
@pytest.mark.parametrize("iters", [2, 20])
def test_a_sublayer_agrees_with_deepseek_v4(n, iters):
    oracle = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=24, hc_mult=n, hc_sinkhorn_iters=iters))
    with torch.no_grad():
        oracle.fn.normal_(std=0.1)
        oracle.base.normal_()
        oracle.scale.copy_(torch.tensor([0.6, 0.9, 1.3]))
    sublayer = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Tanh())
    streams, direction = torch.randn(2, 7, n, 24, requires_grad=True), torch.randn(2, 7, n, 24)
    leaves = {"streams": streams, **dict(oracle.named_parameters()), **dict(sublayer.named_parameters())}

    def results(new_streams):
        grads = torch.autograd.grad(new_streams, list(leaves.values()), direction)
        return {"new streams": new_streams, **dict(zip(leaves, grads, strict=True))}

    post, comb, collapsed = oracle(streams)
    expected = post.unsqueeze(-1) * sublayer(collapsed).unsqueeze(-2) + comb.mT @ streams

    gates = 2 * n
    weights = Weights(
        oracle.fn[:gates],
        oracle.scale[:2],
        oracle.base[:gates],
        oracle.fn[gates:],
        oracle.scale[2:],
        oracle.base[gates:],
    )
    formula = Formula(1e-6, iters, unit_sums=True)
    hidden, gates = reference.read(streams, weights, formula, Sinkhorn(iters))
    assert_near(results(reference.write(streams, gates, sublayer(hidden), formula)), results(expected))
