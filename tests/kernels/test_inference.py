"""The CPU kernels' short way without gradients gives what the usual way does, or leaves the work to it."""

import pytest
import torch

from hf_mhc.kernels import Unwritten, library, read, write
from hf_mhc.kernels.cpu import inference, planned
from hf_mhc.models import whole_layer
from tests.support import kernels, models
from tests.support.models import assert_same


@pytest.fixture
def usual_launches(monkeypatch):
    names, launch = [], library.launch
    monkeypatch.setattr(planned, "shapes_of", lambda *_: None)
    monkeypatch.setattr(library, "launch", lambda *given: names.append(given[1]) or launch(*given))
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"manifold": "identity"}, {"dynamic": False}, {"expansion_rate": 3}], ids=str)
@pytest.mark.parametrize("by_module", [False, True])
def test_a_model_takes_it_everywhere_and_gets_the_same_bits(by_module, options, dtype, usual_launches, monkeypatch):
    model, ids = models.moved(**options).to(dtype), models.IDS[:, :3]
    if by_module:
        monkeypatch.setattr(whole_layer, "attempt", lambda *_: ())
    short = models.logits(model, ids)
    assert not usual_launches
    monkeypatch.setattr(inference, "_plan", lambda *_: None)
    assert_same(short, models.logits(model, ids))
    assert usual_launches == ["read", "read", "write"] * model.config.num_hidden_layers


@pytest.mark.parametrize("tokens", [(1, 301), (43, 7), (2, 1, 150)])
def test_many_tokens_take_it_too(tokens, usual_launches, threads):
    leaves = kernels.inputs(tokens=tokens, width=400)
    for count in (1, 3):
        threads(count)
        expected = kernels.layer(leaves).detach()
        usual_launches.clear()
        with torch.no_grad():
            assert_same(kernels.layer(leaves), expected)
        assert not usual_launches


def _strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


CHANGES = {
    "nothing": lambda route, update, weights: (route, update, weights),
    "other gates": lambda route, update, weights: (route._replace(gates=route.gates / 2), update, weights),
    "a strided update": lambda route, update, weights: (route, _strided(update), weights),
    "a wider update": lambda route, update, weights: (route, update.double(), weights),
    "strided weights": lambda route, update, weights: (route, update, weights._replace(phi=_strided(weights.phi))),
    "narrower weights": lambda route, update, weights: (route, update, weights._replace(bias=weights.bias.half())),
}


@pytest.mark.parametrize("sublayers", [1, 2, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_what_changes_between_sublayers_is_noticed(change, sublayers):
    leaves = kernels.inputs(tokens=(2, 3))

    def layer():
        state, weights = leaves["streams"], kernels.weights(leaves, 0)
        for index in range(sublayers):
            hidden, route = read(state, weights, kernels.formula()._replace(eps=index // 2), kernels.SINKHORN)
            route, update, weights = CHANGES[change](route, hidden.sin(), kernels.weights(leaves, 1))
            state = Unwritten(route, update)
        return write(state)

    expected = layer().detach()
    with torch.no_grad():
        assert_same(layer(), expected)


@torch.no_grad()
def test_an_update_of_another_shape_is_refused():
    leaves = kernels.inputs(tokens=(2, 3))
    hidden, route = read(leaves["streams"], kernels.weights(leaves, 0), kernels.formula(), kernels.SINKHORN)
    with pytest.raises(ValueError, match="need a tensor of shape"):
        write(Unwritten(route, hidden[:1]))


def test_a_plan_made_in_inference_mode_serves_outside_it():
    leaves = kernels.inputs(tokens=(5, 1), width=24)
    with torch.inference_mode():
        first = kernels.layer(leaves)
    with torch.no_grad():
        second = kernels.layer(leaves)
    assert_same(first, second)
    assert not second.is_inference()
