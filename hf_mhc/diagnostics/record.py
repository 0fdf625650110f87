"""Collect a report's figures from a model's forward passes, in memory that does not grow with their number."""

import contextlib
import functools
import re
import threading
from collections import Counter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hf_mhc.connections import Connection, registry
from hf_mhc.connections.base import Figures
from hf_mhc.core.mhc_connection import SUFFIX
from hf_mhc.core.mhc_layer import Stack
from hf_mhc.core.mhc_stack import token_ids_in
from hf_mhc.diagnostics.layers import ENDINGS, find_layers, find_owners, has_mappings
from hf_mhc.diagnostics.report import GatesAlongText, Report
from hf_mhc.native import NativeConnection

# For these figures the report has the worst value over the tokens. For all others it has the mean.
_WORST = ("row_error", "column_error")
# A sublayer's name is its connection's without this ending. A building block has one sublayer, named as the block is.
_ENDING = re.compile(rf"((^|\.)streams{SUFFIX}|{'|'.join(ENDINGS)})$")
# More tokens than this would not be legible along the axis of a picture.
_MOST_SHOWN_TOKENS = 80


class _StreamSet(NamedTuple):
    """Identifies the streams that a run of sublayers share, such as an encoder's. Building blocks have no stack."""

    stack: Stack | None
    tokens: int
    width: int


class _FirstRow(NamedTuple):
    """One sublayer's gates for the first tokens of a batch's first row."""

    streams: _StreamSet
    token_ids: Tensor | None
    gates: dict[str, Tensor]


class Recorder:
    """Collects the figures of the model's passes while it is entered, or with `once` those of the first pass alone.

    Outside, the model carries no hook. Inside, compiled code runs eagerly, because it would ignore hooks that were
    added after its compilation.
    """

    def __init__(self, model: Any, once: bool = False) -> None:
        self._layers = find_layers(model)
        self._owners = find_owners(model)
        self.model = model
        self.once = once
        self._totals: dict[str, Figures] = {}
        self._counts = Counter[str]()
        self._first_rows: dict[str, _FirstRow] = {}
        self._undo = contextlib.ExitStack()
        # Each thread has a list of its running passes, with the outermost first. None stands for one that is ignored.
        self._passes: dict[int, list[_Pass | None]] = {}
        self._recorded_modules: set[int] = set()
        self._lock = threading.Lock()

    @property
    def tokens(self) -> int:
        """Return how many tokens have been recorded. Where sublayers see different numbers, that is the largest."""
        return max(self._counts.values(), default=0)

    @property
    def language_model(self) -> nn.Module | None:
        """Return the Transformers decoder that has all of the connections, if there is one."""
        if len(self._owners) != 1:
            return None
        [owner] = self._owners
        is_native = not hasattr(owner, "mhc_config")
        return owner if is_native or (owner.mhc_config is not None and owner.mhc_config.stacks is None) else None

    def __enter__(self) -> Self:
        self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in dict.fromkeys([self.model, *self._owners]):
            begin = functools.partial(self._begin_pass, id(module))
            end = functools.partial(self._end_pass, id(module))
            self._undo.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
            self._undo.enter_context(module.register_forward_hook(end, always_call=True))
        prefix = self._shared_prefix()
        for layer in self._layers:
            for name, copies in layer.connections.items():
                hook = functools.partial(self._record, _ENDING.sub("", name.removeprefix(prefix)), layer.stack)
                for connection in copies:
                    # The hook must run before the one with which FSDP frees the parameters.
                    self._undo.enter_context(connection.register_forward_hook(hook, prepend=True))
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()

    def report(self, tokenizer: Any = None) -> Report:
        """Return the figures of all that has been recorded. A tokenizer gives the tokens of the first row labels."""
        sublayers = []
        for name, totals in self._totals.items():
            figures = {key: total if key in _WORST else total / self._counts[name] for key, total in totals.items()}
            sublayers.append({"name": name} | {key: figure.tolist() for key, figure in figures.items()})
        model_name, options = self._name_and_options()
        return Report(model_name, options, self.tokens, sublayers, along_text=self._along_text(tokenizer))

    def _name_and_options(self) -> tuple[str, dict[str, Any]]:
        # Under PEFT, the connections that follow the config are those of the adapter.
        connections = (connection for layer in self._layers for connection in layer.all_connections)
        first = next(connection for connection in connections if getattr(connection, "follows_config", True))
        if isinstance(first, NativeConnection):
            config = self._owners[0].config
            return config.name_or_path, {"connection": config.model_type} | first.settings()
        config = self._owners[0].mhc_config if self._owners else None
        if config is None:
            return type(self.model).__name__, registry.in_effect(vars(first.site.options))
        return config.name_or_path, registry.in_effect(config.mhc_options)

    def _along_text(self, tokenizer: Any) -> list[GatesAlongText]:
        by_streams: dict[_StreamSet, dict[str, _FirstRow]] = {}
        for name, row in self._first_rows.items():
            by_streams.setdefault(row.streams, {})[name] = row
        found = []
        for rows in by_streams.values():
            first = next(iter(rows.values()))
            labels = None
            if tokenizer is not None and first.token_ids is not None:
                labels = [tokenizer.decode([token_id]) for token_id in first.token_ids.tolist()]
            gates = {key: [row.gates[key].tolist() for row in rows.values()] for key in first.gates}
            found.append(GatesAlongText(list(rows), labels, gates))
        return found

    def _shared_prefix(self) -> str:
        """Return the beginning that all connections' names share, up to their owner: "model." in a language model."""
        names = [name for layer in self._layers for name in layer.connections]
        path = next((name for name, module in self.model.named_modules() if module in self._owners), "")
        while path and not all(name.startswith(f"{path}.") for name in names):
            path = path.rpartition(".")[0]
        return f"{path}." if path else ""

    def _begin_pass(self, module_id: int, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        passes = self._passes.setdefault(threading.get_ident(), [])
        if self.once and module_id in self._recorded_modules:
            passes.append(None)
            return
        token_ids = token_ids_in(args, kwargs)
        if token_ids is None and passes and passes[-1] is not None:
            # A multimodal model gets the token ids, and passes only their embeddings on to its language model.
            token_ids = passes[-1].token_ids
        passes.append(_Pass(kwargs.get("attention_mask"), token_ids, takes_token_ids(module)))

    def _record(self, name: str, stack: Stack | None, connection: Any, args: Any, output: Any) -> None:
        # When activation checkpointing runs a layer again, its pass is over, and so nothing is recorded twice.
        passes = self._passes.get(threading.get_ident())
        if passes and passes[-1] is not None:
            hidden, pending = output
            passes[-1].add(name, stack, connection, hidden, pending, keeps_first_row=name not in self._first_rows)

    def _end_pass(self, module_id: int, *_: Any) -> None:
        passes = self._passes.get(threading.get_ident())
        if not passes or (finished := passes.pop()) is None:
            return
        with self._lock:
            self._first_rows |= finished.first_rows
            for name, (tokens, figures) in finished.figures.items():
                self._recorded_modules.add(module_id)
                self._counts[name] += tokens
                totals = self._totals.setdefault(name, {})
                for key, figure in figures.items():
                    value = figure.cpu().double()
                    total = totals.get(key, torch.zeros_like(value))
                    totals[key] = total.maximum(value) if key in _WORST else total + tokens * value


def takes_token_ids(model: Any) -> bool:
    """Tell whether this is a Transformers model whose main input is token ids."""
    return getattr(model, "main_input_name", None) == "input_ids"


class _Pass:
    """The figures from one call of a module that runs connections."""

    def __init__(self, mask: Any, token_ids: Any, is_text: bool) -> None:
        self.mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.token_ids = token_ids if isinstance(token_ids, Tensor) and not token_ids.is_floating_point() else None
        self.is_text = is_text
        # Each sublayer has the number of its tokens, and its figures.
        self.figures: dict[str, tuple[int, Figures]] = {}
        self.first_rows: dict[str, _FirstRow] = {}
        self.carried: dict[_StreamSet, Any] = {}

    @torch.no_grad()
    def add(
        self, name: str, stack: Stack | None, connection: Any, hidden: Tensor, pending: Any, keeps_first_row: bool
    ) -> None:
        """Measure one sublayer, from the two results of its connection."""
        token_axes = hidden.shape[:-1]
        kept = self._kept_tokens(hidden)

        def select(values: Tensor) -> Tensor:
            if kept is None:
                return values.reshape(-1, *values.shape[len(token_axes) :])
            return values[kept.to(values.device)]

        tokens = token_axes.numel() if kept is None else int(kept.sum())
        if not tokens:
            return
        # The composite gains begin again with each set of streams.
        streams = _StreamSet(stack, tokens, hidden.shape[-1])
        is_first = isinstance(connection, Connection) and connection.site.position == 0
        carried = None if is_first else self.carried.get(streams)
        with torch.autocast(hidden.device.type, enabled=False):
            figures, self.carried[streams] = connection.measure(hidden, pending, select, carried)
            self.figures[name] = tokens, figures
            if keeps_first_row and has_mappings(connection):
                shown = min(_first_row_length(token_axes, kept), _MOST_SHOWN_TOKENS)
                pre, post, h_res = (select(each)[:shown].float() for each in connection.mappings(hidden, pending))
                gates = {"pre": pre.sum(1), "post": post.mean(1), "h_res": h_res.diagonal(dim1=1, dim2=2).mean(1)}
                token_ids = None
                if self.token_ids is not None and self.token_ids.shape == token_axes:
                    token_ids = select(self.token_ids)[:shown].clone()
                self.first_rows[name] = _FirstRow(streams, token_ids, gates)

    def _kept_tokens(self, hidden: Tensor) -> Tensor | None:
        """Return a mask of the tokens that are not padding, or None if the call has no mask for these tokens."""
        if self.mask is None or hidden.ndim != 3:
            return None
        # With a cache, the mask of a text also covers earlier tokens. A longer mask of sound is over other frames.
        mask = self.mask[:, -hidden.shape[1] :] if self.is_text else self.mask
        return mask.bool() if mask.shape == hidden.shape[:-1] else None


def _first_row_length(token_axes: torch.Size, kept: Tensor | None) -> int:
    """Return the number of tokens in the first row that has any. Without a batch axis, all tokens form one row."""
    if kept is not None:
        return next(length for length in kept.sum(1).tolist() if length)
    return token_axes[1:].numel() if len(token_axes) > 1 else token_axes.numel()
