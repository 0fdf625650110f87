"""A layer with connections. Its own `forward` runs, and each addition to its residual becomes a write and a read."""

import contextlib
import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .mhc_connection import SUFFIX, BaseConnection, Site
from .mhc_residual import Deferred, Follower, Step, after_steps, unmarked

ENTRY, EXIT = f"entry{SUFFIX}", f"exit{SUFFIX}"
TOKEN_IDS = "mhc_token_ids"

# For each connection of a layer, the names of the additions that it writes: one, or several in a parallel block.
Sublayers = tuple[tuple[str, ...], ...]


class Branches(NamedTuple):
    """The attributes of a parallel block whose attention and FFN each have channel gains of their own."""

    attention: str
    ffn_norm: str


@dataclass(eq=False)
class Stack:
    """A run of layers in one list, through which the streams pass from their entry to their exit."""

    path: str  # Of the list, from the module that owns the stack.
    number: int  # Tells apart the stacks of one list, as where the width changes.
    kind: type[BaseConnection]
    site: Site  # What all of its connections have in common.
    needs_token_ids: bool
    ndim: int = 3  # Of a residual without streams.
    # In a pipeline, the entry or the exit may be in another process.
    has_entry: bool = True
    has_exit: bool = True
    # The list's modules when they were last arranged, and the layers that held the entry and the exit then.
    arranged: tuple[Any, ...] = ()
    ends: tuple[Any, ...] = ()


@dataclass(eq=False)
class Wiring:
    """A layer's place in its stack. It is one mutable object, since wrappers forward attribute reads but not writes."""

    stack: Stack
    name: str
    sublayers: Sublayers
    input_name: str  # Of the first parameter of the layer's `forward`.
    branches: Branches | None = None
    own_forward: Callable[..., Any] | None = None  # A `forward` that was set on the instance before the retrofit.
    is_first: bool = False
    is_last: bool = False

    def __post_init__(self) -> None:
        self.additions = sum(map(len, self.sublayers))


class _ModelCall(threading.local):
    """State that one call of a model shares with its layers, since not every model forwards unknown arguments."""

    token_ids: Tensor | None = None
    open_stack: Stack | None = None  # The stack whose streams have entered and not yet left.
    layers_run = 0
    # While hidden states are wanted with gradients: for the id of each state, that state and its single stream.
    hidden_states: dict[int, tuple[Tensor, Tensor]] | None = None


current_call = _ModelCall()


class MHCLayer(nn.Module):
    """The mixin for a layer's class. Layers then pass streams on: the first makes them, and the last merges them."""

    mhc_wiring: Wiring
    # The package replaces this by a context in which autograd recomputes the streams instead of keeping them.
    mhc_recompute_context: ClassVar[Any] = staticmethod(contextlib.nullcontext)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wiring = self.mhc_wiring
        if wiring.stack.needs_token_ids:
            # As an argument, the ids are kept for the backward pass by activation checkpointing.
            args, kwargs = with_token_ids(self, args, kwargs)
        call = super().__call__
        if wiring.stack.site.options.checkpoint and self.training and not hasattr(self, "gradient_checkpointing"):
            call = partial(checkpoint, call, use_reentrant=False)
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        current_call.open_stack = None if wiring.is_last else wiring.stack
        layers_run = current_call.layers_run
        if torch.is_grad_enabled():
            with self.mhc_recompute_context(self):
                output = call(*args, **kwargs)
        else:
            output = call(*args, **kwargs)
        # A compiled `forward` does not increase `layers_run`, so it is exempt.
        has_not_run = "forward" in self.__dict__ and current_call.layers_run == layers_run
        if has_not_run and not hasattr(self.forward, "_torchdynamo_orig_callable"):
            raise ValueError(
                f"The forward method of {wiring.name} was replaced after it got connections, so they did not run. "
                "Replace it before the retrofit, or call the method that it replaces."
            )
        return output if current_call.hidden_states is None or wiring.is_last else self._with_hidden_state(output)

    def around_forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the layer's own `forward` on a marked tensor, and return its results with streams for the residual."""
        wiring, modules = self.mhc_wiring, self._modules
        stack = wiring.stack
        token_ids = kwargs.pop(TOKEN_IDS, None)
        if "forward" in self.__dict__ and not torch.compiler.is_compiling():
            current_call.layers_run += 1
        state = args[0] if args else kwargs.pop(wiring.input_name)
        if wiring.is_first and stack.ndim != state.ndim:
            stack.ndim = state.ndim
        if state.ndim == stack.ndim:
            state = self._enter(state, token_ids)

        walk = _LayerCall(modules, wiring, state)
        layer = self if wiring.branches is None else _with_branch_gains(self, wiring.branches, walk.hidden)
        forward = partial(forward, layer) if wiring.own_forward is None else wiring.own_forward
        output = walk.run(forward, walk.sublayer_input(), None if args else wiring.input_name, args[1:], kwargs)

        place, state = walk.finish(output)
        if wiring.is_last:
            state = modules[EXIT](state)[0] if EXIT in modules else stack.kind.exit(state)  # type: ignore[misc]
        if isinstance(output, Tensor):
            return state
        results = [state if index == place else unmarked(each) for index, each in enumerate(output)]
        return output._make(results) if hasattr(output, "_make") else type(output)(results)

    def _enter(self, hidden: Tensor, token_ids: Tensor | None) -> Tensor:
        """Return the first streams, from a single hidden state."""
        stack, entry = self.mhc_wiring.stack, self._modules.get(ENTRY)
        if entry is None:
            if stack.has_entry and "enter" in stack.kind.boundaries(stack.site.options):
                raise ValueError(
                    f"The streams begin at {self.mhc_wiring.name}, and their learned entry or tables are in the first "
                    "layer, which did not run. Remove any skipped layer from the model's list of layers."
                )
            return stack.kind.enter(hidden, stack.site.options)
        if not stack.needs_token_ids:
            return entry(hidden)[0]
        if token_ids is None or token_ids.shape != hidden.shape[:-1]:
            options = stack.site.options
            has_tables = getattr(options, "boundary", None) == "tables"
            cause = "boundary='tables'" if has_tables else f"The connection {options.connection!r}"
            given = "only embeddings"
            if token_ids is not None:
                given = f"ids of shape {list(token_ids.shape)} for {list(hidden.shape[:-1])}"
            raise ValueError(
                f"{cause} needs each token's id, and the model got {given}. Pass input_ids in place of inputs_embeds, "
                "and use no method that adds virtual tokens, such as prompt tuning."
            )
        return entry(hidden, token_ids.to(hidden.device))[0]

    def _with_hidden_state(self, output: Any) -> Any:
        """Return `output` such that the loss depends on the mean of the streams, as on a plain model's hidden state.

        Adding a difference of zero does that, so that `retain_grad` and hooks on `hidden_states` work.
        """
        state, kind = output[0] if isinstance(output, tuple) else output, self.mhc_wiring.stack.kind
        hidden = kind.exit(state)
        onward = kind.add(state, (hidden - kind.exit(state)).nan_to_num())
        assert current_call.hidden_states is not None
        current_call.hidden_states.update({id(state): (state, hidden), id(onward): (onward, hidden)})
        return (onward, *output[1:]) if isinstance(output, tuple) else onward


def with_token_ids(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a layer's arguments, with the token ids of the current call unless they have some."""
    return args, {TOKEN_IDS: current_call.token_ids} | kwargs


class _LayerCall(Follower):
    """One call of one layer: it reads the streams for each sublayer, and writes that sublayer's output to them."""

    def __init__(self, modules: dict[str, Any], wiring: Wiring, state: Tensor) -> None:
        self.modules, self.wiring, self.kind = modules, wiring, wiring.stack.kind
        self.expected_additions = wiring.additions
        self.has_gains = wiring.stack.site.options.channel_gains
        self._begin(state)

    def _begin(self, state: Tensor) -> None:
        self.first_state, self.index = state, 0
        self.updates: list[Tensor] = []  # All of this call's, of which the last `waiting` are not written yet.
        self.waiting = 0
        self.hidden, self.pending = self.modules[self.wiring.sublayers[0][0] + SUFFIX](state)

    def sublayer_input(self) -> Tensor:
        """Return what the current connection has read, times its channel gains if it has any."""
        if not self.has_gains:
            return self.hidden
        return self.modules[f"{self.wiring.sublayers[self.index][0]}_read{SUFFIX}"](self.hidden)

    def add(self, residual: Tensor, update: Tensor) -> Tensor | Deferred:
        if self.additions == self.expected_additions:
            self.refuse(f"adds to its residual more often than the {self.additions} times that it has connections for")
        if residual.dtype is torch.float32 and self.first_state.dtype.itemsize < 4:
            # The layer keeps its residual in fp32 from here on, so the streams go through it again in fp32.
            earlier = self.updates
            self._begin(self.first_state.float())
            for each in earlier:
                self._write(each)
        if update.shape != self.hidden.shape:
            update = update.reshape(self.hidden.shape)
        if self.has_gains and self.wiring.branches is None:
            update = self.modules[f"{self.wiring.sublayers[self.index][self.waiting]}_write{SUFFIX}"](update)
        self._write(update)
        if self.waiting:
            return partial(_single_residual, self.kind, self.pending, self.updates[-self.waiting :])
        hidden = self.sublayer_input()
        return hidden if hidden.dtype is residual.dtype else hidden.to(residual.dtype)

    def _write(self, update: Tensor) -> None:
        """Take a sublayer's output. Once the current connection has all of its outputs, write them and read again."""
        sublayers = self.wiring.sublayers
        self.updates.append(update)
        self.waiting += 1
        if self.waiting == len(sublayers[self.index]) and self.index + 1 < len(sublayers):
            state = _written(self.kind, self.pending, self.updates[-self.waiting :])
            self.index, self.waiting = self.index + 1, 0
            self.hidden, self.pending = self.modules[sublayers[self.index][0] + SUFFIX](state)

    def finish(self, output: Any) -> tuple[int, Tensor]:
        """Return where the residual is among the layer's results, and the streams that take its place."""
        place = self.place_in(output)
        if place is None:
            self.refuse(
                f"loses its residual after {self.additions} of {self.expected_additions} additions: what it adds to or "
                "returns next has been normalised, scaled, overwritten or detached"
            )
        if self.additions != self.expected_additions:
            self.refuse(
                f"made {self.additions} additions to its residual, and has connections for {self.expected_additions}"
            )
        assert place is not None
        result: Any = output if isinstance(output, Tensor) else output[place]
        mark = result.mhc_mark
        state = self.kind.settle(_written(self.kind, self.pending, self.updates[-self.waiting :]))
        state = after_steps(state, mark.steps)
        if mark.like.shape != self.hidden.shape:
            state = state.reshape(*mark.like.shape[:-1], *state.shape[-2:])
        # A fused norm saves its marked input, and must not keep the streams alive through it.
        self.first_state = self.hidden = self.pending = self.updates = None  # type: ignore[assignment]
        return place, state if state.dtype is mark.like.dtype else state.to(mark.like.dtype)

    def refuse(self, what_it_did: str) -> None:
        raise ValueError(
            f"The layer {self.wiring.name} {what_it_did}. Connections need a layer that passes one residual from its "
            "input to its output, and changes it only by the same additions in every call. Change the layer before "
            "the retrofit, or build it from hf_mhc.nn.HyperConnection."
        )


def _written(kind: type[BaseConnection], pending: Any, updates: list[Tensor]) -> Any:
    """Return the state after one connection's updates. A parallel block has several."""
    if len(updates) == 1:
        return kind.write(pending, updates[0])
    return kind.write_in_turn(pending, updates[0], sum(updates[2:], updates[1]))


def _single_residual(
    kind: type[BaseConnection], pending: Any, updates: list[Tensor], steps: tuple[Step, ...]
) -> Tensor:
    """Return the streams as one residual, for a layer that reads its residual after its last addition."""
    return after_steps(kind.exit(kind.settle(_written(kind, pending, updates))), steps)


def _with_branch_gains(layer: Any, branches: Branches, hidden: Tensor) -> nn.Module:
    """Return a copy of a parallel block for one call, in which each branch has its own gains."""

    def attention(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        update, *others = getattr(layer, branches.attention)(*args, **kwargs)
        return layer.attn_write_hc(update), *others

    def ffn(_: Tensor) -> Tensor:
        return layer.ffn_write_hc(layer.mlp(getattr(layer, branches.ffn_norm)(layer.ffn_read_hc(hidden))))

    block = copy.copy(layer)
    vars(block).update({branches.attention: attention, "mlp": ffn})
    return block
