"""`record_mappings`: keep every token's `pre`, `post` and `H_res`."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from hf_mhc import options
from hf_mhc.connections.base import Mappings
from hf_mhc.diagnostics.layers import Layer, find_layers, find_owners, has_mappings, instrumentable

# The record of one connection for one batch of sequences. Each call that continues them through a cache adds a piece.
_Pieces = list[Mappings]
_BATCH_AXIS = 0
_TOKEN_AXIS = 1


class Recording(Mapping[str, Mappings]):
    """What `record_mappings` has found: each connection's `Mappings`, under its name in `model.named_modules()`.

    `found[name]` holds every token that the connection has seen. Calls that continue a cache are joined along the token
    axis, and count as one pass. Separate passes are joined along the batch axis, so their other axes must agree.
    """

    def __init__(self) -> None:
        self._passes: dict[str, list[_Pieces]] = {}

    def passes(self, name: str) -> list[Mappings]:
        """Return a connection's mappings for each pass, in order. The passes may differ in length."""
        if name not in self._passes:
            if not self._passes:
                raise KeyError(f"Nothing is recorded for {name!r}. Run the model inside the with block.")
            raise KeyError(str(options.unknown("connection name", name, self._passes)))
        return [_joined(pieces, _TOKEN_AXIS) for pieces in self._passes[name]]

    def __getitem__(self, name: str) -> Mappings:
        passes = self.passes(name)
        shapes = list(dict.fromkeys(tuple(each.pre.shape[1:]) for each in passes))
        if len(shapes) > 1:
            raise ValueError(
                f"The {len(passes)} recorded passes differ in length, so they do not fit into one tensor. "
                f"Use found.passes({name!r}), which lists them. After generate without a cache, the last one has "
                "every token."
            )
        return _joined(passes, _BATCH_AXIS)

    def __contains__(self, name: object) -> bool:
        return name in self._passes

    def __iter__(self) -> Iterator[str]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __repr__(self) -> str:
        return f"Recording({list(self)})"


@contextlib.contextmanager
def record_mappings(model: nn.Module) -> Iterator[Recording]:
    """Record each token's `pre`, `post` and `H_res` in every connection, while the block runs the model.

        with hf_mhc.record_mappings(model) as found:
            model(input_ids)
        pre, post, H_res = found["model.layers.0.attn_hc"]

    The tensors are detached, stay on the model's device, and include the padding. Recording changes no result. A layer
    that activation checkpointing runs again is recorded once. Inside the block, compiled code runs eagerly.

    Args:
        model: Any module with mHC, a model with hyper-connections of its own, or a PeftModel of either.

    Yields:
        A `Recording`, which can be read inside the block and after it.
    """
    with instrumentable(model), contextlib.ExitStack() as undo:
        layers = find_layers(model)
        _require_mappings(layers)
        found = Recording()
        hooks = _Hooks(found._passes)
        for layer in layers:
            for name, copies in layer.connections.items():
                for connection in copies:
                    # The hook must run before the one with which FSDP frees the parameters.
                    hook = functools.partial(hooks.after_connection, name)
                    undo.enter_context(connection.register_forward_hook(hook, prepend=True))
            undo.enter_context(layer.module.register_forward_hook(functools.partial(hooks.after_layer, layer)))
        for owner in find_owners(model):
            undo.enter_context(owner.register_forward_pre_hook(hooks.before_owner, with_kwargs=True))
            undo.enter_context(owner.register_forward_hook(hooks.after_owner, always_call=True))
        yield found


@dataclass
class _Call:
    """One running call of a module that runs layers."""

    cache: Any
    cached_tokens: int
    # Each connection's name and mappings, in the order of running. A layer that is shared appears several times.
    reads: list[tuple[str, Mappings]] = field(default_factory=list)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []  # The outermost call comes first.
        self.latest_reads: dict[str, Mappings] = {}


@dataclass
class _CachedPass:
    """The pass that filled a cache, and that a later call with this cache continues."""

    cached_tokens: int
    records: list[tuple[str, _Pieces]]


class _Hooks:
    """The hooks that fill a recording."""

    def __init__(self, passes: dict[str, list[_Pieces]]) -> None:
        self.passes = passes
        self.thread = _ThreadState()
        self.by_cache = weakref.WeakKeyDictionary[Any, _CachedPass]()
        self.tracker = ModuleTracker()

    def before_owner(self, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cache = _cache_among([*args, *kwargs.values()])
        self.thread.calls.append(_Call(cache, _length_of(cache)))

    def after_connection(self, name: str, connection: Any, args: Any, output: Any) -> None:
        # Activation checkpointing runs each layer again during the backward pass.
        if self.tracker.is_bw:
            return
        with torch.no_grad():
            mappings = Mappings(*(each.detach().clone() for each in connection.mappings(*output)))
        # A layer that widens its residual to fp32 repeats its reads, and only the last of them takes effect.
        self.thread.latest_reads[name] = mappings

    def after_layer(self, layer: Layer, *_: Any) -> None:
        latest = self.thread.latest_reads
        reads = [(name, latest.pop(name)) for name in layer.connections if name in latest]
        if self.thread.calls:
            self.thread.calls[-1].reads += reads
        else:
            self._add_pass(reads)

    def after_owner(self, owner: nn.Module, args: Any, output: Any) -> None:
        if not self.thread.calls:
            return  # Another hook raised an exception before `before_owner` could run.
        call = self.thread.calls.pop()
        if not call.reads:
            return
        records = self._continue_pass(call) or self._add_pass(call.reads)
        cache = _cache_among([call.cache, *_parts_of(output)])
        if cache is not None:
            self.by_cache[cache] = _CachedPass(_length_of(cache), records)

    def _add_pass(self, reads: list[tuple[str, Mappings]]) -> list[tuple[str, _Pieces]]:
        records = [(name, [mappings]) for name, mappings in reads]
        for name, pieces in records:
            self.passes.setdefault(name, []).append(pieces)
        return records

    def _continue_pass(self, call: _Call) -> list[tuple[str, _Pieces]] | None:
        """Append the call's tokens to the pass that filled its cache. Return None if it continues no recorded pass."""
        previous = None if call.cache is None else self.by_cache.get(call.cache)
        if previous is None:
            return None
        batch_sizes = [(name, len(mappings.pre)) for name, mappings in call.reads]
        if batch_sizes != [(name, len(pieces[0].pre)) for name, pieces in previous.records]:
            return None
        # Assisted generation crops rejected tokens from the cache, and a cache that is used again has been emptied.
        removed = previous.cached_tokens - call.cached_tokens
        _, first_pieces = previous.records[0]
        if removed > 0 and removed >= sum(piece.pre.shape[_TOKEN_AXIS] for piece in first_pieces):
            return None
        for (_, pieces), (_, mappings) in zip(previous.records, call.reads, strict=True):
            if removed > 0:
                pieces[:] = [Mappings(*(each[:, :-removed] for each in _joined(pieces, _TOKEN_AXIS)))]
            pieces.append(mappings)
        return previous.records


def _require_mappings(layers: list[Layer]) -> None:
    for layer in layers:
        for connection in layer.all_connections:
            if not has_mappings(connection):
                raise ValueError(
                    f"The connection {connection.site.options.connection!r} does not say what its pre, post and H_res "
                    f"are. Give {type(connection).__name__} a method mappings(hidden, pending) that returns the three."
                )


def _joined(parts: list[Mappings], axis: int) -> Mappings:
    if len(parts) == 1:
        return parts[0]
    return Mappings(*(torch.cat(tensors, axis) for tensors in zip(*parts, strict=True)))


def _parts_of(output: Any) -> Iterable[Any]:
    if isinstance(output, Mapping):
        return output.values()
    return output if isinstance(output, tuple) else ()


def _cache_among(values: Iterable[Any]) -> Any:
    """Return the Transformers cache among `values`, or None. Families give it several names."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


def _length_of(cache: Any) -> int:
    """Return the number of tokens in a cache, or 0 if it does not count them."""
    try:
        return 0 if cache is None else int(cache.get_seq_length())
    except ValueError:  # Some releases of Transformers raise this for a cache that holds only recurrent states.
        return 0
