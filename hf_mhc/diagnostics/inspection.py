"""`inspect`: run a model on the user's batches, and report on its connections."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_mhc.core.mhc_stack import execution_device
from hf_mhc.diagnostics.layers import instrumentable
from hf_mhc.diagnostics.record import Recorder, takes_token_ids
from hf_mhc.diagnostics.report import Report
from hf_mhc.models.trial import evaluating

Batch = Tensor | tuple[Any, ...] | Mapping[str, Any]


def inspect(
    model: Any,
    inputs: Batch | Iterable[Batch] | None = None,
    attention_mask: Tensor | None = None,
    *,
    tokenizer: Any = None,
    **keywords: Any,
) -> Report:
    """Run a model, and report on each sublayer's connection. The model is left as it is.

    Args:
        model: Any module with mHC, a model with hyper-connections of its own, or a PeftModel of either.
        inputs: One batch, or a list or an iterator of batches. A batch is a tensor, such as token ids or images, a
            dictionary of keywords, or a tuple of arguments. For a Transformers model that takes token ids, a tuple
            of those counts as several batches.
        attention_mask: Leaves the padding of a single batch out.
        tokenizer: Decodes the tokens of the first row, to label the picture of the gates along that text.
        **keywords: Further arguments of the model, such as `pixel_values` or `decoder_input_ids`.
    """
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise ValueError(f"tokenizer must be a loaded tokenizer, with a method decode, not {tokenizer!r:.60}.")
    if inputs is None:
        inputs = keywords.pop("input_ids") if keywords.keys() == {"input_ids"} else {}
    if attention_mask is not None:
        keywords["attention_mask"] = attention_mask
    with instrumentable(model):
        with Recorder(model) as recorder, evaluating(model):
            for batch in _batches(model, inputs, attention_mask is not None):
                _run(model, recorder.language_model, batch, keywords)
        if not recorder.tokens:
            raise ValueError("No connection got any tokens. Give inspect a batch in which some are not masked.")
        return recorder.report(tokenizer)


def _batches(model: Any, inputs: Any, has_mask: bool) -> Iterator[Any]:
    """Return an iterator over the batches in `inputs`, which may be a single batch."""
    is_single = isinstance(inputs, Tensor | tuple | Mapping | str) or not isinstance(inputs, Iterable)
    if isinstance(inputs, tuple) and len(inputs) > 1 and takes_token_ids(model):
        # `Tensor.split` returns its batches as a tuple, which must not be taken for the arguments of one call.
        is_single = not all(isinstance(each, Tensor) and not each.is_floating_point() for each in inputs)
    if has_mask and not is_single:
        raise ValueError("attention_mask goes with a single batch. Give each of several as a dictionary with its mask.")
    return iter([inputs] if is_single else inputs)


def _run(model: Any, language_model: Any, batch: Any, keywords: dict[str, Any]) -> None:
    """Call the model on one batch. Token ids alone go to its language model, so that no logits are computed."""
    args, kwargs = _arguments(model, batch, keywords)
    is_only_text = isinstance(batch, Tensor) and not args and kwargs.keys() <= {"input_ids", "attention_mask"}
    if is_only_text and language_model is not None:
        model = language_model
        kwargs["use_cache"] = False
    device = execution_device(model)

    def on_device(value: Any) -> Any:
        # The model gets a copy, because it may change its input in place.
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    model(*map(on_device, args), **{name: on_device(value) for name, value in kwargs.items()})


def _arguments(model: Any, batch: Any, keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and the keyword arguments of the model's call on one batch."""
    if isinstance(batch, Mapping):
        return (), {**batch, **keywords}
    if isinstance(batch, tuple):
        return batch, keywords
    if not isinstance(batch, Tensor):
        raise ValueError(
            "inspect takes a batch as a tensor, such as token ids, as a tuple of arguments, or as a dictionary of "
            f"keywords, not {batch!r:.60}."
        )
    if not takes_token_ids(model):
        return (batch,), keywords
    if batch.is_floating_point() or not batch.numel():
        raise ValueError(f"This model needs a tensor with one token id or more, not {batch!r:.60}.")
    kwargs = keywords | {"input_ids": torch.atleast_2d(batch)}
    if "attention_mask" in kwargs:
        kwargs["attention_mask"] = torch.atleast_2d(kwargs["attention_mask"])
    return (), kwargs
