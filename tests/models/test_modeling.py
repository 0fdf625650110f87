"""An mHC language model computes what its base does at initialisation, and behaves as a Transformers model does."""

import copy
import functools
import pickle
from collections import Counter

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM, PreTrainedModel, pipeline

from hf_mhc import MHCConfig, MHCForCausalLM, MHCModel, retrofit
from tests.support import models
from tests.support.models import FAMILIES, IDS, assert_near, assert_same, logits


def mixing_matrices(model):
    """Run the model, and return the H_res of each connection."""
    found = []
    for name, module in model.named_modules():
        if name.endswith("_hc"):
            module.register_forward_hook(lambda module, inputs, output: found.append(output[1].mix.mT))
    logits(model)
    return found


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n", [1, 2, 3, 4, 8])
def test_start_is_exact(family, n):
    assert_near(logits(retrofit(models.plain(family), expansion_rate=n)), logits(models.plain(family)))
    half = functools.partial(models.plain(family).to, torch.bfloat16)
    expected = logits(half())
    assert_same(logits(retrofit(half(), expansion_rate=n)), expected)


def test_moved_connections_change_the_model():
    assert (logits(models.moved()) - logits(models.plain())).abs().max() > 0.5


@pytest.mark.parametrize(
    "options", [{}, {"expansion_rate": 1}, {"connection": "grouped", "boundary": "tables"}], ids=str
)
def test_a_model_from_a_config_equals_a_plain_model_from_the_same_seed(options):
    torch.manual_seed(5)
    plain = LlamaForCausalLM(models.config())
    torch.manual_seed(5)
    model = MHCForCausalLM(MHCConfig(text_config=models.config(), **options))
    assert isinstance(model, PreTrainedModel) and isinstance(model.model, MHCModel)
    assert_near(logits(model), logits(plain))


def test_retrofit_copies_no_weights_and_leaves_other_models_alone():
    teacher, student = models.plain(), models.plain()
    expected, addresses = logits(teacher), {name: p.data_ptr() for name, p in student.named_parameters()}
    model = models.move_connections(retrofit(student))
    assert addresses.items() <= {name: p.data_ptr() for name, p in model.named_parameters()}.items()
    assert_same(logits(teacher), expected)
    assert not models.connections(models.plain())


def test_a_second_retrofit_is_refused():
    with pytest.raises(ValueError, match="already has mHC"):
        retrofit(models.moved())


def test_an_unsupported_family_is_refused_by_name():
    with pytest.raises(ValueError, match="'doge'"):
        retrofit(models.plain("doge"))
    with pytest.raises(ValueError, match="'doge'"):
        MHCForCausalLM(MHCConfig(models.config("doge")))


@pytest.mark.parametrize("n", [1, 8])
def test_each_sublayer_runs_once_on_one_stream(n):
    model, calls = models.moved(expansion_rate=n), Counter()
    for name, module in model.named_modules():
        if name.endswith(("self_attn.q_proj", "mlp")):
            module.register_forward_pre_hook(lambda _, inputs, name=name: calls.update([(name, inputs[0].shape)]))
    logits(model)
    assert list(calls.values()) == [1] * 6
    assert {shape for _, shape in calls} == {(*IDS.shape, 32)}


@pytest.mark.parametrize(("iters", "tolerance"), [(20, 3e-2), (200, 1e-5)])
def test_the_product_over_depth_stays_doubly_stochastic(iters, tolerance):
    model = models.move_connections(retrofit(models.plain(num_hidden_layers=12), sinkhorn_iters=iters))
    product = functools.reduce(lambda earlier, later: later @ earlier, mixing_matrices(model))
    assert (product >= 0).all()
    assert (product.sum(-1) - 1).abs().max() < 1e-5
    assert (product.sum(-2) - 1).abs().max() < tolerance
    assert (torch.linalg.matrix_norm(product, 2) - 1).abs().max() < tolerance


def test_a_single_stream_is_not_mixed():
    assert_same(torch.stack(mixing_matrices(models.moved(expansion_rate=1))), torch.ones(6, *IDS.shape, 1, 1))


def test_gating_init_sets_the_gates():
    gates = [p for name, p in models.connections(retrofit(models.plain(), gating_init=0.25)).items() if "alpha" in name]
    assert_same(torch.cat(gates).detach(), torch.full((18,), 0.25))


def test_hidden_states_are_the_bases_and_streams_come_on_request():
    expected = models.plain()(IDS, output_hidden_states=True).hidden_states
    model = retrofit(models.plain())
    assert_near(torch.stack(model(IDS, output_hidden_states=True).hidden_states), torch.stack(expected))
    assert [state.ndim for state in model(IDS, output_streams=True).hidden_states] == [3, 4, 4, 3]


def test_attentions_and_tuples_are_the_bases():
    plain, model = models.plain(), retrofit(models.plain())
    for each in (plain, model):
        each.set_attn_implementation("eager")
    actual, expected = (torch.stack(each(IDS, output_attentions=True).attentions) for each in (model, plain))
    assert_near(actual, expected)
    assert isinstance(model.model(IDS, return_dict=False), tuple)


def test_connections_stay_in_fp32():
    expected = models.connections(models.moved())
    for model in (models.moved().to(torch.bfloat16), models.moved().half()):
        assert_same(models.connections(model), expected)
        assert logits(model).dtype == model.dtype != torch.float32


def test_autocast_leaves_the_mixing_in_fp32():
    expected = mixing_matrices(models.moved())[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(mixing_matrices(models.moved())[0], expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_equal_and_independent(duplicate):
    model = models.moved(checkpoint=True)
    twin, expected = duplicate(model), logits(model)
    models.move_connections(model, seed=9)
    assert_same(logits(twin), expected)


def test_the_backbone_alone(moved_folder):
    backbone = AutoModel.from_pretrained(moved_folder)
    assert isinstance(backbone, MHCModel)
    assert_same(backbone(IDS).last_hidden_state, models.moved().model(IDS).last_hidden_state)


def test_resizing_the_embeddings_keeps_the_connections():
    model = models.moved()
    model.resize_token_embeddings(300, mean_resizing=False)
    assert model.config.text_config.vocab_size == 300
    assert_near(logits(model)[..., : models.VOCABULARY], logits(models.moved()))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("beams", [1, 3])
def test_cached_generation_equals_uncached(family, beams):
    generate = functools.partial(models.moved(family).generate, IDS, max_new_tokens=8, num_beams=beams)
    assert_same(generate(use_cache=True), generate(use_cache=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_left_padding_changes_nothing(family):
    model, mask = models.moved(family), torch.ones_like(IDS)
    mask[0, :5] = 0
    together = model.generate(IDS * mask, attention_mask=mask, max_new_tokens=6, min_new_tokens=6)
    assert_same(together[:1, 5:], model.generate(IDS[:1, 5:], max_new_tokens=6, min_new_tokens=6))


def test_pipeline(moved_folder):
    tokenizer = models.tokenizer()
    tokens = models.moved().generate(**tokenizer("Tide", return_tensors="pt"), max_new_tokens=6)
    for model in (str(moved_folder), AutoModelForCausalLM.from_pretrained(moved_folder)):
        generator = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        [output] = generator("Tide", max_new_tokens=6, do_sample=False, return_tensors=True)
        assert output["generated_token_ids"] == tokens[0].tolist()
