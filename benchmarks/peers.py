"""Other implementations of an mHC connection, behind one interface."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc.app.bench.measure import Work
from hf_mhc.app.bench.sublayer import Contender, forward_and_backward

COMPILED = ", compiled"


class Peer(nn.Module):
    """One connection of another library, with random weights."""

    def __init__(self, connection: nn.Module) -> None:
        super().__init__()
        self.connection = _randomised(connection)

    @staticmethod
    def arrange(streams: Tensor) -> Tensor:
        """Return streams `[B, S, n, C]` in this library's layout."""
        return streams

    @staticmethod
    def mean(streams: Tensor, n: int) -> Tensor:
        """Return the mean `[B, S, C]` of streams that are in this library's layout."""
        return streams.mean(-2)

    def read(self, streams: Tensor) -> tuple[Tensor, Any]:
        """Return the sublayer's input, and whatever `write` needs."""
        raise NotImplementedError

    def write(self, pending: Any, update: Tensor) -> Tensor:
        """Return the streams after the sublayer, whose output is `update`."""
        raise NotImplementedError

    def forward(self, streams: Tensor) -> Tensor:
        """Run the connection around a sublayer that does nothing."""
        hidden, pending = self.read(streams)
        return self.write(pending, hidden)


class HyperConnections(Peer):
    """The mHC of the package `hyper-connections`, which keeps the streams in the batch dimension."""

    def __init__(self, n: int, width: int, dtype: torch.dtype = torch.float32) -> None:
        import hyper_connections

        super().__init__(hyper_connections.mHC(n, dim=width).to(dtype))

    @staticmethod
    def arrange(streams: Tensor) -> Tensor:
        return streams.transpose(1, 2).flatten(0, 1)

    @staticmethod
    def mean(streams: Tensor, n: int) -> Tensor:
        return streams.unflatten(0, (-1, n)).mean(1)

    def read(self, streams: Tensor) -> tuple[Tensor, Any]:
        hidden, mixed, gates = self.connection.width_connection(streams)
        return hidden, (mixed, gates)

    def write(self, pending: Any, update: Tensor) -> Tensor:
        mixed, gates = pending
        return self.connection.depth_connection(update, mixed, **gates)


class DeepSeek(Peer):
    """The connection of DeepSeek-V4 in Transformers, whose weights stay in fp32 beside streams of any dtype."""

    def __init__(self, n: int, width: int, dtype: torch.dtype = torch.float32) -> None:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Config, DeepseekV4HyperConnection

        super().__init__(DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=width, hc_mult=n)))

    def read(self, streams: Tensor) -> tuple[Tensor, Any]:
        post, mix, hidden = self.connection(streams)
        return hidden, (streams, post, mix)

    def write(self, pending: Any, update: Tensor) -> Tensor:
        streams, post, mix = pending
        return post.to(streams.dtype).unsqueeze(-1) * update.unsqueeze(-2) + mix.to(streams.dtype).mT @ streams


PEERS: dict[str, type[Peer]] = {"hyper-connections": HyperConnections, "DeepSeek-V4": DeepSeek}


def peers() -> dict[str, Contender]:
    """Return each peer, eager and compiled, as a contender for the benchmark of one connection."""
    found: dict[str, Contender] = {}
    for name, peer in PEERS.items():
        found[name] = functools.partial(_work, peer, is_compiled=False)
        found[name + COMPILED] = functools.partial(_work, peer, is_compiled=True)
    return found


def liger(streams: Tensor) -> Work:
    """Return the forward and backward pass of Liger-Kernel's connection, which needs a GPU."""
    from liger_kernel.transformers.mhc import LigerMHC

    n, width = streams.shape[-2:]
    module = _randomised(LigerMHC(nn.Identity(), hc=n, c=width, phi_dtype=streams.dtype)).to(streams.device)
    return forward_and_backward(module, streams, module.parameters())


def _work(peer: type[Peer], streams: Tensor, is_compiled: bool) -> Work:
    module = peer(*streams.shape[-2:], streams.dtype).to(streams.device)
    function = torch.compile(module) if is_compiled else module
    return forward_and_backward(function, peer.arrange(streams).contiguous(), module.parameters())


def _randomised(module: nn.Module) -> nn.Module:
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.02)
    return module
