"""The building block, for people who design an architecture, and for blocks that `retrofit` cannot follow."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_mhc.connections import Site, StreamConnection, figures, registry
from hf_mhc.core.mhc_connection import ChannelGain
from hf_mhc.integrations.trainer.slow_rate_warning import watch_optimizers
from hf_mhc.kernels import recompute

__all__ = ["HyperConnection", "expand", "reduce"]

# These values concern a stack of layers as a whole, which one block does not know.
_FOR_STACKS = {"first_layer": (0,), "boundary": ("mean",), "stream_start": (None, "equal")}


class HyperConnection(nn.Module):
    """Computes what stands in for `x + branch(x)`, on streams of shape `[..., n, width]`.

    It starts out exact: on equal streams, each one becomes `x + branch(x)`. Its parameters stay in fp32.

    Args:
        width: The number of channels, which are the last axis.
        branch: The sublayer with its norm, and without the addition. If it returns a tuple, the first item is added,
            and the others are returned after the streams.
        index: How many connections come before this one. Each index starts out favouring another stream.
        **options: The mHC options, such as `expansion_rate` and `manifold`.
    """

    def __init__(self, width: int, branch: Callable[..., Any], *, index: int, **options: Any) -> None:
        super().__init__()
        _require_whole_number("width", width, least=1)
        _require_whole_number("index", index, least=0)
        if not callable(branch):
            raise ValueError(f"branch must be a module or a function, not {branch!r:.60}.")
        chosen = registry.chosen(options)
        kind = registry.CONNECTIONS[chosen.connection]
        if not issubclass(kind, StreamConnection):
            raise ValueError(f"connection={chosen.connection!r} has no streams. Leave it out, or use hf_mhc.retrofit.")
        for name, allowed in _FOR_STACKS.items():
            if (value := getattr(chosen, name)) not in allowed:
                raise ValueError(f"{name}={value!r} is for a whole stack. Leave it out, or use hf_mhc.retrofit.")

        site = Site(chosen, width, index, registry.EPSILON, total=index + 1)
        weights = branch.parameters() if isinstance(branch, nn.Module) else ()
        device = next((weight.device for weight in weights), None)
        self.branch, self.streams_hc = branch, kind(site, device)
        self.read_hc, self.write_hc = (ChannelGain(site, device) if chosen.channel_gains else None for _ in range(2))
        self.kind, self.stream_shape, self.checkpoint = kind, (chosen.expansion_rate, width), chosen.checkpoint
        watch_optimizers(self)

    def forward(self, streams: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the streams after the branch, which gets the other arguments after its input."""
        self._check(streams)
        is_checkpointed = self.checkpoint and self.training
        with contextlib.nullcontext() if torch.compiler.is_compiling() else recompute.around_layer(is_checkpointed):
            if is_checkpointed:
                return checkpoint(self._connect, streams, args, kwargs, use_reentrant=False)
            return self._connect(streams, args, kwargs)

    def mappings(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's `pre` `[..., n]`, `post` `[..., n]` and `res` `[..., n, n]`, without running the branch.

        The branch gets `pre @ streams`, and the result is `res @ streams + outer(post, update)`.
        """
        self._check(streams)
        return figures.mappings(self.streams_hc(streams)[1].gates, self.stream_shape[0])

    def _connect(self, streams: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, route = self.streams_hc(streams)
        output = self.branch(hidden if self.read_hc is None else self.read_hc(hidden), *args, **kwargs)
        update, *others = output if isinstance(output, tuple) else (output,)
        if not isinstance(update, Tensor) or update.shape != hidden.shape:
            raise ValueError(
                f"The branch must return a tensor of its input's shape, {list(hidden.shape)}, and returned "
                f"{_described(update)}. Change the width or the length between reduce and expand."
            )
        streams = self.kind.settle(self.kind.write(route, update if self.write_hc is None else self.write_hc(update)))
        return (streams, *others) if isinstance(output, tuple) else streams

    def _check(self, streams: Tensor) -> None:
        if not (
            isinstance(streams, Tensor) and streams.shape[-2:] == self.stream_shape and streams.is_floating_point()
        ):
            n, width = self.stream_shape
            raise ValueError(
                f"This HyperConnection takes floating-point streams of shape [..., {n}, {width}], and got "
                f"{_described(streams)}. Make them from x of shape [..., {width}] with expand(x, {n})."
            )


def expand(x: Tensor, expansion_rate: int = 4) -> Tensor:
    """Return equal streams `[..., expansion_rate, C]` from `[..., C]`. They are a view of `x`, and take no memory."""
    _require_whole_number("expansion_rate", expansion_rate, least=1)
    if not isinstance(x, Tensor) or x.ndim == 0:
        raise ValueError(f"expand takes a tensor of shape [..., C], and got {_described(x)}.")
    return x.unsqueeze(-2).expand(*x.shape[:-1], expansion_rate, x.shape[-1])


def reduce(streams: Tensor) -> Tensor:
    """Return the mean `[..., C]` of streams `[..., n, C]`."""
    if not isinstance(streams, Tensor) or streams.ndim < 2:
        raise ValueError(f"reduce takes streams of shape [..., n, C], and got {_described(streams)}.")
    return StreamConnection.exit(streams)


def _require_whole_number(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r:.60}.")


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
