"""Running a model on tensors that have shapes and no memory."""

import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def without_memory() -> FakeTensorMode:
    """Return a context in which tensors are fake. Unlike on the meta device, each operation takes its CPU path."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class PeakBytes(TorchDispatchMode):
    """A context that records in `peak` the most bytes that the tensors created within it hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._held = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: object) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}
