"""What FSDP2 communicates for an mHC model, and when, in two real processes."""

import pytest
import torch

from tests.support import fsdp_schedule, processes

# The schedule under reentrant checkpointing depends on the version of Transformers, so only its results are checked.
WITH_MHC = [*(name for name in fsdp_schedule.CASES if name not in ("plain", "reentrant")), "sharded first"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    processes.torchrun(2, "-m", fsdp_schedule.__name__, folder, CUDA_VISIBLE_DEVICES="")
    return torch.load(folder / "results.pt")


def events_about(result, *parts):
    """List the kinds of the events in which some name has all of these parts."""
    return [kind for kind, names in result["events"] if any(all(part in name for part in parts) for name in names)]


def order_without_connections(result):
    """List the events of the layers' own weights, each with the index of its layer."""
    return [
        (kind, index)
        for kind, names in result["events"]
        for index in range(3)
        if any(f"layers.{index}." in name and "_hc." not in name for name in names)
    ]


@pytest.mark.parametrize("case", [*WITH_MHC, "reentrant", "run first", "muon"])
def test_two_processes_compute_what_one_does(case, results):
    found, expected = results[case]["found"], results[case]["expected"]
    # Muon multiplies in bf16 where the CPU has instructions for it.
    limit = {"bf16 policy": 0.1, "bf16 weights": 0.1, "muon": 0.02}.get(case, 1e-4)
    assert (found - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize("case", WITH_MHC)
def test_the_layers_are_gathered_and_reduced_when_the_plain_models_are(case, results):
    order = order_without_connections(results[case])
    assert order == order_without_connections(results["plain"])
    assert order[3:6] == [("gather", 2), ("gather", 1), ("backward", 2)]


@pytest.mark.parametrize("case", ["plain", *WITH_MHC])
def test_connections_add_two_collectives_to_a_layer_or_none_in_fp32(case, results):
    collectives = [kind for kind in events_about(results[case], "layers.1.") if kind != "backward"]
    assert len(collectives) == {"plain": 3, "fp32": 3, "tables in fp32": 3}.get(case, 5)


def test_a_layers_connections_are_reduced_before_its_weights(results):
    """Each reduce-scatter waits for the one before it, so the large one must have a whole layer's time."""
    reduced = [names[0] for kind, names in results["bf16 policy"]["events"] if kind == "reduce"]
    assert ["_hc." in name for name in reduced[:4]] == [True, False, True, False]


@pytest.mark.parametrize("case", ["tables", "tables in fp32"])
def test_a_table_is_gathered_for_the_forward_pass_alone(case, results):
    assert events_about(results[case], "entry_hc.table") == ["gather", "reduce"]
