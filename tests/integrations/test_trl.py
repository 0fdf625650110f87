import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import hf_mhc
from hf_mhc import MHCForCausalLM, MHCForSequenceClassification
from tests.support import families, models
from tests.support.features import trl_trainer as trainer
from tests.support.models import assert_near, assert_same, logits


@pytest.mark.parametrize("job", ["SFT on chats", "DPO", "Reward"])
@pytest.mark.parametrize("adapter", ["none", "peft_config", "get_peft_model"])
def test_the_connections_train_and_the_result_reloads(job, adapter, plain_folder, tmp_path):
    kind, head = (MHCForSequenceClassification, {"num_labels": 1}) if job == "Reward" else (MHCForCausalLM, {})
    model, lora = (
        kind.from_pretrained(plain_folder, **head),
        LoraConfig(r=2, task_type="SEQ_CLS" if head else "CAUSAL_LM"),
    )
    model = hf_mhc.get_peft_model(model, lora) if adapter == "get_peft_model" else model
    run = trainer(job, model, tmp_path, peft_config=lora if adapter == "peft_config" else None)
    run.train()
    run.save_model()
    assert (
        run.model.get_submodule("model" if adapter == "none" else "model.model").layers[1].ffn_hc.phi.abs().max() > 1e-4
    )
    assert_same(logits(kind.from_pretrained(tmp_path)), logits(run.model.eval()))


@pytest.mark.parametrize("job", ["DPO", "GRPO", "KTO", "RLOO"])
@pytest.mark.parametrize("origin", ["at the start", "moved in memory", "an mHC checkpoint"])
def test_the_reference_equals_the_starting_policy(job, origin, plain_folder, moved_folder, tmp_path):
    model = MHCForCausalLM.from_pretrained(moved_folder if origin == "an mHC checkpoint" else plain_folder)
    expected = logits(models.move_connections(model) if origin == "moved in memory" else model)
    run = trainer(job, model, tmp_path, {"max_steps": 1})
    run.train()
    assert_near(logits(run.ref_model), expected)
    if job == "DPO":
        assert run.state.log_history[0]["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-3)


def test_a_users_own_reference_stays_plain_even_if_it_is_the_policys_base(plain_folder, tmp_path):
    reference = AutoModelForCausalLM.from_pretrained(plain_folder)
    policy = models.move_connections(MHCForCausalLM.from_pretrained(plain_folder))
    run = trainer("DPO", policy, tmp_path, {"max_steps": 1}, ref_model=reference)
    hf_mhc.prepare_trainer(run, {"bias": 1e-3}).train()
    assert not models.connections(run.ref_model)


def test_a_peft_config_adapts_the_experts_that_it_would_in_the_plain_model(tmp_path):
    def adapted(model):
        run = trainer("SFT on chats", model, tmp_path, peft_config=LoraConfig(target_modules="all-linear"))
        return {
            name for name, parameter in run.model.named_parameters() if parameter.requires_grad and "_hc." not in name
        }

    expected = adapted(families.plain("mixtral"))
    assert any("experts" in name for name in expected)
    assert adapted(hf_mhc.retrofit(families.plain("mixtral"))) == expected
