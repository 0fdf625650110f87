"""Vision, speech, encoder and encoder-decoder models of Transformers do all that a decoder does."""

import copy
import gc
import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModel

import hf_mhc
from hf_mhc.models.families import FAMILIES, WRAPPERS
from tests.models.test_standalone import Cases
from tests.support import hub, models, sweep, wrappers
from tests.support.models import IDS, assert_near, assert_same

HEADS = {
    "vit": "AutoModelForImageClassification",
    "dinov3_vit": "AutoModelForImageClassification",
    "dinov2": "AutoModelForImageClassification",
    "swin": "AutoModelForImageClassification",
    "clip": "AutoModel",
    "siglip": "AutoModel",
    "modernbert": "AutoModelForMaskedLM",
    "esm": "AutoModelForTokenClassification",
    "whisper": "AutoModelForSpeechSeq2Seq",
    "t5": "AutoModelForSeq2SeqLM",
}
SWIN = {
    "embed_dim": 16,
    "depths": [2, 2],
    "num_heads": [2, 2],
    "image_size": 32,
    "window_size": 4,
    "drop_path_rate": 0.0,
}
every_type = pytest.mark.parametrize("model_type", HEADS)


def tiny(model_type):
    """Return a plain model with a head, and inputs for which it returns a loss."""
    auto = getattr(transformers, HEADS[model_type])
    if transformers.CONFIG_MAPPING[model_type] not in auto._model_mapping:
        pytest.skip("This Transformers has no such head for the type.")
    if model_type == "swin":
        plain, inputs = sweep.perturbed(auto.from_config(transformers.SwinConfig(**SWIN))).eval(), {}
        inputs["pixel_values"] = torch.randn(1, 3, 32, 32)
    else:
        plain, inputs = sweep.tiny(model_type, auto)
    if model_type == "t5":
        plain.config.decoder_start_token_id = plain.generation_config.decoder_start_token_id = 0
    if model_type in ("clip", "siglip"):
        pairs = {"input_ids": IDS[:, :7], "pixel_values": torch.randn(2, *inputs["pixel_values"].shape[1:])}
        return plain, pairs | {"return_loss": True}
    labels = torch.tensor([1]) if "pixel_values" in inputs else IDS[:1, :7] % (2 if model_type == "esm" else 200)
    return plain, inputs | {"labels": labels}


def moved(model_type, **options):
    plain, inputs = tiny(model_type)
    return models.move_connections(hf_mhc.retrofit(plain, **options)), inputs


@torch.no_grad()
def results(model, inputs):
    return sweep.outputs(model.eval(), inputs)


def gradients(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    model(**inputs).loss.backward()
    return torch.cat([each.grad.flatten() for each in models.connections(model).values()])


@every_type
def test_it_starts_exactly_trains_and_loads_by_the_same_auto_class(model_type, tmp_path):
    plain, inputs = tiny(model_type)
    auto = getattr(transformers, HEADS[model_type])
    plain.save_pretrained(tmp_path / "plain")
    model = getattr(hf_mhc, "MHC" + HEADS[model_type].replace("AutoModelFor", "For").removeprefix("Auto"))
    model = model.from_pretrained(tmp_path / "plain")
    assert isinstance(model, type(plain))
    assert_near(*(sweep.outputs(each, inputs, output_hidden_states=True) for each in (model, plain)))

    before = model(**inputs).loss
    row = {name: value[0] for name, value in inputs.items() if name != "return_loss"}
    args = transformers.TrainingArguments(tmp_path, max_steps=4, use_cpu=True, save_strategy="no", report_to="none")
    collate = (lambda rows: inputs) if "return_loss" in inputs else None
    transformers.Trainer(models.freeze_base(model), args, collate, [row]).train()
    assert model.eval()(**inputs).loss < before

    models.move_connections(model).save_pretrained(tmp_path / "out")
    assert_near(results(auto.from_pretrained(tmp_path / "out"), inputs), results(model, inputs), 1e-5)
    with pytest.raises(ValueError, match="this is an mHC checkpoint"):
        type(plain).from_pretrained(tmp_path / "out")


@every_type
def test_activation_checkpointing_gives_the_same_gradients(model_type):
    model, inputs = moved(model_type)
    inputs |= {"use_cache": False} if model.can_generate() else {}
    checkpointed, _ = moved(model_type, checkpoint=True)
    checkpointed.load_state_dict(model.state_dict())
    assert checkpointed.is_gradient_checkpointing
    assert_near(gradients(checkpointed.train(), inputs), gradients(model.train(), inputs))


@pytest.mark.parametrize("model_type", ["vit", "clip", "whisper", "t5"])
def test_an_adapter_holds_the_connections_and_merges(model_type, tmp_path):
    plain, inputs = tiny(model_type)
    plain.save_pretrained(tmp_path / "base")
    mhc_class = hf_mhc.retrofit(plain).public_class()
    lora = peft.LoraConfig(r=2, target_modules=["q"] if model_type == "t5" else r".*\.(q_proj|query)")
    model = models.move_adapter(hf_mhc.get_peft_model(mhc_class.from_pretrained(tmp_path / "base"), lora))
    expected = results(model, inputs)
    model.save_pretrained(tmp_path / "adapter")
    loaded = mhc_class.from_pretrained(tmp_path / "adapter")
    assert_near(results(loaded, inputs), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_near(results(mhc_class.from_pretrained(tmp_path / "merged"), inputs), expected, 1e-3)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("model_type", ["whisper", "t5"])
def test_generation_with_a_cache_equals_that_without(model_type, beams):
    model, inputs = moved(model_type)
    model.generation_config.begin_suppress_tokens = None
    given = {model.main_input_name: inputs[model.main_input_name], "num_beams": beams, "max_new_tokens": 5}
    assert_same(model.generate(**given, min_new_tokens=5), model.generate(**given, min_new_tokens=5, use_cache=False))


def test_a_decoder_that_is_deeper_than_its_encoder_gets_a_cache_of_its_own_depth():
    plain = sweep.tiny("mbart")[0]
    assert plain.config.decoder_layers > plain.config.encoder_layers
    config = hf_mhc.retrofit(copy.deepcopy(plain)).config
    assert config.get_text_config(decoder=True).num_hidden_layers == plain.config.decoder_layers


def test_seq2seq_trainer_trains_resumes_and_generates(tmp_path):
    rows = [{"input_ids": row, "labels": row[:5]} for row in IDS.tolist()]
    settings = {"max_steps": 2, "save_steps": 1, "predict_with_generate": True, "generation_max_length": 4}
    args = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to="none", **settings)
    first, second = (transformers.Seq2SeqTrainer(moved("t5")[0], args, train_dataset=rows) for _ in range(2))
    first.train()
    second.train(str(tmp_path / "checkpoint-1"))
    assert_near(models.connections(second.model), models.connections(first.model))
    assert first.predict(rows).predictions.shape[0] == len(rows)


def test_t5_in_fp16_whose_layers_clamp_their_residual():
    plain, inputs = tiny("t5")
    plain.half()
    assert_near(results(hf_mhc.retrofit(copy.deepcopy(plain)), inputs), results(plain, inputs), 2e-3)


@pytest.mark.parametrize("model_type", ["vit", "t5"])
def test_it_compiles_to_one_graph(model_type):
    model, inputs = moved(model_type)
    inputs |= {"use_cache": False} if model.can_generate() else {}
    expected = gradients(model, inputs)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_near(gradients(model, inputs), expected)


def test_without_the_package(tmp_path):
    cases = Cases(tmp_path)
    for model_type, auto in HEADS.items():
        model, inputs = moved(model_type)
        model.save_pretrained(tmp_path / model_type)
        cases.jobs[model_type] = ("loss", {"folder": str(tmp_path / model_type), "inputs": inputs, "auto": auto})
        cases.expected[model_type] = model(**inputs).loss.detach()
    found = cases.run().found
    assert not [each for each in found.values() if isinstance(each, str)]
    assert_near(found, cases.expected)


def test_a_pushed_card_shows_the_auto_class_that_loads_the_model(tmp_path):
    model, inputs = moved("vit")
    with hub.in_this_process(tmp_path) as server:
        model.push_to_hub("tester/vit")
        assert (
            b"AutoModelForImageClassification.from_pretrained('tester/vit'" in server.repos["tester/vit"]["README.md"]
        )
        loaded = transformers.AutoModelForImageClassification.from_pretrained("tester/vit")
    assert_near(results(loaded, inputs), results(model, inputs), 1e-5)


def stacks_in(model):
    return sorted({name.partition(".layers.")[0] for name in models.connections(model)})


def test_layers_chooses_the_stacks_and_the_checkpoint_remembers_them(tmp_path):
    plain = wrappers.plain("llava")
    inputs, tower = wrappers.inputs(plain), "model.vision_tower"
    assert stacks_in(hf_mhc.retrofit(copy.deepcopy(plain))) == ["model.language_model"]
    model = hf_mhc.retrofit(copy.deepcopy(plain), inputs, layers=[tower, "model.language_model"])
    assert len(stacks_in(model)) == 2
    assert_near(results(model, inputs), results(plain, inputs))
    models.move_connections(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert_near(results(loaded, inputs), results(model, inputs), 1e-5)


def test_layers_needs_no_example_for_a_tower_or_an_encoder(tmp_path):
    model = hf_mhc.retrofit(wrappers.plain("llava"), layers="model.vision_tower")
    assert [name.startswith("model.vision_tower") for name in stacks_in(model)] == [True]
    tiny("whisper")[0].save_pretrained(tmp_path)
    model = hf_mhc.MHCForSpeechSeq2Seq.from_pretrained(tmp_path, layers="model.encoder.layers")
    assert stacks_in(model) == ["model.encoder"]
    with pytest.raises(ValueError, match=r"Did you mean 'model\.encoder\.layers'"):
        hf_mhc.MHCForSpeechSeq2Seq.from_pretrained(tmp_path, layers="model.encoder.layer")


def test_an_encoder_loads_alone_and_a_pruned_stack_is_stored_as_it_is(tmp_path):
    model, inputs = moved("t5", boundary="learned")
    model.save_pretrained(tmp_path / "whole")
    encoder = transformers.AutoModelForTextEncoding.from_pretrained(tmp_path / "whole")
    assert_near(encoder(IDS)[0], model.encoder(IDS)[0])
    del model.decoder.block[-1]
    model.config.num_decoder_layers -= 1
    model.save_pretrained(tmp_path / "pruned")
    stored = json.loads((tmp_path / "pruned/config.json").read_text())["stacks"]
    assert [len(each["connections"]) for each in stored] == [len(model.encoder.block), len(model.decoder.block)]
    inputs["use_cache"] = False
    loaded = hf_mhc.MHCForSeq2SeqLM.from_pretrained(tmp_path / "pruned")
    assert_near(results(loaded, inputs), results(model, inputs), 1e-5)


def test_a_class_that_no_auto_class_gives_loads_with_both_as_bases(tmp_path):
    class Ours(hf_mhc.MHCModel, transformers.CLIPVisionModelWithProjection):
        pass

    clip, inputs = tiny("clip")
    plain = transformers.CLIPVisionModelWithProjection(clip.config.vision_config).eval()
    model, pixels = models.move_connections(hf_mhc.retrofit(plain)), {"pixel_values": inputs["pixel_values"]}
    model.save_pretrained(tmp_path)
    assert_near(results(Ours.from_pretrained(tmp_path), pixels), results(model, pixels), 1e-5)


def test_a_model_from_a_config_and_one_that_needs_token_ids():
    plain, inputs = tiny("vit")
    model = transformers.AutoModelForImageClassification.from_config(hf_mhc.MHCConfig(plain.config))
    assert not model.load_state_dict(plain.state_dict(), strict=False).unexpected_keys and models.connections(model)
    assert_near(results(model, inputs), results(plain, inputs))
    with pytest.raises(ValueError, match="looks up each token's id"):
        hf_mhc.retrofit(plain, boundary="tables")


@pytest.mark.parametrize("model_type", ["modernbert", "t5"])
def test_stacks_are_found_without_weights_for_a_checkpoint_that_names_none(model_type, tmp_path):
    """Earlier releases saved no `stacks` for models whose layers the user had to describe."""
    model, inputs = moved(model_type)
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["stacks"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    loaded = getattr(transformers, HEADS[model_type]).from_pretrained(tmp_path)
    assert_near(results(loaded, inputs), results(model, inputs), 1e-5)


REMOTE = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel

class TideConfig(PreTrainedConfig):
    model_type = "tide"

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)

    def forward(self, x):
        return x + self.mix(self.norm(x)).tanh()

class TideModel(PreTrainedModel):
    config_class = TideConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.waves = torch.nn.Embedding(258, 16), torch.nn.ModuleList(Block() for _ in range(3))
        self.post_init()

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for block in self.waves:
            x = block(x)
        return x
"""


def test_remote_code_is_taken_after_a_trial_pass_and_loads_again(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    mapping = transformers.MODEL_MAPPING
    monkeypatch.setattr(mapping, "_extra_content", dict(mapping._extra_content))
    (source := tmp_path / "source").mkdir()
    (source / "tide.py").write_text(REMOTE)
    classes = {"AutoConfig": "tide.TideConfig", "AutoModel": "tide.TideModel"}
    (source / "config.json").write_text(json.dumps({"model_type": "tide", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=True)
    AutoModel.from_config(config, trust_remote_code=True).save_pretrained(tmp_path / "plain")

    model = hf_mhc.MHCModel.from_pretrained(tmp_path / "plain", trust_remote_code=True)
    assert_near(model(IDS), AutoModel.from_pretrained(tmp_path / "plain", trust_remote_code=True)(IDS))
    models.move_connections(model).save_pretrained(tmp_path / "mhc")
    assert_same(hf_mhc.MHCModel.from_pretrained(tmp_path / "mhc", trust_remote_code=True)(IDS), model(IDS))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        hf_mhc.MHCModel.from_pretrained(tmp_path / "mhc")


def test_a_first_block_that_normalises_its_input_can_stay_plain():
    plain, inputs = sweep.tiny("rwkv")
    with pytest.raises(ValueError, match=r"blocks\.0 \(RwkvBlock\) never adds .* set first_layer"):
        hf_mhc.retrofit(plain)
    model = hf_mhc.retrofit(copy.deepcopy(plain), first_layer=1)
    assert {name.split(".")[1] for name in models.connections(model)} == {"1", "2", "3"}
    assert_near(results(model, inputs), results(plain, inputs), 1e-3)


OTHER_TYPES = [name for name in sweep.TYPES if name not in FAMILIES | WRAPPERS]


@pytest.mark.parametrize(
    "model_type",
    [name if name in OTHER_TYPES[::25] else pytest.param(name, marks=pytest.mark.slow) for name in sweep.TYPES],
)
def test_every_type_is_exact_trains_and_reloads_or_is_refused(model_type, monkeypatch):
    monkeypatch.setenv("HF_MHC_BACKEND", "reference")
    outcome = sweep.outcome(model_type)
    # Hundreds of models would otherwise wait for a full collection, and fill the memory.
    gc.collect()
    if transformers.__version__ == sweep.VERSION:
        assert outcome == sweep.stored()[model_type], "Run python -m tests.support.sweep, and then make docs."
