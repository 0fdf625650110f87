"""Streams that are written again in the backward pass give the same bits, and are not kept."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from hf_mhc import retrofit
from hf_mhc.kernels import ops, recompute
from tests.support import kernels, models
from tests.support.models import IDS, assert_same


def deep_model(is_checkpointed):
    return models.move_connections(retrofit(models.plain(num_hidden_layers=12), checkpoint=is_checkpointed)).train()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_only_a_blocks_entry_is_kept_and_the_gradients_are_the_same(is_checkpointed, monkeypatch):
    model, outputs = deep_model(is_checkpointed), []
    for layer in model.model.layers[:-1]:
        layer.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output.untyped_storage())))
    loss = model(IDS, labels=IDS).loss
    gc.collect()
    assert [index for index, output in enumerate(outputs) if output() is not None] == [9]
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    monkeypatch.setattr(recompute, "_BLOCK", 1)
    assert_same([first, second], [tuple(models.gradients(model).values())] * 2)


def test_a_checkpointed_layer_does_not_write_its_result_a_second_time():
    def gradients_and_later_writes(is_checkpointed):
        torch.manual_seed(0)
        plain = models.plain(num_hidden_layers=1)
        model = models.move_connections(retrofit(plain, checkpoint=is_checkpointed)).train()
        loss = model(IDS, labels=IDS).loss
        with mock.patch.object(ops, "write", wraps=ops.write) as write:
            return torch.autograd.grad(loss, list(model.parameters())), write.call_count

    (actual, writes), (expected, _) = map(gradients_and_later_writes, (True, False))
    assert writes == 0
    assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_reference_keeps_little_and_its_gradients_are_the_same(is_checkpointed, dtype, monkeypatch):
    def kept_and_gradients():
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            loss = model(IDS, labels=IDS).loss
        kept = sum(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")
        return kept, torch.autograd.grad(loss, list(model.parameters()))

    plain = models.plain(num_hidden_layers=6, hidden_size=128).to(dtype)
    model = models.move_connections(retrofit(plain, checkpoint=is_checkpointed, sinkhorn_iters=2)).train()
    with kernels.backend("reference"):
        little, actual = kept_and_gradients()
        monkeypatch.setattr(recompute, "_applies", lambda: False)
        much, expected = kept_and_gradients()
    assert_same(actual, expected)
    # Each write's streams are 4 hidden vectors. Checkpointing keeps one write's for each layer.
    streams = 4 * IDS.numel() * 128 * dtype.itemsize
    assert much - little >= (1 if is_checkpointed else 20) * streams


def test_second_derivatives_through_the_reference_are_the_same(monkeypatch):
    def penalty_gradients():
        first = torch.autograd.grad(model(IDS, labels=IDS).loss, list(model.parameters()), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), list(model.parameters()))

    model = models.moved(sinkhorn_iters=2).train()
    model.set_attn_implementation("eager")
    with kernels.backend("reference"):
        actual = penalty_gradients()
        monkeypatch.setattr(recompute, "_applies", lambda: False)
        assert_same(actual, penalty_gradients())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_weight_that_changes_before_the_backward_pass_is_noticed(backend):
    model = models.moved().train()
    with kernels.backend(backend):
        loss = model(IDS, labels=IDS).loss
    with torch.no_grad():
        model.model.layers[1].ffn_hc.phi.add_(1)
    with pytest.raises(RuntimeError, match=r"in ?place"):
        loss.backward()


def test_streams_that_a_hook_changes_in_place_are_kept_as_they_are(monkeypatch):
    model = deep_model(False)
    model.model.layers[3].register_forward_hook(lambda _, __, output: output.add_(1))
    actual = models.gradients(model)
    monkeypatch.setattr(recompute, "_BLOCK", 1)
    assert_same(actual, models.gradients(model))
