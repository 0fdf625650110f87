"""The kernels prove themselves before `auto` takes them. Here the CPU's kernels stand in for Triton's on a GPU."""

import functools
import itertools
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hf_mhc.cli import main
from hf_mhc.kernels import cpu, dispatch, ops, qwen4, selfcheck
from tests.support import kernels
from tests.support.models import assert_same

CASE = selfcheck.Case(torch.device("cpu"), torch.float32, 4, 24, 16)
GPU = torch.device("cuda", 0)
LOOK_FOR_BUILD_TOOLS = dispatch._has_build_tools.__wrapped__


@pytest.fixture(autouse=True)
def nothing_decided(monkeypatch):
    monkeypatch.setattr(dispatch, "_is_proven", {})
    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(ops, "_plan_once", functools.cache(ops._plan))


@pytest.fixture
def as_triton(monkeypatch):
    """Returns the cases that have been checked."""
    cases, compare = [], selfcheck.compare

    def candidate(streams, logits):
        return "triton"

    monkeypatch.setattr(dispatch, "candidate", candidate)
    monkeypatch.setattr(dispatch, "_has_build_tools", lambda: True)
    monkeypatch.setattr(ops, "backend_module", lambda _: cpu)
    monkeypatch.setattr(selfcheck, "compare", lambda backend, case: cases.append(case) or compare(backend, case))
    return cases


def spoil(monkeypatch, kernel, change):
    """Call `change` with an op's records after each of its launches."""
    right = getattr(cpu, kernel)

    def prepare(*examples):
        launch = right(*examples)
        return lambda addresses, *records: (launch(addresses, *records), change(*records))

    monkeypatch.setattr(cpu, kernel, prepare)


def backend_of_a_read(leaves):
    return kernels.read(leaves["streams"], kernels.weights(leaves, 0), kernels.formula(), kernels.SINKHORN)[
        1
    ].origin.backend


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.bfloat16},
        {"has_sinkhorn_eps": True, "unit_sums": False},
        {"has_sinkhorn": False, "mixing_logits": 24},
        {"has_sinkhorn": False, "mixing_logits": 0, "is_dynamic": False},
        {"is_gated": True},
        {"update_dtype": torch.bfloat16},
        {"update_dtype": torch.bfloat16, "is_gated": True},
        {"is_grouped": True, "has_sinkhorn": False, "mixing_logits": 16},
    ],
    ids=str,
)
def test_right_kernels_pass(changes):
    assert selfcheck.fault("cpu", CASE._replace(**changes)) is None


def refuse(*_):
    raise RuntimeError("ptxas is missing")


TURNS = itertools.count()
FAULTS = {
    "forward": ("write", lambda *given: given[-1][-1, -1, -1].mul_(1.1)),
    "prefill": ("read", lambda *given: given[-1].projection is None and given[-1].hidden[-1].mul_(1.01)),
    "decoding": ("read", lambda *given: len(given[-1].hidden) < 16 and given[-1].gates.mul_(1.01)),
    "gradient of the streams": ("write_backward", lambda *given: given[-1].update[0, 0].fill_(torch.nan)),
    "gradient of phi_res": ("read_backward", lambda *given: given[-1].phi_res[-1].neg_()),
    "gradient of the biases and scales": ("read_backward", lambda *given: given[-1].alpha_res.zero_()),
    "gradient of phi: .* not bit-identical": (
        "read_backward",
        lambda *given: given[-1].phi.mul_(1 + 1e-6 * (next(TURNS) % 3)),
    ),
    "RuntimeError: ptxas is missing": ("read_backward", refuse),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_wrong_kernel_gives_one_warning_with_the_cause_and_the_reference_runs(cause, as_triton, monkeypatch):
    leaves = kernels.inputs(width=24)
    spoil(monkeypatch, *FAULTS[cause])
    with pytest.warns(UserWarning, match=f"on cpu, for 4 streams of width 24 in float32: {cause}") as warned:
        found = kernels.results("auto", leaves)
        assert backend_of_a_read(leaves) == "reference"
    assert len(warned) == len(as_triton) == 1
    monkeypatch.undo()
    assert_same(found, kernels.results("reference", leaves))


def test_the_gated_read_has_a_check_of_its_own(as_triton, monkeypatch):
    spoil(monkeypatch, "norm_streams_backward", lambda _, out: out.second.mul_(1.01))
    with pytest.warns(UserWarning, match="a gated read of 4 streams.*gradient of the norm's weight"):
        assert qwen4.route(torch.ones(1, 4, 24), torch.ones(1, 4)).origin.backend == "reference"
    assert backend_of_a_read(kernels.inputs(width=24)) == "triton"


@pytest.mark.parametrize(
    ("kernel", "change"),
    [
        ("read", lambda *given: given[-1].later is not None and given[-1].later[..., -1].mul_(1.01)),
        ("read_backward", lambda *given: given[-1].projected is not None and given[-1].projected.mul_(1.01)),
    ],
)
def test_a_grouped_layer_has_a_check_of_its_own(kernel, change, as_triton, monkeypatch):
    spoil(monkeypatch, kernel, change)
    leaves = kernels.grouped_inputs(3, width=24)
    with pytest.warns(UserWarning, match="a grouped layer of 4 streams"):
        found = kernels.results("auto", leaves, kernels.IDENTITY, kernels.grouped_layer)
    assert_same(found, kernels.results("reference", leaves, kernels.IDENTITY, kernels.grouped_layer))
    assert backend_of_a_read(kernels.inputs(width=24)) == "triton"


def test_each_dtype_and_shape_is_checked_once_and_no_random_number_is_drawn(as_triton):
    every = [kernels.inputs(**each) for each in ({}, {"tokens": (1, 1)}, {"width": 24}, {"dtype": torch.bfloat16}, {})]
    before = torch.get_rng_state()
    assert [backend_of_a_read(leaves) for leaves in every] == ["triton"] * 5
    assert_same(torch.get_rng_state(), before)
    assert as_triton == [CASE._replace(width=80), CASE, CASE._replace(width=80, dtype=torch.bfloat16)]


def test_narrower_updates_have_a_check_of_their_own(as_triton, monkeypatch):
    spoil(monkeypatch, "write", lambda source, out: source.update.dtype is torch.bfloat16 and out.mul_(1.1))
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="in float32 with updates in bfloat16: forward"):
        assert backend_of_a_read(kernels.inputs(width=24)) == "reference"
    assert backend_of_a_read(kernels.inputs(width=24)) == "triton"
    assert as_triton == [CASE, CASE._replace(update_dtype=torch.bfloat16)]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("Tried to allocate"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_passing_shortage_of_memory_reaches_the_caller_and_costs_no_kernel(error, as_triton, monkeypatch):
    errors = [error]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    spoil(monkeypatch, "write", fail_once)
    with pytest.raises(type(error), match="kernels were being checked"):
        backend_of_a_read(kernels.inputs(width=24))
    assert backend_of_a_read(kernels.inputs(width=24)) == "triton"


def test_a_forced_backend_is_not_checked(as_triton):
    with kernels.backend("triton"):
        assert backend_of_a_read(kernels.inputs()) == "triton" and not as_triton


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_callers_mode_does_not_reach_the_check(mode, as_triton):
    leaves = kernels.inputs(width=24)
    with mode():
        assert backend_of_a_read(leaves) == "triton"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: lambda *given: checkpoint(layer, *given, use_reentrant=False),
        lambda layer: torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"),
    ],
    ids=["checkpointed", "compiled"],
)
def test_the_first_read_may_be_checkpointed_or_compiled(wrap, as_triton):
    leaves = kernels.inputs(width=24)
    found = kernels.results("auto", leaves, function=wrap(kernels.layer))
    assert dispatch._is_proven == {CASE: True}
    assert_same(found, kernels.results("triton", leaves))


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Returns the backend for streams on a GPU of some capability, and how many cases have been checked."""
    cases = []
    monkeypatch.setattr(selfcheck, "fault", lambda _, case: cases.append(case))
    monkeypatch.setattr(dispatch, "_has_build_tools", lambda: True)

    def choose(capability=(9, 0), is_capturing=False, dtype=torch.half, n=4):
        streams = types.SimpleNamespace(is_cpu=False, is_cuda=True, device=GPU, dtype=dtype, shape=(n, 8))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        return dispatch.choose(streams, 16, kernels.formula(), True), len(cases)

    return choose


def test_on_a_t4_the_check_decides(on_a_gpu):
    assert on_a_gpu((7, 5)) == ("triton", 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"capability": (6, 0)}, "capability 7.5 or later, and this one has 6.0"),
        ({"dtype": torch.float64}, "the model is in torch.float64"),
        ({"n": 9}, "up to 8 streams"),
        ({"is_capturing": True}, "while a CUDA graph is captured"),
    ],
)
def test_a_gpu_that_gets_the_reference_is_told_why_once(settings, cause, on_a_gpu):
    with pytest.warns(UserWarning, match=f"{cause}.* run in plain PyTorch") as warned:
        assert [on_a_gpu(**settings) for _ in range(3)] == [("reference", 0)] * 3
    assert len(warned) == 1


def test_the_warning_breaks_no_compiled_graph_under_autocast(as_triton, monkeypatch):
    def candidate(streams, logits):
        dispatch._warn_once(f"It cannot run: {dispatch._triton_objection(streams, logits)}.")
        return "triton"

    monkeypatch.setattr(dispatch, "candidate", candidate)
    layer = torch.compile(kernels.layer, fullgraph=True, dynamic=True, backend="eager")
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="It cannot run: it needs a GPU"):
        layer(kernels.inputs(width=24))
    assert as_triton == [CASE, CASE._replace(update_dtype=torch.bfloat16)]


def test_the_check_waits_until_a_capture_has_ended(on_a_gpu):
    with pytest.warns(UserWarning, match="Run a step before"):
        found = [on_a_gpu(is_capturing=each) for each in (True, False, True)]
    assert found == [("reference", 0), ("triton", 1), ("triton", 1)]


def test_without_a_c_compiler_a_gpu_gets_one_warning_and_the_reference(on_a_gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "_has_build_tools", LOOK_FOR_BUILD_TOOLS)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.warns(UserWarning, match="needs a C compiler") as warned:
        assert [on_a_gpu() for _ in range(3)] == [("reference", 0)] * 3
    assert len(warned) == 1


def test_the_command_prints_the_device_the_versions_and_each_error(cli):
    output = cli("check-kernels", "--width", 24)
    assert "device: cpu" in output and f"torch {torch.__version__}" in output and "with the backend cpu" in output
    assert output.count("ok     gradient of phi: off by") == 2 and "FAILED" not in output
    output = cli("check-kernels", "--width", 24, "--connection", "grouped")
    assert "a grouped layer of 2 streams" in output and output.count("ok     gradient of phi_later") == 2
    assert "nothing to check" in cli("check-kernels", "--dtype", "float16")
    assert "cannot use the device 'gpu'" in cli("check-kernels", "--device", "gpu", status=1)


@pytest.mark.parametrize("cause", ["gradient of phi_res", "RuntimeError: ptxas is missing"])
def test_the_command_ends_with_1_for_a_wrong_kernel(cause, monkeypatch, capsys):
    spoil(monkeypatch, *FAULTS[cause])
    assert main(["check-kernels", "--width", "24"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") == output.count(f"FAILED {cause}") == 2 and "HF_MHC_BACKEND=reference" in output
