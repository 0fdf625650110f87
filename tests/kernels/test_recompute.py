"""Streams that are written again in the backward pass give the same bits, and are not kept."""

import gc
import weakref

import pytest
import torch

from hf_mhc import retrofit
from hf_mhc.kernels import recompute
from tests.support import models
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


def test_streams_that_a_hook_changes_in_place_are_kept_as_they_are(monkeypatch):
    model = deep_model(False)
    model.model.layers[3].register_forward_hook(lambda _, __, output: output.add_(1))
    actual = models.gradients(model)
    monkeypatch.setattr(recompute, "_BLOCK", 1)
    assert_same(actual, models.gradients(model))
