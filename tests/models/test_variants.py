"""Properties that every kind of connection must have."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import hf_mhc
from hf_mhc import MHCForCausalLM, retrofit
from tests.models.test_families import generated
from tests.support import kernels, models, training
from tests.support.models import IDS, VARIANTS, assert_near, assert_same, logits

pytestmark = pytest.mark.parametrize("variant", VARIANTS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_is_exact(variant, dtype, plain_folder):
    expected = logits(AutoModelForCausalLM.from_pretrained(plain_folder, dtype=dtype))
    model = MHCForCausalLM.from_pretrained(plain_folder, dtype=dtype, **VARIANTS[variant])
    tolerance = 0.05 if variant == "softmax" else 1e-4 if dtype == torch.float32 else 0
    assert_near(logits(model), expected, tolerance)
    assert_near(model.train()(IDS).logits, expected, tolerance)
    assert hf_mhc.inspect(model, IDS).summary["movement"] < 1e-6


def test_it_learns_on_a_frozen_base_keeps_its_constraint_and_reloads(variant, tmp_path):
    model = models.freeze_base(retrofit(models.plain(), **VARIANTS[variant]))
    trainer = hf_mhc.prepare_trainer(training.trainer(model, tmp_path, max_steps=60))
    loss, before = trainer.evaluate()["eval_loss"], hf_mhc.inspect(model, IDS)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < loss - (1e-3 if variant == "softmax" else 0.02)

    after, manifold = hf_mhc.inspect(model, IDS), model.config.manifold
    start, h_res = (torch.tensor([each["h_res"] for each in report.sublayers]) for report in (before, after))
    moved = (h_res - start).abs().max()
    assert moved == 0 if manifold == "identity" else moved > (1e-3 if variant == "softmax" else 0.02)
    if manifold != "unconstrained":
        assert h_res.min() >= 0 and after.summary["row_error"] < 1e-5
    if manifold in ("sinkhorn", "permutations"):
        assert after.summary["column_error"] < (3e-2 if manifold == "sinkhorn" else 1e-5)
    if manifold in ("simplex", "softmax"):
        assert h_res.diagonal(dim1=1, dim2=2).min() >= model.config.identity_floor - 1e-6

    model.save_pretrained(tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded.config.mhc_options == model.config.mhc_options
    assert_same(logits(loaded), logits(model.eval()))
    assert_near(generated(loaded), generated(loaded, use_cache=False))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_kernels_give_the_references_gradients(variant, reentrant):
    model = models.freeze_base(models.moved(**VARIANTS[variant])).train()
    with kernels.backend("reference"):
        expected = models.gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    actual = models.gradients(model)
    assert actual.keys() == models.connections(model).keys()
    assert_near(*(torch.cat([each.flatten() for each in found.values()]) for found in (actual, expected)))


def test_an_adapter_holds_every_connection(variant, plain_folder, tmp_path):
    model = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained(plain_folder, **VARIANTS[variant]), LoraConfig(r=2))
    start = logits(model)
    models.move_adapter(model).eval().save_pretrained(tmp_path)
    trained = [name for name, parameter in models.connections(model).items() if parameter.requires_grad]
    assert 2 * len(trained) == len(models.connections(model))
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path)), logits(model))
    with model.disable_adapter():
        assert_same(logits(model), start)


def test_it_runs_with_disk_offload(variant, tmp_path):
    model = models.moved(**VARIANTS[variant])
    model.save_pretrained(tmp_path / "out")
    placement = {"device_map": "auto", "max_memory": {"cpu": "100KB"}, "offload_folder": tmp_path / "offload"}
    loaded = MHCForCausalLM.from_pretrained(tmp_path / "out", **placement)
    assert "disk" in loaded.hf_device_map.values()
    assert_near(logits(loaded), logits(model))
    assert hf_mhc.inspect(loaded, IDS).summary == pytest.approx(hf_mhc.inspect(model, IDS).summary, rel=1e-3, abs=1e-5)


def test_it_copies_pickles_and_compiles(variant):
    model = models.moved(**VARIANTS[variant])
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(logits(duplicate), logits(model))
    torch.compiler.reset()
    assert_near(torch.compile(model, fullgraph=True, backend="eager")(input_ids=IDS).logits, logits(model))
