import pytest
import torch

import hf_mhc.ops
from tests.support import models, ops


def chosen(name, **settings):
    leaves = ops.inputs(**settings)
    with ops.backend(name):
        return hf_mhc.ops.read(leaves["streams"], ops.weights(leaves, 0), 1e-5, ops.SINKHORN)[1].backend


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "cpu"),
        ({"dtype": torch.bfloat16}, "cpu"),
        ({"dtype": torch.float16}, "reference"),
        ({"device": "meta"}, "reference"),
    ],
)
def test_auto_takes_the_kernels_where_they_apply(settings, expected):
    assert chosen("auto", **settings) == chosen("", **settings) == expected


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cpu", {"dtype": torch.float16}, "cpu cannot run: it takes float32 and bfloat16.*Unset it"),
        ("cpu", {"device": "meta"}, "the model is on meta"),
        ("triton", {}, "it needs a GPU or TRITON_INTERPRET=1"),
        ("trition", {}, "Did you mean 'triton'"),
    ],
)
def test_a_forced_backend_says_why_it_cannot_run(name, settings, message):
    with pytest.raises(ValueError, match=message):
        chosen(name, **settings)


@pytest.mark.parametrize("name", ["phi0", "phi_res0", "alpha0", "alpha_res1", "bias1", "bias_res1"])
def test_a_misshapen_weight_never_reaches_a_kernel(name):
    leaves = ops.inputs()
    leaves[name] = torch.nn.Parameter(leaves[name][1:])
    for with_autograd in (True, False):
        with torch.set_grad_enabled(with_autograd), pytest.raises(ValueError, match="need a tensor of shape"):
            ops.layer(leaves)


def test_a_whole_model_compiles_to_one_graph():
    model = models.moved(sinkhorn_iters=2)
    expected = models.gradients(model)
    model.compile(fullgraph=True, backend="aot_eager")
    models.assert_near(ops.by_connection(models.gradients(model)), ops.by_connection(expected))


def test_autocast_matches_the_reference():
    leaves = ops.inputs()
    with torch.autocast("cpu", torch.bfloat16):
        actual = ops.results("cpu", leaves)
    models.assert_near(actual, ops.results("reference", leaves))
