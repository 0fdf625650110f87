"""Other implementations of one mHC connection, as contenders for `hf_mhc.app.bench.sublayer`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hf_mhc.app.bench.measure import Work
from hf_mhc.app.bench.sublayer import Contender, forward_and_backward

# A peer's module, its function of the streams, and the streams in the layout that it takes.
Built = tuple[nn.Module, Callable[[Tensor], Tensor], Tensor]


def peers() -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    for name, build in (("hyper-connections", _hyper_connections), ("DeepSeek-V4", _deepseek)):
        found[name] = functools.partial(_work, build, False)
        found[f"{name}, compiled"] = functools.partial(_work, build, True)
    return found


def liger(streams: Tensor) -> Work:
    """It needs a GPU."""
    return _work(_liger, False, streams)


def _work(build: Callable[[Tensor], Built], compiled: bool, streams: Tensor) -> Work:
    module, function, streams = build(streams)
    for parameter in module.to(streams.device).parameters():
        nn.init.normal_(parameter, std=0.02)
    return forward_and_backward(torch.compile(function) if compiled else function, streams, module.parameters())


def _hyper_connections(streams: Tensor) -> Built:
    import hyper_connections

    n, width = streams.shape[-2:]
    module = hyper_connections.mHC(n, dim=width, branch=nn.Identity()).to(streams.dtype)
    return module, module, streams.transpose(1, 2).flatten(0, 1).contiguous()


def _deepseek(streams: Tensor) -> Built:
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Config, DeepseekV4HyperConnection

    n, width = streams.shape[-2:]
    module = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=width, hc_mult=n))

    def connect(x: Tensor) -> Tensor:
        post, mix, hidden = module(x)
        return post.to(x.dtype).unsqueeze(-1) * hidden.unsqueeze(-2) + mix.to(x.dtype).mT @ x

    return module, connect, streams


def _liger(streams: Tensor) -> Built:
    from liger_kernel.transformers.mhc import LigerMHC

    n, width = streams.shape[-2:]
    module = LigerMHC(nn.Identity(), hc=n, c=width, phi_dtype=streams.dtype)
    return module, module, streams
