"""Building blocks for those who design an architecture, and for blocks that `retrofit` cannot convert."""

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

# Any other value of these options concerns a whole stack of layers, of which a single block knows nothing.
_ALLOWED_VALUES = {"first_layer": (0,), "boundary": ("mean",), "stream_start": (None, "equal")}


class HyperConnection(nn.Module):
    """A replacement for the residual connection `x + branch(x)`, on n streams of shape `[..., n, width]`.

    It reads the branch's input from the streams, mixes the streams, and writes the branch's output to them. At
    initialisation, each of n equal streams `x` becomes `x + branch(x)`. Call `expand` before the first connection, and
    `reduce` after the last. The connection's parameters stay in fp32 when the module is cast.

    Args:
        width: The number of channels, which are the last axis.
        branch: The sublayer with its norm, and without the residual addition. If it returns a tuple, the first item is
            written to the streams, and the others are returned after the streams.
        index: The number of connections before this one. At initialisation, it reads mostly stream `index % n`.
        **options: The mHC options, such as `expansion_rate` (which is n) and `manifold`.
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
        for name, allowed in _ALLOWED_VALUES.items():
            if (value := getattr(chosen, name)) not in allowed:
                raise ValueError(
                    f"{name}={value!r} is for a whole stack of layers, not for one HyperConnection. "
                    "Leave it out, or use hf_mhc.retrofit."
                )

        site = Site(chosen, width, index, registry.EPSILON, total=index + 1)
        weights = branch.parameters() if isinstance(branch, nn.Module) else ()
        device = next((weight.device for weight in weights), None)
        self.branch = branch
        self.streams_hc = kind(site, device)
        self.read_hc = ChannelGain(site, device) if chosen.channel_gains else None
        self.write_hc = ChannelGain(site, device) if chosen.channel_gains else None
        self.kind = kind
        self.stream_shape = (chosen.expansion_rate, width)
        self.checkpoint = chosen.checkpoint
        watch_optimizers(self)

    def forward(self, streams: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the streams after the branch. Any further arguments are passed to the branch, after its input."""
        self._check_streams(streams)
        is_checkpointed = self.checkpoint and self.training
        with contextlib.nullcontext() if torch.compiler.is_compiling() else recompute.around_layer(is_checkpointed):
            if is_checkpointed:
                return checkpoint(self._connect, streams, args, kwargs, use_reentrant=False)
            return self._connect(streams, args, kwargs)

    def mappings(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's `pre` `[..., n]`, `post` `[..., n]` and `res` `[..., n, n]`, without running the branch.

        The branch gets `pre @ streams`, and the result is `res @ streams + outer(post, update)`.
        """
        self._check_streams(streams)
        return figures.mappings(self.streams_hc(streams)[1].gates, self.stream_shape[0])

    def _connect(self, streams: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Read the streams, run the branch, and write its output to them."""
        hidden, route = self.streams_hc(streams)
        output = self.branch(hidden if self.read_hc is None else self.read_hc(hidden), *args, **kwargs)
        update, *others = output if isinstance(output, tuple) else (output,)
        if not isinstance(update, Tensor) or update.shape != hidden.shape:
            raise ValueError(
                f"The branch must return a tensor of its input's shape, {list(hidden.shape)}, and returned "
                f"{_describe(update)}. To change the width or the length, call reduce first and expand afterwards."
            )
        streams = self.kind.settle(self.kind.write(route, update if self.write_hc is None else self.write_hc(update)))
        return (streams, *others) if isinstance(output, tuple) else streams

    def _check_streams(self, streams: Tensor) -> None:
        if not (
            isinstance(streams, Tensor) and streams.shape[-2:] == self.stream_shape and streams.is_floating_point()
        ):
            n, width = self.stream_shape
            raise ValueError(
                f"This HyperConnection takes floating-point streams of shape [..., {n}, {width}], and got "
                f"{_describe(streams)}. Make them from x of shape [..., {width}] with expand(x, {n})."
            )


def expand(x: Tensor, expansion_rate: int = 4) -> Tensor:
    """Return equal streams `[..., expansion_rate, C]` from `x` of shape `[..., C]`, as a view that takes no memory."""
    _require_whole_number("expansion_rate", expansion_rate, least=1)
    if not isinstance(x, Tensor) or x.ndim == 0:
        raise ValueError(f"expand takes a tensor of shape [..., C], and got {_describe(x)}.")
    return x.unsqueeze(-2).expand(*x.shape[:-1], expansion_rate, x.shape[-1])


def reduce(streams: Tensor) -> Tensor:
    """Collapse streams of shape `[..., n, C]` into their mean, of shape `[..., C]`."""
    if not isinstance(streams, Tensor) or streams.ndim < 2:
        raise ValueError(f"reduce takes streams of shape [..., n, C], and got {_describe(streams)}.")
    return StreamConnection.exit(streams)


def _require_whole_number(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r:.60}.")


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
