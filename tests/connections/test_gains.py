import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_mhc import MHCForCausalLM, retrofit
from hf_mhc.cli import main
from hf_mhc.connections import Site
from hf_mhc.core.mhc_connection import ChannelGain
from tests.support import models, processes
from tests.support.models import assert_near, assert_same, logits


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 2**31), st.lists(st.integers(1, 5), min_size=2, max_size=3), st.floats(0, 1.5))
def test_values_and_gradients_follow_the_formula(seed, shape, scale):
    torch.manual_seed(seed)
    gain, values, direction = (
        ChannelGain(Site(None, shape[-1], 0, 0.0)),
        torch.randn(shape, requires_grad=True),
        torch.randn(shape),
    )
    gain.log_gain.data.normal_().mul_(scale)
    actual, expected = gain(values), values * gain.log_gain.exp()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (values, gain.log_gain), direction) for y in (actual, expected))
    )


def test_a_gain_finer_than_bf16_still_counts():
    gain, values = ChannelGain(Site(None, 1, 0, 0.0)), torch.linspace(1, 2, 128).bfloat16()[:, None]
    gain.log_gain.data.fill_(0.003)
    assert torch.tensor(1.003).bfloat16() == 1
    assert_same(gain(values), (values.float() * 1.003).bfloat16())


def test_gains_act_as_scaled_weights_of_the_base():
    model, plain = retrofit(models.plain(), channel_gains=True), models.plain()
    torch.manual_seed(0)
    for ours, theirs in zip(model.model.layers, plain.model.layers, strict=True):
        for gain, last in ((ours.attn_write_hc, theirs.self_attn.o_proj), (ours.ffn_write_hc, theirs.mlp.down_proj)):
            last.weight.data *= gain.log_gain.data.normal_(std=0.5).exp()[:, None]
        for gain, norm in ((ours.attn_read_hc, "input_layernorm"), (ours.ffn_read_hc, "post_attention_layernorm")):
            scale = gain.log_gain.data.normal_(std=0.5).exp()
            getattr(theirs, norm).register_forward_pre_hook(lambda _, args, scale=scale: args[0] * scale)
    assert_near(logits(model), logits(plain))


def test_gains_keep_no_further_activations():
    def kept(**options):
        model, storages = models.moved(**options).train(), {}

        def note(tensor):
            if tensor.shape[:2] == models.IDS.shape:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(models.IDS)
        return sum(storage.nbytes() for storage in storages.values())

    assert kept(channel_gains=True) == kept() > 0


def test_a_checkpoint_that_does_not_name_them_has_none(tmp_path):
    model = models.moved()
    stored = json.loads((models.save(model, tmp_path) / "config.json").read_text())
    del stored["channel_gains"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        ("plain", [], True),
        ("plain", ["tune=lora"], False),
        ("plain", ["model.mhc_channel_gains=false"], False),
        ("mhc", [], False),
    ],
)
def test_a_recipe_gives_them_to_a_new_retrofit_whose_connections_train_alone(base, changes, expected, tmp_path):
    folder = models.save(models.plain() if base == "plain" else models.moved(), tmp_path / "base")
    recipe, text = (processes.ROOT / "recipes" / n for n in ("smollm2-135m/gsm8k.yaml", "data/harbour-log-test.txt"))
    changes = [*changes, f"model.name_or_path={folder}", f"data={{train: {text}}}", "training.max_steps=1"]
    assert main(["train", str(recipe), *changes, f"training.output_dir={tmp_path / 'out'}"]) == 0
    assert MHCForCausalLM.from_pretrained(tmp_path / "out").config.channel_gains is expected
