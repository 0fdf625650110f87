"""Sequence and token classifiers with mHC load, save and take adapters."""

import pytest
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import hf_mhc
from hf_mhc import MHCConfig, MHCForSequenceClassification, MHCForTokenClassification, retrofit
from tests.support import families, models
from tests.support.models import assert_near, assert_same, logits

HEADS = [
    (MHCForSequenceClassification, AutoModelForSequenceClassification),
    (MHCForTokenClassification, AutoModelForTokenClassification),
]


@pytest.mark.parametrize(("ours", "auto"), HEADS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_plain_classifier_starts_exact_and_reloads(ours, auto, model_type, tmp_path):
    config = families.config(model_type)
    config.num_labels = 3
    plain = models.randomise_base(auto.from_config(config)).eval()
    plain.save_pretrained(tmp_path / "plain")
    expected = logits(plain)
    by_auto = auto.from_pretrained(tmp_path / "plain", config=MHCConfig(config))
    for model in (ours.from_pretrained(tmp_path / "plain"), by_auto, retrofit(plain)):
        assert isinstance(model, ours)
        assert_near(logits(model), expected)
    models.move_connections(model).save_pretrained(tmp_path / "out")
    assert_same(logits(auto.from_pretrained(tmp_path / "out")), logits(model))


@pytest.mark.parametrize(("ours", "auto"), HEADS)
def test_a_new_head_keeps_a_language_models_connections(ours, auto, moved_folder):
    model = auto.from_pretrained(moved_folder, num_labels=1)
    assert isinstance(model, ours)
    assert logits(model).shape[-1] == 1
    assert_same(model.model.state_dict(), models.moved().model.state_dict())


@pytest.mark.parametrize(("ours", "auto"), HEADS)
def test_an_adapter_holds_the_head_and_its_labels(ours, auto, plain_folder, tmp_path):
    model = hf_mhc.get_peft_model(ours.from_pretrained(plain_folder, id2label=dict(enumerate("xyz"))))
    models.move_adapter(model).eval().save_pretrained(tmp_path)
    loaded = ours.from_pretrained(tmp_path)
    assert loaded.config.id2label == dict(enumerate("xyz"))
    assert_same(logits(loaded), logits(model))


def test_a_family_without_the_head_is_refused():
    with pytest.raises(ValueError, match="no class like MHCForTokenClassification for the model type 'cohere'"):
        MHCForTokenClassification(MHCConfig(families.config("cohere")))
