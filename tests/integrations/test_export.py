"""What the exporters write runs without this package, and computes what the model does."""

import copy
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from transformers import AutoTokenizer, exporters

import hf_mhc
from hf_mhc.cli import main
from hf_mhc.integrations import onnx as exporting
from tests.support import manual, models, native, processes
from tests.support.models import IDS, assert_near, logits

OTHER_IDS = torch.randint(2, models.VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(1))
FREE = {"input_ids": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}, "use_cache": None}
INPUTS = {"input_ids": IDS, "use_cache": False}


def small(family="llama", **options):
    return models.move_connections(hf_mhc.retrofit(models.plain(family, num_hidden_layers=2), **options))


def in_onnx_runtime(program):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return torch.from_numpy(session.run(None, {"input_ids": OTHER_IDS.numpy()})[0])


def count_nodes(graph):
    return sum(1 + sum(count_nodes(each.g) for each in node.attribute if each.HasField("g")) for node in graph.node)


# Between them, these have every operation but Sinkhorn's, which the tests below have.
QUICK = ("static simplex", "permutations", "history with gains", "native")
EVERY = [*models.VARIANTS, "one stream", "parallel", "native"]


@pytest.mark.parametrize("variant", [pytest.param(v, marks=[] if v in QUICK else [pytest.mark.slow]) for v in EVERY])
def test_every_kind_exports_with_any_batch_and_length(variant):
    others = {"one stream": {"expansion_rate": 1}, "parallel": {"family": "cohere"}}
    if variant == "native":
        model = hf_mhc.fuse(native.eager("hy_v4", num_hidden_layers=1))
    else:
        model = small(**(models.VARIANTS | others)[variant])
    program = torch.export.export(model, (), INPUTS, dynamic_shapes=FREE)
    expected = logits(model, OTHER_IDS)
    assert "hf_mhc" not in program.graph_module.code
    assert_near(program.module()(input_ids=OTHER_IDS, use_cache=False).logits, expected)
    if variant != "native":
        assert_near(in_onnx_runtime(torch.onnx.export(program, verbose=False)), expected)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_saved_program_runs_without_the_package(strict, tmp_path):
    model = small()
    torch.export.save(
        torch.export.export(model, (), INPUTS, dynamic_shapes=FREE, strict=strict), tmp_path / "model.pt2"
    )
    torch.save((OTHER_IDS, logits(model, OTHER_IDS)), tmp_path / "case.pt")
    processes.python(
        """
        import sys, torch, transformers.modeling_outputs
        sys.modules["hf_mhc"] = None
        ids, expected = torch.load("case.pt")
        model = torch.export.load("model.pt2").module()
        torch.testing.assert_close(model(input_ids=ids, use_cache=False).logits, expected)
        """,
        cwd=tmp_path,
    )


@pytest.mark.slow
def test_the_graph_does_not_grow_with_sinkhorns_rounds():
    def nodes(model):
        program = torch.onnx.export(model, (), kwargs=INPUTS, dynamic_shapes=FREE, verbose=False)
        assert_near(in_onnx_runtime(program), logits(model, OTHER_IDS))
        return count_nodes(program.model_proto.graph)

    assert nodes(small(sinkhorn_iters=201)) < nodes(models.plain(num_hidden_layers=2)) + 4 * 45


@pytest.mark.parametrize("exporter", ["Dynamo", pytest.param("Onnx", marks=pytest.mark.slow)])
def test_transformers_exporters_take_it_with_a_cache(exporter):
    model, config = small(), getattr(exporters, f"{exporter}Config")(dynamic=True)
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    exported = getattr(exporters, f"{exporter}Exporter")().export_for_generation(model, inputs, config)
    if not hasattr(exported, "runners"):
        pytest.skip("This version of Transformers cannot run what it exports.")
    for stage, (_, given) in exporters.utils.decompose_for_generation(model, inputs).items():
        runner = exported.runners[stage]
        actual = runner(share_inputs=False, **copy.deepcopy({name: given[name] for name in runner.metadata.kwargs}))
        assert_near(actual["logits"], model(**given).logits)


@pytest.mark.parametrize("family", ["mixtral"])
def test_the_command_writes_a_checked_graph_and_the_tokenizer(family, cli, tmp_path):
    model = models.move_connections(hf_mhc.retrofit(models.plain(family, num_hidden_layers=2, sliding_window=5)))
    folder, out = models.save(model, tmp_path / "model"), tmp_path / "out"
    AutoTokenizer.from_pretrained(folder, notes_file=str(tmp_path / "notes")).save_pretrained(folder)
    assert "PyTorch's tokens" in cli("export", folder, out, "--format", "onnx")
    assert {"model.onnx", "tokenizer.json"} <= {path.name for path in out.iterdir()}
    assert {node.domain for node in onnx.load(out / "model.onnx").graph.node} == {""}
    written = b"".join(processes.contents(out).values())
    assert not any(str(path).encode() in written for path in (tmp_path, processes.ROOT, Path(torch.__file__).parent))
    with pytest.raises(ValueError, match="from PyTorch's"):
        exporting.check(models.move_connections(model, seed=3), out)
    assert "not empty" in cli("export", folder, out, status=1)
    assert "holds a model" in cli("export", folder, folder, "--overwrite", status=1)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_positions_that_change_with_the_length_are_refused_by_name(rope, cli, tmp_path):
    folder = models.save(models.plain(rope_parameters=rope | {"rope_theta": 1e4, "factor": 2.0}), tmp_path / "model")
    assert f"rope_type {rope['rope_type']!r}" in cli("export", folder, tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_a_missing_library_is_to_be_installed_by_its_own_name(cli, moved_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert cli("export", moved_folder, tmp_path, status=1).endswith("Run: pip install onnxruntime\n")


def test_the_manuals_route_to_onnx_runtime(tmp_path, monkeypatch):
    [command] = [line for line in manual.commands("docs/deploying.md") if line[-2:] == ["--format", "onnx"]]
    model = small()
    models.save(model, tmp_path / command[2])
    monkeypatch.chdir(tmp_path)
    assert main(command[1:]) == 0
    prompt = models.tokenizer()("Harbour log.", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=8, eos_token_id=None)[0].tolist()
    [code] = manual.examples("docs/deploying.md", "py")
    check = f"import sys; assert tokens == {expected} and not {{'torch', 'hf_mhc'}} & sys.modules.keys()"
    processes.python(code + check, cwd=tmp_path)
