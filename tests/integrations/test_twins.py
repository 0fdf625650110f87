"""At its start, with frozen connections, an mHC model is the plain model. With moved ones, it reloads as it ran."""

import contextlib
import functools

import peft
import pytest
import torch
import transformers

import hf_mhc
from tests.support import families, models
from tests.support.features import FEATURES, SURGERY, Subject
from tests.support.models import assert_near, logits

# What the error says.
REFUSED = {"PEFT SHADOW": "ShadowPEFT"}
REFUSED_WHILE_CONNECTIONS_TRAIN = REFUSED | {
    "optim lomo": "the connections need their own",
    "weighting": "holds mHC connections",
    "hot swapping": "cannot be hot-swapped",
    "a mixed batch": "Connections cannot differ",
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    @functools.cache
    def saved(family):
        model = models.plain(family) if family in models.FAMILIES else families.plain(family)
        return str(models.save(model, tmp_path_factory.mktemp("base")))

    return saved


def run(feature, bases, folder, package, change=lambda model: model, prepare=lambda trainer: trainer, **options):
    def load(family="llama", head="CausalLM", **settings):
        names = ("MHCFor", "MHCModel") if package is hf_mhc else ("AutoModelFor", "AutoModel")
        kind = getattr(package, names[0] + head if head else names[1])
        return change(kind.from_pretrained(bases(family), **settings, **options))

    for family in ("llama", "qwen2", "gpt2", "gpt_neox", "gemma2", "mixtral"):
        bases(family)  # Making one draws random numbers.
    transformers.set_seed(0)
    return FEATURES[feature](Subject(load, prepare, folder))


def frozen(model):
    for parameter in models.connections(model).values():
        parameter.requires_grad_(False)
    return model


def refusal(table, feature):
    return pytest.raises(ValueError, match=table[feature]) if feature in table else contextlib.nullcontext()


@pytest.mark.parametrize("feature", FEATURES)
def test_it_does_what_the_plain_twin_does(feature, bases, tmp_path):
    _, expected = run(feature, bases, tmp_path / "plain", transformers)
    with refusal(REFUSED, feature):
        assert_near(run(feature, bases, tmp_path / "mhc", hf_mhc, frozen)[1], expected)


def reload(model, folder):
    model.save_pretrained(str(folder))
    loaded = model.public_class().from_pretrained(folder)
    assert_near(logits(loaded.eval()), logits(model.eval()))


@pytest.mark.parametrize("feature", FEATURES)
def test_what_is_saved_computes_what_ran(feature, bases, tmp_path):
    with refusal(REFUSED_WHILE_CONNECTIONS_TRAIN, feature):
        model, _ = run(feature, bases, tmp_path / "run", hf_mhc, models.move_connections, hf_mhc.prepare_trainer)
        if model is not None:
            reload(model, tmp_path / "saved")


@pytest.mark.parametrize("feature", [*SURGERY, "LoRA with repeated layers", "torch.func", "gradients of hidden states"])
@pytest.mark.parametrize("variant", ["history with gains", "learned", "simplex", "late"])
def test_other_kinds_too(feature, variant, bases, tmp_path):
    options = models.VARIANTS[variant]
    expected = run(feature, bases, tmp_path, transformers)[1]
    if (variant, feature) == ("late", "the layers [2, 0, 1]"):
        with pytest.raises(ValueError, match="plain layer"):
            run(feature, bases, tmp_path, hf_mhc, **options)
        return
    assert_near(run(feature, bases, tmp_path, hf_mhc, frozen, **options)[1], expected)
    reload(run(feature, bases, tmp_path, hf_mhc, models.move_connections, **options)[0], tmp_path / "saved")


def test_liger_patches_what_it_patches_in_the_twin(monkeypatch):
    from transformers.integrations.liger import apply_liger_kernel
    from transformers.models.llama import modeling_llama

    # Liger replaces these for the whole process.
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))

    def patched(model):
        apply_liger_kernel(model, None)
        methods = {name: vars(module).get("forward") for name, module in model.named_modules()}
        return {name: method.__func__ for name, method in methods.items() if method}

    model, twin = models.moved(), models.plain()
    assert patched(model) == patched(twin) != {}


@pytest.mark.parametrize("optim", ["galore_adamw", "galore_adamw_layerwise"])
def test_connections_get_their_rates_from_any_optimizer(optim, bases, tmp_path):
    from tests.support import training

    model = hf_mhc.MHCForCausalLM.from_pretrained(bases("llama"))
    settings = {"optim": optim, "optim_target_modules": ["mlp"], "learning_rate": 1e-6, "max_steps": 1}
    hf_mhc.prepare_trainer(training.trainer(model, tmp_path, **settings), {"bias": 0.25}).train()
    # Adam's first step is as long as its rate.
    assert model.model.layers[1].attn_hc.bias[4:].abs().max().item() == pytest.approx(0.25, rel=0.05)


def test_a_tool_that_asks_by_name_gets_the_familys_answer_and_a_file_gets_ours(tmp_path):
    model = models.moved("qwen3")
    names = (model.config.model_type, type(model.config).__name__, type(model).__name__)
    assert names == ("qwen3", "Qwen3Config", "Qwen3ForCausalLM") and set(map(type, names)) == {str}
    assert isinstance(model.config, hf_mhc.MHCConfig) and isinstance(model.config, transformers.Qwen3Config)
    model.save_pretrained(tmp_path)
    stored = transformers.PreTrainedConfig.get_config_dict(tmp_path)[0]
    assert (stored["model_type"], stored["architectures"]) == ("mhc", ["MHCForCausalLM"])


def test_peft_on_a_plain_model_does_not_drop_the_connections(bases, tmp_path):
    hf_mhc.get_peft_model(hf_mhc.MHCForCausalLM.from_pretrained(bases("llama")), peft.LoraConfig()).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="this model has none"):
        peft.PeftModel.from_pretrained(models.plain(), tmp_path)


def test_an_optimizers_own_keys_reach_the_new_groups():
    from hf_mhc.integrations.trainer.optim import regroup

    model = models.moved()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim == 2) == flag], "rule": flag} for flag in (True, False)
    ]
    regroup(optimizer := torch.optim.SGD(groups, lr=1e-5), model, 0.0, None)
    assert all(group["rule"] == (p.ndim == 2) for group in optimizer.param_groups for p in group["params"])
    assert sorted(group["lr"] for group in optimizer.param_groups) == [1e-5, 1e-5, 5e-4, 5e-4, 1.5e-3]
