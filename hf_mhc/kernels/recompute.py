"""Keep the streams only at the entry of each block of layers, as the mHC paper does.

Within a block, the backward pass writes them again from the sublayers' outputs and the gates, which it needs anyway.
No sublayer runs twice, and the result is the same to the bit.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mhc._upstream import torch as upstream
from hf_mhc.core.mhc_manifolds import is_transformed
from hf_mhc.core.mhc_reference import Formula, ReadInputs, StreamsAndWrites
from hf_mhc.kernels import ops

_BLOCK = 10  # writes: the kernels make one for each layer, and the reference one for each sublayer

_NOTHING = contextlib.nullcontext()
_is_on = contextvars.ContextVar("recompute", default=False)

Write = Callable[[str, StreamsAndWrites, Formula], Tensor]


class _Kept(NamedTuple):
    """A tensor as autograd keeps it. Behind hooks, autograd itself misses a change in place."""

    tensor: Tensor
    version: int

    def values(self) -> Tensor:
        if upstream.version(self.tensor) != self.version:
            raise RuntimeError("A tensor that the backward pass needs has been changed in place. Change a clone.")
        return self.tensor


class _Recomputation:
    """How to write some streams again."""

    def __init__(self, written: Tensor, origin: ReadInputs, write: Write) -> None:
        streams, *writes = origin.source
        self.earlier, self.writes = _pack(streams), [each if each is None else _keep(each) for each in writes]
        self.write, self.backend, self.formula = write, origin.backend, origin.formula
        self.depth: int = 1 + (self.earlier.depth if isinstance(self.earlier, _Recomputation) else 0)
        self.identity = _identity(written)
        self.result: Tensor | None = None

    def values(self) -> Tensor:
        # The result lives as long as this recipe, which is until its layers have had their backward pass.
        if self.result is None:
            source = StreamsAndWrites(
                self.earlier.values(), *(each if each is None else each.values() for each in self.writes)
            )
            with torch.no_grad():
                self.result = self.write(self.backend, source, self.formula)
        return self.result


@contextlib.contextmanager
def around_layer(is_checkpointed: bool) -> Iterator[None]:
    """Where others decide how tensors are kept, as offloading does, they get the streams themselves."""
    is_on = not (upstream.has_saved_tensor_hooks() or upstream.is_watched() or is_transformed())
    token = _is_on.set(is_on)
    try:
        # A checkpointed layer keeps its input alone, and that through these hooks.
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if is_on and is_checkpointed else _NOTHING:
            yield
    finally:
        _is_on.reset(token)


def note_recipe(written: Tensor, origin: ReadInputs, write: Write = ops.write) -> None:
    if _applies() and written.requires_grad:
        recipe = _Recomputation(written, origin, write)
        if recipe.depth < _BLOCK:
            # On the storage, because FSDP hands a layer a new tensor of the same memory.
            written.untyped_storage().mhc_recipe = recipe  # type: ignore[attr-defined]


def register_recomputation(output: Tensor, streams: Tensor) -> None:
    """In the function that made `output`, whose first saved tensor is `streams`."""
    if _applies() and output.grad_fn is not None and not upstream.has_saved_tensor_hooks() and _recipe_of(streams):
        upstream.first_saved_tensor(output.grad_fn).register_hooks(_pack, _unpack)


def recompute_in_backward(
    result: Tensor, make: Callable[[Tensor], Tensor], streams: Tensor
) -> contextlib.AbstractContextManager[None]:
    """A context in which whatever saves `result`, or a view of it, gets `make(streams)` in the backward pass."""
    if not (_applies() and torch.is_grad_enabled()) or upstream.has_saved_tensor_hooks() or type(result) is not Tensor:
        return _NOTHING
    kept, storage, offset = _pack(streams), weakref.ref(result.untyped_storage()), result.storage_offset()

    @functools.cache
    def remade() -> Tensor:
        with torch.no_grad():
            return make(kept.values())

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if type(tensor) is not Tensor or tensor.untyped_storage() is not storage():
            return _keep(tensor).values
        shape, stride, start = tensor.shape, tensor.stride(), tensor.storage_offset() - offset
        return lambda: remade().as_strided(shape, stride, remade().storage_offset() + start)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda values: values())


def _applies() -> bool:
    return not torch.compiler.is_compiling() and _is_on.get()


def _identity(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, int]:
    return tensor.shape, tensor.stride(), tensor.dtype, upstream.version(tensor)


def _recipe_of(tensor: Tensor) -> _Recomputation | None:
    recipe = getattr(tensor.untyped_storage(), "mhc_recipe", None) if type(tensor) is Tensor else None
    return recipe if recipe and recipe.identity == _identity(tensor) else None


def _keep(tensor: Tensor) -> _Kept:
    return _Kept(tensor.detach(), upstream.version(tensor))


def _pack(tensor: Tensor) -> _Recomputation | _Kept:
    return _recipe_of(tensor) or _keep(tensor)


def _unpack(kept: _Recomputation | _Kept) -> Tensor:
    return kept.values()
