"""A layer calls its connections as modules, so hooks, parametrizations and pruning take effect."""

import copy

import peft
import pytest
import torch
from torch.nn.utils import parametrize, prune
from transformers import DynamicCache

import hf_mhc
from hf_mhc._upstream.transformers import cache_argument
from hf_mhc.core.mhc_connection import ChannelGain
from tests.support import kernels, models
from tests.support.models import assert_near, assert_same


@torch.no_grad()
def cached_logits(model):
    """Return the logits of a prefill and one decoding step."""
    cache, name = DynamicCache(config=model.config), cache_argument(model.get_decoder())
    logits = torch.cat([model(input_ids=ids, **{name: cache}).logits for ids in models.IDS.split(11, 1)], 1)
    assert [layer.get_seq_length() for layer in cache.layers] == [12] * 3
    return logits


def _halved(result):
    return result / 2 if isinstance(result, torch.Tensor) else (result[0] / 2, result[1])


def _replace_forward(module):
    module.forward = lambda state: _halved(type(module).forward(module, state))


def _halve_input(_, args):
    [state] = args
    return (state / 2 if isinstance(state, torch.Tensor) else state._replace(update=state.update / 2),)


def _halve_output(module, args, result):
    return _halved(result)


def _parameter_name(module):
    return "log_gain" if isinstance(module, ChannelGain) else "bias"


MODIFICATIONS = {
    "a hook": lambda module: module.register_forward_hook(_halve_output),
    "a hook before": lambda module: module.register_forward_pre_hook(_halve_input),
    "another forward": _replace_forward,
    "a parametrization": lambda module: parametrize.register_parametrization(
        module, _parameter_name(module), torch.nn.Tanh()
    ),
    "pruning": lambda module: prune.l1_unstructured(module, _parameter_name(module), 0.5),
}


@pytest.mark.parametrize("name", ["ffn_hc", "attn_read_hc"])
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_what_is_done_to_a_module_takes_effect(modification, name):
    model = models.moved(channel_gains=True)
    before = cached_logits(model)
    MODIFICATIONS[modification](getattr(model.model.layers[1], name))
    assert not torch.allclose(cached_logits(model), before)


@pytest.mark.parametrize("change", [torch.Tensor.double, lambda update: update.mT.contiguous().mT])
@pytest.mark.parametrize("name", ["self_attn.o_proj", "mlp"])
def test_an_update_may_be_wider_or_strided(name, change):
    model = models.moved()
    expected = cached_logits(model)
    model.model.layers[1].get_submodule(name).register_forward_hook(lambda _, args, update: change(update))
    assert_same(cached_logits(model), expected)


def test_each_connection_of_a_layer_has_its_own_constants():
    model = models.moved()
    before, connection = cached_logits(model), model.model.layers[1].ffn_hc
    connection.move_to(connection.site._replace(eps=1.0))
    with kernels.backend("reference"):
        expected = cached_logits(model)
    assert_near(cached_logits(model), expected)
    assert not torch.allclose(expected, before, atol=1e-3)


def test_it_follows_the_active_adapter():
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = models.move_adapter(hf_mhc.get_peft_model(models.moved(channel_gains=True), config)).eval()
    first = cached_logits(model)
    model.add_adapter("other", copy.deepcopy(config))
    model.set_adapter("other")
    assert not torch.allclose(cached_logits(models.move_adapter(model, seed=5)), first)
    with model.disable_adapter():
        assert_same(cached_logits(model), cached_logits(models.moved(channel_gains=True)))
