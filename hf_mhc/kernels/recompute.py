"""Keep the streams only at the entry of each block of layers, as the mHC paper does.

Within a block, the backward pass writes them again from the sublayers' outputs and the gates, which it needs anyway.
No sublayer runs twice, and the result is the same to the bit.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hf_mhc._upstream import torch as upstream
from hf_mhc.kernels import library
from hf_mhc.kernels.types import Origin, Source

_BLOCK = 10  # layers

_NOTHING = contextlib.nullcontext()
_is_on = contextvars.ContextVar("recompute", default=False)


class _Recipe:
    """How to write one layer's output again."""

    def __init__(self, written: Tensor, origin: Origin, earlier: "_Recipe | None") -> None:
        streams, *writes = (each if each is None else each.detach() for each in origin.source)
        self.earlier: Any = earlier or streams
        self.writes, self.backend, self.formula = writes, origin.backend, origin.formula
        self.depth: int = 1 + (earlier.depth if earlier else 0)
        self.identity = _identity(written)
        self.result: Tensor | None = None
        self.inputs = [(each, upstream.version(each)) for each in (self.earlier, *writes) if isinstance(each, Tensor)]

    def cook(self) -> Tensor:
        # The result lives as long as this recipe, which is until its layers have had their backward pass.
        if self.result is None:
            if any(upstream.version(tensor) != version for tensor, version in self.inputs):
                raise RuntimeError("A tensor that the backward pass needs has been changed in place. Change a clone.")
            with torch.no_grad():
                self.result = library.write(self.backend, Source(_unpack(self.earlier), *self.writes), self.formula)
        return self.result


@contextlib.contextmanager
def around_layer(is_checkpointed: bool) -> Iterator[None]:
    """Where others decide how tensors are kept, as offloading does, they get the streams themselves."""
    is_on = not (upstream.has_saved_tensor_hooks() or upstream.is_watched() or upstream.is_transformed())
    token = _is_on.set(is_on)
    try:
        # A checkpointed layer keeps its input alone, and that through these hooks.
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if is_on and is_checkpointed else _NOTHING:
            yield
    finally:
        _is_on.reset(token)


def note_recipe(written: Tensor, origin: Origin) -> None:
    if _applies() and written.requires_grad:
        recipe = _Recipe(written, origin, _recipe_of(origin.source.streams))
        if recipe.depth < _BLOCK:
            # On the storage, because FSDP hands a layer a new tensor of the same memory.
            written.untyped_storage().mhc_recipe = recipe  # type: ignore[attr-defined]


def keep_as_recipe(output: Tensor, streams: Tensor) -> None:
    """In the function that made `output`, whose first saved tensor is `streams`."""
    if _applies() and output.grad_fn is not None and not upstream.has_saved_tensor_hooks() and _recipe_of(streams):
        upstream.first_saved_tensor(output.grad_fn).register_hooks(_pack, _unpack)


def made_again(result: Tensor, make: Callable[[Tensor], Tensor], streams: Tensor) -> Any:
    """A context in which whatever saves `result`, or a view of it, gets `make(streams)` in the backward pass."""
    if not _applies() or upstream.has_saved_tensor_hooks() or type(result) is not Tensor:
        return _NOTHING
    kept, address = _pack(streams), result.untyped_storage().data_ptr()
    remade = functools.cache(torch.no_grad()(lambda: make(_unpack(kept))))

    def pack(tensor: Tensor) -> Any:
        is_view = type(tensor) is Tensor and tensor.untyped_storage().data_ptr() == address
        return (tensor.shape, tensor.stride(), tensor.storage_offset()) if is_view else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda saved: remade().as_strided(*saved) if isinstance(saved, tuple) else saved
    )


def _applies() -> bool:
    return not torch.compiler.is_compiling() and _is_on.get()


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, upstream.version(tensor)


def _recipe_of(tensor: Tensor) -> _Recipe | None:
    recipe = getattr(tensor.untyped_storage(), "mhc_recipe", None) if type(tensor) is Tensor else None
    return recipe if recipe and recipe.identity == _identity(tensor) else None


def _pack(tensor: Tensor) -> _Recipe | Tensor:
    return _recipe_of(tensor) or tensor.detach()


def _unpack(kept: _Recipe | Tensor) -> Tensor:
    return kept.cook() if isinstance(kept, _Recipe) else kept
