"""A push sends a model's own files to where it was meant to go, and that model is what loads."""

import json
import shutil
from pathlib import Path

import peft
import pytest
from huggingface_hub import ModelCard
from ruamel.yaml import YAML
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM
from hf_mhc.cli import main
from hf_mhc.integrations import model_files
from hf_mhc.integrations.cards import describe
from tests.support import hub as stand_in
from tests.support import models, training

MODEL = {"README.md", "config.json", "generation_config.json", "model.safetensors", "modeling_mhc.py"}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
ADAPTER = {"README.md", "adapter_config.json", "adapter_model.safetensors", "mhc_config.json"}


@pytest.fixture
def hub(plain_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stand_in.in_this_process(tmp_path / "cache") as server:
        server.repos["maker/base"] = {path.name: path.read_bytes() for path in plain_folder.iterdir()}
        yield server


def adapter(base):
    model = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained(base, expansion_rate=2), peft.LoraConfig())
    return models.move_adapter(model).eval()


def among_private_files():
    Path("out/runs").mkdir(parents=True, exist_ok=True)
    for name in ("rows.jsonl", "train.log", "runs/events", "stream-1-of-1.pt", "notes.txt"):
        Path("out", name).write_text("Confidential")
    return "out"


def by_command(model, repo, private=False, revision=None):
    models.save(model, among_private_files())
    if main(["push", "out", repo, *["--private"] * private, *["--revision", revision] * bool(revision)]):
        raise ValueError("The repository is public")


def by_method(model, repo, **where):
    model.push_to_hub(repo, **where)


def by_saving(model, repo, **where):
    model.save_pretrained(among_private_files(), push_to_hub=True, repo_id=repo, **where)


def by_trainer(model, repo, private=None, revision=None):
    arguments = {"push_to_hub": True, "hub_model_id": repo, "hub_private_repo": private, "hub_revision": revision}
    hf_mhc.prepare_trainer(training.trainer(model, among_private_files(), **arguments)).push_to_hub()


ROUTES = [by_command, by_method, by_saving, by_trainer]
WITH_TOKENIZER = (by_command, by_trainer)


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
    assert files.keys() == sent | {"figure.png"} and all(f"  {name}\n" in printed for name in sent | ADAPTER)
    models.assert_same(models.logits(AutoModelForCausalLM.from_pretrained("tester/model")), models.logits(model))
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("maker/base", "transformers") and "mhc" in card.data.tags
    for phrase in ("`maker/base`", "| `expansion_rate` | 4 |", "AutoModelForCausalLM.from_pretrained('tester/model')"):
        assert phrase in card.text


@pytest.mark.parametrize("push", [by_command, by_method, by_trainer])
def test_an_adapter_replaces_a_model_but_not_its_own_base(push, hub):
    by_method(models.moved(), "tester/model")
    push(model := adapter("maker/base"), "tester/model")
    assert hub.repos["tester/model"].keys() - TOKENIZER == ADAPTER
    assert_loads(model, "tester/model")
    assert b"MHCForCausalLM.from_pretrained('tester/model')" in hub.repos["tester/model"]["README.md"]
    before = dict(hub.repos["maker/base"])
    with pytest.raises(ValueError):
        push(model, "maker/base")
    assert hub.repos["maker/base"] == before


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


def test_a_tokenizer_replaces_the_old_templates_and_a_model_alone_leaves_them(hub):
    old = dict.fromkeys(("chat_template.jinja", "chat_template.json", "additional_chat_templates/tools.jinja"), b"old")
    hub.repos["tester/model"] = dict(old)
    by_method(model := models.moved(), "tester/model")
    assert old.keys() < hub.repos["tester/model"].keys()
    (Path(models.save(model, "out")) / "chat_template.jinja").unlink()
    assert main(["push", "out", "tester/model"]) == 0
    assert AutoTokenizer.from_pretrained("tester/model").chat_template is None
    assert not old.keys() & hub.repos["tester/model"].keys()


def test_variants_stay_side_by_side_until_an_adapter_replaces_them():
    old = [
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "model.fp16-00001-of-00002.safetensors",
        "a.safetensors",
    ]
    assert model_files.replaced_by(["config.json", "model.safetensors"], old) == sorted(old[:2])
    assert model_files.replaced_by(["config.json", "model.fp16.safetensors"], old) == [old[2]]
    assert model_files.replaced_by(ADAPTER, old) == sorted(old[:3])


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


def test_a_card_that_was_written_on_the_hub_outlasts_a_push(hub):
    hub.repos["tester/model"] = {"README.md": b"---\nlicense: mit\n---\n# Mine\n\nMy words.\n"}
    by_command(adapter("maker/base"), "tester/model")
    models.moved(expansion_rate=3).push_to_hub("tester/model", tags=["tides"], max_shard_size="40KB")
    card = ModelCard(hub.repos["tester/model"]["README.md"].decode())
    assert card.data.license == "mit" and "My words." in card.text and "tides" in card.data.tags
    assert card.data.base_model is None
    assert card.text.count("`expansion_rate`") == 1 and "| `expansion_rate` | 3 |" in card.text
    assert AutoModelForCausalLM.from_pretrained("tester/model").config.expansion_rate == 3


def test_a_base_models_name_stays_text():
    card = describe(ModelCard("---\n{}\n---\n"), MHCConfig(models.config(), "a`<b>\n# c\\1"), "tester/model")
    assert "`` a`<b> # c\\1 ``" in card.text
    assert card.data.base_model is None


def test_an_older_checkpoint_is_pushed_with_its_code_and_the_card_shows_both_ways_to_load(hub, moved_folder):
    Path(models.save(models.moved(), "older"), "modeling_mhc.py").write_text("from hf_mhc import MHCConfig\n")
    assert main(["push", "older", "maker/model"]) == 0
    files = hub.repos["maker/model"]
    assert files["modeling_mhc.py"] == (moved_folder / "modeling_mhc.py").read_bytes()
    assert b"('maker/model', trust_remote_code=True)" in files["README.md"] and b"import hf_mhc" in files["README.md"]

    models.moved().config.save_pretrained("config", push_to_hub=True, repo_id="maker/config")
    assert hub.repos["maker/config"]["modeling_mhc.py"] == files["modeling_mhc.py"]
