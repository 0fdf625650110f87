"""PyTorch's private names."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

FSDP_PACKAGE = "torch.distributed.fsdp._fully_shard"


def is_watched() -> bool:
    """Whether a compiler, a tracer or a dispatch mode needs to see each op."""
    return bool(torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function also says yes under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. They need ordinary PyTorch operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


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


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Attribute lookup on a module is slow enough to show in decoding. A DataParallel replica has none of these."""
    return module._parameters


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def shared_library() -> ctypes.CDLL:
    """PyTorch's compiled core, through which its OpenMP runtime can be reached."""
    return ctypes.CDLL(torch._C.__file__)


class KeepsItsDtype(nn.Module):
    """Follows moves between devices, but not casts."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def keep_dtype(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_dtype, recurse)


def intercept_fully_shard(on_state: Callable[..., Any], on_group: Callable[..., Any]) -> None:
    """Wrap the two constructors that `fully_shard` calls. It offers no hook, and users hold the function itself."""

    def wrap(package: Any) -> None:
        wrapt.wrap_function_wrapper(package._fsdp_state, "FSDPState.init", on_state)
        wrapt.wrap_function_wrapper(package._fsdp_param_group, "FSDPParamGroup.__init__", on_group)

    wrapt.register_post_import_hook(wrap, FSDP_PACKAGE)


def fsdp_settings(model: nn.Module) -> dict[str, Any]:
    """The arguments of `fully_shard` that shard another module like those of `model`. Empty if none is sharded."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state") and (group := module._get_fsdp_state()._fsdp_param_group):  # type: ignore[operator]
            return {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
    return {}
