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
from hf_mhc._upstream.torch import is_exporting, is_watched
from hf_mhc.core.mhc_manifolds import Manifold, is_transformed
from hf_mhc.core.mhc_reference import Formula, ReadInputs, Route, StreamsAndWrites, Unwritten, Weights
from hf_mhc.kernels import exported, fused, ops, recompute, reference, selfcheck

BACKEND_VARIABLE = "HF_MHC_BACKEND"

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MOST_TRITON_STREAMS, _MOST_TRITON_LOGITS = 8, 128
_OLDEST_GPU = (7, 5)  # The T4's capability. From there on, the self-check decides.
_CPU_DTYPES = (torch.float32, torch.bfloat16)

_is_proven: dict[selfcheck.Case, bool] = {}
_chosen: dict[tuple[object, ...], str] = {}
_warned: set[str] = set()


def read(state: Tensor | Unwritten, weights: Weights, formula: Formula, manifold: Manifold) -> tuple[Tensor, Route]:
    """Return the sublayer's input, and the route by which its output returns to the streams."""
    if is_exporting():
        streams = state if isinstance(state, Tensor) else write(state)
        return exported.read(streams, weights, formula, manifold)  # type: ignore[return-value]
    if isinstance(state, Tensor):
        backend = choose(state, weights.further_rows, formula, weights.phi is not None, weights.phi_later is not None)
    else:
        backend = state.route.origin.backend
    if backend != "reference":
        return fused.read(state, weights, formula, manifold, backend)
    return reference.read_state(state if isinstance(state, Tensor) else write(state), weights, formula, manifold)


def write(state: Unwritten) -> Tensor:
    """Return the streams after the sublayer."""
    route, update = state
    if isinstance(route, exported.MixedRoute):
        return route.write(update)
    origin = route.origin
    if origin.backend != "reference":
        return fused.write(state)
    source = StreamsAndWrites(route.skip, route.gates, update)
    written = _write_by_reference(origin.backend, source, origin.formula)
    recompute.note_how_to_recompute(written, ReadInputs(source, origin.formula, origin.backend), _write_by_reference)
    return written


@torch.no_grad()
def streams_of(route: Route) -> Tensor:
    """Return the streams as the read found them."""
    origin = route.origin
    is_written = origin.source.update is None
    return origin.source.streams if is_written else ops.write(origin.backend, origin.source, origin.formula)


def choose(
    streams: Tensor,
    further_logits: int,
    formula: Formula | None = None,
    is_dynamic: bool = False,
    is_grouped: bool = False,
) -> str:
    """Return the backend for a read with this formula, or for Qwen4's read, which has no formula."""
    if is_watched() or is_transformed():
        return _decide(streams, further_logits, formula, is_dynamic, is_grouped) or "reference"
    shape = streams.shape
    form = (streams.device, streams.dtype, shape[-2], shape[-1], fused.update_dtype(streams))
    key = (os.environ.get(BACKEND_VARIABLE), form, further_logits, formula, is_dynamic, is_grouped)
    backend = _chosen.get(key)
    if backend is None and (backend := _decide(streams, further_logits, formula, is_dynamic, is_grouped)):
        _chosen[key] = backend
    return backend or "reference"


def candidate(streams: Tensor, further_logits: int) -> str:
    """Return the backend that the environment and the streams call for, before any self-check."""
    wanted = os.environ.get(BACKEND_VARIABLE) or "auto"
    if wanted == "reference" or is_exporting() or torch.jit.is_tracing():
        return "reference"
    if is_transformed():
        if streams.is_cuda:
            _warn_once("The Triton kernels cannot run under torch.func or forward-mode differentiation.")
        return "reference"
    if wanted == "auto":
        if not streams.is_cuda:
            return "cpu" if streams.is_cpu and streams.dtype in _CPU_DTYPES else "reference"
        if objection := _triton_objection(streams, further_logits) or _gpu_objection(streams.device):
            _warn_once(f"The Triton backend cannot run: {objection}.")
        return "reference" if objection else "triton"
    if wanted not in ("cpu", "triton"):
        raise options.unknown(BACKEND_VARIABLE, wanted, ("auto", "reference", "cpu", "triton"))
    if objection := _cpu_objection(streams) if wanted == "cpu" else _triton_objection(streams, further_logits):
        raise ValueError(f"{BACKEND_VARIABLE}={wanted} cannot run: {objection}. Unset it, or set it to auto.")
    return wanted


def _decide(
    streams: Tensor, further_logits: int, formula: Formula | None, is_dynamic: bool, is_grouped: bool
) -> str | None:
    """Return the backend, or None if the self-check cannot run just now."""
    backend = candidate(streams, further_logits)
    if backend != "triton" or os.environ.get(BACKEND_VARIABLE) == backend:
        return backend
    traits: tuple[int, ...] = (*streams.shape[-2:], further_logits, formula is None)
    if formula is not None:
        traits += (is_dynamic, formula.iters > 0, formula.sinkhorn_eps > 0, formula.unit_sums, formula.reads_whole)
        traits += (is_grouped,)
    # Under torch.compile, these may be symbols.
    values = [guard_scalar(each) for each in traits]
    return _checked_backend(fused.update_dtype(streams), streams.device, streams.dtype, *values)


def _write_by_reference(backend: str, source: StreamsAndWrites, formula: Formula) -> Tensor:
    assert source.gates is not None and source.update is not None
    return reference.write(source.streams, source.gates, source.update, formula)


def _cpu_objection(streams: Tensor) -> str | None:
    """Return why the CPU kernels cannot take these streams, or None if they can."""
    if not streams.is_cpu:
        return f"the model is on {streams.device}"
    if streams.dtype not in _CPU_DTYPES:
        return f"it takes float32 and bfloat16, and the model is in {streams.dtype}"
    return None


def _triton_objection(streams: Tensor, further_logits: int) -> str | None:
    """Return why the Triton kernels cannot take these streams, or None if they can."""
    if not _HAS_TRITON:
        return "the triton package is not installed"
    if not streams.is_cuda and not (streams.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"it needs a GPU or TRITON_INTERPRET=1, and the model is on {streams.device}"
    if streams.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it takes float32, bfloat16 and float16, and the model is in {streams.dtype}"
    n, logits = guard_scalar(streams.shape[-2]), guard_scalar(2 * streams.shape[-2] + further_logits)
    if n > _MOST_TRITON_STREAMS or logits > _MOST_TRITON_LOGITS:
        return (
            f"it takes up to {_MOST_TRITON_STREAMS} streams and {_MOST_TRITON_LOGITS} logits a token, "
            f"and the model has {n} and {logits}"
        )
    return None


@torch.compiler.assume_constant_result
def _gpu_objection(device: torch.device) -> str | None:
    """Return why this GPU is too old for the Triton kernels, or None if it is not."""
    capability = torch.cuda.get_device_capability(device)
    if capability < _OLDEST_GPU:
        return "it needs a GPU of capability {}.{} or later, and this one has {}.{}".format(*_OLDEST_GPU, *capability)
    return None


@torch.compiler.assume_constant_result
def _checked_backend(update_dtype: torch.dtype, *fields: torch.device | torch.dtype | float) -> str | None:
    """Return "triton" if its kernels pass their check, "reference" if they fail, and None if it cannot run just now."""
    if not _has_build_tools():
        _warn_once("Triton needs a C compiler and Python's headers. Install gcc and python3-dev.")
        return "reference"
    plain = selfcheck.Case(*fields)  # type: ignore[arg-type]
    # 16-bit updates to fp32 streams run other code. Their check has a wider tolerance, so the plain case runs too.
    for case in [plain] if update_dtype is plain.dtype else [plain, plain._replace(update_dtype=update_dtype)]:
        if case not in _is_proven:
            # The check waits for the device, which a capture forbids.
            if case.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                _warn_once("The Triton kernels cannot be checked while a CUDA graph is captured. Run a step before.")
                return None
            fault = selfcheck.fault("triton", case)
            _is_proven[case] = fault is None
            if fault:
                _warn_once(
                    f"The Triton kernels failed their check on {case.device}, for {case}: {fault}. "
                    "Run `hf-mhc check-kernels` for the details."
                )
        if not _is_proven[case]:
            return "reference"
    return "triton"


@functools.cache
def _has_build_tools() -> bool:
    """Tell whether Triton can compile its launcher, which is in C."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").is_file()


@torch.compiler.assume_constant_result
def _warn_once(cause: str) -> None:
    """Warn that a GPU falls back to the reference, once for each cause."""
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"{cause} Here the mHC connections run in plain PyTorch, which is slower. "
            f"{BACKEND_VARIABLE}=reference silences this.",
            stacklevel=1,
        )
