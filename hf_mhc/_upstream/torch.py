"""PyTorch's private names."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def is_watched() -> bool:
    """Tell whether a compiler, a tracer or a dispatch mode is active, and so needs to see each operation."""
    return bool(torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())


def apply_function(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its loop over the arguments, which only `torch.func` needs."""
    if torch.compiler.is_compiling():
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_exporting() -> bool:
    """Tell whether `torch.export` is tracing. In PyTorch 2.11, the public function is also true in `torch.compile`."""
    return torch.compiler._is_exporting_flag


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], carried: tuple[torch.Tensor, ...]) -> Any:
    """Run `torch.while_loop` for functions that capture no tensors.

    The public function invokes the compiler on each call, only to find the tensors that they capture.
    """
    return torch.ops.higher_order.while_loop(condition, body, carried, ())


def count_operations(work: Callable[[], Any]) -> int:
    """Run `work`, and count its operations other than views. On a GPU, each of those is a kernel launch."""
    operations = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not (func.is_view or func is torch.ops.aten._unsafe_view.default):
                operations.append(func)
            return func(*args, **kwargs or {})

    with Counter():
        work()
    return len(operations)


def version(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, which rises with each in-place change."""
    return tensor._version


def has_saved_tensor_hooks() -> bool:
    """Tell whether saved-tensor hooks are active, as under activation checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def first_saved_tensor(node: Any) -> Any:
    """Return the first `SavedTensor` of an autograd node, on which hooks can be registered."""
    return node._raw_saved_tensors[0]


def children(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dictionary of children, and not a copy."""
    return module._modules


def shared_library() -> ctypes.CDLL:
    """Return PyTorch's compiled extension, through which its OpenMP runtime can be reached."""
    return ctypes.CDLL(torch._C.__file__)


def stored_rates(scheduler_state: dict[str, Any]) -> list[float]:
    """Return the learning rate of each parameter group, from the saved state of a scheduler."""
    return scheduler_state.get("base_lrs") or scheduler_state.get("_last_lr") or []
