"""The manual's examples run as they stand, but with a tiny model in place of the real one."""

import importlib.util
import json
import math
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from ruamel.yaml import YAML
from torch.distributed.run import get_args_parser

import hf_mhc
from hf_mhc._upstream import patches
from hf_mhc.app import arguments, plugins
from hf_mhc.app.comparison.plan import load_plan
from hf_mhc.app.recipe import load_recipe
from tests.support import hub, manual, models, processes

ROOT = processes.ROOT
DOCS = ROOT / "docs"
MAKEFILE = (ROOT / "Makefile").read_text()

# In extending.md, each example continues the one before. The tutorial runs as a notebook.
EXAMPLES = {"extending.md": "".join(manual.examples("docs/extending.md"))} | {
    f"{page.name}-{index}": code
    for page in manual.PAGES
    for index, code in enumerate(manual.examples(page))
    if page.name not in ("extending.md", "tutorial.md")
}
COMMANDS = {f"{page.name}-{index}": line for page in manual.PAGES for index, line in enumerate(manual.commands(page))}
RECIPES = {
    f"{page.name}-{index}": text for page in manual.PAGES for index, text in enumerate(manual.examples(page, "yaml"))
}


@pytest.fixture
def clone(cli, plain_folder, tmp_path, monkeypatch):
    """Work in a folder with the files that the manual's commands name. Its recipes load the tiny model."""
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    for recipe in tmp_path.glob("recipes/*/*.yaml"):
        recipe.write_text(recipe.read_text().replace(models.SMOLLM2, str(plain_folder)))
    for split in ("train", "test"):
        texts = (ROOT / f"recipes/data/harbour-log-{split}.txt").read_text().splitlines()
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "my_kind.py").write_text(manual.examples("docs/extending.md")[0])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def our_arguments(command):
    """Return the arguments that a command gives to hf-mhc, directly or through a launcher, or None."""
    match command:
        case ["hf-mhc", *rest] | ["python", "-m", "hf_mhc", *rest]:
            return rest
        case ["torchrun", *rest]:
            launch = get_args_parser().parse_args(rest)
        case ["accelerate", "launch", *rest]:
            launch = launch_command_parser().parse_args(rest)
        case _:
            return None
    return launch.training_script_args if launch.training_script == "hf_mhc" else None


def shown(page, *first_words):
    """Return the one command of a page that begins with these words."""
    [command] = [line for line in manual.commands(page) if tuple(line[: len(first_words)]) == first_words]
    return command


@pytest.mark.parametrize("name", EXAMPLES)
@torch.compiler.set_stance("force_eager")  # Compilation has tests of its own.
def test_an_example_runs(name, plain_folder, own_registries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    exec(EXAMPLES[name].replace(models.SMOLLM2, str(plain_folder)), names)
    assert models.connections(names["model"])


def test_the_notebook_trains_inspects_and_reloads(plain_folder, tmp_path):
    text = (DOCS / "tutorial.ipynb").read_text().replace(models.SMOLLM2, str(plain_folder))
    notebook = nbformat.reads(text, as_version=4)
    rows = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / "tutorial.md").read_text())
    columns = re.findall(r"`(.*?)`", "".join(rows))
    checks = f"""
assert after < before and isinstance(generate.model, hf_mhc.MHCForCausalLM)
assert str(report).startswith("All is well.")
[heading] = [line for line in str(report).splitlines() if line.split()[:1] == ["sublayer"]]
assert all(f" {{column}} " in f"{{heading}} " for column in {columns}), heading
"""
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    nbclient.execute(notebook, cwd=tmp_path)
    assert columns and (tmp_path / "out/tutorial-model/model.safetensors").is_file()


def test_every_example_that_needs_its_own_process_has_a_test():
    """The next test runs that of cluster.md, and tests/integrations/test_export.py runs that of deploying.md."""
    pages = [page.name for page in manual.PAGES for _ in manual.examples(page, "py")]
    assert pages == ["cluster.md", "deploying.md"]


def test_the_sharded_model_has_the_weights_of_a_whole_one(tmp_path):
    [code] = manual.examples("docs/cluster.md", "py")
    checks = """
gathered = {name: value.full_tensor() for name, value in model.state_dict().items()}
torch.testing.assert_close(gathered, dict(build().state_dict()), rtol=0, atol=0)
torch.distributed.barrier()
print("passed", flush=True)
os._exit(0)  # Gloo's threads can abort a normal exit.
"""
    (tmp_path / "script.py").write_text(code + checks)
    assert processes.torchrun(2, tmp_path / "script.py", CUDA_VISIBLE_DEVICES="").stdout.count("passed") == 2


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if our_arguments(command)])
def test_a_command_has_valid_arguments_and_a_valid_recipe(name, clone, own_registries):
    words = our_arguments(COMMANDS[name])
    for plugin in arguments.early_parser().parse_known_args(words)[0].plugin:
        plugins.load(plugin)
    args = arguments.parse(words)
    assert args.command.__name__ == words[0].replace("-", "_")
    if words[0] == "compare":
        assert load_plan(args.recipe, args.overrides).baseline
    elif "recipe" in args:
        assert load_recipe(args.recipe, args.overrides).model.mhc_enabled


def test_the_commands_name_files_modules_targets_and_extras_that_exist():
    text = "\n".join(page.read_text() for page in manual.PAGES)
    paths = {word for command in COMMANDS.values() for word in command if re.match("(recipes|examples|tests)/", word)}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    modules = set(re.findall(r"python -m ([\w.]+)", text))
    assert modules and [module for module in modules if importlib.util.find_spec(module) is None] == []
    targets = set(re.findall(r"(?m)(?:^|`)make ([\w-]+)(?:`|  +#|$)", text))
    assert targets and targets <= set(re.findall(r"(?m)^([\w-]+):", MAKEFILE))
    extras = set(re.findall(r'pip install "\.\[([\w-]+)\]"', text))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras and extras <= project["optional-dependencies"].keys()


def test_the_quickstart_writes_a_model_that_the_other_commands_take(cli, clone):
    lines = re.search(r"(?m)^quickstart:.*\n((\t.*\n)+)", MAKEFILE)[1].splitlines()
    train, evaluate, generate = (shlex.split(line)[1:] for line in lines)
    cli(*train, "training.max_steps=2", "training.use_cpu=true")
    assert math.isfinite(json.loads(cli(*evaluate, "--json"))["perplexity"])
    assert cli(*generate).startswith(generate[-1])

    cli(*shown("docs/diagnostics.md", "hf-mhc", "inspect", "out/quickstart")[1:])
    assert (clone / "report.html").is_file()

    with hub.in_this_process(clone / "cache") as server:
        cli(*shown("docs/deploying.md", "hf-mhc", "push")[1:])
    assert "model.safetensors" in server.files("your-name/your-model", "trial")
    assert "your-name/your-model" in server.private

    without_package = "import sys; sys.modules['hf_mhc'] = None; " + shown("docs/deploying.md", "python", "-c")[2]
    printed = processes.python(without_package, cwd=clone, HF_HOME=clone / "home", HF_HUB_OFFLINE=1).stdout
    assert "generated_text" in printed


def test_the_preview_and_the_training_command_run(cli, clone):
    assert "Wind from the" in cli(*shown("docs/data.md", "hf-mhc", "preview")[1:])
    cli(*shown("docs/recipes.md", "hf-mhc", "train")[1:], "training.max_steps=2", "training.use_cpu=true")
    assert models.connections(hf_mhc.MHCForCausalLM.from_pretrained("out/lora"))


def test_the_whole_recipe_trains(cli, clone, plain_folder):
    [text] = manual.examples("docs/recipes.md", "yaml")
    Path("recipe.yaml").write_text(text.replace(models.SMOLLM2, str(plain_folder)))
    cli("train", "recipe.yaml", "training.max_steps=2", "training.use_cpu=true")
    assert models.connections(hf_mhc.MHCForCausalLM.from_pretrained("out/small-llama"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_part_of_a_recipe_is_valid(name, tmp_path):
    values = YAML(typ="safe", pure=True).load(RECIPES[name])
    rest = {
        "model": {"config": {"model_type": "llama", "vocab_size": 300}, "use_mhc": True},
        "data": {"train": "train.txt"},
        "training": {"output_dir": "out"} | values.pop("training", {}),
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(rest | values))
    if "compare" in values:
        assert load_plan(tmp_path / "recipe.yaml").baseline
    else:
        assert load_recipe(tmp_path / "recipe.yaml").model.mhc_enabled


def test_the_manual_lists_every_monkeypatch():
    section = (DOCS / "integrations.md").read_text().partition("## Monkeypatches")[2]
    cells = re.findall(r"(?m)^\| [\w-]+ \| (`.*?) \|", section)
    assert set(re.findall(r"`(.*?)`", "".join(cells))) == {target.function for target in patches.TARGETS.values()}


def test_the_manual_lists_every_command():
    listed = re.findall(r"(?m)^\| `hf-mhc ([\w-]+)", (DOCS / "recipes.md").read_text())
    assert sorted(listed) == sorted(arguments.build_parser()._subparsers._group_actions[0].choices)


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_the_stored_format_names_every_tensor(variant):
    section = (DOCS / "models.md").read_text().partition("## The stored format")[2]
    named = set(re.findall(r"`(?:\w+\.)?(\w+)`", section))
    stored = {key.rpartition(".")[2] for key in models.connections(models.moved(**models.VARIANTS[variant]))}
    assert stored and stored <= named


def test_the_guide_for_contributors_names_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]+)`", (DOCS / "contributing.md").read_text())
    missing = [path for path in paths if not (ROOT / path).exists() and not (ROOT / "hf_mhc" / path).exists()]
    assert paths and [path for path in missing if not path.startswith("out/")] == []


def test_what_is_generated_is_up_to_date():
    for name, make in runpy.run_path(DOCS / "generate.py")["GENERATED"].items():
        assert (DOCS / name).read_text() == make(), "Run make docs."


def test_the_site_builds_with_every_public_name_and_no_broken_link(tmp_path):
    processes.run(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    documented = set(re.findall(r'<h3 id="hf_mhc[\w.]*\.(\w+)"', (tmp_path / "reference/index.html").read_text()))
    assert set(hf_mhc.__all__) - documented == {"manifolds", "nn"}


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_the_links_outside_the_site_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https:|#)([^)#]+)#?([^)]*)\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
