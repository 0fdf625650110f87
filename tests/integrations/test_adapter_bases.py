"""An adapter reloads on the weights that it was trained on, or says why it cannot."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import find_adapter_config_file

import hf_mhc
from hf_mhc import MHCForCausalLM
from tests.support import hub, models, processes
from tests.support.models import assert_near, assert_same, logits


def adapted(base, config=None):
    return models.move_adapter(hf_mhc.get_peft_model(base, config or peft.LoraConfig())).eval()


def other_weights():
    return models.move_adapter(models.plain())


@pytest.mark.parametrize("where", [{"subfolder": "later"}, {"variant": "later"}])
@pytest.mark.parametrize("change", [lambda model: model, hf_mhc.retrofit], ids=["plain", "mHC"])
def test_it_remembers_where_in_the_folder_its_base_is(where, change, tmp_path):
    change(models.plain()).save_pretrained(tmp_path / "base")
    change(other_weights()).save_pretrained(
        tmp_path / "base" / where.get("subfolder", ""), variant=where.get("variant")
    )
    model = adapted(MHCForCausalLM.from_pretrained(tmp_path / "base", **where))
    model.save_pretrained(tmp_path / "adapter")
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))
    with pytest.raises((OSError, ValueError), match="this is an mHC adapter"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


def merged_rows(folder):
    tokens = peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[int(models.IDS[0, 0])])
    return models.move_adapter(peft.get_peft_model(MHCForCausalLM.from_pretrained(folder), tokens)).merge_and_unload()


UNNAMED = {
    "merged": lambda folder: adapted(MHCForCausalLM.from_pretrained(folder)).merge_and_unload(),
    "merged in one row": merged_rows,
    "trained": lambda folder: models.move_adapter(MHCForCausalLM.from_pretrained(folder)),
    "trained before the retrofit": lambda folder: hf_mhc.retrofit(
        models.move_adapter(AutoModelForCausalLM.from_pretrained(folder))
    ),
    "from a config": lambda folder: MHCForCausalLM(hf_mhc.MHCConfig.from_pretrained(folder)),
}


@pytest.mark.parametrize("how", UNNAMED)
def test_the_save_says_when_no_checkpoint_holds_the_base(how, plain_folder, tmp_path):
    (base := UNNAMED[how](plain_folder)).save_pretrained(tmp_path / "base")
    model = adapted(base)
    with pytest.warns(UserWarning, match="cannot name its base"):
        model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"pass it to peft\.PeftModel"):
        MHCForCausalLM.from_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(MHCForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_near(logits(loaded), logits(model))


@pytest.mark.filterwarnings("error:.*cannot name")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_is_no_change_but_a_base_that_was_replaced_is_refused(dtype, tmp_path):
    models.plain().save_pretrained(tmp_path / "base")
    model = adapted(hf_mhc.retrofit(AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype)).float())
    model.save_pretrained(tmp_path / "adapter")
    for again in ("float32", "bfloat16", "float16"):
        assert MHCForCausalLM.from_pretrained(tmp_path / "adapter", dtype=again).dtype == getattr(torch, again)
    other_weights().save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="trained on other weights"):
        MHCForCausalLM.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("loader", [MHCForCausalLM, AutoModelForCausalLM])
def test_the_arguments_of_transformers_for_an_adapter(loader, moved_folder, tmp_path):
    model = adapted(MHCForCausalLM.from_pretrained(moved_folder))
    model.save_pretrained(tmp_path / "first")
    if loader is AutoModelForCausalLM and not find_adapter_config_file(str(tmp_path), subfolder="first"):
        pytest.skip("This Transformers finds no adapter in a local subfolder, for a plain model either.")
    arguments = {"adapter_kwargs": {"subfolder": "first"}, "adapter_name": "ours", "output_loading_info": True}
    loaded, report = loader.from_pretrained(tmp_path, **arguments)
    assert_same(logits(loaded), logits(model))
    assert loaded.active_adapter == "ours" and not report["missing_keys"]


def test_on_the_hub_it_keeps_its_bases_commit_and_is_not_loaded_in_part(moved_folder, tmp_path):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    other_weights().save_pretrained(tmp_path / "newer")
    adapted(MHCForCausalLM.from_pretrained(moved_folder)).save_pretrained(tmp_path / "whole")
    code = """
        import time, hf_mhc, huggingface_hub, peft, pytest
        from tests.support import models

        time.sleep, load = lambda seconds: None, hf_mhc.MHCForCausalLM.from_pretrained
        model = models.move_adapter(hf_mhc.get_peft_model(load("maker/base"), peft.LoraConfig())).eval()
        model.save_pretrained("adapter")
        huggingface_hub.upload_folder(repo_id="maker/base", folder_path="newer")
        models.assert_near(models.logits(load("maker/base")), models.logits(models.move_adapter(models.plain())))
        models.assert_same(models.logits(load("adapter")), models.logits(model))
        with pytest.raises(OSError, match="did not answer for mhc_config.json"):
            load("tester/faltering")
    """
    with hub.serve() as server:

        class Faltering(server.RequestHandlerClass):
            def do_HEAD(self):
                if self.path.endswith("adapter_config.json") and "maker/base" in self.path:
                    return self.reply({}, 404)  # As a mirror does, without the Hub's headers.
                return self.reply({}, 503) if self.path.endswith("mhc_config.json") else self.route()

        server.RequestHandlerClass = Faltering
        server.repos |= {"maker/base": files(moved_folder), "tester/faltering": files(tmp_path / "whole")}
        processes.python(code, cwd=tmp_path, **server.client_environment(tmp_path / "home"))
