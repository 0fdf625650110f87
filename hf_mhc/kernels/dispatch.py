"""Choose the backend for each read. The write that follows uses the same one."""

import functools
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc.manifolds.base import Manifold
from hf_mhc.manifolds.sinkhorn import Sinkhorn
from hf_mhc.kernels import fused, reference
from hf_mhc._upstream.torch import is_watched
from hf_mhc.kernels.types import Route, Weights

BACKEND_VARIABLE = "HF_MHC_BACKEND"

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MOST_TRITON_STREAMS, _MOST_TRITON_LOGITS = 8, 128
_MOST_DECODING_VALUES = 1 << 16  # Below this, the CPU kernels take one thread anyway.


def read(streams: Tensor, weights: Weights, eps: float, manifold: Manifold) -> tuple[Tensor, Route]:
    """The sublayer's input, and the route by which its output returns to the streams."""
    backend = _choose(streams, weights)
    if backend == "reference":
        return reference.read(streams, weights, eps, manifold)
    if backend == "cpu" and type(manifold) is Sinkhorn and _is_decoding(streams):
        found = _decoding().read(streams, None, None, weights, eps, manifold.sinkhorn_iters)
        if found is not None:
            return found
    return fused.read(Route(streams, streams, True, backend), None, weights, eps, manifold)


def write(route: Route, update: Tensor) -> Tensor:
    """The streams after the sublayer."""
    if route.backend == "reference":
        return reference.write(route, update)
    if route.backend == "cpu" and _is_decoding(route.streams):
        written = _decoding().write(route, update)
        if written is not None:
            return written
    return fused.write(route, update)


def step(route: Route, update: Tensor, weights: Weights, eps: float, manifold: Manifold) -> tuple[Tensor, Route]:
    """One sublayer's write, then the next one's read."""
    if route.backend == "reference":
        return reference.read(reference.write(route, update), weights, eps, manifold)
    if route.backend == "cpu" and type(manifold) is Sinkhorn and _is_decoding(route.streams):
        found = _decoding().read(route.streams, route.gates, update, weights, eps, manifold.sinkhorn_iters)
        if found is not None:
            return found
    return fused.read(route, update, weights, eps, manifold)


def _is_decoding(streams: Tensor) -> bool:
    return (
        not (torch.is_grad_enabled() or is_watched())
        and type(streams) is Tensor
        and streams.ndim == 4
        and 0 < streams.numel() < _MOST_DECODING_VALUES
        and streams.is_contiguous()
    )


@functools.cache
def _decoding() -> Any:
    return importlib.import_module("hf_mhc.kernels.cpu.decoding")


def _choose(streams: Tensor, weights: Weights) -> str:
    wanted = os.environ.get(BACKEND_VARIABLE) or "auto"
    if wanted == "auto":
        if streams.is_cpu:
            return "reference" if _cpu_objection(streams) else "cpu"
        return "triton" if streams.is_cuda and not _triton_objection(streams, weights) else "reference"
    if wanted not in ("reference", "cpu", "triton"):
        raise options.unknown(BACKEND_VARIABLE, wanted, ("auto", "reference", "cpu", "triton"))
    if wanted != "reference":
        objection = _cpu_objection(streams) if wanted == "cpu" else _triton_objection(streams, weights)
        if objection:
            raise ValueError(f"{BACKEND_VARIABLE}={wanted} cannot run: {objection}. Unset it, or set it to auto.")
    return wanted


def _cpu_objection(streams: Tensor) -> str | None:
    if not streams.is_cpu:
        return f"the model is on {streams.device}"
    if streams.dtype not in (torch.float32, torch.bfloat16):
        return f"it takes float32 and bfloat16, and the model is in {streams.dtype}"
    return None


def _triton_objection(streams: Tensor, weights: Weights) -> str | None:
    if not _HAS_TRITON:
        return "the triton package is not installed"
    if not streams.is_cuda and not (streams.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"it needs a GPU or TRITON_INTERPRET=1, and the model is on {streams.device}"
    if streams.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it takes float32, bfloat16 and float16, and the model is in {streams.dtype}"
    n = streams.shape[-2]
    logits = 2 * n + (0 if weights.bias_res is None else len(weights.bias_res))
    if n > _MOST_TRITON_STREAMS or logits > _MOST_TRITON_LOGITS:
        return (
            f"it takes up to {_MOST_TRITON_STREAMS} streams and {_MOST_TRITON_LOGITS} logits a token, "
            f"and the model has {n} and {logits}"
        )
    return None
