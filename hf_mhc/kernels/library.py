"""The kernels as `torch.ops.hf_mhc.*`. Each function here checks its inputs, allocates the outputs, and names a kernel.

A backend is a module, imported at first use, with a function of the same name for each. Kernels work on raw memory,
so they get only contiguous tensors whose shape, dtype and device have been checked. Those are read at each call, and
judged once for each combination.
"""

import functools
import importlib
import itertools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType, NoneType
from typing import Any, NamedTuple, ParamSpec, TypeVar, TypeVarTuple, get_type_hints

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_watched
from hf_mhc.core.mhc_reference import Formula, Source, Weights
from hf_mhc.kernels.types import Downstream, Needs, Operands, Reading

_LIBRARY = torch.library.Library("hf_mhc", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float", str: "str"}
_NO_BACKEND = ""  # For fake tensors, whose results get their shapes and no values.
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Records = TypeVarTuple("_Records")

# The role of each of an op's tensors, in their order. `_implied` says what a role looks like.
_SOURCE = "streams first_gates first_update second_gates second_update"
_READ = f"{_SOURCE} phi alpha bias phi_res alpha_res bias_res projected"
_READ_BACKWARD = f"{_READ} gates projection streams hidden gates logits"

_Shape = tuple[int, ...]
_Form = tuple[_Shape, torch.dtype, torch.device]
_form_of = operator.attrgetter("shape", "dtype", "device")


class _Checked(NamedTuple):
    shapes: dict[str, _Shape]  # by role
    kernels: ModuleType | None  # None where there is nothing to compute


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


def _is_record(kind: type) -> bool:
    return hasattr(kind, "_fields")


def _take(kind: Any, values: Iterator[Any]) -> Any:
    return kind(*itertools.islice(values, len(kind._fields))) if _is_record(kind) else next(values)


@functools.cache
def backend_module(name: str) -> ModuleType:
    return importlib.import_module(f"hf_mhc.kernels.{name}")


def _checked(backend: str, roles: str, iters: int, *records: *_Records) -> tuple[_Checked, tuple[*_Records]]:
    """Also returns the records, with contiguous tensors."""
    tensors: tuple[Tensor | None, ...] = sum(records, ())  # type: ignore[arg-type]
    present = [tensor for tensor in tensors if tensor is not None]
    # The sizes of fake tensors may be symbols, which have no hash.
    check = _check_once if backend else _check
    found = check(backend, roles, iters, tuple(map(type, tensors)), tuple(map(_form_of, present)))
    if found.kernels:
        if not all(map(Tensor.data_ptr, present)):
            raise ValueError("A connection's tensor has no memory. Call the model as a whole, so that it is gathered.")
        if not all(map(Tensor.is_contiguous, present)):
            records = tuple(map(_contiguous, records))
    return found, records


def _contiguous(record: Any) -> Any:
    return record._make([tensor if tensor is None else tensor.contiguous() for tensor in record])


def _check(backend: str, roles: str, iters: int, types: tuple[type, ...], forms: tuple[_Form, ...]) -> _Checked:
    """`types` has an entry for each tensor, and `forms` one for each that is present. The first is the streams'."""
    (shape, dtype, device), remaining = forms[0], iter(forms)
    kernels = backend_module(backend) if backend else None
    if kernels and (dtype not in kernels.DTYPES or device.type not in kernels.DEVICES):
        raise ValueError(f"The {backend} kernels cannot take streams in {dtype} on {device}.")
    given = [
        (role, None if kind is NoneType else next(remaining))
        for role, kind in itertools.zip_longest(roles.split(), types)
    ]
    shapes = _implied(shape, iters, {role: form[0] for role, form in given if form})
    for role, form in given:
        role_dtype = dtype if role in ("streams", "hidden", "first_update", "second_update") else torch.float32
        wanted = (shapes[role], role_dtype, device) if role in shapes else None
        if form != wanted:
            raise ValueError(
                f"Streams of shape {list(shape)} need {_described(wanted)} as {role}, not {_described(form)}. Keep "
                "each layer whole and on one device, and let nothing cast what passes between its connections."
            )
    tensor_types = (kind for kind in types if issubclass(kind, Tensor))
    if kernels and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in tensor_types):
        raise _TensorSubclass
    return _Checked(shapes, kernels if kernels and all(shape) else None)


_check_once = functools.lru_cache(maxsize=256)(_check)


def _implied(streams: _Shape, iters: int, given: dict[str, _Shape]) -> dict[str, _Shape]:
    """The shape of each role that must be present beside these streams, and beside the optional ones in `given`."""
    *tokens, n, width = streams
    logits = 0 if "bias_res" not in given else n * n if iters else given["bias_res"][0]
    shapes = {
        "streams": (*tokens, n, width),
        "hidden": (*tokens, width),
        "gates": (*tokens, n * (n + 2) if logits else 2 * n),
        "bias": (2 * n,),
        "norm_weight": (n, width),
    }
    if logits:
        shapes["bias_res"] = (logits,)
    if logits and not iters:
        shapes["logits"] = (*tokens, logits)
    later = given["phi_res"][0] if {"phi", "phi_res"} <= given.keys() and not (logits or iters) else 0
    if "phi" in given:
        shapes |= {"phi": (2 * n, n * width), "alpha": (2,), "projection": (*tokens, 2 * n + logits + later + 1)}
    if "phi" in given and logits:
        shapes |= {"phi_res": (logits, n * width), "alpha_res": (1,)}
    if later:
        shapes |= {"phi_res": (later, n * width), "later": (*tokens, later), "logits": (*tokens, later)}
    if "projected" in given and "phi" not in given and not logits:
        shapes |= {"projected": (*tokens, 2 * n), "alpha": (2,)}
    for write in itertools.takewhile(lambda write: f"{write}_update" in given, ("first", "second")):
        is_unmixed = given.get(f"{write}_gates", ())[-1:] == (2 * n,)
        shapes[f"{write}_gates"] = (*tokens, 2 * n if is_unmixed else n * (n + 2))
        shapes[f"{write}_update"] = shapes["hidden"]
    return shapes


def _described(form: _Form | None) -> str:
    return "None" if form is None else f"a tensor of shape {list(form[0])} in {form[1]} on {form[2]}"


@op(4)
def read(backend: str, source: Source, weights: Weights, formula: Formula, keeps: bool) -> Reading:
    """Without Sinkhorn's rounds, the mixing matrix is left for the caller to fill."""
    (shapes, kernels), (source, weights) = _checked(backend, _READ, formula.iters, source, weights)
    out = Reading(
        source.streams.new_empty(*shapes["hidden"]),
        weights.bias.new_empty(*shapes["gates"]),
        weights.bias.new_empty(*shapes["projection"]) if keeps and "projection" in shapes else None,
        weights.bias.new_empty(*shapes["later"]) if "later" in shapes else None,
    )
    if kernels:
        kernels.read(source, weights, formula, out)
    return out


@op(1)
def write(backend: str, source: Source, formula: Formula) -> Tensor:
    """The streams after the source's writes."""
    (shapes, kernels), (source,) = _checked(backend, _SOURCE, 0, source)
    out = source.streams.new_empty(*shapes["streams"])
    if kernels:
        kernels.write(source, formula, out)
    return out


@op(2)
def write_backward(backend: str, grad: Tensor, gates: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of the written streams, that of the gates, in which only `post` has one, and the update's."""
    (shapes, kernels), (given,) = _checked(backend, _SOURCE, 0, Source(grad, gates, update))
    out = gates.new_empty(*shapes["first_gates"]), update.new_empty(*shapes["hidden"])
    if kernels:
        kernels.write_backward(given, *out)
    return out


@op(1)
def mixing_gradient(backend: str, source: Source, formula: Formula, grad_mixed: Tensor) -> Tensor:
    """That of the mixing matrix, `[..., n, n]`. With unit sums, each column is off by a constant."""
    (_, kernels), (source, grad) = _checked(backend, f"{_SOURCE} streams", 0, source, Source(grad_mixed))
    out = grad_mixed.new_empty((*grad_mixed.shape[:-1], grad_mixed.shape[-2]), dtype=torch.float32)
    if kernels:
        kernels.mixing_gradient(source, formula, grad.streams, out)
    return out


@op(10)
def read_backward(
    backend: str, source: Source, weights: Weights, formula: Formula, downstream: Downstream, needs: Needs
) -> tuple[Tensor | None, ...]:
    """The gradients of the source as written, of its write's gates and update, and of the weights."""
    (_, kernels), (source, weights, downstream) = _checked(
        backend, _READ_BACKWARD, formula.iters, source, weights, downstream
    )
    # A sum over no tokens is zero.
    new = Tensor.new_empty if kernels else Tensor.new_zeros
    is_wanted = (needs.source,) * 3 + (needs.phi, True, True) * 2 + (True,)
    out: list[Any] = [
        new(tensor, tensor.shape) if wanted and tensor is not None else None
        for tensor, wanted in zip((*source[:3], *weights), is_wanted, strict=True)
    ]
    if kernels:
        kernels.read_backward(source, weights, formula, downstream, Source(*out[:3]), Weights(*out[3:]))
    return tuple(out)


@op(1)
def norm_streams(backend: str, streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    (_, kernels), (given,) = _checked(backend, "streams norm_weight", 0, Operands(streams, weight))
    out = streams.new_empty(streams.shape)
    if kernels:
        kernels.norm_streams(given, eps, out)
    return out


@op(2)
def norm_streams_backward(
    backend: str, grad: Tensor, streams: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    (_, kernels), (given,) = _checked(backend, "streams norm_weight streams", 0, Operands(streams, weight, grad))
    out = streams.new_empty(streams.shape), weight.new_zeros(weight.shape)
    if kernels:
        kernels.norm_streams_backward(Operands(*given[:3], *out), eps)
    return out


@op(1)
def gated_mean(backend: str, streams: Tensor, logits: Tensor) -> Tensor:
    (shapes, kernels), (given,) = _checked(backend, "streams streams", 0, Operands(streams, logits))
    out = streams.new_empty(*shapes["hidden"])
    if kernels:
        kernels.gated_mean(given, out)
    return out


@op(2)
def gated_mean_backward(backend: str, grad: Tensor, streams: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    (_, kernels), (given,) = _checked(backend, "streams streams hidden", 0, Operands(streams, logits, grad))
    out = streams.new_empty(streams.shape), streams.new_empty(streams.shape)
    if kernels:
        kernels.gated_mean_backward(Operands(*given[:3], *out))
    return out
