"""A push keeps what a person wrote in a card, and its own text promises only loads that work."""

import shutil
from pathlib import Path

import peft
import pytest
from huggingface_hub import ModelCard
from transformers import LlamaForCausalLM

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM, MHCForSequenceClassification
from hf_mhc.cli import main
from tests.support import models, training
from tests.support.features import trl_trainer
from tests.support.pushes import ROUTES, adapter, among_private_files, by_command, by_method, by_trainer

WRITTEN = "---\n# Ask before you change it.\nlicense: mit\n---\n# Model Card for Model ID\n\nMy words.\n"
SECTION_WITHOUT_CHECKSUM = """<!-- hf-mhc: begin -->
## Hyper-connections

A llama model with manifold-constrained hyper-connections ([mHC](https://arxiv.org/abs/2512.24880)), built from a config.

| option | value |
|---|---|
| `expansion_rate` | 7 |

It loads with PyTorch and Transformers alone. This runs `modeling_mhc.py`, so read that first:

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained('tester/model', trust_remote_code=True)
```
<!-- hf-mhc: end -->"""  # noqa: E501


def card(hub):
    return hub.repos["tester/model"]["README.md"].decode()


def set_card(hub, text):
    hub.repos.setdefault("tester/model", {})["README.md"] = text.encode()


@pytest.mark.parametrize("push", ROUTES)
def test_written_text_and_metadata_outlast_every_route(push, hub):
    set_card(hub, WRITTEN)
    push(models.moved(), "tester/model")
    assert all(line in card(hub) for line in WRITTEN.splitlines()) and "`expansion_rate`" in card(hub)


def test_a_later_push_replaces_the_section_and_the_base_that_it_named(hub):
    set_card(hub, WRITTEN)
    by_command(adapter("maker/base"), "tester/model")
    assert ModelCard(card(hub)).data.base_model == "maker/base"
    models.moved(expansion_rate=3).push_to_hub("tester/model", tags=["tides"])
    data = ModelCard(text := card(hub)).data
    assert (data.license, data.base_model, data.library_name) == ("mit", None, "transformers") and "tides" in data.tags
    assert "My words." in text and text.count("`expansion_rate`") == 1 and "| `expansion_rate` | 3 |" in text


@pytest.mark.parametrize("place", ["## Model description", "## Hyper-connections", "<!-- hf-mhc: end -->"])
def test_an_edit_of_generated_text_is_kept(place, hub):
    by_trainer(model := models.moved(), "tester/model")
    assert place in card(hub)
    set_card(hub, card(hub).replace(place, f"{place}\nMy words.", 1).replace("\n", "\r\n"))
    by_trainer(model, "tester/model")
    once = card(hub)
    by_trainer(model, "tester/model")
    assert "My words." in once and card(hub) == once


def test_a_trainers_unedited_report_is_replaced_by_the_next(hub):
    model = adapter("maker/base")
    for rate in (0.125, 0.375):
        training.trainer(model, "out", hub_model_id="tester/model", learning_rate=rate).push_to_hub()
    assert "learning_rate: 0.375" in card(hub) and "0.125" not in card(hub)
    assert card(hub).count("## Hyper-connections") == 1


def test_a_licence_that_is_passed_to_a_trainer_replaces_the_cards(hub):
    set_card(hub, WRITTEN)
    training.trainer(models.moved(), "out", hub_model_id="tester/model").push_to_hub(license="apache-2.0")
    assert ModelCard(card(hub)).data.license == "apache-2.0" and "My words." in card(hub)


@pytest.mark.parametrize("edit", ["", "My words.\n"])
def test_a_stored_section_without_a_checksum_is_replaced_unless_it_was_edited(edit, hub):
    set_card(hub, SECTION_WITHOUT_CHECKSUM.replace("| option", f"{edit}| option"))
    by_method(models.moved(), "tester/model")
    assert edit in card(hub) and ("| 7 |" in card(hub)) == bool(edit)


def test_the_empty_template_of_a_tokenizers_push_is_replaced(hub):
    models.tokenizer().push_to_hub("tester/model")
    by_method(models.moved(), "tester/model")
    assert "More Information Needed" not in card(hub)


@pytest.mark.parametrize("push", [by_command, by_trainer])
def test_a_card_that_the_user_wrote_in_the_folder_is_pushed_and_stays_there(push, hub):
    set_card(hub, WRITTEN)
    Path(among_private_files(), "README.md").write_text("Better words.\n")
    push(models.moved(), "tester/model")
    assert "Better words." in card(hub) and "My words." not in card(hub)
    assert Path("out/README.md").read_text() == "Better words.\n"


def test_a_card_that_trl_generated_replaces_no_written_one(hub):
    set_card(hub, WRITTEN)
    trainer = trl_trainer("DPO", MHCForCausalLM.from_pretrained("maker/base"), "out", {"hub_model_id": "tester/model"})
    trainer.push_to_hub()
    assert "My words." in card(hub) and "trl" in ModelCard(card(hub)).data.tags
    assert "training_args.bin" not in hub.repos["tester/model"]
    trainer.create_model_card()
    assert main(["push", "out", "tester/model"]) == 0
    assert "My words." in card(hub)


def test_a_base_models_name_stays_text(hub):
    MHCForCausalLM(MHCConfig(models.config(), "a`<b>\n# c\\1")).push_to_hub("tester/model")
    assert "`` a`<b> # c\\1 ``" in card(hub) and ModelCard(card(hub)).data.base_model is None


def test_the_card_names_the_auto_class_of_the_models_head(hub):
    MHCForSequenceClassification(MHCConfig(models.config())).push_to_hub("tester/model")
    assert "AutoModelForSequenceClassification.from_pretrained('tester/model', trust_remote_code=True)" in card(hub)


def test_code_that_needs_the_package_is_pushed_as_it_is_and_the_card_says_so(hub, moved_folder):
    code = b"from hf_mhc import MHCConfig\n"
    Path(shutil.copytree(moved_folder, "older"), "modeling_mhc.py").write_bytes(code)
    assert main(["push", "older", "tester/model"]) == 0
    assert hub.repos["tester/model"]["modeling_mhc.py"] == code
    assert "trust_remote_code" not in card(hub) and "import hf_mhc" in card(hub)


class Doubling(MHCForCausalLM):
    def forward(self, *args, **kwargs):
        return {"logits": 2 * super().forward(*args, **kwargs).logits}


class PlainDoubling(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return {"logits": 2 * super().forward(*args, **kwargs).logits}


@pytest.mark.parametrize("push", [by_command, by_method])
@pytest.mark.parametrize("is_adapter", [False, True])
def test_the_card_of_a_subclass_shows_no_load_that_drops_its_forward(push, is_adapter, hub):
    model = Doubling.from_pretrained("maker/base")
    push(hf_mhc.get_peft_model(model, peft.LoraConfig()) if is_adapter else model, "tester/model")
    assert "a class of its author's own" in card(hub) and "from_pretrained" not in card(hub)


def test_nor_does_the_card_of_a_retrofitted_subclass(hub):
    hf_mhc.retrofit(PlainDoubling(models.config())).push_to_hub("tester/model")
    assert "a class of its author's own" in card(hub) and "from_pretrained" not in card(hub)
