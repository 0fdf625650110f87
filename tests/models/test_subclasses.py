"""A user's subclass of an mHC class, or of a family's, behaves as a subclass of a plain model does."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers import LlamaForCausalLM, LlamaModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM, MHCModel
from hf_mhc.models.stacks import set_temperature
from tests.support import families, models, training
from tests.support.models import IDS, assert_near, assert_same


class ValueHeadMixin:
    def __init__(self, config, weight=1.0):
        super().__init__(config)
        self.weight, self.value_head = weight, nn.Linear(config.hidden_size, 1)
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if module is getattr(self, "value_head", None):
            module.bias.data.fill_(3.0)

    def forward(self, input_ids=None, labels=None, **kwargs):
        output = super().forward(input_ids=input_ids, labels=labels, **kwargs | {"output_hidden_states": True})
        if labels is not None:
            output.loss = output.loss + self.weight * self.value_head(output.hidden_states[1]).square().mean()
        return output


class WithValues(ValueHeadMixin, MHCForCausalLM):
    pass


class PlainWithValues(ValueHeadMixin, LlamaForCausalLM):
    pass


class Declared(MHCForCausalLM, PlainWithValues):
    """A subclass that names both the mHC class and a plain class as its bases."""

    pass


class PoolingMixin:
    def forward(self, ids):
        return super().forward(ids, output_hidden_states=True).hidden_states[1].mean(1)


class Pooled(PoolingMixin, MHCModel):
    pass


class PlainPooled(PoolingMixin, LlamaModel):
    pass


ROUTES = {
    "a config": lambda plain, moved: WithValues(MHCConfig(models.config()), 2.0),
    "a plain checkpoint": lambda plain, moved: WithValues.from_pretrained(plain, weight=2.0),
    "an mHC checkpoint": lambda plain, moved: WithValues.from_pretrained(moved, 2.0),
    "retrofit": lambda plain, moved: hf_mhc.retrofit(PlainWithValues.from_pretrained(plain, weight=2.0)),
    "both as bases": lambda plain, moved: Declared.from_pretrained(plain, weight=2.0),
}


def loss(model):
    return model.eval()(IDS, labels=IDS).loss


@pytest.mark.parametrize("route", ROUTES)
def test_its_methods_run_and_its_modules_train_save_and_reload(route, plain_folder, moved_folder, tmp_path):
    model = ROUTES[route](plain_folder, moved_folder)
    output = LlamaForCausalLM.forward(model, IDS, labels=IDS, output_hidden_states=True)
    assert_near(loss(model), output.loss + 2 * model.value_head(output.hidden_states[1]).square().mean())
    assert model.value_head.bias == 3
    if route != "a config":
        assert_near(output.logits, models.logits(models.moved() if "mHC" in route else models.plain()))

    training.trainer(models.move_connections(model), tmp_path).train()
    assert model.value_head.bias < 3
    model.save_pretrained(tmp_path / "saved")
    for again in (type(model).from_pretrained(tmp_path / "saved", weight=2.0), copy.deepcopy(model)):
        assert_same(loss(again), loss(model))
    assert_same(models.logits(MHCForCausalLM.from_pretrained(tmp_path / "saved")), models.logits(model))
    assert model.generate(IDS, min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_a_subclass_of_another_head(head, plain_folder):
    class Negated(getattr(hf_mhc, f"MHC{head}")):
        def forward(self, input_ids):
            return -super().forward(input_ids).logits

    model = Negated.from_pretrained(plain_folder, num_labels=3)
    assert_same(model(IDS), -model.host_class.forward(model, IDS).logits)


def test_a_subclass_of_the_backbone_sees_one_stream(plain_folder, moved_folder):
    expected = models.moved()(IDS, output_hidden_states=True).hidden_states[1].mean(1)
    retrofitted = models.move_connections(hf_mhc.retrofit(PlainPooled.from_pretrained(plain_folder)))
    for model in (Pooled.from_pretrained(moved_folder), retrofitted):
        assert_same(pickle.loads(pickle.dumps(model))(IDS), expected)
        assert_same(model(IDS), expected)


def test_a_subclass_converts_a_checkpoint_as_its_family_does_and_refuses_a_part_of_one(tmp_path):
    (plain := families.plain("mixtral")).save_pretrained(tmp_path)
    model, report = WithValues.from_pretrained(tmp_path, dtype="bfloat16", output_loading_info=True)
    assert set(report["missing_keys"]) == {"value_head.weight", "value_head.bias"}
    assert_same(models.connections(model), models.connections(hf_mhc.retrofit(copy.deepcopy(plain))))
    assert_near(models.logits(WithValues.from_pretrained(tmp_path)), models.logits(plain))
    plain.save_pretrained(tmp_path, state_dict={k: v for k, v in plain.state_dict().items() if "model.norm" not in k})
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        WithValues.from_pretrained(tmp_path)


def test_retrofit_takes_a_subclass_of_the_config_and_runs_a_layers_own_forward():
    class OurConfig(transformers.LlamaConfig):
        pass

    class Doubling(LlamaDecoderLayer):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    plain = models.randomise_base(LlamaForCausalLM(OurConfig(**models.config().to_dict())))
    assert_near(models.logits(hf_mhc.retrofit(copy.deepcopy(plain))), models.logits(plain))
    plain.model.layers[1].__class__ = Doubling
    expected = plain(IDS, output_hidden_states=True).hidden_states
    actual = hf_mhc.retrofit(plain)(IDS, output_hidden_states=True).hidden_states
    assert_near(torch.stack(actual), torch.stack(expected))


def test_models_from_one_config_do_not_share_their_options():
    config = MHCConfig(models.config())
    first, second = (models.move_connections(MHCForCausalLM(config)) for _ in range(2))
    before = models.logits(second)
    set_temperature(first, 3.0)
    assert_same(models.logits(second), before)
    assert config == MHCConfig(models.config())
