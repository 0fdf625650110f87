"""One call for a layer's connections gives the bits that their modules give, and steps aside for whatever watches."""

import contextlib
import copy

import peft
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize, prune
from transformers import DynamicCache

import hf_mhc
from hf_mhc._upstream.transformers import cache_argument
from hf_mhc.connections.gains import ChannelGain
from hf_mhc.models import whole_layer
from tests.support import models
from tests.support.models import assert_same


@torch.no_grad()
def decoded(model):
    """A sublayer that ran twice would fill the cache twice."""
    cache, name = DynamicCache(config=model.config), cache_argument(model.get_decoder())
    logits = torch.cat([model(input_ids=ids, **{name: cache}).logits for ids in models.IDS.split(11, 1)], 1)
    assert [layer.get_seq_length() for layer in cache.layers] == [12] * 3
    return logits


@pytest.fixture
def compare(monkeypatch):
    """Returns how far each layer got: 0 to 2 updates, or "whole"."""

    def run(model):
        attempt, results = whole_layer.attempt, []
        with monkeypatch.context() as patch:
            patch.setattr(whole_layer, "attempt", lambda *given: results.append(attempt(*given)) or results[-1])
            actual = decoded(model)
            patch.setattr(whole_layer, "attempt", lambda *_: ())
            assert_same(actual, decoded(model))
        return [len(each) if isinstance(each, tuple) else "whole" for each in results[:3]]

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", ["sinkhorn", "identity", "static", "gains", "learned"])
def test_it_gives_the_same_bits(variant, dtype, compare):
    assert compare(models.moved(**models.VARIANTS[variant]).to(dtype)) == ["whole"] * 3


@pytest.mark.parametrize(
    "options",
    [{"mixing_temperature": 2.0}, {"family": "bitnet", "full_prec_under_bitnet": False}, {"manifold": "simplex"}],
    ids=str,
)
def test_what_needs_more_than_the_stored_weights_goes_through_the_modules(options, compare):
    assert compare(models.moved(**options)) == [0] * 3


def test_a_layer_whose_connections_differ_goes_through_the_modules(compare):
    model = models.moved()
    connection = model.model.layers[1].ffn_hc
    connection.move_to(connection.site._replace(eps=1.0))
    assert compare(model) == ["whole", 0, "whole"]


def _halved(result):
    return result / 2 if isinstance(result, torch.Tensor) else (result[0] / 2, result[1])


def _for_all(register, hook, target):
    return register(lambda module, *given: hook(module, *given) if module is target else None)


def _replace_forward(module):
    module.forward = lambda state: _halved(type(module).forward(module, state))


def _halve_input(_, args):
    [state] = args
    return (state / 2 if isinstance(state, torch.Tensor) else state._replace(update=state.update / 2),)


def _halve_output(module, args, result):
    return _halved(result)


def _weight(module):
    return "log_gain" if isinstance(module, ChannelGain) else "bias"


WATCHERS = {
    "a hook": lambda module: module.register_forward_hook(_halve_output),
    "a hook before": lambda module: module.register_forward_pre_hook(_halve_input),
    "a global hook": lambda module: _for_all(register_module_forward_hook, _halve_output, module),
    "a global hook before": lambda module: _for_all(register_module_forward_pre_hook, _halve_input, module),
    "another forward": _replace_forward,
    "a parametrization": lambda module: parametrize.register_parametrization(module, _weight(module), torch.nn.Tanh()),
    "pruning": lambda module: prune.l1_unstructured(module, _weight(module), 0.5),
}


@pytest.mark.parametrize("name", ["attn_hc", "ffn_hc", "attn_read_hc", "ffn_write_hc"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_what_is_done_to_a_module_takes_effect(watcher, name, compare):
    model = models.moved(channel_gains=True)
    before, handle = decoded(model), WATCHERS[watcher](getattr(model.model.layers[1], name))
    with handle if hasattr(handle, "remove") else contextlib.nullcontext():
        compare(model)
        assert not torch.allclose(decoded(model), before)


@pytest.mark.parametrize("change", [torch.Tensor.double, lambda update: update.mT.contiguous().mT])
@pytest.mark.parametrize(("name", "updates"), [("self_attn.o_proj", 1), ("mlp", 2)])
@pytest.mark.parametrize("channel_gains", [False, True])
def test_after_an_unusual_update_the_modules_go_on(channel_gains, name, updates, change, compare):
    model = models.moved(channel_gains=channel_gains)
    model.model.layers[1].get_submodule(name).register_forward_hook(lambda _, args, update: change(update))
    assert compare(model) == ["whole", updates, "whole"]


@pytest.mark.parametrize(("name", "updates"), [("attn_hc", 0), ("ffn_hc", 1)])
def test_after_an_unusual_weight_the_modules_go_on(name, updates, compare):
    model = models.moved()
    phi = getattr(model.model.layers[1], name).phi
    phi.data = phi.data[:1].expand_as(phi)
    assert compare(model) == ["whole", updates, "whole"]


@pytest.mark.parametrize(
    ("name", "updates"), [("attn_read_hc", 0), ("attn_write_hc", 1), ("ffn_read_hc", 1), ("ffn_write_hc", 2)]
)
def test_after_an_unusual_gain_the_modules_go_on(name, updates, compare):
    model = models.moved(channel_gains=True)
    log_gain = getattr(model.model.layers[1], name).log_gain
    log_gain.data = log_gain.data.bfloat16()
    assert compare(model) == ["whole", updates, "whole"]


def test_it_follows_the_active_adapter(compare):
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = models.move_adapter(hf_mhc.get_peft_model(models.moved(channel_gains=True), config)).eval()
    first = decoded(model)
    assert compare(model) == ["whole"] * 3
    model.add_adapter("other", copy.deepcopy(config))
    model.set_adapter("other")
    assert compare(models.move_adapter(model, seed=5)) == ["whole"] * 3
    assert not torch.allclose(decoded(model), first)
    with model.disable_adapter():
        compare(model)
        assert_same(decoded(model), decoded(models.moved(channel_gains=True)))
