import re
import runpy

import pytest

from hf_mhc.app.comparison.plan import Ladder, load_plan
from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training.defaults import with_defaults
from tests.support.processes import ROOT

RECIPE = "model: {name_or_path: base}\ndata: {train: a.txt}\ntraining: {output_dir: out}\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return lambda *overrides: load_recipe(tmp_path / "recipe.yaml", overrides)


def test_flat_and_nested_spellings_agree(load):
    nested = load(
        "model.mhc={enabled: true, expansion_rate: 2, sinkhorn_iters: 5, gating_init: 2e-3, checkpoint: true}"
    )
    flat = load(
        "model.use_mhc=true",
        "model.mhc_expansion_rate=2",
        "model.mhc_sinkhorn_iters=5",
        "model.mhc_gating_init=0.002",
        "model.mhc_checkpoint=true",
    )
    assert nested == flat
    assert flat.model.mhc_options["gating_init"] == 0.002


def test_mhc_is_off_by_default(load):
    assert not load().model.mhc_enabled


def test_a_template_on_the_command_line_stays_text(load):
    assert load("data.template=Q: {question}").data.template == "Q: {question}"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.mhc.expansion_rate=2"], "would be ignored"),
        (["model.use_mhc=true", "model.mhc.enabled=false"], "Keep one of them"),
        (["model.use_mhc=true", "model.use_mixture_of_depths=true"], "Mixture-of-depths"),
        (["model.mhc_expansion_rat=2"], "Did you mean 'mhc_expansion_rate'"),
        (["training.max_step=2"], "Did you mean 'max_steps'"),
        (["training.learning_rate=fast"], "training.learning_rate is .fast."),
        (["lora.rank=2"], "Unknown key of lora"),
        (["lora.r=2"], "lora would be ignored. Set tune to lora"),
        (["lora.r=2", "tune=full"], "lora would be ignored"),
        (["connection_lr.phi=1e-3"], "connection_lr would be ignored"),
        (["data.eval_split=validation"], "data.eval_split would be ignored"),
        ([f"data.train={__file__}", "data.subset=en"], "data.subset would be ignored"),
        (["training.hub_model_id=me/model"], "Set training.push_to_hub"),
        (["data.shuffle_buffer=5"], "Set data.streaming"),
        (["training.max_steps=5", "training.num_train_epochs=2"], "num_train_epochs would be ignored"),
        (["training.warmup_steps=5", "training.lr_scheduler_type=constant"], "constant_with_warmup"),
        (["training.eval_steps=5"], "Set training.eval_strategy"),
        (["training.parallelism_config={tp_sise: 2}"], "Did you mean 'tp_size'"),
        (["training.parallelism_config={cp_size: 2}"], "Set data.pack"),
        (["training.parallelism_config={tp_size: 2}", "tune=lora"], "does not go with LoRA"),
        (["tune=connections"], "nothing would train"),
        (["tune=everything"], "'connections', 'lora' or 'full'"),
        (["model.config={model_type: llama}"], "either name_or_path"),
        (["tune"], "key=value"),
        (["data.streaming=true"], "no known length"),
        (["training.max_tokens=1e6", "training.max_steps=5"], "max_tokens and max_steps both set"),
        (["data.train=[{source: a.txt, weight: 2}]"], "Set data.streaming"),
        (["data.train=[{source: a.txt, wieght: 2}]"], "Did you mean 'weight'"),
        (["data.isolate_documents=true"], "Set data.pack"),
    ],
)
def test_mistakes_are_named(load, overrides, message):
    with pytest.raises(ValueError, match=message):
        load(*overrides)


def test_a_saved_recipe_reads_back_without_its_token(load, tmp_path):
    load("model.use_mhc=true", "training.hub_token=hf_secret").save(tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == load("model.use_mhc=true")


def test_an_override_may_switch_a_part_off(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(RECIPE + "tune: lora\nlora: {r: 2}")
    load_recipe(path, ["tune=full"]).save(tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml").lora == {}


def test_a_key_without_effect_is_accepted_only_in_a_recipe_that_a_run_saved(tmp_path, caplog):
    path = tmp_path / "recipe.yaml"
    path.write_text(RECIPE.replace("out}", "out, dataloader_pin_memory: true}") + "lora: {r: 2}\ndiagnostics: false")
    with pytest.raises(ValueError, match="lora would be ignored"):
        load_recipe(path)
    (tmp_path / "metrics.json").write_text("{}")
    assert load_recipe(path).tune == "full" and "lora is ignored" in caplog.text
    with pytest.raises(ValueError, match="shuffle_buffer would be ignored"):
        load_recipe(path, ["data.shuffle_buffer=5"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_data_version_changes_nothing(version, load):
    assert load(f"data.version={version}") == load()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["training.learning_rate=8e-3"], [1e-3, 3e-3, 1e-3]),
        (["training.learning_rate=2e-6"], [1e-4, 3e-4, 1e-4]),
        (["training.learning_rate=0"], [0, 0, 0]),
        (["training.learning_rate=0", "connection_lr.bias=0.5"], [0, 0.5, 0]),
        (["training.learning_rate=8e-3", "connection_lr=pretraining"], [4e-3, 3e-2, 1e-2]),
    ],
)
def test_the_connections_get_the_same_rates_from_scratch_as_in_a_retrofit(keys, expected, load):
    for model in ([], ["model={config: {model_type: llama, vocab_size: 300}}"]):
        rates = with_defaults(load(*model, "model.use_mhc=true", *keys)).connection_lr
        assert [rates[role] for role in ("phi", "bias", "alpha")] == pytest.approx(expected)


RECIPES = sorted(path for path in ROOT.glob("recipes/*/*.yaml") if path.parent.name != "launch")


def _recipes_in(path):
    if "\ncompare:" not in path.read_text():
        return [load_recipe(path)]
    whole = load_plan(path)
    plans = whole.sizes.values() if isinstance(whole, Ladder) else [whole]
    return [trial.recipe for plan in plans for trial in plan.trials]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_shipped_recipes_are_valid(path, own_registries):
    for plugin in re.findall(r"--plugin ([\w/]+\.py)", path.read_text()):
        runpy.run_path(str(ROOT / plugin))
    for source in {recipe.data.train for recipe in _recipes_in(path)}:
        assert (ROOT / source).is_file() or not source.startswith("recipes/")
