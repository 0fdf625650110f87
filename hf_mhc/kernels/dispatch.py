"""Choose the backend for each read. The write that follows uses the same one."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hf_mhc import options
from hf_mhc._upstream.torch import is_exporting
from hf_mhc.core.mhc_manifolds import Manifold, is_transformed
from hf_mhc.core.mhc_reference import Formula, Origin, Route, Source, Unwritten, Weights
from hf_mhc.kernels import exported, fused, library, recompute, reference, selfcheck

BACKEND_VARIABLE = "HF_MHC_BACKEND"

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MOST_TRITON_STREAMS, _MOST_TRITON_LOGITS = 8, 128
_OLDEST_GPU = 8  # sm_80, the first with products in bf16
_CPU_DTYPES = (torch.float32, torch.bfloat16)

_is_proven: dict[selfcheck.Case, bool] = {}


def read(state: Tensor | Unwritten, weights: Weights, formula: Formula, manifold: Manifold) -> tuple[Tensor, Route]:
    """The sublayer's input, and the route by which its output returns to the streams."""
    if is_exporting():
        return exported.read(state if isinstance(state, Tensor) else write(state), weights, formula, manifold)
    if isinstance(state, Tensor):
        backend = choose(state, weights.further_rows, formula, weights.phi is not None, weights.bias_res is None)
    else:
        origin = state.route.origin
        backend = origin.backend
        # The kernels apply two writes at most, and the next one is the second.
        if backend == "reference" or origin.source.update is not None:
            state = write(state)
    if backend != "reference":
        if torch.is_grad_enabled() and torch.compiler.is_compiling():
            # With `dynamic=True` the constants are symbols, on which the compiler fails inside an autograd function.
            formula = Formula._make([guard_scalar(each) for each in formula])
        return fused.read(state, weights, formula, manifold, backend)
    return reference.read_state(state, weights, formula, manifold)


def write(state: Unwritten) -> Tensor:
    """The streams after the sublayer."""
    route, update = state
    origin = route.origin
    if origin.backend == "reference":
        source = Source(route.skip, route.gates, update)
        written = _write_by_reference(origin.backend, source, origin.formula)
        recompute.note_recipe(written, Origin(source, origin.formula, origin.backend), _write_by_reference)
        return written
    return exported.write(route, update) if origin.backend == "exported" else fused.write(state)


@torch.no_grad()
def streams_of(route: Route) -> Tensor:
    """The streams as the read found them."""
    origin = route.origin
    is_written = origin.source.update is None
    return origin.source.streams if is_written else library.write(origin.backend, origin.source, origin.formula)


def choose(
    streams: Tensor,
    further_logits: int,
    formula: Formula | None = None,
    is_dynamic: bool = False,
    is_unmixed: bool = False,
) -> str:
    """For a read with this formula, or without one for a gated read."""
    backend = candidate(streams, further_logits)
    if backend != "triton" or os.environ.get(BACKEND_VARIABLE) == backend:
        return backend
    traits: tuple[int, ...] = (*streams.shape[-2:], further_logits, formula is None)
    if formula is not None:
        traits += (is_dynamic, formula.iters > 0, formula.sinkhorn_eps > 0, formula.unit_sums, formula.reads_whole)
        traits += (is_unmixed and further_logits > 0,)
    # Under torch.compile, these may be symbols.
    values = [guard_scalar(each) for each in traits]
    return backend if _triton_proves_itself(streams.device, streams.dtype, *values) else "reference"


def candidate(streams: Tensor, further_logits: int) -> str:
    """The backend that runs, unless `auto` finds it wrong on this device."""
    wanted = os.environ.get(BACKEND_VARIABLE) or "auto"
    if wanted == "reference" or is_transformed() or is_exporting() or torch.jit.is_tracing():
        return "reference"
    if wanted == "auto":
        if streams.is_cpu:
            return "cpu" if streams.dtype in _CPU_DTYPES else "reference"
        is_suited = streams.is_cuda and not _triton_objection(streams, further_logits)
        return "triton" if is_suited and _is_recent(streams.device) else "reference"
    if wanted not in ("cpu", "triton"):
        raise options.unknown(BACKEND_VARIABLE, wanted, ("auto", "reference", "cpu", "triton"))
    if objection := _cpu_objection(streams) if wanted == "cpu" else _triton_objection(streams, further_logits):
        raise ValueError(f"{BACKEND_VARIABLE}={wanted} cannot run: {objection}. Unset it, or set it to auto.")
    return wanted


def _write_by_reference(backend: str, source: Source, formula: Formula) -> Tensor:
    assert source.gates is not None and source.update is not None
    return reference.write(source.streams, source.gates, source.update, formula)


def _cpu_objection(streams: Tensor) -> str | None:
    if not streams.is_cpu:
        return f"the model is on {streams.device}"
    if streams.dtype not in _CPU_DTYPES:
        return f"it takes float32 and bfloat16, and the model is in {streams.dtype}"
    return None


def _triton_objection(streams: Tensor, further_logits: int) -> str | None:
    if not _HAS_TRITON:
        return "the triton package is not installed"
    if not streams.is_cuda and not (streams.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"it needs a GPU or TRITON_INTERPRET=1, and the model is on {streams.device}"
    if streams.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it takes float32, bfloat16 and float16, and the model is in {streams.dtype}"
    n = streams.shape[-2]
    if n > _MOST_TRITON_STREAMS or 2 * n + further_logits > _MOST_TRITON_LOGITS:
        return (
            f"it takes up to {_MOST_TRITON_STREAMS} streams and {_MOST_TRITON_LOGITS} logits a token, "
            f"and the model has {n} and {2 * n + further_logits}"
        )
    return None


@torch.compiler.assume_constant_result
def _is_recent(device: torch.device) -> bool:
    return _generation(device) >= _OLDEST_GPU


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@torch.compiler.assume_constant_result
def _triton_proves_itself(*fields: torch.device | torch.dtype | float) -> bool:
    case = selfcheck.Case(*fields)  # type: ignore[arg-type]
    if case not in _is_proven:
        # The check waits for the device, which a capture forbids. A graph that had no warm-up gets the reference.
        if not _has_build_tools() or (case.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return False
        fault = selfcheck.fault("triton", case)
        _is_proven[case] = fault is None
        if fault:
            warnings.warn(
                f"The Triton kernels failed their check on {case.device}, for {case}: {fault}. These mHC connections "
                f"run in plain PyTorch, which is slower. `hf-mhc check-kernels` says more, and "
                f"{BACKEND_VARIABLE}=reference silences this.",
                stacklevel=1,
            )
    return _is_proven[case]


@functools.cache
def _has_build_tools() -> bool:
    """Triton compiles a launcher in C."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").is_file():
        return True
    warnings.warn(
        "Triton needs a C compiler and Python's headers, so the mHC connections run in plain PyTorch, which is slower. "
        f"Install gcc and python3-dev, or set {BACKEND_VARIABLE}=reference to silence this.",
        stacklevel=1,
    )
    return False
