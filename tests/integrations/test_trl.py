import datasets
import pytest
import torch
import trl
from peft import LoraConfig

import hf_mhc
from hf_mhc import MHCForCausalLM, MHCForSequenceClassification
from tests.support import families, models
from tests.support.models import assert_near, assert_same, logits

PROMPTS = [[{"role": "user", "content": f"What follows {number}?"}] for number in range(8)]
RIGHT, WRONG = (
    [[{"role": "assistant", "content": f"It is {number + step}."}] for number in range(8)] for step in (1, 5)
)
CHATS = {"messages": [prompt + answer for prompt, answer in zip(PROMPTS, RIGHT, strict=True)]}
PAIRS = {"prompt": PROMPTS, "chosen": RIGHT, "rejected": WRONG}
JOBS = {
    "SFT on chats": ("SFT", CHATS, {}),
    "SFT, packed": ("SFT", CHATS, {"packing": True, "packing_strategy": "wrapped", "max_length": 32}),
    "SFT on completions": ("SFT", {"prompt": PROMPTS, "completion": RIGHT}, {"completion_only_loss": True}),
    "DPO": ("DPO", PAIRS, {}),
    "GRPO": ("GRPO", {"prompt": PROMPTS}, {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}),
    "Reward": ("Reward", PAIRS, {}),
}


def letter_count(completions, **_):
    return [float(sum(map(str.isalpha, completion[0]["content"]))) for completion in completions]


def trainer(job, model, folder, settings=None, **arguments):
    name, columns, own = JOBS[job]
    shared = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "use_cpu": True, "bf16": False}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(str(folder), **shared | quiet | own | (settings or {})),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=models.tokenizer(),
        **arguments | ({"reward_funcs": letter_count} if name == "GRPO" else {}),
    )


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("adapter", ["none", "peft_config", "get_peft_model"])
def test_the_connections_train_and_the_result_reloads(job, adapter, plain_folder, tmp_path):
    kind, head = (MHCForSequenceClassification, {"num_labels": 1}) if job == "Reward" else (MHCForCausalLM, {})
    model, lora = kind.from_pretrained(plain_folder, **head), LoraConfig(r=2, task_type=kind.peft_task_type)
    model = hf_mhc.get_peft_model(model, lora) if adapter == "get_peft_model" else model
    run = hf_mhc.prepare_trainer(trainer(job, model, tmp_path, peft_config=lora if adapter == "peft_config" else None))
    run.train()
    run.save_model()
    assert (
        run.model.get_submodule("model" if adapter == "none" else "model.model").layers[1].ffn_hc.phi.abs().max() > 1e-4
    )
    assert_same(logits(kind.from_pretrained(tmp_path)), logits(run.model.eval()))


@pytest.mark.parametrize("job", ["SFT on chats", "SFT, packed", "SFT on completions"])
def test_the_first_loss_is_the_plain_models(job, tmp_path):
    losses = [
        trainer(job, model, tmp_path, {"max_steps": 1}).train().training_loss
        for model in (models.plain(), hf_mhc.retrofit(models.plain()))
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("job", ["DPO", "GRPO"])
@pytest.mark.parametrize("origin", ["at the start", "moved in memory", "an mHC checkpoint"])
def test_the_reference_equals_the_starting_policy(job, origin, plain_folder, moved_folder, tmp_path):
    model = MHCForCausalLM.from_pretrained(moved_folder if origin == "an mHC checkpoint" else plain_folder)
    expected = logits(models.move_connections(model) if origin == "moved in memory" else model)
    run = hf_mhc.prepare_trainer(trainer(job, model, tmp_path, {"max_steps": 1}))
    run.train()
    assert_near(logits(run.ref_model), expected)
    if job == "DPO":
        assert run.state.log_history[0]["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-3)


def test_experts_that_a_peft_config_misses_draw_a_warning(tmp_path):
    run = trainer("SFT on chats", hf_mhc.retrofit(families.plain("mixtral")), tmp_path, peft_config=LoraConfig())
    with pytest.warns(UserWarning, match="experts"):
        hf_mhc.prepare_trainer(run)
