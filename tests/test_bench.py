"""The benchmarks run and count correctly. No test here judges a time."""

import contextlib
import gc
import json
import multiprocessing
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks import graphed, relay
from hf_mhc import cli
from hf_mhc.app.bench import Settings, measure
from hf_mhc.app.bench.model import training_work
from tests.support import models

CPU = torch.device("cpu")


@pytest.mark.parametrize("extra", [[], ["--lora", "--dtype", "bfloat16"]])
def test_the_command_reports_every_measure(extra, tmp_path, capsys):
    models.config().to_json_file(tmp_path / "tiny.json")
    sizes = ["--tokens", "8", "--memory-tokens", "16", "--rounds", "2"]
    assert cli.main(["bench", str(tmp_path / "tiny.json"), "--json", *sizes, *extra]) == 0
    figures = json.loads(capsys.readouterr().out)
    compared = {figure["measure"] for figure in figures if figure["contender"] == "plain"}
    assert compared == {"training step", "prefill", "decoding 16 tokens", "training memory", "checkpointed memory"}
    by_name = {(figure["measure"], figure["contender"]): figure for figure in figures}
    assert all((measure, "mHC") in by_name for measure in compared)
    plain, mhc = (by_name["training memory", name] for name in ("plain", "mHC"))
    assert mhc["ratio"] == pytest.approx(mhc["value"] / plain["value"]) and mhc["value"] > plain["value"]


def test_ratios_are_taken_within_each_round(monkeypatch):
    # After two rounds of warm-up, the machine slows down from round to round.
    times = {"a": iter([99, 99, 1, 10, 100, 1000, 10_000]), "b": iter([1, 1, 5, 10, 200, 4000, 30_000])}
    monkeypatch.setattr(measure, "_milliseconds", lambda name, _: next(times[name]))
    assert measure.race("any", {"a": "a", "b": "b"}, 5, CPU)[1][2:] == (200, "ms", 3, 2, 4)


def test_a_round_is_the_median_of_its_turns(monkeypatch):
    times = {"a": iter([1] * 11), "b": iter([9, 9, 2, 50, 1, 4, 0, 70, 6, 6, 90])}
    monkeypatch.setattr(measure, "_milliseconds", lambda name, _: next(times[name]))
    assert measure.race("any", {"a": "a", "b": "b"}, 3, CPU, turns=3)[1][4:] == (4, 3, 5)


def test_contenders_take_turns_in_a_turning_order():
    order = []
    measure.race("any", {name: lambda name=name: order.append(name) for name in "ab"}, 2, CPU)
    assert "".join(order) == "abbaabba"


def test_a_relay_drops_a_slow_leg_and_keeps_the_rest_of_its_step():
    assert relay.typical([[90, 2, 5], [1, 80, 4], [3, 1, 70]]) == 3 + 2 + 5


@pytest.mark.slow
def test_a_relay_hands_over_forward_and_backward(tmp_path, monkeypatch):
    models.config(num_hidden_layers=4).to_json_file(tmp_path / "tiny.json")
    monkeypatch.setattr(relay, "typical", lambda steps: sum(map(len, steps)))
    settings = Settings(str(tmp_path / "tiny.json"), CPU, tokens=8, rounds=2, turns=3)
    figures = relay.relay("any", training_work, settings)
    # Each direction stops at layers 0 and 3, and at both ends of the head.
    assert {figure.contender: figure.value for figure in figures} == {"plain": 3 * 9, "mHC": 3 * 9}


@pytest.mark.slow
def test_a_relay_ends_when_a_contender_fails(tmp_path):
    models.config().to_json_file(tmp_path / "tiny.json")
    with pytest.raises(EOFError):
        relay.relay("any", training_work, Settings(str(tmp_path / "tiny.json"), CPU, options={"manifold": "none"}))
    assert not multiprocessing.active_children()


def test_peak_bytes_counts_what_is_held_at_once():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return [torch.empty(2000, dtype=torch.uint8) for _ in range(2)]

    assert measure.peak_bytes(work, CPU) == 4000


class ReplayedGraph(TorchDispatchMode):
    """A CUDA graph's ways, with a CPU's checks of bounds. It keeps no input alive, and a freed one is overwritten."""

    def __init__(self):
        super().__init__()
        self.calls, self.own = [], WeakIdKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def memory_of(tensor):
            if tensor not in self.own and not tensor.is_floating_point():
                weakref.finalize(tensor, tensor.detach().fill_, 1 << 30).atexit = False
            return tensor.detach()

        given = tree_map_only(torch.Tensor, memory_of, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        tree_map_only(torch.Tensor, lambda tensor: self.own.setdefault(tensor, True), result)
        self.calls.append((op, *given, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def replay(self):
        for op, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and not op.is_view:
                    old.copy_(new)


@pytest.mark.parametrize("keeps_its_input", [True, False])
def test_graphed_decoding_stays_in_bounds_while_the_graph_keeps_its_input(keeps_its_input, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", ReplayedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph: graph)
    monkeypatch.setattr(graphed, "random_ids", lambda *_: models.IDS[:, :1].clone())
    if not keeps_its_input:
        monkeypatch.setattr(graphed._Graph, "work", property(fset=lambda *_: None), raising=False)
    decode = graphed.graphed_work(Settings("", torch.device("cuda"), new_tokens=20), models.moved())
    gc.collect()
    with contextlib.nullcontext() if keeps_its_input else pytest.raises(IndexError, match="index out of range"):
        for _ in range(3):  # Together they are longer than the cache.
            decode()


def test_training_under_autocast_multiplies_in_bf16():
    model, seen = models.moved(), []
    model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    for autocast in (False, True):
        training_work(Settings("", CPU, tokens=4, autocast=autocast), model)()
    assert seen == [torch.float32, torch.bfloat16]
