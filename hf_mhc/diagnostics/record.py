"""Collect figures from a model's forward passes, in memory that does not grow with their number."""

import functools
import threading
from typing import Any, Self

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc.config import require_mhc
from hf_mhc.connections import HistoryConnection, StreamConnection
from hf_mhc.diagnostics import metrics
from hf_mhc.diagnostics.report import Report
from hf_mhc.models import MHCModel


class Recorder:
    """Records while it is entered. With `once`, only the first pass. Outside, the model carries no hook."""

    def __init__(self, model: Any, once: bool = False) -> None:
        require_mhc(model)
        self.backbone = next(module for module in model.modules() if isinstance(module, MHCModel))
        self.once, self.tokens = once, 0
        self._totals: dict[str, metrics.Figures] = {}
        self._hooks: list[Any] = []
        self._passes: dict[int, _Pass] = {}  # by thread
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._hooks = [
            self.backbone.register_forward_pre_hook(self._begin, with_kwargs=True),
            self.backbone.register_forward_hook(self._end),
        ]
        for name, module in self.backbone.named_modules():
            if isinstance(module, StreamConnection | HistoryConnection):
                # PEFT's copies of a connection go by one name, and one of them runs.
                sublayer = name[: name.index("_hc")]
                self._hooks.append(module.register_forward_hook(functools.partial(self._record, sublayer)))
        return self

    def __exit__(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def report(self) -> Report:
        sublayers = [
            {"name": name} | {k: (v if k in metrics.WORST else v / self.tokens).tolist() for k, v in totals.items()}
            for name, totals in self._totals.items()
        ]
        config = self.backbone.config
        return Report(config.name_or_path, options.in_effect(config.mhc_options), self.tokens, sublayers)

    @torch.compiler.disable
    def _begin(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not (self.once and self.tokens):
            self._passes[threading.get_ident()] = _Pass(kwargs.get("attention_mask"))

    @torch.compiler.disable
    def _record(self, name: str, connection: Any, args: Any, output: Any) -> None:
        # Checkpointing runs a layer again once its pass is over.
        current = self._passes.get(threading.get_ident())
        if current is not None:
            current.add(name, connection, args, output)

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
                    totals[key] = total.maximum(value) if key in metrics.WORST else total + current.tokens * value


class _Pass:
    """One forward pass."""

    def __init__(self, mask: Any) -> None:
        self.mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.figures: dict[str, metrics.Figures] = {}
        self.tokens = 0
        self.product: Tensor | None = None

    @torch.no_grad()
    def add(self, name: str, connection: Any, args: Any, output: Any) -> None:
        is_history = isinstance(connection, HistoryConnection)
        state = self._unmasked(args[1][0] if is_history else output[1].streams)
        self.tokens = len(state)
        if not self.tokens:
            return
        with torch.autocast(state.device.type, enabled=False):
            if is_history:
                gates = torch.as_tensor(output[1], dtype=torch.float32, device=state.device)
                figures, self.product = metrics.of_history(state, gates, connection.history_size, self.product)
            else:
                gates = self._unmasked(output[1].gates).float()
                figures, self.product = metrics.of_streams(state, gates, self.product)
            figures["movement"] = (gates - connection.start_gates().to(gates.device)).abs().amax(-1).mean()
        self.figures[name] = figures

    def _unmasked(self, values: Tensor) -> Tensor:
        if self.mask is None or self.mask.all():
            return values.flatten(0, 1)
        return values[self.mask[:, -values.shape[1] :].to(values.device, torch.bool)]
