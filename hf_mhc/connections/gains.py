"""A gain for each channel of what a sublayer reads or writes."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_transformed
from hf_mhc.connections.base import ConnectionModule, Role, constant


class ChannelGain(ConnectionModule):
    roles: ClassVar = {"log_gain": Role("gain", 3e-3, rate_alone=1e-2)}
    log_gain: Tensor

    def start(self) -> dict[str, Tensor]:
        return {"log_gain": constant(0, self.site.width)}

    def forward(self, values: Tensor) -> Tensor:
        return (_Scale.apply if torch.is_grad_enabled() and not is_transformed() else _scaled)(values, self.log_gain)


def _scaled(values: Tensor, log_gain: Tensor) -> Tensor:
    # The gain is taken as its excess over 1, since bf16 would round a gain of 1.003 to 1.
    excess = log_gain.expm1()
    return torch.addcmul(values, values, excess if excess.dtype is values.dtype else excess.to(values.dtype))


class _Scale(torch.autograd.Function):
    """Keeps its result for the backward pass, as the next step does anyway. Autograd would keep the input as well."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, log_gain: Tensor) -> Tensor:
        result = _scaled(values, log_gain)
        ctx.save_for_backward(result, log_gain)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        result, log_gain = ctx.saved_tensors
        return _scaled(grad, log_gain), (grad * result).flatten(0, -2).sum(0, dtype=log_gain.dtype)
