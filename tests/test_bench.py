"""The benchmarks run and count correctly. No test here judges a time."""

import contextlib
import gc
import json
import weakref

import pandas
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks import cost, graphed, interfaces, peers, tables
from hf_mhc import cli
from hf_mhc.app.bench import Settings, measure
from hf_mhc.app.bench.model import training_work
from tests.support import models, processes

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
    monkeypatch.setattr(measure, "milliseconds", lambda name, _: next(times[name]))
    assert measure.time_interleaved("any", {"a": "a", "b": "b"}, 5, CPU)[1][2:] == (200, "ms", 3, 2, 4)


def test_a_round_is_the_median_of_its_repeats(monkeypatch):
    times = {"a": iter([1] * 11), "b": iter([9, 9, 2, 50, 1, 4, 0, 70, 6, 6, 90])}
    monkeypatch.setattr(measure, "milliseconds", lambda name, _: next(times[name]))
    assert measure.time_interleaved("any", {"a": "a", "b": "b"}, 3, CPU, repeats=3)[1][4:] == (4, 3, 5)


def test_contenders_are_interleaved_in_a_rotating_order():
    order = []
    measure.time_interleaved("any", {name: lambda name=name: order.append(name) for name in "ab"}, 2, CPU)
    assert "".join(order) == "abbaabba"


def test_each_row_is_on_disk_before_the_next_is_measured(tmp_path):
    def rows():
        yield {"measure": "first", "ratio": 1.23456}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tables.write_rows(rows(), tmp_path / "new/out.csv")
    assert (tmp_path / "new/out.csv").read_text() == "measure,ratio\nfirst,1.235\n"


def measured_routes(routes, folder):
    """Run these routes of `benchmarks.interfaces` on a tiny model, and return their rows."""
    models.config(num_hidden_layers=2).to_json_file(folder / "tiny.json")
    sizes = ["--configs", folder / "tiny.json", "--tokens", 8, "--rounds", 2]
    interfaces.main(list(map(str, [folder / "out.csv", *sizes, "--only", *routes])))
    rows = pandas.read_csv(folder / "out.csv")
    assert rows.contender.tolist() == ["plain", "mHC"] * (len(rows) // 2) and (rows.value > 0).all()
    return rows


def test_the_route_without_the_package_runs_no_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MHC_BACKEND", "a name that the package would refuse")
    assert len(measured_routes(["without-package"], tmp_path)) == 6


@pytest.mark.slow
def test_the_routes_give_the_rows_of_the_published_table(tmp_path):
    published = pandas.read_csv(processes.ROOT / "docs/figures/interfaces.csv")
    assert set(measured_routes(interfaces.ROUTES, tmp_path).measure) == set(published.measure)


@pytest.mark.parametrize("peer", peers.PEERS)
def test_a_layer_rewritten_for_a_peer_does_the_plain_layers_work(peer):
    if peer == "hyper-connections":
        pytest.importorskip("hyper_connections")

    class Residual(peers.PEERS[peer]):
        """A plain residual on each stream, in the peer's layout."""

        def read(self, streams):
            return self.mean(streams, cost.STREAMS), streams

        def write(self, streams, update):
            return streams + self.arrange(update.unsqueeze(-2).expand(-1, -1, cost.STREAMS, -1))

    plain = models.plain()
    expected = models.logits(plain)
    models.assert_near(models.logits(cost.with_peer(plain, Residual, is_compiled=False)), expected)
    connected = models.logits(cost.with_peer(plain, peers.PEERS[peer], is_compiled=False))
    assert connected.shape == expected.shape and not torch.allclose(connected, expected)


def test_the_cost_has_every_measure_for_every_contender(tmp_path):
    models.config().to_json_file(tmp_path / "tiny.json")
    sizes = ["--model", tmp_path / "tiny.json", "--tokens", 8, "--rounds", 2]
    cost.main(list(map(str, [tmp_path / "out.csv", *sizes, "--peers", "DeepSeek-V4"])))
    ratios = pandas.read_csv(tmp_path / "out.csv").pivot(index="contender", columns="measure", values="ratio")
    assert set(ratios.index) == {"plain", "four streams", "grouped", "DeepSeek-V4"}
    assert set(ratios.columns) == {"training step", "prefill", "decoding", "training memory"}
    assert (ratios > 0).all(axis=None) and (ratios.loc["plain"] == 1).all()


def test_peak_bytes_counts_what_is_held_at_once():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return [torch.empty(2000, dtype=torch.uint8) for _ in range(2)]

    assert measure.peak_bytes(work, CPU) == 4000


class ReplayedGraph(TorchDispatchMode):
    """Imitates a CUDA graph on a CPU, which checks bounds. It keeps no input alive, and overwrites a freed one."""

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
