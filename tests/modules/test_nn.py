"""The building blocks of `hf_mhc.nn`."""

import pytest
import torch
from torch import nn

import hf_mhc
from hf_mhc import nn as mhc
from tests.support import models, modules, processes
from tests.support.models import VARIANTS, assert_near, assert_same
from tests.support.modules import IDS, WIDTH, assert_same_function, by_hand, noise


def block(branch=None, **options):
    branch = modules.mlp(WIDTH) if branch is None else branch
    return models.move_connections(mhc.HyperConnection(WIDTH, branch, index=1, **options))


def test_it_starts_as_a_plain_residual():
    x, branch = noise(2, 5, WIDTH), modules.mlp(WIDTH)
    streams = mhc.HyperConnection(WIDTH, branch, index=2, expansion_rate=3)(mhc.expand(x, 3))
    assert_near(streams, torch.stack([x + branch(x)] * 3, -2), 1e-6)


def test_a_model_of_blocks_against_the_formula():
    model = modules.built_gpt()
    expected = by_hand(model.embed(IDS), [(each.streams_hc, each.branch) for each in model.transformer.h])
    assert_same_function(model, model(IDS), model.head(expected))


@pytest.mark.parametrize("variant", ["sinkhorn", "permutations", "simplex", "identity", "gains", "static", "warm"])
def test_it_is_the_connection_of_a_retrofit(variant):
    retrofitted, built = modules.moved_gpt(2, **VARIANTS[variant]), modules.BuiltGPT(2, **VARIANTS[variant])
    sublayers = [(layer, name) for layer in retrofitted.transformer.h for name in ("attn", "ffn")]
    branches = [branch for layer in retrofitted.transformer.h for branch in layer.branches()]
    for each, (layer, name), branch in zip(built.transformer.h, sublayers, branches, strict=True):
        each.branch = branch
        for own, theirs in (("streams_hc", "_hc"), ("read_hc", "_read_hc"), ("write_hc", "_write_hc")):
            if getattr(each, own) is not None:
                getattr(each, own).load_state_dict(getattr(layer, name + theirs).state_dict())
    x = noise(2, 5, WIDTH)
    assert_near(built.run_blocks(x), retrofitted.run_blocks(x), 1e-5)


@pytest.mark.parametrize("leading", [(), (5,), (2, 5), (2, 3, 5)], ids=str)
def test_the_mappings_and_their_gradients(leading):
    connected, streams = block(), noise(*leading, 4, WIDTH).requires_grad_()
    found = [connected.mappings(streams), modules.mappings_by_hand(connected.streams_hc, streams)]
    assert [each.shape for each in found[0]] == [(*leading, 4), (*leading, 4), (*leading, 4, 4)]
    actual, expected = (torch.cat([each.flatten() for each in mappings]) for mappings in found)
    assert_near(actual, expected)
    inputs, direction = [streams, *connected.streams_hc.parameters()], noise(len(actual))
    for pair in zip(*(torch.autograd.grad(each, inputs, direction) for each in (actual, expected)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("options", [{"manifold": "identity"}, {"manifold": "simplex"}, {"dynamic": False}], ids=str)
def test_the_mappings_are_those_that_the_block_applies(options):
    connected, streams = block(**options), noise(2, 5, 4, WIDTH)
    pre, post, res = connected.mappings(streams)
    update = connected.branch((pre[..., None] * streams).sum(-2))
    assert_near(connected(streams), res @ streams + post[..., None] * update[..., None, :])


def test_a_branch_gets_its_arguments_and_returns_its_other_results():
    streams, shift = noise(5, 4, WIDTH), noise(WIDTH)
    actual, cache = block(lambda x, scale, shift: (scale * x + shift, "cache"))(streams, 3, shift=shift)
    assert cache == "cache"
    assert_same(actual, block(lambda x: 3 * x + shift)(streams))


def test_the_parameters_stay_in_fp32_beside_a_branch_in_bf16():
    connected, streams = block(), noise(5, 4, WIDTH)
    expected = connected(streams)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(connected(streams), expected, 0.02)
    actual = connected.bfloat16()(streams.bfloat16())
    assert (actual.dtype, connected.streams_hc.phi.dtype) == (torch.bfloat16, torch.float32)
    assert_near(actual, expected, 0.02)


@pytest.mark.parametrize("streams", [noise(2, 5, WIDTH), noise(2, 4, 8), noise(WIDTH), noise(4, WIDTH).long(), None])
def test_wrong_streams_are_refused(streams):
    for call in (block(), block().mappings):
        with pytest.raises(ValueError, match=r"streams of shape \[\.\.\., 4, 16\].*expand\(x, 4\)"):
            call(streams)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: block(nn.Linear(WIDTH, 3))(noise(5, 4, WIDTH)), r"input's shape, \[5, 16\].*\[5, 3\]"),
        (lambda: block(connection="history"), "has no streams"),
        (lambda: block(boundary="learned"), "for a whole stack"),
        (lambda: block(stream_start="blocks"), "for a whole stack"),
        (lambda: block(expansion_rat=2), "Did you mean 'expansion_rate'"),
        (lambda: block("mlp"), "branch must be"),
        (lambda: mhc.HyperConnection(nn.Identity(), WIDTH, index=0), "width must be"),
        (lambda: mhc.HyperConnection(WIDTH, nn.Identity(), index=-1), "index must be"),
        (lambda: mhc.expand(noise(3), 0), "expansion_rate must be"),
        (lambda: mhc.reduce(noise(3)), "reduce takes streams"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_optimizer_with_one_low_rate_draws_a_warning():
    model = modules.built_gpt(1)
    with pytest.warns(UserWarning, match="hardly move"):
        torch.optim.AdamW(model.parameters(), lr=1e-5).step()


def test_it_loads_no_model_code_of_transformers():
    code = """
        import sys, torch, hf_mhc
        from hf_mhc import nn as mhc

        block = mhc.HyperConnection(8, torch.nn.Linear(8, 8), index=0)
        mhc.reduce(block(mhc.expand(torch.ones(3, 8)))).sum().backward()
        hf_mhc.muon(block).step()
        loaded = [name for name in sys.modules if name.partition(".")[0] == "transformers"]
        assert not loaded, loaded
    """
    processes.python(code, HF_MHC_BACKEND="reference")
    assert hf_mhc.nn is mhc
