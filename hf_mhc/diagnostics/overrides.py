"""Turn parts of connections off, by attributes and hooks that override their methods for a while.

No parameter is touched, so nothing that is saved or trained meanwhile can lose a value.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hf_mhc._upstream.torch import children, has_saved_tensor_hooks
from hf_mhc.connections import StreamConnection, figures
from hf_mhc.connections.history import HistoryConnection
from hf_mhc.core.mhc_connection import SUFFIX, ChannelGain, connection_modules
from hf_mhc.core.mhc_layer import ENTRY, EXIT
from hf_mhc.core.mhc_reference import Formula, ReadInputs, Route, StreamsAndWrites, Weights, widen
from hf_mhc.diagnostics.layers import Layer, find_owners
from hf_mhc.native import NativeConnection
from hf_mhc.native.connections import GatedConnection

# The sigmoid of this logit is 0, or below 1e-30 in the CPU kernels. An infinite logit could give NaN.
_CLOSED = -1e4
# A layer holds what is turned off in it under this attribute, for a nested block to add to.
_ACTIVE = "mhc_ablation"
# Whatever has an override holds the `Overrides` under this attribute, so that an attempt to copy it fails.
_OWNER = "mhc_overrides"
_NATIVE_EXITS = ("hc_head", "hyper_connection_mixer")


@dataclass(frozen=True)
class Ablation:
    """Which parts of a layer's connections stay on, and which streams nothing reads."""

    mixing: bool = True
    dynamic: bool = True
    connections: bool = True
    unread: frozenset[int] = frozenset()

    def within(self, outer: "Ablation") -> "Ablation":
        """Return the ablation that turns off whatever this one or `outer` does."""
        return Ablation(
            self.mixing and outer.mixing,
            self.dynamic and outer.dynamic,
            self.connections and outer.connections,
            self.unread | outer.unread,
        )


class Overrides:
    """The overrides of one `ablate` block. Closing `undo` removes them."""

    def __init__(self, model: nn.Module, all_layers: list[Layer], undo: contextlib.ExitStack) -> None:
        self.model = model
        self.all_layers = all_layers
        self.undo = undo
        self.is_active = True
        self.may_recompute = False  # Whether activation checkpointing may run the latest connection again.
        undo.callback(setattr, self, "is_active", False)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        # The overrides are bound to the original's modules, and nothing would ever remove them from a copy.
        raise ValueError(
            "A model cannot be copied or pickled inside hf_mhc.ablate. Do that outside the with block, or save it with "
            "save_pretrained or state_dict."
        )

    def apply(self, ablation: Ablation, layers: list[Layer]) -> None:
        """Turn off in `layers` what `ablation` says, and keep off what an enclosing block has turned off."""
        for layer in layers:
            self._set(layer.module, _ACTIVE, ablation.within(_active_in(layer)))
        for layer in layers:
            self._check(layer, ablation)
            active = _active_in(layer)
            for connection in layer.all_connections:
                self._override_connection(connection, active)
                self.undo.enter_context(connection.register_forward_hook(self._note_checkpointing))
            self.undo.enter_context(layer.module.register_forward_hook(self._guard_backward))
            if not active.connections:
                self._bypass_extras(layer)
            if self._is_last(layer) and (active.unread or not active.connections):
                self._override_exit(layer, active)

    def _check(self, layer: Layer, ablation: Ablation) -> None:
        """Raise a ValueError if `ablation` means nothing for this layer's kind of connection."""
        connection = layer.all_connections[0]
        if isinstance(connection, NativeConnection):
            if not ablation.connections:
                raise ValueError(
                    "connections=False gives the plain model, and this model was trained with hyper-connections of its "
                    "own, so there is none. Use mixing=False, dynamic=False or stream=k."
                )
            if not ablation.dynamic and isinstance(connection, GatedConnection):
                raise ValueError(
                    "dynamic=False keeps only the biases, and Qwen4's connections have none. Leave it out."
                )
        elif not isinstance(connection, StreamConnection | HistoryConnection):
            is_whole = not any(_active_in(each).connections for each in self._stack_of(layer))
            if ablation != Ablation(connections=False) or not is_whole:
                raise ValueError(
                    f"ablate does not know the parts of the connection {connection.site.options.connection!r}. Use "
                    "connections=False for all layers of a stack, or derive the kind from hf_mhc.StreamConnection."
                )
        for stream in ablation.unread:
            n = _stream_count(connection)
            if n == 1:
                raise ValueError(f"stream={stream} needs several streams, and this model has one. Leave it out.")
            if stream not in range(n):
                raise ValueError(f"stream must be from 0 to {n - 1} in a model with {n} streams, not {stream}.")
            if len(_active_in(layer).unread) == n:
                raise ValueError(f"With stream={stream}, the nested blocks turn off all {n} streams. Leave one on.")

    def _override_connection(self, connection: Any, active: Ablation) -> None:
        if isinstance(connection, HistoryConnection):
            if not (active.mixing and active.connections):
                self._set(connection, "skip_weights", _latest_state_only)
        elif not active.connections:
            self._set(connection, "read", functools.partial(_plain_read, active.unread))
            if not isinstance(connection, StreamConnection):
                # The kind's own methods would not understand what the plain read returns.
                self._set(connection, "mappings", lambda _, route: figures.mappings_of(route))
                self._set(connection, "measure", lambda _, *others: figures.of_streams(*others))
        elif isinstance(connection, GatedConnection):
            if active.unread:
                self._set(connection, "read_logits", functools.partial(_gated_logits, connection.read_logits, active))
        else:
            self._set(connection, "read_state", functools.partial(_ablated_read, connection.read_state, active))

    def _bypass_extras(self, layer: Layer) -> None:
        """Turn off the layer's channel gains, and the learned entry or the tables if it holds them."""
        for attribute, child in layer.module.named_children():
            if not attribute.endswith(SUFFIX):
                continue
            for _, module in connection_modules(child):
                if isinstance(module, ChannelGain):
                    self._set(module, "forward", lambda values: values)
                elif attribute == ENTRY:
                    self._set(module, "forward", functools.partial(_plain_entry, layer))

    def _override_exit(self, layer: Layer, active: Ablation) -> None:
        """Make the exit that follows this last layer ignore the unread streams, or be the plain mean."""
        connection = layer.all_connections[0]
        hide = functools.partial(_hide_streams, active.unread)
        plain_exit = functools.partial(_mean_of_streams, active.unread)
        if isinstance(connection, NativeConnection):
            self._hide_from_native_exit(layer, hide)
            return
        stack = layer.stack
        if stack is None:
            # After building blocks, the user's code reduces the streams, so they are changed before it gets them.
            if active.unread:
                hook = functools.partial(self._hide_in_result, active.unread)
                self.undo.enter_context(layer.module.register_forward_hook(hook, prepend=True))
            return

        for _, module in connection_modules(children(layer.module).get(EXIT, nn.Module())):
            if active.connections:
                self.undo.enter_context(module.register_forward_pre_hook(lambda _, args: hide(args[0]), prepend=True))
            else:
                self._set(module, "forward", lambda streams: (plain_exit(streams), None))
        kind = stack.kind
        if issubclass(kind, HistoryConnection):
            return
        if issubclass(kind, StreamConnection):
            new_exit = (lambda streams: kind.exit(hide(streams))) if active.connections else plain_exit
            self._set(stack, "kind", type(kind.__name__, (kind,), {"exit": staticmethod(new_exit)}))
        else:
            self._set(stack, "kind", _OneStream)

    def _hide_in_result(self, unread: frozenset[int], block: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return _hide_streams(unread, output[0]), *output[1:]
        return _hide_streams(unread, output)

    def _hide_from_native_exit(self, layer: Layer, hide: Callable[[Tensor], Tensor]) -> None:
        n = _stream_count(layer.all_connections[0])
        owners = [owner for owner in find_owners(self.model) if layer.module in owner.modules()]
        exits = [children(owner)[name] for owner in owners for name in _NATIVE_EXITS if name in children(owner)]
        if not exits:
            raise ValueError("stream=k must change the exit of the streams, and found none. Pass the whole model.")

        def before_exit(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            # Qwen4 keeps its streams side by side in the last axis.
            [streams] = args
            return hide(streams.reshape(*streams.shape[:2], n, -1)).reshape(streams.shape)

        for module in exits:
            self.undo.enter_context(module.register_forward_pre_hook(before_exit, prepend=True))

    def _note_checkpointing(self, *_: Any) -> None:
        # Reentrant checkpointing turns gradients off, and the other form intercepts the tensors that autograd saves.
        self.may_recompute = not torch.is_grad_enabled() or has_saved_tensor_hooks()

    def _guard_backward(self, layer: nn.Module, args: Any, output: Any) -> None:
        """Refuse a backward pass after the block, in which activation checkpointing would rerun the unablated layer."""

        def require_active(_: Tensor) -> None:
            if not self.is_active:
                raise RuntimeError(
                    "This loss was computed inside hf_mhc.ablate with activation checkpointing, which runs the layers "
                    "again in the backward pass. Call backward inside the with block."
                )

        for result in output if isinstance(output, tuple | list) else [output]:
            if self.may_recompute and isinstance(result, Tensor) and result.requires_grad:
                result.register_hook(require_active)

    def _stack_of(self, layer: Layer) -> list[Layer]:
        return [each for each in self.all_layers if each.stack is layer.stack]

    def _is_last(self, layer: Layer) -> bool:
        """Tell whether the streams leave the model, or one of its stacks, after this layer."""
        if layer.stack is not None:
            return bool(layer.module.mhc_wiring.is_last)
        later = self.all_layers[self.all_layers.index(layer) + 1 :]
        if not later:
            return True
        # Building blocks know no stack, but a lower `index` shows where the next set of streams begins.
        this, following = layer.all_connections[0], later[0].all_connections[0]
        return not isinstance(this, NativeConnection) and following.site.position < this.site.position

    def _set(self, target: Any, name: str, value: Any) -> None:
        """Set an attribute of an instance until the block ends. The instance cannot be copied until then."""
        attributes = vars(target)
        for key, new_value in {_OWNER: self, name: value}.items():
            if key in attributes:
                self.undo.callback(attributes.__setitem__, key, attributes[key])
            else:
                self.undo.callback(attributes.pop, key, None)
            attributes[key] = new_value


class _OneStream(StreamConnection):
    """The plain residual, which stands in for a user's own kind."""

    @classmethod
    def boundaries(cls, options: Any) -> dict[str, Any]:
        return {}

    @staticmethod
    def enter(hidden: Tensor, options: Any) -> Tensor:
        return hidden.unsqueeze(-2)


def _active_in(layer: Layer) -> Ablation:
    return vars(layer.module).get(_ACTIVE, Ablation())


def _stream_count(connection: Any) -> int:
    if isinstance(connection, NativeConnection):
        return int(connection.settings()["expansion_rate"])
    return connection.site.options.expansion_rate if isinstance(connection, StreamConnection) else 1


def _ablated_read(
    read_state: Callable[..., Any], active: Ablation, state: Any, weights: Weights, formula: Formula, manifold: Any
) -> Any:
    """Call `read_state` without the weights of the parts that are off, so that the usual backend runs."""
    if not active.mixing:
        weights = weights._replace(phi_res=None, alpha_res=None, bias_res=None)
        formula = formula._replace(iters=0, sinkhorn_eps=0.0)
    if not active.dynamic:
        weights = weights._replace(phi=None, alpha=None, phi_res=None, alpha_res=None, phi_later=None)
    if active.unread:
        # The first n entries of the bias are those of the read gates.
        weights = weights._replace(bias=_closed(weights.bias, active.unread, axis=0))
    return read_state(state, weights, formula, manifold)


def _gated_logits(read_logits: Callable[[Tensor], Tensor], active: Ablation, normed: Tensor) -> Tensor:
    return _closed(read_logits(normed), active.unread, axis=-2)


def _closed(logits: Tensor, streams: frozenset[int], axis: int) -> Tensor:
    return logits.index_fill(axis, torch.tensor(sorted(streams), device=logits.device), _CLOSED)


def _latest_state_only(logits: Tensor) -> Sequence[float]:
    """Return the weights with which a history connection is the plain skip."""
    return [1.0 if age == 0 else 0.0 for age in range(len(logits))]


def _plain_entry(layer: Layer, hidden: Tensor, *_: Any) -> tuple[Tensor, None]:
    assert layer.stack is not None
    return layer.stack.kind.enter(hidden, layer.stack.site.options), None


def _plain_read(unread: frozenset[int], state: Any) -> tuple[Tensor, Route]:
    """Read the mean of the streams, and return the route that adds the sublayer's output to each of them."""
    streams = StreamConnection.settle(state)
    n = streams.shape[-2]
    pre = [0.0 if stream in unread else 1 / (n - len(unread)) for stream in range(n)]
    post = [1.0] * n
    gates = torch.tensor(pre + post, device=streams.device).expand(*streams.shape[:-2], -1)
    origin = ReadInputs(StreamsAndWrites(streams), Formula(0.0, 0, False), "reference")
    return _mean_of_streams(unread, streams), Route(streams, gates, origin)


def _mean_of_streams(unread: frozenset[int], streams: Tensor) -> Tensor:
    """Return the mean of the streams that are read. Taking it over their differences keeps equal ones bit-identical."""
    kept = widen(streams[..., [stream for stream in range(streams.shape[-2]) if stream not in unread], :])
    first = kept[..., :1, :]
    return (first + (kept - first).mean(-2, keepdim=True)).squeeze(-2).to(streams.dtype)


def _hide_streams(unread: frozenset[int], streams: Tensor) -> Tensor:
    """Return the streams with the mean of the others in place of each unread one."""
    mean = _mean_of_streams(unread, streams)
    return torch.stack([mean if index in unread else each for index, each in enumerate(streams.unbind(-2))], -2)
