"""Keep the streams only at the entry of each block of layers, as the mHC paper does.

Within a block, the backward pass writes them again from the sublayers' outputs and the gates, which it needs anyway.
No sublayer runs twice, and the recomputed streams are bit-identical.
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

# The number of writes in a block. The kernels write once for each layer, and the reference once for each sublayer.
_BLOCK = 10

_NOTHING = contextlib.nullcontext()
_is_enabled = contextvars.ContextVar("recompute", default=False)

Write = Callable[[str, StreamsAndWrites, Formula], Tensor]


class _SavedTensor(NamedTuple):
    """A tensor for the backward pass, with its version. Under saved-tensor hooks, autograd does not check that."""

    tensor: Tensor
    version: int

    def values(self) -> Tensor:
        if upstream.version(self.tensor) != self.version:
            raise RuntimeError(
                "A tensor that the backward pass needs was modified in place. Clone it before you modify it."
            )
        return self.tensor


class _Recomputation:
    """The inputs of one write, from which the backward pass computes the written streams again."""

    def __init__(self, written: Tensor, origin: ReadInputs, write: Write) -> None:
        streams, *writes = origin.source
        self.previous = _pack(streams)
        self.writes = [each if each is None else _save(each) for each in writes]
        self.write, self.backend, self.formula = write, origin.backend, origin.formula
        self.depth: int = 1 + (self.previous.depth if isinstance(self.previous, _Recomputation) else 0)
        self.identity = _identity(written)
        self.result: Tensor | None = None

    def values(self) -> Tensor:
        # The result lives as long as this object, which is until its layers have had their backward pass.
        if self.result is None:
            writes = [each if each is None else each.values() for each in self.writes]
            source = StreamsAndWrites(self.previous.values(), *writes)
            with torch.no_grad():
                self.result = self.write(self.backend, source, self.formula)
        return self.result


@contextlib.contextmanager
def around_layer(is_checkpointed: bool) -> Iterator[None]:
    """Turn recomputation on for one call of a layer, unless other saved-tensor hooks, such as offloading's, are set."""
    is_on = not (upstream.has_saved_tensor_hooks() or upstream.is_watched() or is_transformed())
    token = _is_enabled.set(is_on)
    try:
        # Activation checkpointing saves only the layer's input, which these hooks replace by its recomputation.
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if is_on and is_checkpointed else _NOTHING:
            yield
    finally:
        _is_enabled.reset(token)


def note_how_to_recompute(written: Tensor, origin: ReadInputs, write: Write = ops.write) -> None:
    """Record how `written` can be computed again, unless it begins a new block and so must be kept."""
    if _applies() and written.requires_grad:
        recomputation = _Recomputation(written, origin, write)
        if recomputation.depth < _BLOCK:
            # It goes on the storage, because FSDP hands a layer a new tensor of the same memory.
            written.untyped_storage().mhc_recomputation = recomputation  # type: ignore[attr-defined]


def register_recomputation(output: Tensor, streams: Tensor) -> None:
    """Let the autograd node of `output` recompute its first saved tensor, `streams`, instead of keeping it."""
    if (
        _applies()
        and output.grad_fn is not None
        and not upstream.has_saved_tensor_hooks()
        and _recomputation_of(streams)
    ):
        upstream.first_saved_tensor(output.grad_fn).register_hooks(_pack, _unpack)


def recompute_in_backward(
    result: Tensor, make: Callable[[Tensor], Tensor], streams: Tensor
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which autograd does not keep `result` or its views, but calls `make(streams)` later."""
    if not (_applies() and torch.is_grad_enabled()) or upstream.has_saved_tensor_hooks() or type(result) is not Tensor:
        return _NOTHING
    kept = _pack(streams)
    storage, offset = weakref.ref(result.untyped_storage()), result.storage_offset()

    @functools.cache
    def remade() -> Tensor:
        with torch.no_grad():
            return make(kept.values())

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if type(tensor) is not Tensor or tensor.untyped_storage() is not storage():
            return _save(tensor).values
        shape, stride, start = tensor.shape, tensor.stride(), tensor.storage_offset() - offset
        return lambda: remade().as_strided(shape, stride, remade().storage_offset() + start)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda values: values())


def _applies() -> bool:
    return not torch.compiler.is_compiling() and _is_enabled.get()


def _identity(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, int]:
    return tensor.shape, tensor.stride(), tensor.dtype, upstream.version(tensor)


def _recomputation_of(tensor: Tensor) -> _Recomputation | None:
    """Return how to compute `tensor` again, or None if that is unknown or the tensor has changed since."""
    recomputation = getattr(tensor.untyped_storage(), "mhc_recomputation", None) if type(tensor) is Tensor else None
    return recomputation if recomputation and recomputation.identity == _identity(tensor) else None


def _save(tensor: Tensor) -> _SavedTensor:
    return _SavedTensor(tensor.detach(), upstream.version(tensor))


def _pack(tensor: Tensor) -> _Recomputation | _SavedTensor:
    return _recomputation_of(tensor) or _save(tensor)


def _unpack(kept: _Recomputation | _SavedTensor) -> Tensor:
    return kept.values()
