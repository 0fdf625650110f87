"""Checkpoints load as they were saved, and one that is incomplete or contradicts its options is refused."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from hf_mhc import MHCConfig, MHCForCausalLM, retrofit
from tests.support import models, processes
from tests.support.models import FAMILIES, assert_near, assert_same, logits


@pytest.fixture
def damaged(moved_folder, tmp_path):
    return shutil.copytree(moved_folder, tmp_path / "damaged")


def edit_weights(folder, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_checkpoint_gets_the_intended_start_quietly(family, tmp_path, caplog, monkeypatch):
    models.plain(family).save_pretrained(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = MHCForCausalLM.from_pretrained(tmp_path)
    assert not caplog.records
    assert_same(model.state_dict(), retrofit(models.plain(family)).state_dict())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_round_trip(family, shard_size, dtype, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(models.save(models.plain(family), tmp_path / "base"), dtype=dtype)
    model = models.move_connections(retrofit(base, expansion_rate=3, sinkhorn_iters=5))
    model.save_pretrained(tmp_path / "out", max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("out/*.safetensors"))) > 1) == (shard_size == "40KB")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(logits(loaded), logits(model))


def test_base_tensors_keep_their_keys_and_added_ones_are_marked(plain_folder, moved_folder):
    base, stored = (load_file(folder / "model.safetensors") for folder in (plain_folder, moved_folder))
    assert_same({key: tensor for key, tensor in stored.items() if "_hc." not in key}, base)
    assert {tensor.dtype for key, tensor in stored.items() if "_hc." in key} == {torch.float32}


def test_usual_loading_arguments(plain_folder):
    model, report = MHCForCausalLM.from_pretrained(
        plain_folder.parent,
        subfolder=plain_folder.name,
        dtype="bfloat16",
        attn_implementation="eager",
        use_cache=False,
        local_files_only=True,
        output_loading_info=True,
    )
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.bfloat16, "eager", False)
    assert not report["missing_keys"]


def test_tied_embeddings_stay_tied(tmp_path):
    models.plain(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    retrofitted = MHCForCausalLM.from_pretrained(tmp_path / "base")
    retrofitted.save_pretrained(tmp_path / "out")
    from_scratch = MHCForCausalLM(MHCConfig(models.config(tie_word_embeddings=True)))
    for model in (retrofitted, AutoModelForCausalLM.from_pretrained(tmp_path / "out"), from_scratch):
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("key", ["model.layers.1.ffn_hc.bias_res", "model.layers.0.mlp.up_proj.weight"])
def test_a_missing_tensor_is_named(damaged, key):
    edit_weights(damaged, lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=key):
        AutoModelForCausalLM.from_pretrained(damaged)


def test_an_mhc_config_over_plain_weights_is_refused(damaged, plain_folder):
    shutil.copy(plain_folder / "model.safetensors", damaged)
    with pytest.raises(ValueError, match=r"lacks .*attn_hc"):
        MHCForCausalLM.from_pretrained(damaged)


def test_a_plain_config_over_mhc_weights_is_refused(damaged, plain_folder):
    shutil.copy(plain_folder / "config.json", damaged)
    with pytest.raises(ValueError, match="holds connections"):
        MHCForCausalLM.from_pretrained(damaged)


def test_architectures_does_not_decide(damaged):
    stored = json.loads((damaged / "config.json").read_text()) | {"architectures": ["LlamaForCausalLM"]}
    (damaged / "config.json").write_text(json.dumps(stored))
    assert_same(logits(MHCForCausalLM.from_pretrained(damaged)), logits(models.moved()))


@pytest.mark.parametrize("loader", [MHCForCausalLM, AutoModelForCausalLM])
@pytest.mark.parametrize("option", [{"expansion_rate": 2}, {"sinkhorn_iters": 3}])
def test_an_option_that_contradicts_the_checkpoint_is_refused(moved_folder, loader, option):
    with pytest.raises(ValueError, match=f"saved with {next(iter(option))}"):
        loader.from_pretrained(moved_folder, **option)


def test_checkpoint_may_differ_from_run_to_run(moved_folder):
    model = MHCForCausalLM.from_pretrained(moved_folder, checkpoint=True, expansion_rate=4)
    assert model.config.checkpoint
    assert_same(logits(model), logits(models.moved()))


def test_the_familys_own_class_does_not_drop_the_connections(moved_folder):
    with pytest.raises(ValueError, match="this is an mHC checkpoint"):
        LlamaForCausalLM.from_pretrained(moved_folder)


def test_layers_are_never_split_by_a_device_map(moved_folder, tmp_path):
    model = MHCForCausalLM.from_pretrained(
        moved_folder, device_map="auto", max_memory={"cpu": "150KB"}, offload_folder=tmp_path
    )
    assert set(model._no_split_modules) <= {type(module).__name__ for module in model.modules()}
    assert "disk" in model.hf_device_map.values()
    assert all(name.count(".") <= 2 for name in model.hf_device_map)
    assert_same(logits(model), logits(models.moved()))


def test_retrofit_with_disk_offload_runs_and_saves(plain_folder, tmp_path):
    model = MHCForCausalLM.from_pretrained(
        plain_folder, device_map="auto", max_memory={"cpu": "100KB"}, offload_folder=tmp_path / "offload"
    )
    assert "disk" in model.hf_device_map.values()
    assert_near(logits(model), logits(models.plain()))
    models.move_connections(model).save_pretrained(tmp_path / "out")
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "out")), logits(models.moved()))


def test_transformers_has_the_classes_before_and_after_it_replaces_its_module_object():
    processes.python(
        """
        import hf_mhc, transformers as before

        expected = hf_mhc.MHCForCausalLM
        import transformers.processing_utils
        import transformers as after

        assert before.MHCForCausalLM is after.MHCForCausalLM is expected
        """
    )


def test_a_new_process_needs_the_import_or_the_folders_code_which_hands_over(moved_folder, tmp_path):
    torch.save((models.IDS, logits(models.moved())), tmp_path / "expected.pt")
    done = processes.python(
        """
        import sys, pytest, torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        folder, scratch = sys.argv[1:]
        torch.manual_seed(77)
        with pytest.raises(ValueError, match="trust_remote_code"):
            AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
        assert "hf_mhc" not in sys.modules
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        assert isinstance(model, sys.modules["hf_mhc"].MHCForCausalLM)
        ids, expected = torch.load(scratch + "/expected.pt")
        with torch.no_grad():
            assert torch.equal(model(ids).logits, expected)
        AutoTokenizer.from_pretrained(folder)
        model.save_pretrained(scratch + "/again")
        """,
        moved_folder,
        tmp_path,
        HF_HOME=tmp_path / "home",
    )
    assert "[y/N]" not in done.stdout
    assert models.code_in(tmp_path / "again") == models.code_in(moved_folder)


@pytest.mark.parametrize(
    ("saved", "edited"), [({"channel_gains": True}, False), ({"boundary": "learned"}, "mean"), ({"first_layer": 0}, 1)]
)
def test_connections_that_the_config_does_not_call_for_are_refused(saved, edited, tmp_path):
    models.moved(**saved).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict.fromkeys(saved, edited)))
    with pytest.raises(ValueError, match="does not call for"):
        MHCForCausalLM.from_pretrained(tmp_path)


def test_fewer_layers_may_be_loaded(moved_folder):
    model = models.moved()
    model.config.num_hidden_layers = 2
    assert_same(logits(MHCForCausalLM.from_pretrained(moved_folder, num_hidden_layers=2)), logits(model))


@pytest.mark.parametrize(("name", "value"), [("sinkhorn_iters", 1), ("mixing_temperature", 4.0)])
def test_a_live_model_follows_an_option_on_which_no_tensor_depends(name, value, tmp_path):
    model = models.moved()
    setattr(model.config, name, value)
    assert_same(logits(model), logits(models.moved(**{name: value})))
    model.save_pretrained(tmp_path)
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(("name", "value"), [("manifold", "simplex"), ("expansion_rate", 2), ("connection", "history")])
def test_any_other_change_of_a_live_config_is_not_saved(name, value, tmp_path):
    model = models.moved()
    setattr(model.config, name, value)
    with pytest.warns(UserWarning, match=name):
        assert_same(logits(model), logits(models.moved()))
    with pytest.raises(ValueError, match=f"now says {name}"):
        model.save_pretrained(tmp_path)
