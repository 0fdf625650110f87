"""A checkpoint's own code gives the live model's results, in a process that cannot import this package."""

import ast
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import hf_mhc
from hf_mhc import retrofit
from hf_mhc.connections.registry import CONNECTIONS
from hf_mhc.core.mhc_manifolds import MANIFOLDS
from hf_mhc.models.families import FAMILIES, WRAPPERS
from hf_mhc.options import KINDS
from tests.support import families, models, processes, without_package, wrappers
from tests.support.models import IDS, assert_near, assert_same

TEXT = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
GROUPED = {"connection": "grouped", "expansion_rate": 2, "channel_gains": True}
# These cover a parallel block, three sublayers, layers that return tuples, experts, and images added between layers.
UNUSUAL = [
    ("cohere", {}),
    ("cohere", GROUPED),
    ("gemma4_text", GROUPED),
    ("bloom", {}),
    ("mixtral", {}),
    ("qwen3_vl", {}),
    ("llava", models.VARIANTS["tables"]),
]
SAME = [*models.VARIANTS, "ternary", "classifier", "text of llama4", *(f"{name} {own}" for name, own in UNUSUAL)]


class Cases:
    """A collection of saved models, each with a job for the process without the package, and its expected result."""

    def __init__(self, folder):
        self.folder, self.jobs, self.expected, self.found = folder, {}, {}, {}

    def add(self, name, model, inputs=TEXT, **arguments):
        folder = self.folder / f"model{len(self.jobs)}"
        model.save_pretrained(folder)
        self.jobs[name] = ("run", {"folder": str(folder), "inputs": inputs, **arguments})
        self.expected[name] = without_package.observe(model, inputs)
        return folder

    def add_family(self, name, model_type, options):
        if model_type in WRAPPERS:
            plain = wrappers.plain(model_type)
            plain.generation_config.suppress_tokens = [wrappers.IMAGE_TOKEN, wrappers.IMAGE_TOKEN - 1]
            how = {"inputs": wrappers.inputs(plain), "auto": "AutoModelForImageTextToText"}
        else:
            plain, how = families.plain(model_type), {}
        if model_type == "youtu":
            plain.get_input_embeddings().weight.data[0] = 0  # As Transformers does whenever it loads this family.
        self.add(name, models.move_connections(retrofit(plain, **options)), **how)

    def run(self):
        torch.save(self.jobs, self.folder / "jobs.pt")
        processes.run(sys.executable, "-P", without_package.__file__, self.folder, HF_HOME=self.folder / "home")
        self.found = torch.load(self.folder / "results.pt", weights_only=False)
        return self

    def folder_of(self, name):
        return Path(self.jobs[name][1]["folder"])

    def check(self, name):
        found, expected = self.found[name], self.expected[name]
        assert isinstance(found, dict), found
        assert found["dtypes"] == {torch.float32}
        torch.testing.assert_close(found["outputs"], expected["outputs"], rtol=0, atol=1e-4)
        assert_near(found["hidden"], expected["hidden"])
        assert_near(found["gradients"], expected["gradients"], relative=1e-3)
        assert_same(found.get("tokens"), expected.get("tokens"))


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def cases(tmp_path_factory, moved_folder):
    cases = Cases(tmp_path_factory.mktemp("standalone"))
    for name, options in models.VARIANTS.items():
        cases.add(name, models.moved(**options))
    for model_type, options in UNUSUAL:
        cases.add_family(f"{model_type} {options}", model_type, options)
    cases.add("ternary", models.moved("bitnet", full_prec_under_bitnet=False))
    classifier = transformers.AutoModelForSequenceClassification.from_config(models.config(num_labels=3))
    classifier = models.move_connections(retrofit(models.randomise_base(classifier).eval()))
    cases.add("classifier", classifier, auto="AutoModelForSequenceClassification")
    folder = cases.add("text of llama4", models.move_connections(retrofit(wrappers.plain("llama4"))))
    cases.expected["text of llama4"] = without_package.observe(AutoModelForCausalLM.from_pretrained(folder), TEXT)

    cases.add("bf16", models.moved().bfloat16(), dtype="bfloat16")
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "layers.2", "norm", "rotary_emb")}
    places |= {"model.layers.1": "disk", "lm_head": "cpu"}
    cases.add("offloaded", models.moved(), device_map=places, offload_folder=str(cases.folder / "offloaded"))
    for name in ("sinkhorn", "tables", "history"):
        cases.jobs[f"edited {name}"] = ("edited", {"folder": str(cases.folder_of(name)), "ids": IDS})
    cases.jobs["pipeline"] = ("pipeline", {"folder": str(moved_folder)})
    cases.jobs["resized"] = ("resized", {"folder": str(cases.folder_of("tables")), "size": models.VOCABULARY + 6})

    edit(cases.add("fewer connections", models.moved()), first_layer=1)
    edit(cases.add("more connections", models.moved(first_layer=1)), first_layer=0)
    edit(cases.add("edited option", models.moved()), channel_gains=True)
    with mock.patch.dict(CONNECTIONS), mock.patch.dict(KINDS), mock.patch.dict(MANIFOLDS):
        hf_mhc.register_connection("mine", type("Mine", (hf_mhc.StreamConnection,), {}))
        hf_mhc.register_manifold("mine", type("Mine", (MANIFOLDS["unconstrained"],), {}))
        cases.add("own kind", models.moved(connection="mine"))
        cases.add("own manifold", models.moved(manifold="mine"))
    return cases.run()


@pytest.mark.parametrize("name", SAME)
def test_the_folder_computes_what_the_live_model_does(cases, name):
    cases.check(name)


@pytest.mark.parametrize("name", ["sinkhorn", "grouped", "history", "classifier", "mixtral {}", "qwen3_vl {}"])
def test_saved_again_it_is_the_same_checkpoint(cases, name):
    first, job = cases.folder_of(name), cases.jobs[name][1]
    again, auto = Path(f"{first}-again"), getattr(transformers, job.get("auto", "AutoModelForCausalLM"))
    assert models.code_in(again) == models.code_in(first)
    before, after = auto.from_pretrained(first), auto.from_pretrained(again)
    assert after.config.to_diff_dict() == before.config.to_diff_dict()
    assert str(cases.folder) not in (again / "config.json").read_text()
    assert_same(after.state_dict(), before.state_dict())


def test_in_bf16_the_connections_stay_in_fp32(cases):
    found = cases.found["bf16"]
    assert found["dtypes"] == {torch.float32} and found["outputs"].dtype == torch.bfloat16
    assert_near(found["outputs"], cases.expected["bf16"]["outputs"], relative=0.03)


def test_tables_follow_a_new_vocabulary(cases):
    model = AutoModelForCausalLM.from_pretrained(f"{cases.folder_of('tables')}-resized")
    assert_near(cases.found["resized"], models.logits(model, torch.tensor([[5, models.VOCABULARY + 5]])))


def test_a_device_map_and_a_pipeline(cases, moved_folder):
    assert_near(cases.found["offloaded"]["outputs"], cases.expected["offloaded"]["outputs"])
    assert_same(cases.found["offloaded"]["tokens"], cases.expected["offloaded"]["tokens"])
    assert cases.found["pipeline"] == without_package.pipeline(str(moved_folder))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own kind", "no code for the connection 'mine'"),
        ("own manifold", "no code for the manifold 'mine'"),
        ("edited option", "lacks model.layers.0.attn_read_hc"),
        ("fewer connections", "holds connections (model.layers.0.attn_hc"),
        ("more connections", "lacks model.layers.0.attn_hc"),
    ],
)
def test_the_load_says_what_is_missing(cases, name, message):
    assert message in cases.found[name]


def test_every_checkpoint_has_the_core_unchanged(cases):
    core = models.code_in(Path(hf_mhc.__file__).parent / "core")
    assert "modeling_mhc.py" in core
    assert all(models.code_in(cases.folder_of(name)) == core for name in (*SAME, "own kind"))


def test_the_core_needs_only_torch_and_transformers(moved_folder):
    nodes = [node for code in models.code_in(moved_folder).values() for node in ast.walk(ast.parse(code))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch", "transformers"}


@pytest.mark.parametrize("name", ["sinkhorn", "tables", "history"])
def test_a_model_pickles_loads_with_fewer_layers_and_is_pruned(cases, name):
    found, folder = cases.found[f"edited {name}"], cases.folder_of(name)
    assert isinstance(found, dict), found
    assert_near(found["pickled"], cases.expected[name]["outputs"])
    assert_near(found["shorter"], models.logits(AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=2)))
    assert_near(found["pruned"], models.logits(AutoModelForCausalLM.from_pretrained(f"{folder}-pruned")))


def test_an_older_checkpoint_gets_the_code_when_it_is_saved_again(moved_folder, tmp_path):
    older = shutil.copytree(moved_folder, tmp_path / "older")
    (older / "modeling_mhc.py").write_text("from hf_mhc import MHCConfig, MHCForCausalLM\n")
    AutoModelForCausalLM.from_pretrained(older, trust_remote_code=True).save_pretrained(older)
    assert models.code_in(older) == models.code_in(moved_folder)


@pytest.mark.slow
def test_every_family(tmp_path):
    cases = Cases(tmp_path)
    causal = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name in FAMILIES]
    for name in [*causal, *(name for name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name in WRAPPERS)]:
        cases.add_family(name, name, {})
    failures = {}
    for name in cases.run().jobs:
        try:
            cases.check(name)
        except AssertionError as error:
            failures[name] = str(error)[:200]
    assert not failures, json.dumps(failures, indent=1)
