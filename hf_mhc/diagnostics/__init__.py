"""What a model's connections have learned."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hf_mhc import native
from hf_mhc.core.mhc_stack import execution_device
from hf_mhc.diagnostics.record import Recorder
from hf_mhc.diagnostics.report import Report


def inspect(model: Any, input_ids: Tensor | Iterable[Tensor], attention_mask: Tensor | None = None) -> Report:
    """Run a model, and report on each sublayer's connection. The model is left as it is.

    It may be an mHC model, one with hyper-connections of its own, or a PeftModel of either. `input_ids` is one
    batch `[B, S]`, or any number of batches. With one batch, `attention_mask` leaves padding out.
    """
    is_native = native.is_native(getattr(getattr(model, "config", None), "model_type", ""))
    with native.fused_meanwhile(model) if is_native else contextlib.nullcontext():
        return _inspect(model, input_ids, attention_mask)


def _inspect(model: Any, input_ids: Tensor | Iterable[Tensor], attention_mask: Tensor | None) -> Report:
    recorder, device = Recorder(model), execution_device(model)
    if attention_mask is not None and not isinstance(input_ids, Tensor):
        raise ValueError("attention_mask goes with a single batch. Give several batches without padding.")
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with recorder, torch.no_grad():
            for batch in [input_ids] if isinstance(input_ids, Tensor) else input_ids:
                if not isinstance(batch, Tensor) or batch.is_floating_point() or not batch.numel():
                    raise ValueError(f"inspect needs a tensor of token ids, with one or more, not {batch!r:.60}.")
                ids, mask = (x if x is None else torch.atleast_2d(x).to(device) for x in (batch, attention_mask))
                recorder.backbone(input_ids=ids, attention_mask=mask, use_cache=False)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    if not recorder.tokens:
        raise ValueError("inspect got no tokens. Give a batch in which some are not masked.")
    return recorder.report()


__all__ = ["Recorder", "Report", "inspect"]
