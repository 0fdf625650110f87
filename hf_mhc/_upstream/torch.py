"""PyTorch's private names."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def is_watched() -> bool:
    """Whether a compiler, a tracer or a dispatch mode needs to see each op."""
    return bool(torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())


def apply_function(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its loop over the arguments, which only `torch.func` needs."""
    if torch.compiler.is_compiling():
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function also says yes under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], carried: tuple[torch.Tensor, ...]) -> Any:
    """The public function starts the compiler for each call, to find what the body captures. Ours captures nothing."""
    return torch.ops.higher_order.while_loop(condition, body, carried, ())


def count_operations(work: Callable[[], Any]) -> int:
    """Those that compute something, and so are a launch on a GPU."""
    found = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            found.append(not (func.is_view or func is torch.ops.aten._unsafe_view.default))
            return func(*args, **kwargs or {})

    with Counter():
        work()
    return sum(found)


def version(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def first_saved_tensor(node: Any) -> Any:
    return node._raw_saved_tensors[0]


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def shared_library() -> ctypes.CDLL:
    """PyTorch's compiled core, through which its OpenMP runtime can be reached."""
    return ctypes.CDLL(torch._C.__file__)


def stored_rates(scheduler_state: dict[str, Any]) -> list[float]:
    """One for each group of the optimizer that a scheduler's state was saved with."""
    return scheduler_state.get("base_lrs") or scheduler_state.get("_last_lr") or []
