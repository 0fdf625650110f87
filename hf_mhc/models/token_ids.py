"""Bring the token ids to the first layer, for a kind whose entry needs them.

Not every family passes unknown arguments on to its layers, so the decoder leaves the ids with its thread. They become
an argument of the layer before any checkpointing begins, which then keeps them for the backward pass.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mhc.options import Options

KEYWORD = "mhc_token_ids"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Result = TypeVar("_Result")

_thread = threading.local()


def offering(first_layer: nn.Module, forward: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call the decoder's `forward`, with the ids on offer meanwhile."""
    # What has been put around the layer may checkpoint it, as PyTorch's `checkpoint_wrapper` does.
    if "mhc_wiring" not in vars(first_layer) and KEYWORD not in vars(first_layer):
        vars(first_layer)[KEYWORD] = True
        first_layer.register_forward_pre_hook(supply, with_kwargs=True)
    before, _thread.ids = getattr(_thread, "ids", None), kwargs.pop(KEYWORD, _input_ids(args, kwargs))
    try:
        return forward(*args, **kwargs)
    finally:
        _thread.ids = before


def supply(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """A layer's arguments, with the ids on offer unless they have them."""
    return args, {KEYWORD: getattr(_thread, "ids", None)} | kwargs


def pass_down(model: PreTrainedModel, decoder: PreTrainedModel, base: PreTrainedConfig) -> None:
    """A multimodal model gives its decoder only embeddings, but passes on the arguments that it does not know."""
    if base.get_text_config() is not base and model is not decoder and decoder.mhc_layers[0].mhc_wiring.needs_token_ids:
        model.register_forward_pre_hook(_add_keyword, with_kwargs=True)


def _add_keyword(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if (ids := _input_ids(args, kwargs)) is None:
        return args, kwargs
    # An image's placeholder may lie beyond the vocabulary.
    return args, {KEYWORD: ids.where(ids < model.config.get_text_config().vocab_size, 0)} | kwargs


def fitting(ids: Tensor | None, hidden: Tensor, options: Options) -> Tensor:
    if ids is None or ids.shape != hidden.shape[:-1]:
        given = "only embeddings" if ids is None else f"ids of shape {list(ids.shape)} for {list(hidden.shape[:-1])}"
        cause = (
            "boundary='tables'"
            if getattr(options, "boundary", None) == "tables"
            else f"The connection {options.connection!r}"
        )
        raise ValueError(
            f"{cause} needs each token's id, and the model got {given}. Pass input_ids in place of inputs_embeds, "
            "and use no method that adds virtual tokens, such as prompt tuning."
        )
    return ids.to(hidden.device)


def _input_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    return args[0] if args else kwargs.get("input_ids")
