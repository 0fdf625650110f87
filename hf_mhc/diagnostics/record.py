"""Collect figures from a model's forward passes, in memory that does not grow with their number."""

import contextlib
import functools
import re
import threading
from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_mhc._upstream.torch import children
from hf_mhc.connections import Connection, registry
from hf_mhc.connections.base import Figures
from hf_mhc.core.mhc_connection import SUFFIX
from hf_mhc.core.mhc_layer import ENTRY, EXIT, MHCLayer, Stack
from hf_mhc.core.mhc_stack import stack_owners
from hf_mhc.diagnostics.report import Report
from hf_mhc.native import FusedLayer, NativeConnection

# Over the tokens, these figures are the worst. All others are the mean.
_WORST = ("row_error", "column_error")
# A sublayer's name ends before its connection's attribute, and the building block has a single one.
_ATTRIBUTE = re.compile(rf"(^|\.)streams{SUFFIX}|{SUFFIX}|_hyper_connection")


class Recorder:
    """Records while it is entered. With `once`, only the first pass. Outside, the model carries no hook.

    Meanwhile, compiled code runs eagerly, since it would pass over hooks that are added after its compilation.
    """

    def __init__(self, model: Any, once: bool = False) -> None:
        self._connections = _connections_of(model) if isinstance(model, nn.Module) else {}
        if not self._connections:
            raise ValueError("This model has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")
        self.model, self.once = model, once
        # The modules that run layers. Their calls bring the attention masks.
        self._owners: list[Any] = stack_owners(model) or _native_backbones(model)
        self._totals: dict[str, Figures] = {}
        self._counts = Counter[str]()
        self._undo = contextlib.ExitStack()
        self._passes: dict[int, list[_Pass | None]] = {}  # For each thread, the open ones from the outermost on.
        self._finished: set[int] = set()  # The ids of the modules whose pass has been recorded.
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
            begin, end = functools.partial(self._begin, id(module)), functools.partial(self._end, id(module))
            self._undo.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
            self._undo.enter_context(module.register_forward_hook(end, always_call=True))
        prefix = self._shared_prefix()
        for name, (connection, stack) in self._connections.items():
            # PEFT's copies of a connection go by one name, and one of them runs.
            record = functools.partial(self._record, _ATTRIBUTE.split(name.removeprefix(prefix))[0], stack)
            # Ahead of the hook by which FSDP puts the parameters away.
            self._undo.enter_context(connection.register_forward_hook(record, prepend=True))
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()

    def report(self) -> Report:
        """Return the figures of all that has been recorded."""
        sublayers = [
            {"name": name} | {k: (v if k in _WORST else v / self._counts[name]).tolist() for k, v in totals.items()}
            for name, totals in self._totals.items()
        ]
        connections = (each for each, _ in self._connections.values() if getattr(each, "follows_config", True))
        first = next(connections)
        if isinstance(first, NativeConnection):
            config = self._owners[0].config
            options = {"connection": config.model_type} | first.settings()
            return Report(config.name_or_path, options, self.tokens, sublayers)
        config = self._owners[0].mhc_config if self._owners else None
        if config is None:
            name, options = type(self.model).__name__, vars(first.site.options)
        else:
            name, options = config.name_or_path, config.mhc_options
        return Report(name, registry.in_effect(options), self.tokens, sublayers)

    def _shared_prefix(self) -> str:
        """Return the start of the connections' names that tells none apart, such as "model." before a decoder's."""
        path = next((name for name, module in self.model.named_modules() if module in self._owners), "")
        while path and not all(name.startswith(f"{path}.") for name in self._connections):
            path = path.rpartition(".")[0]
        return f"{path}." if path else ""

    def _begin(self, key: int, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        takes_ids = getattr(module, "main_input_name", None) == "input_ids"
        current = None if self.once and key in self._finished else _Pass(kwargs.get("attention_mask"), takes_ids)
        self._passes.setdefault(threading.get_ident(), []).append(current)

    def _record(self, name: str, stack: Stack | None, connection: Any, args: Any, output: Any) -> None:
        # Checkpointing runs a layer again once its pass is over.
        passes = self._passes.get(threading.get_ident())
        if passes and passes[-1] is not None:
            passes[-1].add(name, stack, connection, *output)

    def _end(self, key: int, *_: Any) -> None:
        passes = self._passes.get(threading.get_ident())
        if not passes or (current := passes.pop()) is None:
            return
        with self._lock:
            for name, (tokens, figures) in current.figures.items():
                self._finished.add(key)
                self._counts[name] += tokens
                totals = self._totals.setdefault(name, {})
                for label, figure in figures.items():
                    value = figure.cpu().double()
                    total = totals.get(label, torch.zeros_like(value))
                    totals[label] = total.maximum(value) if label in _WORST else total + tokens * value


def _connections_of(model: nn.Module) -> dict[str, tuple[Any, Stack | None]]:
    """Return each sublayer's connection by its name, with its stack. A building block is in no stack."""
    layers = (module for module in model.modules() if isinstance(module, MHCLayer))
    stacks = {part: layer.mhc_wiring.stack for layer in layers for part in layer.modules()}
    return {
        name: (module, stacks.get(module))
        for name, module in model.named_modules()
        if isinstance(module, Connection | NativeConnection) and not {ENTRY, EXIT} & set(name.split("."))
    }


def _native_backbones(model: nn.Module) -> list[Any]:
    """Return the modules that run a fused model's layers."""
    return [m for m in model.modules() if any(isinstance(each, FusedLayer) for each in children(m).get("layers") or ())]


class _Pass:
    """One call of a module that runs connections."""

    def __init__(self, mask: Any, takes_token_ids: bool) -> None:
        self.mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.takes_token_ids = takes_token_ids
        self.figures: dict[str, tuple[int, Figures]] = {}  # With the number of tokens that they come from.
        self.carried: dict[tuple[Stack | None, int, int], Any] = {}

    @torch.no_grad()
    def add(self, name: str, stack: Stack | None, connection: Connection, hidden: Tensor, pending: Any) -> None:
        leading, kept = hidden.ndim - 1, self._kept_tokens(hidden)

        def select(values: Tensor) -> Tensor:
            return values.reshape(-1, *values.shape[leading:]) if kept is None else values[kept.to(values.device)]

        tokens = hidden.shape[:-1].numel() if kept is None else int(kept.sum())
        if not tokens:
            return
        # The composite gains begin again with each set of streams.
        chain = (stack, tokens, hidden.shape[-1])
        is_first = isinstance(connection, Connection) and connection.site.position == 0
        with torch.autocast(hidden.device.type, enabled=False):
            figures, self.carried[chain] = connection.measure(
                hidden, pending, select, None if is_first else self.carried.get(chain)
            )
        self.figures[name] = tokens, figures

    def _kept_tokens(self, hidden: Tensor) -> Tensor | None:
        """Return which tokens are no padding. None stands for all, as where the mask is for another sequence."""
        if self.mask is None or hidden.ndim != 3:
            return None
        # With a cache, the mask of token ids also covers earlier tokens. That of sound is over other frames.
        mask = self.mask[:, -hidden.shape[1] :] if self.takes_token_ids else self.mask
        return mask.bool() if mask.shape == hidden.shape[:-1] else None
