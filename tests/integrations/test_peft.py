import json
import warnings

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_mhc
from hf_mhc import MHCForCausalLM, retrofit
from tests.support import families, hub, models, processes, training
from tests.support.models import assert_near, assert_same, logits

CONFIGS = {
    "lora": LoraConfig(r=2, target_modules="all-linear"),
    "dora": LoraConfig(r=2, use_dora=True),
    "connections": None,
}


def adapted(folder, config=CONFIGS["lora"], **options):
    return models.move_adapter(hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained(folder, **options), config)).eval()


def trained(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("base", ["plain_folder", "moved_folder"])
def test_an_adapter_saves_reloads_disables_and_merges(kind, base, request, tmp_path):
    base = request.getfixturevalue(base)
    model = adapted(base, CONFIGS[kind], **({"expansion_rate": 3} if base.name == "plain" else {}))
    assert any("_hc." in name for name in trained(model))
    assert any("lora_" in name for name in trained(model)) == (kind != "connections")
    expected = logits(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.save_pretrained(tmp_path / "adapter")
        loaded = MHCForCausalLM.from_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter/config.json").exists()
    assert len(load_file(tmp_path / "adapter/adapter_model.safetensors")) == len(trained(model))
    assert_same(logits(loaded), expected)
    assert trained(MHCForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)) == trained(model)

    with loaded.disable_adapter():
        assert_near(logits(loaded), logits(AutoModelForCausalLM.from_pretrained(base)))
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoPeftModelForCausalLM])
def test_auto_classes_are_exact_on_an_mhc_base_and_fail_on_a_plain_one(auto, plain_folder, moved_folder, tmp_path):
    model = adapted(moved_folder)
    model.save_pretrained(tmp_path / "on-mhc")
    assert_same(logits(auto.from_pretrained(tmp_path / "on-mhc")), logits(model))

    adapted(plain_folder).save_pretrained(tmp_path / "ours")
    stock = LoraConfig(modules_to_save=["attn_hc", "ffn_hc"], task_type="CAUSAL_LM")
    peft.get_peft_model(MHCForCausalLM.from_pretrained(plain_folder), stock).save_pretrained(tmp_path / "stock")
    for name in ("ours", "stock"):
        with pytest.raises((OSError, ValueError), match="this is an mHC adapter"):
            auto.from_pretrained(tmp_path / name)


def test_two_adapters_on_one_base(plain_folder, tmp_path):
    model = adapted(plain_folder)
    first = logits(model)
    model.add_adapter("second", LoraConfig(r=4))
    model.set_adapter("second")
    second = logits(models.move_adapter(model, seed=5).eval())
    model.save_pretrained(tmp_path)
    assert any("_hc." in key for key in load_file(tmp_path / "second/adapter_model.safetensors"))
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path, subfolder="second")), second)

    loaded = MHCForCausalLM.from_pretrained(tmp_path)
    loaded.load_adapter(tmp_path / "second", "second")
    for name, expected in (("second", second), ("default", first)):
        loaded.set_adapter(name)
        assert_same(logits(loaded), expected)
    with pytest.raises(ValueError, match="set_adapter"):
        loaded(input_ids=models.IDS, adapter_names=["default", "second"])


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        *((name, None) for name in ("llama", "gpt2", "gpt_neox")),
        *((name, "all-linear") for name in ("llama", "gpt2", "mixtral", "qwen3_moe")),
        ("mixtral", ["q_proj", "w1", "w3"]),
    ],
)
def test_the_targets_are_those_of_the_plain_model(model_type, targets, tmp_path):
    families.plain(model_type).save_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, target_modules=targets)
    model = adapted(tmp_path / "base", config)
    plain = peft.get_peft_model(families.plain(model_type), config)
    assert {name for name in trained(model) if "_hc." not in name} == trained(plain)
    model.save_pretrained(tmp_path / "adapter")
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))


def test_an_adapter_trained_without_mhc_can_be_retrofitted(plain_folder, tmp_path):
    model = models.move_adapter(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(plain_folder), LoraConfig()))
    model.eval().save_pretrained(tmp_path)
    loaded = MHCForCausalLM.from_pretrained(tmp_path, is_trainable=True)
    assert any("_hc." in name for name in trained(loaded))
    assert_near(logits(loaded.eval()), logits(model))


def test_the_dtype_and_a_resized_vocabulary_come_back(plain_folder, tmp_path):
    base = MHCForCausalLM.from_pretrained(plain_folder, dtype="bfloat16")
    base.resize_token_embeddings(300)
    model = models.move_adapter(hf_mhc.get_peft_model(base, LoraConfig())).eval()
    with pytest.warns(UserWarning, match="resized"):
        model.save_pretrained(tmp_path)
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_a_damaged_or_contradicted_adapter_is_refused(plain_folder, tmp_path):
    adapted(plain_folder).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="saved with sinkhorn_iters=20"):
        MHCForCausalLM.from_pretrained(tmp_path, sinkhorn_iters=3)
    with pytest.raises(ValueError, match="saved with sinkhorn_iters=20"):
        adapted(plain_folder, sinkhorn_iters=3).load_adapter(tmp_path, "other")

    weights, sidecar = tmp_path / "adapter_model.safetensors", tmp_path / "mhc_config.json"
    save_file({key: value.clone() for key, value in load_file(weights).items() if "1.ffn_hc.bias" not in key}, weights)
    with pytest.raises(ValueError, match=r"lacks .*1\.ffn_hc\.bias"):
        MHCForCausalLM.from_pretrained(tmp_path)
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        MHCForCausalLM.from_pretrained(tmp_path)
    sidecar.unlink()
    with pytest.raises(ValueError, match=r"no mhc_config\.json"):
        MHCForCausalLM.from_pretrained(tmp_path)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="no mHC"):
        hf_mhc.get_peft_model(models.plain())
    with pytest.raises(ValueError, match="cannot hold the connections"):
        hf_mhc.get_peft_model(models.moved(), peft.PromptTuningConfig(num_virtual_tokens=2))
    with pytest.raises(ValueError, match="add_adapter"):
        hf_mhc.get_peft_model(hf_mhc.get_peft_model(models.moved()))


def native(model, config):
    model.add_adapter(config)
    return model


METHODS = {
    "LoRA": lambda model: peft.get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")),
    "IA3": lambda model: peft.get_peft_model(model, peft.IA3Config(task_type="CAUSAL_LM")),
    "prompt tuning": lambda model: peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "after freezing all": lambda model: peft.get_peft_model(model.requires_grad_(False), LoraConfig()),
    "add_adapter": lambda model: native(model, LoraConfig()),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("base", ["plain", "untrained", "trained"])
def test_connections_join_any_adapter_unless_they_have_been_trained(method, base, plain_folder, moved_folder, tmp_path):
    retrofit(models.plain()).save_pretrained(tmp_path / "untrained")
    folder = {"plain": plain_folder, "trained": moved_folder}.get(base, tmp_path / "untrained")
    model = METHODS[method](MHCForCausalLM.from_pretrained(folder))
    before = {name: p.clone() for name, p in models.connections(model).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(connections|its base)")
        training.trainer(model, tmp_path, max_steps=2, learning_rate=2e-5).train()
        model.eval().save_pretrained(tmp_path / "adapter")
    moves = [(p - before[name]).abs().max() for name, p in models.connections(model).items()]
    assert max(moves) == 0 if base == "trained" else max(moves) > 1e-3
    assert_near(logits(MHCForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))


def test_connections_join_a_mixed_model_and_an_adapter_of_the_users_own_module_and_the_config_is_left_alone():
    config = LoraConfig(target_modules=["q_proj"])
    for model, mixed in ((retrofit(models.plain()), True), (torch.nn.Sequential(retrofit(models.plain())), False)):
        assert any("_hc." in name for name in trained(peft.get_peft_model(model, config, mixed=mixed)))
    assert config.modules_to_save is None


def test_connections_that_the_user_froze_stay_frozen():
    model = retrofit(models.plain())
    for parameter in models.connections(model).values():
        parameter.requires_grad_(False)
    assert not any("_hc." in name for name in trained(peft.get_peft_model(model, LoraConfig())))


@pytest.mark.parametrize("kind", ["lora", "connections", "whole mixtral"])
def test_resuming_equals_an_unbroken_run(kind, tmp_path):
    families.plain("mixtral").save_pretrained(tmp_path / "base")

    def run(checkpoint=None):
        model = MHCForCausalLM.from_pretrained(tmp_path / "base")
        model = hf_mhc.get_peft_model(model, CONFIGS[kind]) if kind in CONFIGS else model
        hf_mhc.prepare_trainer(training.trainer(model, tmp_path, save_strategy="steps", save_steps=2)).train(checkpoint)
        return model.eval()

    unbroken = run()
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "checkpoint-4")), logits(unbroken))
    torch.manual_seed(9)
    assert_same(run(str(tmp_path / "checkpoint-2")).state_dict(), unbroken.state_dict())


def test_an_adapter_pushes_and_loads_by_name(plain_folder, tmp_path):
    with hub.serve() as server:
        server.repos["maker/base"] = {path.name: path.read_bytes() for path in plain_folder.iterdir()}
        code = """
            import hf_mhc, peft
            from hf_mhc.cli import main
            from tests.support import models, training

            model = hf_mhc.MHCForCausalLM.from_pretrained("maker/base", expansion_rate=2)
            model = hf_mhc.get_peft_model(model, peft.LoraConfig())
            trainer = training.trainer(model, "run", push_to_hub=True, hub_model_id="tester/trainer")
            hf_mhc.prepare_trainer(trainer).train()
            trainer.push_to_hub()
            model.eval().push_to_hub("tester/direct")
            model.save_pretrained("saved")
            assert main(["push", "saved", "tester/command"]) == 0
            for name in ("trainer", "direct", "command"):
                loaded = hf_mhc.MHCForCausalLM.from_pretrained(f"tester/{name}")
                models.assert_same(models.logits(loaded), models.logits(model))
        """
        processes.python(code, cwd=tmp_path, **server.client_environment(tmp_path / "home"))
    for name in ("trainer", "direct", "command"):
        card = ModelCard(server.repos[f"tester/{name}"]["README.md"].decode())
        assert card.data.base_model == "maker/base"
        assert f"MHCForCausalLM.from_pretrained('tester/{name}')" in card.text


@pytest.mark.parametrize("held", [None, ["attn_hc"]])
def test_connections_that_changed_outside_the_adapter_are_saved_with_it(held, moved_folder, tmp_path):
    model = peft.get_peft_model(MHCForCausalLM.from_pretrained(moved_folder), LoraConfig(modules_to_save=held))
    models.move_adapter(model).eval().save_pretrained(tmp_path / "first")
    other = adapted(moved_folder)
    other.load_adapter(tmp_path / "first", "second")
    other.set_adapter("second")
    assert_same(logits(other.eval()), logits(model))

    models.move_connections(model, seed=7).save_pretrained(tmp_path / "changed")
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "changed")), logits(model))
    with pytest.raises(ValueError, match="a model of its own"):
        other.load_adapter(tmp_path / "changed", "third")


def test_a_model_saved_over_an_adapter_loads_and_an_adapter_is_not_saved_over_a_model(plain_folder, tmp_path):
    adapted(plain_folder).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="held an adapter"):
        models.moved().save_pretrained(tmp_path)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(models.moved()))
    with pytest.raises(ValueError, match="a folder of its own"):
        adapted(tmp_path).save_pretrained(tmp_path)
