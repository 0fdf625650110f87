"""Whatever a user's layout or kind does, its check ends in a pass or a ValueError."""

import pytest
import torch
from torch import nn

import hf_mhc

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
