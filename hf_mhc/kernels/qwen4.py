"""The steps of Qwen4's gated read other than its matrix products, on fused kernels and with autograd."""

from typing import Any

import torch
from torch import Tensor

from hf_mhc.core.mhc_reference import Formula, ReadInputs, Route, StreamsAndWrites
from hf_mhc.kernels import dispatch, ops, recompute, reference

_NO_MIXING = Formula(0.0, 0, False)
# For each step: the forward op, the backward op, and the reference in plain PyTorch.
_STEPS: dict[str, Any] = {
    "norm": (ops.norm_streams, ops.norm_streams_backward, reference.norm_streams),
    "mean": (ops.gated_mean, ops.gated_mean_backward, reference.gated_mean),
}


def norm_streams(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `x / rms(x) * (1 + weight)` for each stream `x` of `[..., n, C]`. `weight` has the shape `[n, C]`."""
    return _run("norm", streams, weight.float(), eps)


def gated_mean(streams: Tensor, logits: Tensor) -> Tensor:
    """Return the mean over the streams of `sigmoid(logits) * streams`, of shape `[..., C]`."""
    return _run("mean", streams, logits.to(streams.dtype))


def route(streams: Tensor, post: Tensor) -> Route:
    """Return the route for the write `X + outer(post, update)`, which does not mix the streams."""
    # The gates begin with `pre`, which a write does not use.
    gates = torch.nn.functional.pad(post, (post.shape[-1], 0))
    return Route(streams, gates, ReadInputs(StreamsAndWrites(streams), _NO_MIXING, dispatch.choose(streams, 0)))


def _run(step: str, streams: Tensor, second: Tensor, *constants: float) -> Tensor:
    """Run one of `_STEPS` on the backend that suits the streams."""
    backend = dispatch.choose(streams, 0)
    kernel, _, plain = _STEPS[step]
    if backend == "reference":
        return plain(streams, second, *constants)
    if not torch.is_grad_enabled():
        return kernel(backend, streams, second, *constants)
    result = _Step.apply(step, backend, constants, streams, second)
    recompute.register_recomputation(result, streams)
    return result


class _Step(torch.autograd.Function):
    """The autograd function for one of `_STEPS`."""

    @staticmethod
    def forward(ctx: Any, step: str, backend: str, constants: tuple[float, ...], *tensors: Tensor) -> Tensor:
        ctx.settings = step, backend, constants
        ctx.save_for_backward(*tensors)
        return _STEPS[step][0](backend, *tensors, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step, backend, constants = ctx.settings
        _, kernel, plain = _STEPS[step]
        # With `create_graph=True`, the gradients must be differentiable too, so the reference computes them.
        if torch.is_grad_enabled():
            _, pull_back = torch.func.vjp(lambda *x: plain(*x, *constants), *ctx.saved_tensors)[:2]
            return None, None, None, *pull_back(grad)
        return None, None, None, *kernel(backend, grad, *ctx.saved_tensors, *constants)
