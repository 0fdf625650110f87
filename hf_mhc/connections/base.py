"""What every kind of connection shares: an exact start, and weights that stay in fp32."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import initialization

SUBLAYER_NAMES = ("attn_hc", "ffn_hc")
GAIN_NAMES = ("attn_read_hc", "attn_write_hc", "ffn_read_hc", "ffn_write_hc")
CONNECTION_NAMES = (*SUBLAYER_NAMES, *GAIN_NAMES, "entry_hc", "exit_hc")


def is_connection_key(key: str) -> bool:
    """Whether a parameter or state-dict key belongs to a connection."""
    return "_hc." in key


class Connection(nn.Module):
    """At its initial values, the model computes what it would with plain residual connections."""

    temperature = 1.0  # Divides the mixing logits.

    def start(self) -> dict[str, Tensor]:
        """Each parameter's initial value, on the CPU. A constant is expanded, and takes no memory."""
        raise NotImplementedError

    def start_gates(self) -> Tensor:
        """For a sublayer's connection, the coefficients that it gives at its initial values, on the CPU."""
        raise NotImplementedError

    def create_parameters(self, device: torch.device | None) -> None:
        for name, value in self.start().items():
            self.register_parameter(name, nn.Parameter(torch.empty(value.shape, dtype=torch.float32, device=device)))
        self.reset_parameters()
        # Keeps a later `post_init`, as in a wrapping model, from resetting trained values.
        self._is_hf_initialized = not next(self.parameters()).is_meta

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, value in self.start().items():
            parameter = getattr(self, name)
            if hasattr(parameter, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value.contiguous(), parameter.device_mesh, parameter.placements)
            initialization.copy_(parameter, value)

    def has_moved(self) -> bool:
        """Whether any parameter differs from its initial value."""
        return any(not torch.equal(getattr(self, name).cpu(), value) for name, value in self.start().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow moves between devices, but stay in fp32 when the model is cast."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_dtype, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # FSDP2's last act is to change the class. accelerate gives every shard group the model's precision.
        if name == "__class__" and hasattr(value, "_get_fsdp_state"):
            _stop_casting(self._get_fsdp_state())  # type: ignore[operator]


def set_temperature(model: Any, temperature: float) -> None:
    """In the config and in the connections, except those that PEFT keeps for when its adapter is disabled."""
    model.config.mixing_temperature = temperature
    for name, module in model.named_modules():
        if isinstance(module, Connection) and not name.endswith(".original_module"):
            module.temperature = temperature


def _stop_casting(state: Any) -> None:
    state._mp_policy = policy = type(state._mp_policy)(cast_forward_inputs=False)
    for group in state._fsdp_param_groups:
        group.mp_policy = policy
    # A connection passes the streams on as a view, which nothing changes in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP\w+Connection\) returned a view")


def constant(value: float, *shape: int) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu").expand(shape)
