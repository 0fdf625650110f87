"""Whole models on a GPU, as users run them."""

import pytest
import torch
from transformers import StaticCache, Trainer, TrainingArguments

import hf_mhc
from hf_mhc.kernels import dispatch
from tests.support import kernels, models
from tests.support.models import assert_near, assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPT = models.IDS.repeat(1, 2)


def generated(model, **settings):
    settings |= {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ids = PROMPT.to(model.device)
    return torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), **settings).logits).cpu()


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_every_kind_trains_and_generates_as_on_the_cpu(variant):
    model = models.moved(**models.VARIANTS[variant])
    with kernels.backend("reference"):
        expected = generated(model), torch.cat([each.flatten() for each in models.gradients(model, PROMPT).values()])
    gradients = models.gradients(model.cuda(), PROMPT.cuda())
    assert_near(generated(model), expected[0])
    assert_near(torch.cat([each.flatten() for each in gradients.values()]).cpu(), expected[1])


@pytest.mark.filterwarnings("error:The Triton kernels failed")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_auto_proves_the_kernels_and_takes_them(is_compiled, monkeypatch):
    monkeypatch.setattr(dispatch, "_is_proven", {})
    monkeypatch.setattr(dispatch, "_chosen", {})
    model = models.moved(sinkhorn_iters=2).cuda()
    with kernels.backend("reference"):
        expected = models.gradients(model, PROMPT.cuda())
    if is_compiled:
        model.compile(fullgraph=True)
    assert_near(*map(kernels.by_connection, (models.gradients(model, PROMPT.cuda()), expected)))
    assert list(dispatch._is_proven.values()) == [True]


def test_generation_compiled_into_cuda_graphs(monkeypatch):
    monkeypatch.setattr("hf_mhc.kernels.triton._counters", {})
    model = models.moved().cuda()
    assert_near(generated(model, cache_implementation="static"), generated(model))


@torch.no_grad()
def test_replays_of_a_decoding_step_give_the_eager_bits():
    model, tokens = models.moved().cuda(), PROMPT.cuda().split(1, dim=1)
    token, cache, graph = tokens[0].clone(), StaticCache(config=model.config, max_cache_len=32), torch.cuda.CUDAGraph()
    expected = [model(input_ids=each, past_key_values=cache).logits for each in tokens]
    with torch.cuda.graph(graph):
        logits = model(input_ids=token, past_key_values=cache).logits
    cache.reset()
    for each, wanted in zip(tokens, expected, strict=True):
        token.copy_(each)
        graph.replay()
        assert_same(logits, wanted)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_in_mixed_precision_learns_as_with_the_reference(checkpointing, tmp_path):
    def losses(backend):
        settings = {"max_steps": 12, "learning_rate": 3e-3, "logging_steps": 1, "save_strategy": "no"}
        args = TrainingArguments(tmp_path, bf16=True, gradient_checkpointing=checkpointing, **settings)
        trainer = Trainer(models.moved(), args, train_dataset=[{"input_ids": row, "labels": row} for row in PROMPT])
        with kernels.backend(backend):
            hf_mhc.prepare_trainer(trainer).train()
        return torch.tensor([row["loss"] for row in trainer.state.log_history if "loss" in row])

    found = losses("triton")
    assert found[-1] < 0.7 * found[0]
    assert_near(found, losses("reference"), 2 * torch.finfo(torch.bfloat16).eps)
