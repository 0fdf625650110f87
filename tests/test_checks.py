"""Whatever a user's layout or kind does, its check ends in a pass or a ValueError."""

import pytest
import torch
import transformers
from torch import nn

import hf_mhc
from tests.support import models

pytestmark = pytest.mark.usefixtures("own_registries")


class Pair(hf_mhc.Connection):
    def start(self):
        return {"first": torch.zeros(1)}

    @staticmethod
    def enter(hidden, options):
        return hidden.unsqueeze(-2).repeat(1, 1, 2, 1)

    def read(self, state):
        return torch.lerp(*state.unbind(-2), self.first.sigmoid().to(state.dtype)), state

    @staticmethod
    def write(state, update):
        return state + update.unsqueeze(-2) * update.new_tensor([[0.5], [1.5]])

    @staticmethod
    def exit(state):
        return state.mean(-2)


class FromTheNextRow(Pair):
    def read(self, state):
        hidden, state = super().read(state)
        return hidden + 0.1 * hidden.roll(1, 0), state


class Uncast(Pair):
    def __init__(self, site, device=None):
        super().__init__(site, device)
        self.map = nn.Linear(site.width, site.width, device=device)

    def read(self, state):
        hidden, state = super().read(state)
        return self.map(hidden), state


class Misshapen(Pair):
    @staticmethod
    def write(state, update):
        return state + update


class Unfinished(Pair):
    def start(self):
        return {"first": self.site.no_such_field}


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (FromTheNextRow, "each row of a batch"),
        (Uncast, "stay in fp32"),
        (Misshapen, "RuntimeError"),
        (Unfinished, "no_such_field"),
    ],
)
def test_a_faulty_kind_is_explained(kind, words):
    hf_mhc.register_connection("faulty", kind)
    with pytest.raises(ValueError, match=words):
        hf_mhc.check_connection("faulty")


def test_the_kind_without_its_faults_passes():
    hf_mhc.register_connection("pair", Pair)
    assert hf_mhc.check_connection("pair") is None


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_the_layout_of_an_encoder_is_checked(head):
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.ModernBertConfig(num_attention_heads=2, **sizes, **special)
    model = models.randomise_base(getattr(transformers, f"ModernBert{head}")(config))
    right = {"before_attention": "attn_norm", "attention": "attn", "before_ffn": "mlp_norm"}
    hf_mhc.register_layout("modernbert", hf_mhc.Layout(**right))
    hf_mhc.check_layout(model)
    for fault in ({"before_ffn": None}, {"ffn": "attn"}, {"scale": "mlp"}):
        hf_mhc.register_layout("modernbert", hf_mhc.Layout(**right | fault))
        with pytest.raises(ValueError, match="layout of the model type 'modernbert' is wrong"):
            hf_mhc.check_layout(model)


def test_what_is_no_model_of_tokens_is_refused():
    with pytest.raises(ValueError, match="not a str"):
        hf_mhc.check_layout("gpt2")
    with pytest.raises(ValueError, match="token ids"):
        hf_mhc.check_layout(transformers.ViTModel(transformers.ViTConfig(hidden_size=12, num_hidden_layers=1)))
