"""The steps of a gated read, as Qwen4 has it, that are no matrix products. They come with their gradients."""

from typing import Any

import torch
from torch import Tensor

from hf_mhc.core.mhc_reference import Formula, ReadInputs, Route, StreamsAndWrites
from hf_mhc.kernels import dispatch, ops, recompute, reference

_NO_MIXING = Formula(0.0, 0, False)
# The kernel, its backward pass, and the reference.
_STEPS: dict[str, Any] = {
    "norm": (ops.norm_streams, ops.norm_streams_backward, reference.norm_streams),
    "mean": (ops.gated_mean, ops.gated_mean_backward, reference.gated_mean),
}


def norm_streams(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _run("norm", streams, weight.float(), eps)


def gated_mean(streams: Tensor, logits: Tensor) -> Tensor:
    return _run("mean", streams, logits.to(streams.dtype))


def route(streams: Tensor, post: Tensor) -> Route:
    """For the write of `X + outer(post, update)`."""
    gates = torch.nn.functional.pad(post, (post.shape[-1], 0))
    return Route(streams, gates, ReadInputs(StreamsAndWrites(streams), _NO_MIXING, dispatch.choose(streams, 0)))


def _run(step: str, streams: Tensor, second: Tensor, *constants: float) -> Tensor:
    backend, (kernel, _, plain) = dispatch.choose(streams, 0), _STEPS[step]
    if backend == "reference":
        return plain(streams, second, *constants)
    if not torch.is_grad_enabled():
        return kernel(backend, streams, second, *constants)
    result = _Step.apply(step, backend, constants, streams, second)
    recompute.register_recomputation(result, streams)
    return result


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: str, backend: str, constants: tuple[float, ...], *tensors: Tensor) -> Tensor:
        ctx.settings = step, backend, constants
        ctx.save_for_backward(*tensors)
        return _STEPS[step][0](backend, *tensors, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step, backend, constants = ctx.settings
        _, kernel, plain = _STEPS[step]
        # With `create_graph=True`, the gradients must have gradients of their own.
        if torch.is_grad_enabled():
            return None, None, None, *torch.func.vjp(lambda *x: plain(*x, *constants), *ctx.saved_tensors)[1](grad)
        return None, None, None, *kernel(backend, grad, *ctx.saved_tensors, *constants)
