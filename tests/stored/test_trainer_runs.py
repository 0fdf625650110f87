"""Runs of a user's own Trainer, which a release stopped halfway and finished. They resume with their own groups."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import hf_mhc

STORED = Path(__file__).with_name("format-1") / "trainer"
ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(48).view(8, 6) * 7 % 16).tolist()]


def trainer(name):
    """The script that wrote them, in the folder of the stored runs."""
    model = hf_mhc.MHCForCausalLM.from_pretrained("base", expansion_rate=2)
    if "lora" in name:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    settings = {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "use_cpu": True}
    optimizer = hf_mhc.muon(model, 1e-2, eps=1e-4) if "muon" in name else None
    args = TrainingArguments(name, max_steps=4, save_steps=2, **settings)
    return Trainer(model, args, train_dataset=ROWS, optimizers=(optimizer, None))


def resumed(name, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    (run := trainer(name)).train(resume_from_checkpoint=True)
    return {key: value for key, value in run.model.named_parameters() if value.requires_grad}


@pytest.mark.parametrize("name", ["stock", "lora"])
def test_it_ends_where_its_release_took_it(name, monkeypatch, tmp_path):
    expected = load_file(STORED / f"{name}-finished.safetensors")
    torch.testing.assert_close(resumed(name, monkeypatch, tmp_path), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["muon", "muon-lora"])
def test_muon_goes_on_with_the_matrices_that_it_had(name, monkeypatch, tmp_path):
    """Products in bf16 round differently on each CPU."""
    expected, found = load_file(STORED / f"{name}-finished.safetensors"), resumed(name, monkeypatch, tmp_path)
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)
