import json
import warnings

import pytest
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

import hf_mhc
from hf_mhc import DiagnosticsCallback, MHCForCausalLM, TemperatureSchedule, retrofit
from hf_mhc.cli import main
from tests.support import models, training
from tests.support.models import IDS, VARIANTS, assert_near, assert_same, logits


class Watch(TrainerCallback):
    def __init__(self, look):
        self.look, self.seen = look, []

    def on_step_begin(self, *_, model, **__):
        self.seen.append(self.look(model))


@pytest.mark.parametrize("variant", ["sinkhorn", "permutations", "simplex", "history"])
def test_the_schedule_starts_exact_is_saved_and_resumes(variant, tmp_path):
    def run(checkpoint=None):
        model = retrofit(models.plain(), **VARIANTS[variant])
        watch = Watch(lambda model: (model.model.layers[1].ffn_hc.site.options.mixing_temperature, logits(model)))
        trainer = training.trainer(
            model, tmp_path, [TemperatureSchedule(3, 1), watch], save_strategy="steps", save_steps=2
        )
        hf_mhc.prepare_trainer(trainer).train(checkpoint)
        return model, *zip(*watch.seen, strict=True)

    unbroken, temperatures, outputs = run()
    assert temperatures == (3, 2.5, 2, 1.5)
    assert_near(outputs[0], logits(models.plain()))
    halfway = MHCForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert halfway.config.mixing_temperature == 2
    assert_near(logits(halfway), outputs[2], 1e-6)
    resumed, temperatures, _ = run(str(tmp_path / "checkpoint-2"))
    assert temperatures == (2, 1.5)
    assert_same(logits(resumed), logits(unbroken))


def test_the_temperature_divides_the_mixing_logits():
    warm, scaled = models.moved(mixing_temperature=2.0), models.moved()
    for name, parameter in models.connections(scaled).items():
        if name.endswith(("bias_res", "alpha_res")):
            parameter.data /= 2
    assert_same(logits(warm), logits(scaled))


def test_an_adapter_keeps_its_temperature_apart_from_its_bases(moved_folder, tmp_path):
    model = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained(moved_folder))
    training.trainer(model, tmp_path, [TemperatureSchedule(2, 0.5, steps=2)]).train()
    model.eval().save_pretrained(tmp_path / "adapter")
    loaded = MHCForCausalLM.from_pretrained(tmp_path / "adapter")
    assert loaded.config.mixing_temperature == 0.5
    assert_same(logits(loaded), logits(model))
    with loaded.disable_adapter():
        assert_near(logits(loaded), logits(models.moved()))
    with pytest.raises((OSError, ValueError), match="this is an mHC adapter"):
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_an_adapter_resumes_its_schedule(plain_folder, tmp_path):
    def run(checkpoint=None):
        model = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained(plain_folder))
        trainer = training.trainer(model, tmp_path, [TemperatureSchedule(3, 1)], save_strategy="steps", save_steps=2)
        hf_mhc.prepare_trainer(trainer).train(checkpoint)
        return logits(model)

    unbroken = run()
    assert_same(run(str(tmp_path / "checkpoint-2")), unbroken)


def test_the_best_model_comes_back_at_its_own_temperature(tmp_path):
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = training.trainer(models.moved(), tmp_path, [TemperatureSchedule(3, 1)], **best)
    trainer.train()
    assert trainer.model.config.mixing_temperature == 2.5


def test_a_schedule_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(ValueError, match="above 0"):
        TemperatureSchedule(2, 0)
    with pytest.raises(ValueError, match="'identity' has no temperature"):
        training.trainer(models.moved(manifold="identity"), tmp_path, [TemperatureSchedule()]).train()


@pytest.mark.parametrize("variant", ["sinkhorn", "history"])
def test_diagnostics_reach_tensorboard_and_change_nothing(variant, tmp_path):
    def run(with_callback):
        model = retrofit(models.plain(), checkpoint=True, **VARIANTS[variant])
        settings = {"max_steps": 6, "logging_steps": 3, "gradient_accumulation_steps": 2, "report_to": "tensorboard"}
        trainer = hf_mhc.prepare_trainer(training.trainer(model, tmp_path / str(with_callback), **settings))
        connection, seen = model.model.layers[0].attn_hc, []
        model.register_forward_pre_hook(lambda *_: seen.append(len(connection._forward_hooks)))
        if with_callback:
            trainer.add_callback(DiagnosticsCallback(trainer))
        trainer.train()
        return model, seen

    model, hooks = run(True)
    # Each step has two batches, and every third step is logged.
    assert hooks == [0, 0, 0, 0, 1, 1] * 2
    assert_same(model.state_dict(), run(False)[0].state_dict())
    events = EventAccumulator(str(next((tmp_path / "True").rglob("events.*")).parent)).Reload()
    for name in ("loss", *(f"mhc/{name}" for name in hf_mhc.inspect(model, IDS).summary)):
        assert [event.step for event in events.Scalars(f"train/{name}")] == [3, 6]
    first, second = events.Scalars("train/mhc/movement")
    assert 0 < first.value < second.value


@pytest.mark.parametrize("has_rates", [True, False])
def test_connections_that_do_not_learn_draw_one_warning(has_rates, tmp_path):
    trainer = training.trainer(retrofit(models.plain()), tmp_path, max_steps=40, logging_steps=5, learning_rate=2e-5)
    trainer.add_callback(DiagnosticsCallback(trainer))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (
            trainer if has_rates else hf_mhc.prepare_trainer(trainer, dict.fromkeys(("phi", "bias", "alpha"), 2e-5))
        ).train()
    messages = [str(each.message) for each in caught if "have not moved" in str(each.message)]
    assert len(messages) == (0 if has_rates else 1)
    assert all("connection_lr" in message for message in messages)


@pytest.mark.parametrize("bias", [-2.0, 0.0])
def test_collapsed_write_gates_draw_one_warning(bias, tmp_path):
    model = retrofit(models.plain())
    for layer in model.model.layers:
        layer.attn_hc.bias.data[4:] = bias
    trainer = training.trainer(model, tmp_path, max_steps=24, logging_steps=2)
    trainer.add_callback(DiagnosticsCallback(trainer))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    messages = [str(each.message) for each in caught if "write gates have collapsed" in str(each.message)]
    assert len(messages) == (1 if bias else 0)
    assert (trainer.state.log_history[0]["mhc/attention_post"] < 0.3) == bool(bias)


def test_recipe_keys(plain_folder, tmp_path):
    (tmp_path / "rows.txt").write_text("One row.\nAnother.\nA third.\n")
    recipe = {
        "model": {"name_or_path": str(plain_folder), "use_mhc": True, "mhc_connection": "history"},
        "data": {"train": str(tmp_path / "rows.txt")},
        "temperature_schedule": {"start": 2.0, "end": 0.5},
        "diagnostics": True,
        "training": {"output_dir": str(tmp_path / "out"), "max_steps": 2, "logging_steps": 1},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 0
    assert MHCForCausalLM.from_pretrained(tmp_path / "out").config.mixing_temperature == 0.5
    history = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert [entry["mhc/temperature"] for entry in history] == [1.25, 0.5]
