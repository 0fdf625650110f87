"""The kernels as `torch.ops.hf_mhc.*`. Each function here checks its inputs, allocates the outputs, and names a kernel.

A backend is a module, imported at first use, with a function of the same name for each. Kernels work on raw memory,
so they get only contiguous tensors whose shape, dtype and device have been checked.
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_watched
from hf_mhc.kernels.types import Downstream, Formula, Needs, Operands, Reading, Source, Weights

_LIBRARY = torch.library.Library("hf_mhc", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float", str: "str"}
_FLOAT, _NO_BACKEND, _PLANNED = torch.float32, "", "cpu.planned"
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _TensorSubclass(Exception):
    """Such a tensor may have no memory of its own, so it must go through PyTorch's dispatcher."""


def op(results: int) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Register a function whose first argument is the backend. PyTorch sees each field of a record as an argument."""

    def register(function: Any) -> Any:
        kinds = [kind for name, kind in get_type_hints(function).items() if name != "return"]
        flat_kinds = [
            each for kind in kinds for each in (get_type_hints(kind).values() if _is_record(kind) else [kind])
        ]
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} a{index}" for index, kind in enumerate(flat_kinds))

        def run(*flat: Any) -> Any:
            values = iter(flat)
            return function(*(_take(kind, values) for kind in kinds))

        name, returned = function.__name__, "Tensor" if results == 1 else f"({', '.join(['Tensor?'] * results)})"
        _LIBRARY.define(f"{name}({arguments}) -> {returned}", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"hf_mhc::{name}", lambda _, *flat: run(_NO_BACKEND, *flat), lib=_LIBRARY)
        registered = getattr(torch.ops.hf_mhc, name).default

        def call(*values: Any) -> Any:
            # For a few tokens, the dispatcher would cost more than the kernel.
            if not is_watched():
                try:
                    return function(*values)
                except _TensorSubclass:
                    pass
            return registered(*[each for value in values for each in (value if isinstance(value, tuple) else (value,))])

        return call

    return register


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _take(kind: Any, values: Iterator[Any]) -> Any:
    return kind(*itertools.islice(values, len(kind._fields))) if _is_record(kind) else next(values)


@functools.cache
def backend_module(name: str) -> Any:
    return importlib.import_module(f"hf_mhc.kernels.{name}")


def launch(backend: str, kernel: str, first: Tensor, *arguments: Any) -> None:
    """`first` tells whether there is any token."""
    if backend and first.numel():
        getattr(backend_module(backend), kernel)(*arguments)


class Checker:
    """Holds tensors to the streams, which are `[*tokens, n, width]`."""

    __slots__ = ("device", "dtype", "is_real", "n", "tokens", "width")

    def __init__(self, backend: str, streams: Tensor) -> None:
        shape, self.dtype, self.device, self.is_real = streams.shape, streams.dtype, streams.device, bool(backend)
        self.tokens, self.n, self.width = tuple(shape[:-2]), shape[-2], shape[-1]
        if backend and (
            self.dtype not in backend_module(backend).DTYPES or self.device.type not in backend_module(backend).DEVICES
        ):
            raise ValueError(f"The {backend} kernels cannot take streams in {self.dtype} on {self.device}.")

    def __call__(self, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype = _FLOAT) -> Any:
        if tensor is None or tensor.shape != shape or tensor.dtype is not dtype or tensor.device != self.device:
            found = "None" if tensor is None else f"{list(tensor.shape)} in {tensor.dtype} on {tensor.device}"
            raise ValueError(
                f"Streams of shape {[*self.tokens, self.n, self.width]} on {self.device} need a tensor of shape "
                f"{list(shape)} in {dtype} there, not {found}. Keep each layer whole and on one device, and let "
                "nothing cast what passes between its connections."
            )
        if not self.is_real:
            return tensor
        if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise _TensorSubclass
        if not tensor.data_ptr() and tensor.numel():
            raise ValueError("A connection's tensor has no memory. Call the model as a whole, so that it is gathered.")
        return tensor.contiguous()

    def streams(self, tensor: Tensor) -> Tensor:
        return self(tensor, (*self.tokens, self.n, self.width), self.dtype)

    def hidden(self, tensor: Tensor | None) -> Tensor:
        return self(tensor, (*self.tokens, self.width), self.dtype)

    def gates(self, tensor: Tensor | None) -> Tensor:
        n = self.n
        return self(tensor, (*self.tokens, 2 * n if tensor is not None and tensor.shape[-1] == 2 * n else n * (n + 2)))

    def source(self, source: Source) -> Source:
        streams, gates, update, second_gates, second_update = source
        if update is None:
            return Source(self.streams(streams))
        second = () if second_update is None else (self.gates(second_gates), self.hidden(second_update))
        return Source(self.streams(streams), self.gates(gates), self.hidden(update), *second)

    def weights(self, weights: Weights, formula: Formula) -> tuple[Weights, int]:
        """Also returns the number of mixing logits."""
        n, (phi, alpha, bias, phi_res, alpha_res, bias_res) = self.n, weights
        logits = 0 if bias_res is None else n * n if formula.iters else bias_res.shape[0]
        is_dynamic = phi is not None
        return Weights(
            self(phi, (2 * n, n * self.width)) if is_dynamic else None,
            self(alpha, (2,)) if is_dynamic else None,
            self(bias, (2 * n,)),
            self(phi_res, (logits, n * self.width)) if is_dynamic and logits else None,
            self(alpha_res, (1,)) if is_dynamic and logits else None,
            self(bias_res, (logits,)) if logits else None,
        ), logits


@op(3)
def read(backend: str, source: Source, weights: Weights, formula: Formula, keeps: bool) -> tuple[Any, ...]:
    """A `Reading`. Without Sinkhorn's rounds, the mixing matrix is left for the caller to fill."""
    if backend == "cpu" and (found := backend_module(_PLANNED).read(source, weights, formula, keeps)):
        return found
    check = Checker(backend, source.streams)
    (weights, logits), source, tokens, n = check.weights(weights, formula), check.source(source), check.tokens, check.n
    out = Reading(
        source.streams.new_empty((*tokens, check.width)),
        weights.bias.new_empty((*tokens, n * (n + 2) if logits else 2 * n)),
        weights.bias.new_empty((*tokens, 2 * n + logits + 1)) if keeps and weights.phi is not None else None,
    )
    launch(backend, "read", source.streams, source, weights, formula, out)
    return out


@op(1)
def write(backend: str, source: Source, formula: Formula) -> Tensor:
    """The streams after the source's writes."""
    if backend == "cpu" and (found := backend_module(_PLANNED).write(source, formula)) is not None:
        return found
    source = Checker(backend, source.streams).source(source)
    out = source.streams.new_empty(source.streams.shape)
    launch(backend, "write", out, source, formula, out)
    return out


@op(2)
def write_backward(backend: str, grad: Tensor, gates: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of the written streams, that of the gates, in which only `post` has one, and the update's."""
    if backend == "cpu" and (found := backend_module(_PLANNED).write_backward(grad, gates, update)):
        return found
    given = Checker(backend, grad).source(Source(grad, gates, update))
    out = gates.new_empty(gates.shape), update.new_empty(update.shape)
    launch(backend, "write_backward", grad, given, *out)
    return out


@op(1)
def mixing_gradient(backend: str, source: Source, formula: Formula, grad_mixed: Tensor) -> Tensor:
    """That of the mixing matrix, `[..., n, n]`. With unit sums, each column is off by a constant."""
    check = Checker(backend, source.streams)
    out = grad_mixed.new_empty((*check.tokens, check.n, check.n), dtype=_FLOAT)
    launch(backend, "mixing_gradient", out, check.source(source), formula, check.streams(grad_mixed), out)
    return out


@op(9)
def read_backward(
    backend: str, source: Source, weights: Weights, formula: Formula, downstream: Downstream, needs: Needs
) -> tuple[Tensor | None, ...]:
    """The gradients of the source as written, of its write's gates and update, and of the six weights."""
    if backend == "cpu" and (
        found := backend_module(_PLANNED).read_backward(source, weights, formula, downstream, needs)
    ):
        return found
    check = Checker(backend, source.streams)
    (weights, logits), source = check.weights(weights, formula), check.source(source)
    gate_count = check.n * (check.n + 2) if logits else 2 * check.n
    downstream = Downstream(
        check(downstream.gates, (*check.tokens, gate_count)),
        None if weights.phi is None else check(downstream.projection, (*check.tokens, 2 * check.n + logits + 1)),
        check.streams(downstream.grad_mixed),
        check.hidden(downstream.grad_hidden),
        check(downstream.grad_gates, (*check.tokens, gate_count)),
        check(downstream.grad_logits, (*check.tokens, logits)) if logits and not formula.iters else None,
    )

    def like(tensor: Tensor | None, is_wanted: bool) -> Any:
        if tensor is None or not is_wanted:
            return None
        return tensor.new_empty(tensor.shape) if 0 not in check.tokens else tensor.new_zeros(tensor.shape)

    by_source = Source(*[like(each, needs.source) for each in source[:3]])
    by_weights = Weights(*[like(each, needs.phi or index % 3 > 0) for index, each in enumerate(weights)])
    launch(backend, "read_backward", source.streams, source, weights, formula, downstream, by_source, by_weights)
    return (*by_source[:3], *by_weights)


@op(1)
def norm_streams(backend: str, streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    check, out = Checker(backend, streams), streams.new_empty(streams.shape)
    launch(
        backend, "norm_streams", out, Operands(check.streams(streams), check(weight, (check.n, check.width))), eps, out
    )
    return out


@op(2)
def norm_streams_backward(backend: str, grad: Tensor, streams: Tensor, weight: Tensor, eps: float) -> tuple[Any, Any]:
    check, out = Checker(backend, streams), (streams.new_empty(streams.shape), weight.new_zeros(weight.shape))
    given = Operands(check.streams(streams), check(weight, (check.n, check.width)), check.streams(grad), *out)
    launch(backend, "norm_streams_backward", streams, given, eps)
    return out


@op(1)
def gated_mean(backend: str, streams: Tensor, logits: Tensor) -> Tensor:
    check = Checker(backend, streams)
    out = streams.new_empty((*check.tokens, check.width))
    launch(backend, "gated_mean", out, Operands(check.streams(streams), check.streams(logits)), out)
    return out


@op(2)
def gated_mean_backward(backend: str, grad: Tensor, streams: Tensor, logits: Tensor) -> tuple[Any, Any]:
    check, out = Checker(backend, streams), (streams.new_empty(streams.shape), streams.new_empty(streams.shape))
    given = Operands(check.streams(streams), check.streams(logits), check.hidden(grad), *out)
    launch(backend, "gated_mean_backward", streams, given)
    return out
