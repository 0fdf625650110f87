import copy
import warnings

import peft
import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer

import hf_mhc
from hf_mhc import retrofit
from hf_mhc.app.data.sequences import collate
from tests.support import models, processes, training
from tests.support.models import FAMILIES, IDS, assert_near, assert_same, gradients


def settings_of(optimizer, model):
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    return {name: groups[id(p)] for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("prepare", [lambda trainer: trainer, hf_mhc.prepare_trainer])
def test_biases_and_gates_get_no_weight_decay(prepare, tmp_path):
    model = models.moved()
    optimizer = prepare(training.trainer(model, tmp_path, weight_decay=0.1)).create_optimizer()
    for name, group in settings_of(optimizer, model).items():
        assert group["weight_decay"] == (0.1 if model.get_parameter(name).ndim == 2 else 0), name


def test_rates_can_be_chosen(tmp_path):
    model = models.moved()
    trainer = hf_mhc.prepare_trainer(training.trainer(model, tmp_path, learning_rate=2e-5), {"bias": 0.5})
    rates = {name: group["lr"] for name, group in settings_of(trainer.create_optimizer(), model).items()}
    assert (rates["lm_head.weight"], rates["model.layers.0.attn_hc.bias_res"]) == (2e-5, 0.5)
    with pytest.raises(ValueError, match="Did you mean 'bias'"):
        hf_mhc.param_groups(model, connection_lr={"biases": 0.5})


def rates_of(optimizer, model):
    return {name: group["lr"] for name, group in settings_of(optimizer, model).items()}


def test_connections_learn_whatever_the_trainers_rate_and_a_users_optimizer_is_left_alone(tmp_path):
    model, slow = (models.freeze_base(retrofit(models.plain())) for _ in range(2))
    batch, start = collate(list(training.rows())), {name: p.clone() for name, p in model.named_parameters()}
    before, own = model(**batch).loss, training.trainer(slow, tmp_path, max_steps=30)
    own.optimizer = torch.optim.AdamW(models.connections(slow).values(), 2e-5)
    with pytest.warns(UserWarning, match="hardly move"):
        own.train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*mHC")
        training.trainer(model, tmp_path, learning_rate=2e-5, max_steps=30).train()
    assert before - model(**batch).loss > 100 * (before - slow(**batch).loss) > 0
    changed = {name for name, p in model.named_parameters() if not torch.equal(p, start[name])}
    assert changed <= models.connections(model).keys()
    assert {name for name in start if name.startswith("model.layers.1.") and "_hc." in name} <= changed


def test_the_connections_inside_the_users_own_module_get_their_rates(tmp_path):
    model = torch.nn.Sequential(models.moved())
    rates = rates_of(training.trainer(model, tmp_path, learning_rate=2e-5).create_optimizer(), model)
    assert (rates["0.lm_head.weight"], rates["0.model.layers.0.attn_hc.bias"]) == (2e-5, 3e-3)


def test_chosen_rates_are_not_lost_in_silence_to_an_optimizer_that_a_subclass_builds(tmp_path):
    class WithOwnOptimizer(Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
            return self.optimizer

    model, args = models.moved(), training.trainer(models.plain(), tmp_path).args
    assert set(rates_of(WithOwnOptimizer(model, args).create_optimizer(), model).values()) == {1e-3}
    trainer = WithOwnOptimizer(model, args, collate, training.rows())
    with pytest.raises(ValueError, match=r"WithOwnOptimizer did not leave .*param_groups"):
        hf_mhc.prepare_trainer(trainer, {"bias": 0.5}).train()


def test_a_model_from_model_init_gets_the_chosen_rates_and_resumes(moved_folder, tmp_path):
    def build():
        return peft.get_peft_model(hf_mhc.MHCForCausalLM.from_pretrained(moved_folder), peft.LoraConfig(r=2))

    def run(checkpoint=None):
        args = training.trainer(models.plain(), tmp_path, save_strategy="steps", save_steps=2).args
        trainer = Trainer(None, args, collate, training.rows(), model_init=build)
        hf_mhc.prepare_trainer(trainer, {"bias": 0.02}).train(checkpoint)
        assert 0.02 in trainer.lr_scheduler.base_lrs
        return trainer.model.state_dict()

    unbroken = run()
    assert_same(run(str(tmp_path / "checkpoint-2")), unbroken)


class Scorer(torch.nn.Module):
    """A module of a user's own, which only contains an mHC model, and may show that model's attributes."""

    def __init__(self, inner, shown):
        super().__init__()
        self.inner, self.head = inner, torch.nn.Linear(models.VOCABULARY, 1)
        for name in shown:
            setattr(self, name, getattr(inner, name))

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": self.head(self.inner(input_ids=input_ids).logits).square().mean()}


@pytest.mark.parametrize(
    ("has_lora", "shown"), [(False, []), (False, ["config"]), (True, []), (True, ["config", "peft_config"])], ids=str
)
def test_a_users_own_module_trains_with_the_callbacks_and_resumes(has_lora, shown, tmp_path):
    def run(checkpoint=None):
        inner = peft.get_peft_model(models.moved(), peft.LoraConfig(r=2)) if has_lora else models.moved()
        trainer = training.trainer(Scorer(inner, shown), tmp_path, save_strategy="steps", save_steps=2)
        trainer.add_callback(hf_mhc.TemperatureSchedule())
        trainer.add_callback(hf_mhc.DiagnosticsCallback(trainer))
        start = copy.deepcopy(hf_mhc.prepare_trainer(trainer).model.state_dict())
        trainer.train(checkpoint)
        end = trainer.model.state_dict()
        assert max((end[key] - start[key]).abs().max() for key in end if "_hc." in key) > 3e-3
        assert "mhc/movement" in trainer.state.log_history[-1]
        return end

    unbroken = run()
    assert_same(run(str(tmp_path / "checkpoint-2")), unbroken)


def test_a_plain_accelerate_loop():
    model = models.freeze_base(retrofit(models.plain()))
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(hf_mhc.param_groups(model), lr=2e-5))
    losses = []
    for _ in range(20):
        losses.append(model(IDS, labels=IDS).loss)
        accelerator.backward(losses[-1])
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_of_four_equals_two_of_two(family, tmp_path):
    results = []
    for size, steps in ((4, 1), (2, 2)):
        model = models.moved(family)
        arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps, "max_grad_norm": 0}
        loss = training.trainer(model, tmp_path, optim="sgd", learning_rate=0.1, **arguments).train().training_loss
        results.append(model.state_dict() | {"loss": torch.tensor(loss)})
    assert_near(*results)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", ["option", "reentrant", "non-reentrant"])
def test_checkpointing_recomputes_and_gives_the_same_gradients(frozen, mode):
    ordinary, checkpointed = models.moved().train(), models.moved(checkpoint=mode == "option").train()
    if mode != "option":
        checkpointed.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    if frozen:
        models.freeze_base(ordinary), models.freeze_base(checkpointed)
    calls = []
    checkpointed.model.layers[1].attn_hc.register_forward_hook(lambda *_: calls.append(1))
    actual = gradients(checkpointed)
    assert len(calls) == 2
    assert models.connections(ordinary).keys() <= actual.keys()
    assert_same(actual, gradients(ordinary))


def test_evaluation_and_prediction(tmp_path):
    result = training.trainer(models.moved(), tmp_path).predict(training.rows(4))
    assert result.predictions.shape == (4, 19, models.VOCABULARY)
    assert result.metrics["test_loss"] == pytest.approx(models.moved()(**collate(list(training.rows(4)))).loss.item())


def test_resuming_in_a_new_process_equals_an_unbroken_run(tmp_path):
    model = models.moved()
    training.trainer(model, tmp_path, save_strategy="steps", save_steps=2).train()
    processes.python(
        """
        import sys, hf_mhc
        from tests.support import models, training

        model = hf_mhc.retrofit(models.plain())
        training.trainer(model, sys.argv[1]).train(sys.argv[1] + "/checkpoint-2")
        model.save_pretrained(sys.argv[1] + "/resumed")
        """,
        tmp_path,
    )
    resumed = hf_mhc.MHCForCausalLM.from_pretrained(tmp_path / "resumed")
    assert_same(resumed.state_dict(), model.state_dict())
    assert_same(models.logits(resumed), models.logits(model.eval()))
