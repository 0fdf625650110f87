"""The kernels as `torch.ops.hf_mhc.*`: each op's schema, and the outputs that a backend fills.

A backend is a module, imported at first use, with a function for each op. That takes the op's inputs, contiguous, and
then its outputs, of which it fills those that are not None.

Most ops start from a source: `streams` as they are or, given an `update`, the streams that result from writing it with
the `earlier` gates. Kernels compute those on the fly.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_watched

Maybe = Tensor | None

_SOURCE = "Tensor streams, Tensor? earlier, Tensor? update, bool unit_sums"
_LIBRARY = torch.library.Library("hf_mhc", "DEF")
_SCALARS = frozenset({type(None), bool, int, float})
_ORDINARY = _SCALARS | {Tensor, torch.nn.Parameter}


@functools.cache
def _kernel(backend: str, name: str) -> Callable[..., None]:
    return getattr(importlib.import_module(f"hf_mhc.kernels.{backend}"), name)


def _op(arguments: str, results: str) -> Callable[[Callable[..., Any]], Any]:
    """Register the op for which the decorated function allocates the outputs. It serves fake tensors too."""

    def register(allocate: Callable[..., Any]) -> Any:
        name = allocate.__name__

        def run(backend: str, *inputs: Any) -> Any:
            outputs = allocate(*inputs)
            if inputs[0].numel():
                dense = [value if type(value) in _SCALARS else value.contiguous() for value in inputs]
                _kernel(backend, name)(*dense, *(outputs if type(outputs) is tuple else (outputs,)))
            return outputs

        _LIBRARY.define(f"{name}(str backend, {arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"hf_mhc::{name}", lambda backend, *inputs: allocate(*inputs), lib=_LIBRARY)
        op = getattr(torch.ops.hf_mhc, name).default

        def call(backend: str, *inputs: Any) -> Any:
            # For a few tokens, the dispatcher would cost more than the kernel.
            is_eager = not is_watched() and _ORDINARY.issuperset(map(type, inputs))
            return (run if is_eager else op)(backend, *inputs)

        return call

    return register


@_op(
    f"{_SOURCE}, Tensor? phi, Tensor? alpha, Tensor bias, Tensor? phi_res, Tensor? alpha_res, Tensor? bias_res, "
    "float eps, int iters, bool keep_projection",
    "(Tensor?, Tensor, Tensor, Tensor?)",
)
def read(streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool, *rest: Any) -> tuple[Maybe, ...]:
    """The written streams, the sublayer's input, the gates, and `[..., vec(X) @ phi / rms, 1 / rms]`.

    With `iters` above 0, the gates' mixing matrix is Sinkhorn's. Otherwise it is left for the caller to fill.
    """
    *weights, _, iters, keep_projection = rest
    *tokens, n, width = streams.shape
    bias, bias_res = weights[2], weights[5]
    logits = 0 if bias_res is None else n * n if iters else bias_res.shape[0]
    shapes = ((*tokens, width), (2 * n, n * width), (2,), (2 * n,), (logits, n * width), (1,), (logits,))
    _check(streams, (update, *weights), shapes)
    return (
        None if update is None else streams.new_empty((*tokens, n, width)),
        streams.new_empty((*tokens, width)),
        bias.new_empty((*tokens, 2 * n + (n * n if logits else 0))),
        bias.new_empty((*tokens, 2 * n + logits + 1)) if keep_projection else None,
    )


@_op(_SOURCE, "Tensor")
def write(streams: Tensor, earlier: Tensor, update: Tensor, unit_sums: bool) -> Tensor:
    """The written streams."""
    _check(streams, (update,), (streams.shape[:-2] + streams.shape[-1:],))
    return streams.new_empty(streams.shape)


@_op("Tensor grad, Tensor gates, Tensor update", "(Tensor, Tensor)")
def write_backward(grad: Tensor, gates: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of the written streams, those of the update and of `post` (in the shape of the gates)."""
    return update.new_empty(update.shape), gates.new_zeros(gates.shape)


@_op(f"{_SOURCE}, Tensor gates, Tensor grad, Tensor grad_hidden", "Tensor")
def gate_gradients(streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool, gates: Tensor, *_: Any) -> Tensor:
    """The gradients of `pre` and of the mixing matrix, in the shape of the gates."""
    return gates.new_zeros(gates.shape)


@_op("Tensor logits, Tensor grad, int n, int iters", "Tensor")
def sinkhorn_backward(logits: Tensor, *_: Any) -> Tensor:
    """The gradient of the logits, `[..., n * n]`."""
    return logits.new_empty(logits.shape)


@_op(
    f"{_SOURCE}, Tensor gates, Tensor grad, Tensor grad_hidden, Tensor? phi, Tensor? phi_res, Tensor? grad_projection, "
    "bool for_source, bool for_phi",
    "(Tensor?, Tensor?, Tensor?, Tensor?)",
)
def read_backward(streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool, *rest: Any) -> tuple[Maybe, ...]:
    """The gradients of the source's streams, earlier gates and update, and of `phi` stacked on `phi_res`.

    `grad_projection` holds the gradient of `vec(X) @ phi`, and then the multiple of X that the RMS contributes.
    """
    *_, grad_projection, for_source, for_phi = rest
    n, width = streams.shape[-2:]
    return (
        streams.new_empty(streams.shape) if for_source else None,
        earlier.new_zeros(earlier.shape) if for_source and earlier is not None else None,
        update.new_empty(update.shape) if for_source and update is not None else None,
        grad_projection.new_zeros((grad_projection.shape[-1] - 1, n * width)) if for_phi else None,
    )


def _check(streams: Tensor, tensors: tuple[Maybe, ...], shapes: tuple[tuple[int, ...], ...]) -> None:
    """Kernels work on raw memory, so what does not fit must stop here."""
    device = streams.device
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            raise ValueError(
                f"Streams of shape {list(streams.shape)} on {streams.device} need a tensor of shape {list(shape)} "
                f"there, not {list(tensor.shape)} on {tensor.device}. Keep each layer whole, on one device."
            )
