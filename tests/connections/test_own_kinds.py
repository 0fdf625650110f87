"""The kind and the manifold of docs/extending.md, which live outside the package."""

import json
import types

import pytest
import torch
from peft import LoraConfig

import hf_mhc
from hf_mhc import MHCForCausalLM, retrofit
from hf_mhc.connections import Site
from tests.support import families, kernels, manual, models, processes, training
from tests.support.models import IDS, assert_near, assert_same, logits

KIND, *_, MANIFOLD = manual.examples("docs/extending.md")
OPTIONS = {"connection": "attention_residual", "sublayers_a_block": 3}


@pytest.fixture
def page(own_registries):
    names = {"__name__": "page"}
    exec(KIND + MANIFOLD.partition("hf_mhc.check_connection")[0], names)
    return types.SimpleNamespace(**names)


def test_it_reads_as_the_module_in_transformers(page):
    inkling = pytest.importorskip("transformers.models.inkling2.modeling_inkling2")
    oracle = inkling.Inkling2BlockAttentionResidual(types.SimpleNamespace(hidden_size=16, _attn_implementation="eager"))
    ours = page.AttentionResidual(Site(page.AttentionResidual.Options(), 16, 0, 1e-6))
    ours.query.data = oracle.query.data = 3 * torch.randn(16)
    blocks = torch.randn(2, 5, 4, 16)
    assert_near(ours(blocks)[0], oracle(blocks[..., :-1, :], blocks[..., -1, :])[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "cohere"])
def test_it_trains_at_its_own_rate_with_peft_and_checkpointing_and_reloads(family, page, tmp_path):
    families.plain(family).save_pretrained(tmp_path / "base")
    base = MHCForCausalLM.from_pretrained(tmp_path / "base", checkpoint=True, **OPTIONS)
    model = hf_mhc.get_peft_model(base, LoraConfig(target_modules="all-linear"))
    hf_mhc.prepare_trainer(training.trainer(model, tmp_path, learning_rate=2e-5, max_steps=1)).train()
    queries = [p for name, p in model.named_parameters() if name.endswith("default.query")]
    assert queries[-1].abs().max().item() == pytest.approx(1e-2, rel=0.01)
    models.move_adapter(model).eval().save_pretrained(tmp_path / "adapter")
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))
    report = hf_mhc.inspect(model, IDS)
    assert report.verdict == "well" and len(report.sublayers) == len(queries) - 1
    assert "sublayers_a_block=3" in report.to_html() and "moved" in str(report)


def test_the_command_line_takes_it_from_a_plugin_and_says_when_it_is_missing(
    cli, own_registries, plain_folder, tmp_path
):
    (tmp_path / "kind_of_a_user.py").write_text(KIND)
    retrofitting = ["retrofit", plain_folder, tmp_path / "out", "--connection", "attention_residual"]
    assert "register it first" in cli(*retrofitting, status=1)
    cli(*retrofitting, "--sublayers-a-block", 2, "--plugin", tmp_path / "kind_of_a_user.py")
    assert json.loads((tmp_path / "out/config.json").read_text())["sublayers_a_block"] == 2
    assert "have not moved" in cli("inspect", tmp_path / "out")
    hf_mhc.options.KINDS.pop("attention_residual")
    with pytest.raises(ValueError, match=r"Unknown connection 'attention_residual'.*register_connection"):
        MHCForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.slow
def test_a_comparisons_processes_get_a_kind_that_they_cannot_import(page, cli, plain_folder, tmp_path):
    recipe = {
        "model": {"name_or_path": str(plain_folder), "mhc": {"enabled": True, **OPTIONS}},
        "data": {"train": str(processes.ROOT / "recipes/data/harbour-log-train.txt"), "max_length": 16},
        "connection_lr": {"query": 0.1},
        "training": {"output_dir": str(tmp_path / "out"), "max_steps": 2, "use_cpu": True},
        "compare": {"seeds": [0]},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    plain, own = json.loads(cli("compare", tmp_path / "recipe.yaml", "--json"))
    assert own["trained_parameters"] - plain["trained_parameters"] == 7 * 32


def test_a_manifold_without_a_backward_method_runs_on_the_kernels(page):
    kernels.assert_matches_reference("cpu", kernels.inputs(manifold=page.Averaging()), page.Averaging())
    assert_same(logits(retrofit(models.plain().bfloat16(), manifold="averaging")), logits(models.plain().bfloat16()))


@pytest.mark.parametrize("variant", ["sinkhorn", "simplex", "softmax", "learned", "gains"])
def test_the_built_in_kinds_pass_the_check(variant):
    options = dict(models.VARIANTS[variant])
    hf_mhc.check_connection(options.pop("connection", "streams"), **options)


def _not_saved(self, blocks):
    self.noise = getattr(self, "noise", None) or 1 + float(torch.rand(()))
    hidden, pending = super(type(self), self).read(blocks)
    return hidden + self.noise, pending


FAULTS = {
    "claims an exact start": {"starts_exactly": classmethod(lambda cls, options: True)},
    "gets no gradient": {"start": lambda self: {"query": torch.zeros(16), "idle": torch.zeros(1)}},
    "gives a slope": {"write": staticmethod(lambda pending, update: pending[0] + update.detach().unsqueeze(-2))},
    "each token by itself": {"enter": staticmethod(lambda hidden, options: hidden.cumsum(1).unsqueeze(-2))},
    "returns a parameter": {"read": lambda self, blocks: (blocks.sum(-2), (blocks, self.query[0]))},
    "saving and loading": {"read": _not_saved},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_names_a_fault(fault, page):
    hf_mhc.register_connection("faulty", type("Faulty", (page.AttentionResidual,), FAULTS[fault]))
    with pytest.raises(ValueError, match=fault):
        hf_mhc.check_connection("faulty")


def test_a_wrong_registration_is_refused(page):
    for name, kind, message in (
        ("streams", page.AttentionResidual, "built in"),
        ("own", page.Averaging, "subclass of hf_mhc.Connection"),
        ("own", type("Empty", (hf_mhc.Connection,), {}), "lacks the method start"),
    ):
        with pytest.raises(ValueError, match=message):
            hf_mhc.register_connection(name, kind)
    with pytest.raises(ValueError, match="sublayers_a_block must be a whole number from 1"):
        retrofit(models.plain(), connection="attention_residual", sublayers_a_block=0)
