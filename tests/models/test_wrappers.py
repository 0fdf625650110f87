"""Every supported vision-language type is initialised exactly, trains, reloads and generates with an image."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import hf_mhc
from hf_mhc import MHCForCausalLM, MHCForImageTextToText, retrofit
from hf_mhc.models.families import WRAPPERS
from tests.support import models, wrappers
from tests.support.models import assert_near, assert_same

SUPPORTED = [name for name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name in WRAPPERS]
_CHIEF = "gemma3 gemma4 glm4v internvl kimi_k25 lfm2_vl llama4 llava llava_next mistral3 paligemma qwen2_5_vl qwen3_5"
CHIEF = {*_CHIEF.split(), "qwen3_vl", "smolvlm"}


@torch.no_grad()
def logits(model, inputs):
    return model(**{k: v.to(model.dtype) if v.is_floating_point() else v for k, v in inputs.items()}).logits


def generated(model, inputs, **settings):
    settings |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    unwanted = [wrappers.IMAGE_TOKEN, wrappers.IMAGE_TOKEN - 1]
    return torch.stack(model.generate(**inputs, do_sample=False, suppress_tokens=unwanted, **settings).logits)


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name in CHIEF else [pytest.mark.slow]) for name in SUPPORTED]
)
def test_a_supported_wrapper(model_type, tmp_path):
    if model_type in ("fuyu", "llama4", "paligemma", "video_llava"):
        pytest.importorskip("transformers", "5.27")  # Older versions take their images and prefixes in other forms.
    plain = wrappers.plain(model_type)
    plain.save_pretrained(tmp_path / "plain")
    inputs, model = wrappers.inputs(plain), MHCForImageTextToText.from_pretrained(tmp_path / "plain")
    assert_same({key: value for key, value in model.state_dict().items() if "_hc." not in key}, plain.state_dict())
    assert_near(logits(model, inputs), logits(plain, inputs))
    assert_near(generated(model, inputs), generated(plain, inputs))
    half = AutoModelForImageTextToText.from_pretrained(tmp_path / "plain", dtype=torch.bfloat16)
    assert_same(logits(retrofit(copy.deepcopy(half)), inputs), logits(half, inputs))

    models.move_connections(models.freeze_base(model))
    other_image = inputs | {"pixel_values": -inputs["pixel_values"]}
    assert not torch.equal(logits(model, other_image), logits(model, inputs))
    optimizer, losses = torch.optim.AdamW(hf_mhc.param_groups(model)), []
    for _ in range(4):
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss)
        losses[-1].backward()
        assert all(parameter.grad is not None for parameter in models.connections(model).values())
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]

    model.save_pretrained(tmp_path / "out")
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert_near(logits(loaded, inputs), logits(model, inputs))
    assert_near(generated(loaded, inputs), generated(loaded, inputs, use_cache=False))

    lora = peft.LoraConfig(target_modules=r".*(language|text)_model.*\.(q_proj|o_proj|dense)")
    adapted = models.move_adapter(hf_mhc.get_peft_model(loaded, lora))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_near(logits(MHCForImageTextToText.from_pretrained(tmp_path / "adapter"), inputs), logits(adapted, inputs))


@pytest.mark.parametrize("options", [{}, {"connection": "history"}, {"first_layer": 1}], ids=str)
def test_image_features_between_layers_reach_every_stream(options):
    plain = wrappers.plain("qwen3_vl")
    inputs, model = wrappers.inputs(plain), retrofit(copy.deepcopy(plain), **options)
    assert_near(logits(model, inputs), logits(plain, inputs))
    layers, seen = models.move_connections(model).model.language_model.layers, {}
    layers[1].register_forward_hook(lambda _, __, output: seen.update(left=output.clone()))
    layers[2].register_forward_pre_hook(lambda _, arguments: seen.update(entered=arguments[0]))
    logits(model, inputs)
    change, is_image = seen["entered"] - seen["left"], inputs["input_ids"] == wrappers.IMAGE_TOKEN
    assert change[is_image].abs().amax(-1).min() > 0 == change[~is_image].abs().max()
    assert_near(change, change[:, :, :1].expand_as(change))


@pytest.mark.parametrize("model_type", [name for name in SUPPORTED if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES])
def test_the_causal_class_loads_what_the_auto_class_does(model_type, tmp_path):
    whole = wrappers.plain(model_type)
    whole.save_pretrained(tmp_path / "plain")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    model, ids = MHCForCausalLM.from_pretrained(tmp_path / "plain"), models.IDS.clamp(max=200)
    assert isinstance(model, type(plain))
    assert_near(models.logits(model, ids), models.logits(plain, ids))
    models.move_connections(retrofit(whole)).save_pretrained(tmp_path / "whole")
    text = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert_near(models.logits(text, ids), models.logits(whole, ids))
    text.save_pretrained(tmp_path / "text")
    assert_near(models.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "text"), ids), models.logits(whole, ids))


@pytest.mark.parametrize(("model_type", "keeps_tower"), [("qwen3_5", False), ("gemma3", True), ("llava", True)])
def test_a_recipe_trains_on_text_and_keeps_the_processor_with_the_tower(model_type, keeps_tower, train, cli, tmp_path):
    folder = models.save(wrappers.plain(model_type), tmp_path / "plain")
    (folder / "processor_config.json").write_text("{}")
    train("smollm2-135m/connections", f"model.name_or_path={folder}", "training.max_steps=2")
    assert (tmp_path / "out/processor_config.json").is_file() == keeps_tower
    assert any("vis" in key for key in load_file(tmp_path / "out/model.safetensors")) == keeps_tower
    assert "cosine" in cli("inspect", tmp_path / "out", "--prompt", "A ferry.")
    assert cli("generate", tmp_path / "out", "A ferry.", "--max-new-tokens", 2).startswith("A ferry.")
