import pytest
import torch

from hf_mhc.kernels import dispatch
from tests.support import kernels, models


def chosen(name, **settings):
    leaves = kernels.inputs(**settings)
    with kernels.backend(name):
        return dispatch.choose(leaves["streams"], 16)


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


def without_memory(weight):
    weight = weight.detach().clone()
    weight.untyped_storage().resize_(0)
    return weight


@pytest.mark.parametrize("name", ["phi0", "phi_res0", "alpha0", "alpha_res1", "bias1", "bias_res1"])
@pytest.mark.parametrize("spoil", [lambda w: w[1:], lambda w: w[None], lambda w: w.to("meta"), without_memory])
def test_a_bad_weight_never_reaches_a_kernel(name, spoil):
    leaves = kernels.inputs()
    leaves[name] = spoil(leaves[name])
    for with_autograd in (True, False):
        with (
            torch.set_grad_enabled(with_autograd),
            pytest.raises(ValueError, match=r"need a tensor of shape|no memory"),
        ):
            kernels.layer(leaves)


@pytest.mark.parametrize("name", ["phi", "rmsnorm_alpha", "bias", "phi_res", "rmsnorm_alpha_res", "bias_res"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_weight_that_is_none_is_named(name, backend):
    model = models.moved()
    setattr(model.model.layers[1].ffn_hc, name, None)
    with kernels.backend(backend), pytest.raises(ValueError, match=f"{name} is None"):
        models.logits(model)


@pytest.mark.parametrize(
    "spoil", [lambda gates: gates.bfloat16(), lambda gates: gates[..., 1:], lambda gates: gates[:1]]
)
def test_spoiled_gates_never_reach_a_kernel(spoil):
    leaves = kernels.inputs()
    hidden, route = kernels.read(leaves["streams"], kernels.weights(leaves, 0), kernels.formula(), kernels.SINKHORN)
    with pytest.raises(ValueError, match="need a tensor of shape"):
        kernels.write(kernels.Unwritten(route._replace(gates=spoil(route.gates)), hidden))


def test_a_whole_model_compiles_to_one_graph_of_the_kernels():
    model = models.moved(sinkhorn_iters=2)
    expected = models.gradients(model)
    model.compile(fullgraph=True, backend="aot_eager")
    models.assert_near(kernels.by_connection(models.gradients(model)), kernels.by_connection(expected))
    with torch.profiler.profile() as profile:
        models.gradients(model)
    assert {"hf_mhc::read", "hf_mhc::read_backward"} <= {event.name for event in profile.events()}


def test_autocast_matches_the_reference():
    leaves = kernels.inputs()
    with torch.autocast("cpu", torch.bfloat16):
        actual = kernels.results("cpu", leaves)
    models.assert_near(actual, kernels.results("reference", leaves))
