"""After an edit of its layers, vocabulary or config.json, a model computes and saves what it should, or refuses."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import hf_mhc
from tests.support import models, wrappers
from tests.support.models import IDS, assert_near, assert_same, logits

BOUNDARIES = pytest.mark.parametrize("boundary", ["tables", "learned"])


def grouped(boundary):
    """Return a model with grouped connections. Its streams do not mix, so a layer that writes zeros changes nothing."""
    return models.moved(connection="grouped", boundary=boundary)


def silence(layer):
    """Make both sublayers of a layer return zeros."""
    layer.self_attn.o_proj.weight.data.zero_()
    layer.mlp.down_proj.weight.data.zero_()


def reloaded(model, folder):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def uncached_logits(model, ids=IDS):
    return model(ids, use_cache=False).logits


@BOUNDARIES
@pytest.mark.parametrize(("silent", "order"), [(0, [1, 2]), (2, [0, 1]), (0, [1, 0, 2]), (2, [2, 0, 1])])
def test_the_trained_boundaries_go_to_the_new_first_and_last_layers(boundary, silent, order, tmp_path):
    model = grouped(boundary)
    silence(model.model.layers[silent])
    expected, ends = (
        uncached_logits(model),
        {p for name, p in model.named_parameters() if "entry_hc" in name or "exit_hc" in name},
    )
    model.model.layers = nn.ModuleList(model.model.layers[index] for index in order)
    model.config.num_hidden_layers = len(order)
    assert ends <= set(model.parameters())
    assert_near(uncached_logits(model), expected)
    assert_near(uncached_logits(reloaded(model, tmp_path)), expected)


def test_early_exit_uses_the_learned_exit_and_leaves_the_keys_as_they_were():
    model = grouped("learned")
    silence(model.model.layers[2])
    expected, keys = uncached_logits(model), list(model.state_dict())
    model.config.num_hidden_layers = 2
    assert_near(uncached_logits(model), expected)
    model.config.num_hidden_layers = 3
    assert list(model.state_dict()) == keys


class PassThrough(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class SkippingWrapper(PassThrough):
    def forward(self, hidden, *args, **kwargs):
        return hidden


@BOUNDARIES
@pytest.mark.parametrize("places", [[0], [1], [2], [0, 1, 2]])
def test_a_wrapper_that_passes_the_call_on_changes_nothing(boundary, places):
    model = grouped(boundary)
    expected = logits(model)
    for place in places:
        model.model.layers[place] = PassThrough(model.model.layers[place])
    assert_same(logits(model), expected)


@pytest.mark.parametrize(("place", "message"), [(0, "first layer"), (2, "last layer")])
def test_a_wrapper_that_skips_the_layer_with_a_boundary_is_refused(place, message):
    model = grouped("learned")
    model.model.layers[place] = SkippingWrapper(model.model.layers[place])
    with pytest.raises(ValueError, match=message):
        uncached_logits(model)


def as_plain_tuples(value):
    return tuple(map(as_plain_tuples, value)) if isinstance(value, tuple) else value


@pytest.mark.parametrize("family", ["llama", "cohere"])
@pytest.mark.parametrize("variant", ["sinkhorn", "tables", "history"])
def test_hooks_may_rebuild_every_tuple_as_offloading_libraries_do(family, variant):
    model = models.moved(family, **models.VARIANTS[variant])
    expected = logits(model)
    for module in model.modules():
        module.register_forward_pre_hook(lambda _, args: as_plain_tuples(args))
        module.register_forward_hook(lambda _, args, output: as_plain_tuples(output))
    assert_same(logits(model), expected)


def embeddings_of(model, rows):
    return nn.Embedding.from_pretrained(model.get_input_embeddings().weight.data[rows])


def test_tables_follow_embeddings_that_keep_their_tokens_and_refuse_others(tmp_path):
    model, ids = grouped("tables"), IDS % 100
    expected = logits(model, ids)
    with pytest.raises(ValueError, match=r"tables .* cannot tell which tokens"):
        model.set_input_embeddings(embeddings_of(model, torch.randperm(models.VOCABULARY)))
    model.set_input_embeddings(embeddings_of(model, torch.arange(100)))
    assert_same(logits(model, ids), expected)
    assert len(model.model.layers[0].entry_hc.table) == 100
    with pytest.raises(ValueError, match="tables have 100 rows"):
        model.save_pretrained(tmp_path)


def test_untrained_tables_take_any_embeddings():
    model = hf_mhc.retrofit(models.plain(), boundary="tables")
    model.set_input_embeddings(embeddings_of(model, torch.arange(100).flip(0)))
    assert_near(logits(model, 99 - IDS % 100), logits(models.plain(), IDS % 100))


def test_tables_count_as_embeddings():
    counts = [grouped(boundary).num_parameters(exclude_embeddings=True) for boundary in ("tables", "mean")]
    assert counts[0] == counts[1] == grouped("tables").num_parameters() - 3 * 32 * models.VOCABULARY


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", ["llama", "gpt2", "llava"])
def test_tables_generate_from_embeddings_that_come_with_their_ids(family, beams):
    plain = wrappers.plain(family) if family == "llava" else models.plain(family)
    model, ids = models.move_connections(hf_mhc.retrofit(plain, boundary="tables")), IDS % 200
    given = {"input_ids": ids, "max_new_tokens": 3, "do_sample": False, "num_beams": beams}
    assert_same(model.generate(**given, inputs_embeds=model.get_input_embeddings()(ids)), model.generate(**given))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("added", [{"rope_scaling": YARN}, {"rope_parameters": YARN}, {"rms_norm_eps": 0.1}], ids=str)
def test_a_setting_that_is_added_to_config_json_acts_as_in_a_plain_model(added, tmp_path):
    found = []
    for name, model in (("plain", models.plain("qwen3")), ("mhc", hf_mhc.retrofit(models.plain("qwen3")))):
        model.save_pretrained(tmp_path / name)
        path = tmp_path / name / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | added))
        found.append(logits(AutoModelForCausalLM.from_pretrained(tmp_path / name)))
    assert not torch.allclose(found[0], logits(models.plain("qwen3")), atol=0.01)
    assert_near(found[1], found[0])


def test_a_familys_class_refuses_the_checkpoint_even_with_its_config(moved_folder):
    config = transformers.AutoConfig.from_pretrained(moved_folder)
    with pytest.raises(ValueError, match="this is an mHC checkpoint"):
        transformers.LlamaForCausalLM.from_pretrained(moved_folder, config=config)


def test_a_retrofit_leaves_another_model_of_the_same_config_plain(tmp_path):
    config = models.config()
    teacher, student = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    hf_mhc.retrofit(student).save_pretrained(tmp_path / "student")
    assert not models.connections(reloaded(teacher, tmp_path / "teacher"))
    assert not models.connections(AutoModelForCausalLM.from_config(student.config.base_config))
    assert models.connections(AutoModelForCausalLM.from_config(copy.deepcopy(student.config)))
