"""Stages, a sharded start and float8, in one process and in several."""

import copy

import pytest
import torch
import transformers

import hf_mhc
from hf_mhc.integrations.distributed import stages
from hf_mhc.models.families import FAMILIES
from hf_mhc.models.stacks import decoder_of
from tests.support import cluster, families, models, processes
from tests.support.models import IDS, assert_near, assert_same

KINDS = ["streams", "grouped"]
CAUSAL = sorted(FAMILIES & transformers.MODEL_FOR_CAUSAL_LM_MAPPING._model_mapping.keys())
USUAL = ["llama", "granite", "gemma2", "cohere", "qwen3_moe"]


def launch(count, *script):
    return processes.torchrun(count, *script, CUDA_VISIBLE_DEVICES="").stdout


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_several_processes_end_as_one_does(count, tmp_path):
    assert launch(count, "-m", cluster.__name__, tmp_path, *KINDS).count("passed") == count * len(cluster.CASES) * len(
        KINDS
    )


@pytest.mark.slow
def test_the_example_saves_what_its_stages_have_learned(tmp_path):
    launch(2, processes.ROOT / "examples/pipeline.py", tmp_path)
    ids = torch.arange(16)[None]
    assert hf_mhc.MHCForCausalLM.from_pretrained(tmp_path)(ids, labels=ids).loss < 2


def assert_stages_make_the_whole(whole, count):
    parts, passed = [copy.deepcopy(whole) for _ in range(count)], IDS
    for index, part in enumerate(parts):
        stage = hf_mhc.pipeline_stage(part, index, count)
        assert index == 0 or stages.arriving_streams(decoder_of(part)) == passed.shape[2]
        passed = stage(passed)
    assert_near(passed, whole(IDS, use_cache=False).logits)
    for logits in (passed, whole(IDS, use_cache=False).logits):
        logits.sin().sum().backward()
    found = {name: p.grad for part in parts for name, p in models.connections(part).items()}
    assert_near(found, {name: p.grad for name, p in models.connections(whole).items()})


@pytest.mark.parametrize(
    "options",
    [
        {},
        models.VARIANTS["tables"],
        {"connection": "grouped"},
        {"connection": "history"},
        {"boundary": "learned", "checkpoint": True},
    ],
    ids=str,
)
def test_the_streams_cross_each_boundary(options):
    assert_stages_make_the_whole(models.moved(**options).train(), 3)


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name in USUAL else pytest.mark.slow) for name in CAUSAL]
)
def test_a_family_is_cut_rightly_or_refused(model_type):
    whole = models.move_connections(hf_mhc.retrofit(families.plain(model_type, tie_word_embeddings=False)))
    try:
        assert_stages_make_the_whole(whole, 2)
    except ValueError as error:
        assert model_type not in USUAL and "cannot be cut into stages" in str(error)


def test_what_a_stage_cannot_do_is_refused(tmp_path):
    with pytest.raises(ValueError, match="tie_word_embeddings=False"):
        hf_mhc.pipeline_stage(hf_mhc.retrofit(models.plain(tie_word_embeddings=True)), 0, 2)
    with pytest.raises(ValueError, match="no stage 2 of 2"):
        hf_mhc.pipeline_stage(models.moved(), 2, 2)
    with pytest.raises(ValueError, match="Use fewer stages"):
        hf_mhc.pipeline_stage(models.moved(first_layer=1), 0, 3)
    hf_mhc.pipeline_stage(model := models.moved(), 1, 2)
    with pytest.raises(ValueError, match="one stage of a pipeline"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name in USUAL else pytest.mark.slow) for name in CAUSAL]
)
def test_a_start_on_the_meta_device_is_the_usual_one_or_refused(model_type):
    def build():
        torch.manual_seed(1)
        return hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(families.config(model_type), boundary="learned")).eval()

    try:
        model = hf_mhc.build_sharded(build, lambda _: None, "cpu")
    except ValueError as error:
        assert model_type not in USUAL and "cannot be repeated" in str(error)
        return
    after, usual = torch.get_rng_state(), build()
    assert_same((model.state_dict(), after), (usual.state_dict(), torch.get_rng_state()))
    assert_same(models.logits(model), models.logits(usual))
    assert model.num_parameters() == usual.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_float8_training_leaves_the_connections_in_fp32(kind):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    usual = models.moved(connection=kind, boundary="learned").to(torch.bfloat16).train()
    model = convert_to_float8_training(copy.deepcopy(usual), config=Float8LinearConfig(emulate=True))
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Float8Linear"
    assert_same(models.connections(model), models.connections(usual))
    found, expected = (
        torch.cat([each.flatten() for name, each in models.gradients(one).items() if "_hc." in name])
        for one in (model, usual)
    )
    assert found.dtype == torch.float32 and 0.9 < torch.cosine_similarity(found, expected, 0) < 1
