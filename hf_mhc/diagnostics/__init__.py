"""What a model's connections have learned."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_mhc import native
from hf_mhc.core.mhc_stack import execution_device
from hf_mhc.diagnostics.ablation import ablate
from hf_mhc.diagnostics.mappings import record_mappings
from hf_mhc.diagnostics.record import Recorder
from hf_mhc.diagnostics.report import Report
from hf_mhc.models.trial import evaluating

Batch = Tensor | tuple[Any, ...] | Mapping[str, Any]


def inspect(
    model: Any, inputs: Batch | Iterable[Batch] | None = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Report:
    """Run a model, and report on each sublayer's connection. The model is left as it is.

    Args:
        model: Any module with mHC, a model with hyper-connections of its own, or a PeftModel of either.
        inputs: One batch, or a list or an iterator of batches. A batch is a tensor, such as token ids or images, a
            dictionary of keywords, or a tuple of arguments. For a Transformers model that takes token ids, a tuple
            of those counts as several batches.
        attention_mask: Leaves the padding of a single batch out.
        **keywords: Further arguments of the model, such as `pixel_values` or `decoder_input_ids`.
    """
    if inputs is None:
        inputs = keywords.pop("input_ids") if keywords.keys() == {"input_ids"} else {}
    if attention_mask is not None:
        keywords["attention_mask"] = attention_mask
    is_native = native.is_native(getattr(getattr(model, "config", None), "model_type", ""))
    with native.temporarily_fused(model) if is_native else contextlib.nullcontext():
        with Recorder(model) as recorder, evaluating(model):
            for batch in _batches(model, inputs, attention_mask is not None):
                _run(model, recorder.language_model, batch, keywords)
        if not recorder.tokens:
            raise ValueError("No connection got any tokens. Give inspect a batch in which some are not masked.")
        return recorder.report()


def _takes_token_ids(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def _batches(model: Any, inputs: Any, has_mask: bool) -> Iterator[Any]:
    is_one = isinstance(inputs, Tensor | tuple | Mapping | str) or not isinstance(inputs, Iterable)
    if isinstance(inputs, tuple) and len(inputs) > 1 and _takes_token_ids(model):
        # `Tensor.split` gives batches as a tuple.
        is_one = not all(isinstance(each, Tensor) and not each.is_floating_point() for each in inputs)
    if has_mask and not is_one:
        raise ValueError("attention_mask goes with a single batch. Give each of several as a dictionary with its mask.")
    return iter([inputs] if is_one else inputs)


def _run(model: Any, language_model: Any, batch: Any, keywords: dict[str, Any]) -> None:
    """Call the model on one batch. Token ids alone go to its language model, which spares the logits."""
    if not isinstance(batch, Tensor | tuple | Mapping):
        raise ValueError(
            "inspect takes a batch as a tensor, such as token ids, as a tuple of arguments, or as a dictionary of "
            f"keywords, not {batch!r:.60}."
        )
    args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)
    kwargs = {**batch, **keywords} if isinstance(batch, Mapping) else keywords
    if isinstance(batch, Tensor) and _takes_token_ids(model):
        if batch.is_floating_point() or not batch.numel():
            raise ValueError(f"This model needs a tensor of token ids, with one or more, not {batch!r:.60}.")
        args, kwargs = (), keywords | {"input_ids": torch.atleast_2d(batch)}
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = torch.atleast_2d(kwargs["attention_mask"])
        if language_model is not None and kwargs.keys() <= {"input_ids", "attention_mask"}:
            model, kwargs = language_model, kwargs | {"use_cache": False}
    device = execution_device(model)

    def placed(value: Any) -> Any:
        # A copy, because a model may change its input in place.
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    model(*map(placed, args), **{name: placed(value) for name, value in kwargs.items()})


__all__ = ["Recorder", "Report", "ablate", "inspect", "record_mappings"]
