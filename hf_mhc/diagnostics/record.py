"""Collect figures from a model's forward passes, in memory that does not grow with their number."""

import functools
import re
import threading
from typing import Any, Self

import torch
from torch import Tensor

from hf_mhc._upstream.torch import children
from hf_mhc.config import require_mhc
from hf_mhc.connections import Connection, registry
from hf_mhc.connections.base import Figures
from hf_mhc.core.mhc_connection import SUFFIX
from hf_mhc.core.mhc_layer import ENTRY, EXIT
from hf_mhc.diagnostics.report import Report
from hf_mhc.models.stacks import decoder_of
from hf_mhc.native import FusedLayer, NativeConnection

# Over the tokens, these figures are the worst. All others are the mean.
_WORST = ("row_error", "column_error")


class Recorder:
    """Records while it is entered. With `once`, only the first pass. Outside, the model carries no hook."""

    def __init__(self, model: Any, once: bool = False) -> None:
        self.backbone: Any = _native_backbone(model)
        if self.backbone is None:
            require_mhc(model)
            self.backbone = decoder_of(model)
        self.once, self.tokens = once, 0
        self._totals: dict[str, Figures] = {}
        self._hooks: list[Any] = []
        self._passes: dict[int, _Pass] = {}  # by thread
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._hooks = [
            self.backbone.register_forward_pre_hook(self._begin, with_kwargs=True),
            self.backbone.register_forward_hook(self._end),
        ]
        for name, module in self.backbone.named_modules():
            if isinstance(module, Connection | NativeConnection) and not {ENTRY, EXIT} & set(name.split(".")):
                # PEFT's copies of a connection go by one name, and one of them runs.
                sublayer = re.split(f"{SUFFIX}|_hyper_connection", name)[0]
                # Ahead of the hook by which FSDP puts the parameters away.
                self._hooks.append(
                    module.register_forward_hook(functools.partial(self._record, sublayer), prepend=True)
                )
        return self

    def __exit__(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def report(self) -> Report:
        sublayers = [
            {"name": name} | {k: (v if k in _WORST else v / self.tokens).tolist() for k, v in totals.items()}
            for name, totals in self._totals.items()
        ]
        if native := next((each for each in self.backbone.modules() if isinstance(each, NativeConnection)), None):
            options = {"connection": self.backbone.config.model_type} | native.settings()
            return Report(self.backbone.config.name_or_path, options, self.tokens, sublayers)
        config = self.backbone.mhc_config
        return Report(config.name_or_path, registry.in_effect(config.mhc_options), self.tokens, sublayers)

    @torch.compiler.disable
    def _begin(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not (self.once and self.tokens):
            self._passes[threading.get_ident()] = _Pass(kwargs.get("attention_mask"))

    @torch.compiler.disable
    def _record(self, name: str, connection: Any, args: Any, output: Any) -> None:
        # Checkpointing runs a layer again once its pass is over.
        current = self._passes.get(threading.get_ident())
        if current is not None:
            current.add(name, connection, *output)

    @torch.compiler.disable
    def _end(self, *_: Any) -> None:
        current = self._passes.pop(threading.get_ident(), None)
        if current is None or not current.tokens:
            return
        with self._lock:
            self.tokens += current.tokens
            for name, figures in current.figures.items():
                totals = self._totals.setdefault(name, {})
                for key, figure in figures.items():
                    value = figure.cpu().double()
                    total = totals.get(key, torch.zeros_like(value))
                    totals[key] = total.maximum(value) if key in _WORST else total + current.tokens * value


def _native_backbone(model: Any) -> Any:
    """The module that runs a fused model's layers."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next(
        (m for m in modules if any(isinstance(each, FusedLayer) for each in children(m).get("layers") or ())), None
    )


class _Pass:
    """One forward pass."""

    def __init__(self, mask: Any) -> None:
        self.mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.figures: dict[str, Figures] = {}
        self.tokens = 0
        self.carried: Any = None

    @torch.no_grad()
    def add(self, name: str, connection: Connection, hidden: Tensor, pending: Any) -> None:
        self.tokens = len(self._unmasked(hidden))
        if self.tokens:
            with torch.autocast(hidden.device.type, enabled=False):
                self.figures[name], self.carried = connection.measure(hidden, pending, self._unmasked, self.carried)

    def _unmasked(self, values: Tensor) -> Tensor:
        if self.mask is None or self.mask.all():
            return values.flatten(0, 1)
        return values[self.mask[:, -values.shape[1] :].to(values.device, torch.bool)]
