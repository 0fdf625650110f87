"""The kernels as the custom ops `torch.ops.hf_mhc.*`. An op is planned once for each kind of input, then only launched.

An op takes and returns records, which are named tuples of tensors. Kernels work on raw memory, so they get only
contiguous tensors whose class and form (shape, dtype and device) have been checked. Each call reads those, and uses
them as the key to a cached plan, which says what to allocate and what to launch.

A backend is a module, imported at first use, with a function of the same name for each op. That function gets meta
tensors in place of the op's inputs and results, then the op's constants, and returns a `Launch`.
"""

import functools
import importlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, NoneType
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_watched
from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites, Weights
from hf_mhc.kernels.types import Downstream, Gradients, Launch, Needs, OperandGradients, Operands, Reading

_LIBRARY = torch.library.Library("hf_mhc", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float", str: "str"}
_NO_BACKEND = ""  # For fake tensors, whose results get their shapes and no values.
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# The role of each field of a record. `_implied_shapes` says what a role looks like.
_SOURCE = (StreamsAndWrites, ("streams", "first_gates", "first_update", "second_gates", "second_update"))
_WEIGHTS = (Weights, Weights._fields)
_DOWNSTREAM = (Downstream, ("gates", "projection", "streams", "hidden", "gates", "logits"))
_UPDATES = ("first_update", "second_update")

_Shape = tuple[int, ...]
_Form = tuple[_Shape, torch.dtype, torch.device]
_form_of = operator.attrgetter("shape", "dtype", "device")
_is_present = functools.partial(operator.is_not, None)


class _Signature(NamedTuple):
    """The tensors that an op takes and returns."""

    inputs: tuple[tuple[Any, tuple[str | None, ...]], ...]  # Each record's class, and its roles.
    result: Callable[[Sequence[Any]], Any]  # Makes the result from its tensors.
    # Gives their roles from the op's constants. A result is None if its role is, or if the inputs do not imply it.
    result_roles: Callable[..., Sequence[str | None]]


class _Plan(NamedTuple):
    """What is decided once for one kind of input."""

    allocators: tuple[Callable[[], Tensor | None], ...]  # One for each field of the result.
    result: Callable[[Sequence[Any]], Any]
    launch: Launch | None  # None where there is nothing to compute.


class _TensorSubclass(Exception):
    """Signals an input such as a DTensor, which may have no memory of its own and must go through the dispatcher."""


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
    """Return the next argument of type `kind` from a flat list, in which a record takes one value for each field."""
    return kind(*itertools.islice(values, len(kind._fields))) if _is_record(kind) else next(values)


@functools.cache
def backend_module(name: str) -> ModuleType:
    """Import and return the backend "cpu" or "triton"."""
    return importlib.import_module(f"hf_mhc.kernels.{name}")


def _run(name: str, backend: str, constants: tuple[Any, ...], *records: Any) -> Any:
    """Find the op's plan for these records, allocate the result, and launch.

    This runs for every op, so it loops with `map` and `filter`, which take a third of the time of comprehensions.
    """
    fields = sum(records, ())
    inputs = [*filter(_is_present, fields)]
    # The sizes of fake tensors may be symbols, which have no hash.
    plan = _plan_once if backend else _plan
    allocators, make_result, launch = plan(name, backend, constants, (*map(type, fields),), *map(_form_of, inputs))
    outputs = [*map(operator.call, allocators)]
    result = make_result(outputs)
    if launch is None:
        return result
    if not all(map(Tensor.is_contiguous, inputs)):
        _addresses_of(inputs)  # This refuses a freed tensor before the copy below would read its memory.
        records = tuple(map(_contiguous, records))
        inputs = [*filter(_is_present, sum(records, ()))]
    inputs += filter(_is_present, outputs)
    launch(_addresses_of(inputs), *records, result)
    return result


def _addresses_of(tensors: list[Tensor]) -> list[int]:
    """Return where each tensor's values are, and raise a ValueError if a tensor's memory has been freed."""
    addresses = [*map(Tensor.data_ptr, tensors)]
    if 0 in addresses:
        raise ValueError(
            "A tensor of an mHC connection has no memory, as when FSDP or ZeRO has not gathered its parameters. "
            "Call the whole model, not one of its parts."
        )
    return addresses


def _contiguous(record: Any) -> Any:
    return record._make([tensor if tensor is None else tensor.contiguous() for tensor in record])


def _plan(name: str, backend: str, constants: tuple[Any, ...], classes: tuple[Any, ...], *present: _Form) -> _Plan:
    """Check an op's inputs and prepare its launch, from each field's class and the forms of those that are not None."""
    signature, kernels = _SIGNATURES[name], backend_module(backend) if backend else None
    roles = [role for _, of_record in signature.inputs for role in of_record]
    remaining = iter(present)
    forms = [None if each is NoneType else next(remaining) for each in classes]
    iters = constants[0].iters if constants and isinstance(constants[0], Formula) else 0
    implied = _checked_forms(list(zip(roles, forms, strict=True)), iters, backend)
    tensor_classes = [each for each in classes if each is not NoneType]
    if kernels and any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in tensor_classes):
        raise _TensorSubclass

    results = [implied.get(role) for role in signature.result_roles(*constants)]
    has_values = all(implied["streams"][0])
    new = torch.empty if not kernels or has_values else torch.zeros  # A sum over no tokens is zero.
    # Calling `NoneType` returns None.
    allocators = tuple(
        NoneType if form is None else functools.partial(new, *form[0], dtype=form[1], device=form[2])
        for form in results
    )
    if not (kernels and has_values):
        return _Plan(allocators, signature.result, None)
    examples = (form and torch.empty(form[0], dtype=form[1], device="meta") for form in (*forms, *results))
    records = [_take(kind, examples) for kind, _ in signature.inputs]
    launch = getattr(kernels, name)(*records, signature.result([*examples]), *constants)
    return _Plan(allocators, signature.result, launch)


_plan_once = functools.lru_cache(maxsize=1024)(_plan)


def _checked_forms(given: list[tuple[str | None, _Form | None]], iters: int, backend: str) -> dict[str | None, _Form]:
    """Return the form of each role that the inputs imply, or raise an error if an input does not have its role's."""
    assert given[0][1] is not None
    (shape, dtype, device), present = given[0][1], {role: form for role, form in given if role and form}
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    if backend:
        dtypes, devices = backend_module(backend).DTYPES, backend_module(backend).DEVICES
        if dtype not in dtypes or device.type not in devices:
            raise ValueError(f"The {backend} kernels cannot take streams in {dtype} on {device}.")
    dtype_of = dict.fromkeys(("streams", "hidden", *_UPDATES), dtype)
    if dtype is torch.float32:
        # Under autocast, a sublayer's output is narrower than the streams.
        dtype_of |= {role: present[role][1] for role in _UPDATES if role in present and present[role][1] in dtypes}
    shapes = _implied_shapes(shape, iters, {role: form[0] for role, form in present.items()})
    implied: dict[str | None, _Form] = {
        role: (size, dtype_of.get(role, torch.float32), device) for role, size in shapes.items()
    }
    for role, form in given:
        if form != implied.get(role):
            raise ValueError(
                f"Streams of shape {list(shape)} need {_described(implied.get(role))} as {role}, not "
                f"{_described(form)}. Keep all modules of a layer on one device, and remove any hook or wrapper that "
                "changes the dtype of a connection's inputs or outputs."
            )
    return implied


def _implied_shapes(streams: _Shape, iters: int, given: dict[str, _Shape]) -> dict[str, _Shape]:
    """Return the shape of each role that must be present beside these streams and the optional roles in `given`."""
    *tokens, n, width = streams
    logits = 0 if "bias_res" not in given else n * n if iters else given["bias_res"][0]
    shapes = {
        "streams": (*tokens, n, width),
        "hidden": (*tokens, width),
        "gates": (*tokens, n * (n + 2) if logits else 2 * n),
        "mix": (*tokens, n, n),
        "bias": (2 * n,),
        "norm_weight": (n, width),
    }
    if logits:
        shapes["bias_res"] = (logits,)
    if logits and not iters:
        shapes["logits"] = (*tokens, logits)
    later = given["phi_later"][0] if {"phi", "phi_later"} <= given.keys() and not (logits or iters) else 0
    if "phi" in given:
        shapes |= {"phi": (2 * n, n * width), "alpha": (2,), "projection": (*tokens, 2 * n + logits + later + 1)}
    if "phi" in given and logits:
        shapes |= {"phi_res": (logits, n * width), "alpha_res": (1,)}
    if later:
        shapes |= {"phi_later": (later, n * width), "later": (*tokens, later), "logits": (*tokens, later)}
    if "projected" in given and "phi" not in given and not logits:
        shapes |= {"projected": (*tokens, 2 * n), "alpha": (2,)}
    for write in itertools.takewhile(lambda write: f"{write}_update" in given, ("first", "second")):
        is_unmixed = given.get(f"{write}_gates", ())[-1:] == (2 * n,)
        shapes[f"{write}_gates"] = (*tokens, 2 * n if is_unmixed else n * (n + 2))
        shapes[f"{write}_update"] = shapes["hidden"]
    return shapes


def _described(form: _Form | None) -> str:
    return "None" if form is None else f"a tensor of shape {list(form[0])} in {form[1]} on {form[2]}"


def _reading_roles(formula: Formula, keeps: bool) -> tuple[str | None, ...]:
    return "hidden", "gates", "projection" if keeps else None, "later"


def _gradient_roles(formula: Formula, needs: Needs) -> list[str | None]:
    of_source = [role if needs.source else None for role in ("streams", "first_gates", "first_update")]
    return [*of_source, *(None if role.startswith("phi") and not needs.phi else role for role in Weights._fields)]


_ALONE = operator.itemgetter(0)
_SIGNATURES = {
    "read": _Signature((_SOURCE, _WEIGHTS), Reading._make, _reading_roles),
    "write": _Signature((_SOURCE,), _ALONE, lambda _: ["streams"]),
    "write_backward": _Signature(
        (_SOURCE,), lambda found: Gradients(None, *found), lambda: ["first_gates", "first_update"]
    ),
    "mixing_gradient": _Signature(
        (_SOURCE, (Downstream, (None, None, "streams", None, None, None))), _ALONE, lambda _: ["mix"]
    ),
    "read_backward": _Signature((_SOURCE, _WEIGHTS, _DOWNSTREAM), Gradients._make, _gradient_roles),
    "norm_streams": _Signature(((Operands, ("streams", "norm_weight", None)),), _ALONE, lambda _: ["streams"]),
    "norm_streams_backward": _Signature(
        ((Operands, ("streams", "norm_weight", "streams")),),
        OperandGradients._make,
        lambda _: ["streams", "norm_weight"],
    ),
    "gated_mean": _Signature(((Operands, ("streams", "streams", None)),), _ALONE, lambda: ["hidden"]),
    "gated_mean_backward": _Signature(
        ((Operands, ("streams", "streams", "hidden")),), OperandGradients._make, lambda: ["streams", "streams"]
    ),
}


@op(len(Reading._fields))
def read(backend: str, source: StreamsAndWrites, weights: Weights, formula: Formula, keeps: bool) -> Reading:
    """Read the streams after the source's write. Without Sinkhorn iterations, the caller fills in the mixing matrix."""
    return _run("read", backend, (formula, keeps), source, weights)


@op(1)
def write(backend: str, source: StreamsAndWrites, formula: Formula) -> Tensor:
    """Return the streams after the source's writes."""
    return _run("write", backend, (formula,), source)


@op(2)
def write_backward(backend: str, grad: Tensor, gates: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the gates and of the update, from that of the written streams. Only `post` has one."""
    found = _run("write_backward", backend, (), StreamsAndWrites(grad, gates, update))
    return found.gates, found.update


@op(1)
def mixing_gradient(backend: str, source: StreamsAndWrites, formula: Formula, grad_mixed: Tensor) -> Tensor:
    """Return the gradient of the mixing matrix, `[..., n, n]`. With unit sums, each column is off by a constant."""
    downstream = Downstream._make((None, None, grad_mixed, None, None, None))
    return _run("mixing_gradient", backend, (formula,), source, downstream)


@op(len(Gradients._fields))
def read_backward(
    backend: str, source: StreamsAndWrites, weights: Weights, formula: Formula, downstream: Downstream, needs: Needs
) -> tuple[Tensor | None, ...]:
    """Return a read's gradients, in the order of `Gradients`."""
    return _run("read_backward", backend, (formula, needs), source, weights, downstream)


@op(1)
def norm_streams(backend: str, streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each stream by its own RMS."""
    return _run("norm_streams", backend, (eps,), Operands(streams, weight))


@op(2)
def norm_streams_backward(
    backend: str, grad: Tensor, streams: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the streams and of the norm's weight."""
    return _run("norm_streams_backward", backend, (eps,), Operands(streams, weight, grad))


@op(1)
def gated_mean(backend: str, streams: Tensor, logits: Tensor) -> Tensor:
    """Return the mean of the streams, with a gate on each channel of each."""
    return _run("gated_mean", backend, (), Operands(streams, logits))


@op(2)
def gated_mean_backward(backend: str, grad: Tensor, streams: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the streams and of the gates' logits."""
    return _run("gated_mean_backward", backend, (), Operands(streams, logits, grad))
