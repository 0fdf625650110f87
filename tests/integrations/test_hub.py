"""A push sends a model's own files to where it was meant to go, and that model is what loads."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from ruamel.yaml import YAML
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM
from hf_mhc.cli import main
from hf_mhc.core.mhc_config import code_files
from hf_mhc.integrations.hub import model_files
from tests.support import models, training
from tests.support.pushes import (
    ROUTES,
    WITH_TOKENIZER,
    adapter,
    among_private_files,
    by_command,
    by_method,
    by_saving,
    by_subclass,
    by_trainer,
)

MODEL = {
    "README.md",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    *(file.name for file in code_files()),
}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
ADAPTER = {"README.md", "adapter_config.json", "adapter_model.safetensors", "mhc_config.json"}


def assert_loads(model, repo, **where):
    models.assert_same(models.logits(MHCForCausalLM.from_pretrained(repo, **where)), models.logits(model.eval()))


def holding(files, *texts):
    return [name for name, content in files.items() if any(str(text).encode() in content for text in texts)]


@pytest.mark.parametrize("push", ROUTES)
def test_a_model_goes_with_its_own_files_alone_and_replaces_an_adapter(push, hub, capsys):
    by_method(adapter("maker/base"), "tester/model")
    hub.repos["tester/model"] |= {"model-00001-of-00002.safetensors": b"", "figure.png": b""}
    model = models.move_connections(MHCForCausalLM.from_pretrained("maker/base"))
    capsys.readouterr()
    push(model, "tester/model")
    files, printed = hub.repos["tester/model"], capsys.readouterr().err
    sent = MODEL | (TOKENIZER if push in WITH_TOKENIZER else set())
    assert files.keys() == sent | {"figure.png"} | ADAPTER - {"adapter_config.json"}
    assert all(f"  {name}\n" in printed for name in (*sent, "adapter_config.json"))
    models.assert_same(models.logits(AutoModelForCausalLM.from_pretrained("tester/model")), models.logits(model))
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("maker/base", "transformers") and "mhc" in card.data.tags
    for phrase in ("`maker/base`", "| `expansion_rate` | 4 |", "AutoModelForCausalLM.from_pretrained('tester/model')"):
        assert phrase in card.text


@pytest.mark.parametrize("push", [by_command, by_method, by_trainer, by_subclass])
def test_an_adapter_is_refused_where_a_whole_model_is(push, hub, plain_folder):
    before, model = dict(hub.repos["maker/base"]), adapter(plain_folder)
    with pytest.raises(ValueError, match="another repository, or to a new branch"):
        push(model, "maker/base")
    assert hub.repos["maker/base"] == before and not hub.large_files


def test_a_named_adapter_is_refused_too_and_no_branch_is_lost(hub):
    hub.other_branches["maker/base", "older"] = dict(hub.repos["maker/base"])
    named = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained("maker/base"), peft.LoraConfig(), "tides")
    with pytest.raises(ValueError, match="holds a whole model"):
        named.push_to_hub("maker/base", revision="older")
    assert hub.other_branches["maker/base", "older"] == hub.repos["maker/base"]


def test_an_adapter_goes_to_a_new_branch_of_its_base_and_loads_from_there(hub):
    before, model = dict(hub.repos["maker/base"]), adapter("maker/base")
    for _ in range(2):
        by_method(model, "maker/base", revision="tides")
    assert hub.repos["maker/base"] == before
    assert_loads(model, "maker/base", revision="tides")


@pytest.mark.parametrize("push", ROUTES)
def test_a_private_push_needs_a_private_repository_and_goes_to_its_branch(push, hub):
    hub.repos["tester/public"], model = {}, models.moved()
    with pytest.raises(ValueError, match="is public"):
        push(model, "tester/public", private=True)
    push(model, "tester/new", private=True, revision="trial")
    assert hub.private == {"tester/new"} and hub.repos["tester/public"] == hub.repos["tester/new"] == {}
    assert_loads(model, "tester/new", revision="trial")


@pytest.mark.parametrize("push", [by_command, by_method, by_trainer])
def test_an_adapter_of_a_local_base_does_not_name_it(push, hub, plain_folder, tmp_path):
    base = shutil.copytree(plain_folder, tmp_path / "client/base")
    push(model := adapter(base), "tester/adapter")
    assert holding(hub.repos["tester/adapter"], "client") == []
    if push in WITH_TOKENIZER:
        assert_loads(model, "out")
    with pytest.raises(ValueError, match=r"PeftModel\.from_pretrained"):
        MHCForCausalLM.from_pretrained("tester/adapter")
    card, names = hub.repos["tester/adapter"]["README.md"].decode(), {"BASE": base}
    exec(card.partition("```python")[2].partition("```")[0], names)
    models.assert_same(models.logits(names["model"]), models.logits(model))


def test_an_adapter_of_transformers_own_and_a_named_one_are_pushed(hub):
    model = MHCForCausalLM.from_pretrained("maker/base")
    model.add_adapter(peft.LoraConfig())
    by_saving(models.move_adapter(model), "tester/native")
    assert_loads(model, "tester/native")
    named = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained("maker/base"), peft.LoraConfig(), "tides")
    by_method(models.move_adapter(named), "tester/named")
    assert_loads(named, "tester/named", subfolder="tides")


def test_a_run_is_pushed_to_its_branch_without_its_paths(hub, plain_folder, tmp_path):
    (tmp_path / "client/rows").mkdir(parents=True)
    Path("client/rows/a.txt").write_text("The tide came in.\nThe tide went out.\n")
    Path("client/chat.jinja").write_text("{{ messages }}")
    recipe = {
        "model": {"name_or_path": "maker/base", "tokenizer": str(plain_folder), "use_mhc": True},
        "data": {"train": ["client/rows"], "eval": [{"source": "client/h*.txt"}], "chat_template": "client/chat.jinja"},
        "training": {"output_dir": "client/out", "max_steps": 1, "use_cpu": True},
    }
    Path("client/held-out.txt").write_text("Fog at noon.\n")
    recipe["training"] |= {"push_to_hub": True, "hub_model_id": "tester/run", "hub_revision": "trial"}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    assert main(["train", "recipe.yaml"]) == 0
    files = hub.other_branches["tester/run", "trial"]
    assert files.keys() == MODEL | TOKENIZER | {"recipe.yaml", "metrics.json"} and not hub.repos["tester/run"]
    assert YAML().load(files["recipe.yaml"])["model"]["name_or_path"] == "maker/base"
    assert "client/rows" in Path("client/out/recipe.yaml").read_text()
    # From here, client/rows looks like the name of a data set on the Hub.
    Path("client").rename("moved")
    assert main(["push", "moved/out", "tester/again"]) == 0
    assert holding(files, "client", plain_folder) == holding(hub.repos["tester/again"], "client", plain_folder) == []


TEMPLATES = {"chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"}
VOCABULARY = {"tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"}


@pytest.mark.parametrize(
    ("left_out", "removed"),
    [
        (TOKENIZER, set()),
        ({"chat_template.jinja"}, set()),
        ({"chat_template.jinja", "tokenizer.json"}, set()),
        ({"tokenizer.json", "tokenizer_config.json"}, {"chat_template.json"}),
        (set(), TEMPLATES - {"chat_template.jinja"}),
    ],
)
def test_only_a_template_removes_a_template_and_nothing_removes_a_vocabulary(left_out, removed, hub, moved_folder):
    old = TEMPLATES | VOCABULARY | {"special_tokens_map.json", "preprocessor_config.json", "pytorch_model.bin"}
    hub.repos["tester/model"] = dict.fromkeys(old, b"{}")
    shutil.copytree(moved_folder, "out", ignore=shutil.ignore_patterns(*left_out))
    assert main(["push", "out", "tester/model"]) == 0
    assert old - hub.repos["tester/model"].keys() == removed


def test_older_files_do_not_override_the_template_and_the_tokens_that_are_pushed(hub, moved_folder):
    hub.repos["tester/model"] = {"chat_template.jinja": b"old", "special_tokens_map.json": b'{"eos_token": "<old>"}'}
    shutil.copytree(moved_folder, "out", ignore=shutil.ignore_patterns("*.jinja"))
    settings = Path("out/tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": "new"}))
    assert main(["push", "out", "tester/model"]) == 0
    loaded = AutoTokenizer.from_pretrained("tester/model")
    assert (loaded.chat_template, loaded.eos_token) == ("new", models.tokenizer().eos_token)


def test_only_another_form_of_the_same_weights_is_stale():
    shards = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    variant = ["model.fp16-00001-of-00002.safetensors", "model.safetensors.index.fp16.json"]
    old = [*shards, *variant, "pytorch_model.bin.index.json", "adapter_model.safetensors", "a.safetensors"]
    assert model_files.stale_weights(["model.safetensors"], old) == shards
    assert model_files.stale_weights(["model.fp16.safetensors"], old) == variant
    assert model_files.stale_weights(["pytorch_model.bin"], old) == [*shards, "pytorch_model.bin.index.json"]
    assert model_files.stale_weights(["adapter_model.bin"], old) == ["adapter_model.safetensors"]


@pytest.mark.parametrize("push", ROUTES)
def test_what_an_earlier_save_left_in_the_folder_stays_there(push, hub):
    left = ["pytorch_model.bin", "model.fp16.safetensors", "adapter_model.safetensors", "model-1-of-2.safetensors"]
    if push is not by_command:
        left += ["vocab.txt", "recipe.yaml", "metrics.json", "mhc_notes.py"]
    for name in left:
        Path(among_private_files(), name).write_text("Confidential")
    push(models.moved(), "tester/model")
    assert holding(hub.repos["tester/model"], "Confidential") == [] and all(Path("out", name).exists() for name in left)


def test_the_command_sends_every_shard_and_all_of_the_code(hub):
    (model := models.moved()).save_pretrained("out", max_shard_size="40KB")
    Path("out/mhc_part.py").write_text("")
    assert main(["push", "out", "tester/model"]) == 0
    assert hub.repos["tester/model"].keys() == {"README.md", *model_files.all_below(Path("out"))}
    assert_loads(model, "tester/model")


def test_saving_with_a_push_takes_a_state_dict_and_old_arguments_but_no_misspelt_one(hub):
    model = models.moved()
    with pytest.raises(TypeError, match="no argument 'privat'"):
        by_saving(model, "tester/model", privat=True)
    assert "tester/model" not in hub.repos
    by_saving(model, "tester/model", state_dict=model.state_dict(), safe_serialization=True)
    assert_loads(model, "tester/model")
    assert_loads(model, "out")


@pytest.mark.parametrize("with_save", [False, True])
def test_a_configs_push_keeps_the_rules(with_save, hub, moved_folder):
    config = MHCConfig(models.config(), str(moved_folder))

    def push(**where):
        if with_save:
            config.save_pretrained(among_private_files(), push_to_hub=True, repo_id="tester/config", **where)
        else:
            config.push_to_hub("tester/config", **where)

    files = hub.repos["tester/config"] = {"README.md": b"My words.", "model.safetensors": b""}
    with pytest.raises(ValueError, match="is public"):
        push(private=True)
    assert len(files) == 2
    push()
    assert {"config.json", "modeling_mhc.py", "model.safetensors"} < files.keys()
    assert holding(files, moved_folder, "Confidential") == [] and b"My words." in files["README.md"]


class Judge(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner, self.config = model, model.config
        self.head = torch.nn.Linear(model.config.vocab_size, 1)

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": self.head(self.inner(input_ids).logits).square().mean()}


class JudgeTrainer(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.inner.save_pretrained(output_dir)
        self.model.head.bias.detach().numpy().tofile(Path(output_dir, "bias.raw"))
        Path(output_dir, "pooling").mkdir(exist_ok=True)
        Path(output_dir, "pooling/config.json").write_text(json.dumps({"cache_dir": "/client/cache"}))


@pytest.mark.parametrize(
    ("kind", "saved"), [(Trainer, {"model.safetensors"}), (JudgeTrainer, MODEL | {"bias.raw", "pooling/config.json"})]
)
def test_a_trainer_pushes_all_that_a_model_around_an_mhc_model_saves(kind, saved, hub):
    arguments = {"push_to_hub": True, "hub_model_id": "tester/judge", "save_strategy": "steps", "max_steps": 1}
    usual = training.trainer(Judge(models.moved()), among_private_files(), **arguments)
    trainer = kind(usual.model, usual.args, usual.data_collator, usual.train_dataset)
    for step in (trainer.train, trainer.push_to_hub):
        step()
        files = hub.repos.pop("tester/judge")
        assert files.keys() == saved | {"README.md"} and holding(files, "client") == []
        assert b"from_pretrained" not in files["README.md"]


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_a_trainer_pushes_checkpoints_without_its_arguments(strategy, hub, tmp_path):
    arguments = {"push_to_hub": True, "hub_model_id": "tester/run", "hub_strategy": strategy, "hub_always_push": True}
    arguments |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    model = adapter("maker/base")
    hf_mhc.prepare_trainer(training.trainer(model, tmp_path / among_private_files(), **arguments)).train()
    files = hub.repos["tester/run"]
    assert_loads(model, "tester/run")
    assert holding(files, "Confidential", tmp_path) == [] and not list(Path("out").glob("_*"))
    assert ("last-checkpoint/optimizer.pt" in files) == (strategy == "checkpoint")
