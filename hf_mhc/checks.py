"""Test a layout against the model that it describes."""

import copy

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mhc.classes import retrofit

_TOLERANCE = 1e-4


@torch.no_grad()
def check_layout(model: PreTrainedModel) -> None:
    """Raise a ValueError unless a retrofit of this plain causal model would compute what the model does.

    The model is left as it is, and its matrices are not copied.
    """
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "check_layout needs every weight in memory. Give a model that is not offloaded, however small."
        )
    generator = torch.Generator().manual_seed(0)
    plain = copy.deepcopy(model, {id(p): p for p in model.parameters() if p.ndim > 1}).eval()
    # At their initial values, norms and gains can be swapped or skipped without a trace.
    for parameter in plain.parameters():
        if parameter.ndim <= 1:
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=0.2)
    ids = torch.randint(plain.config.vocab_size, (2, 8), generator=generator).to(plain.device)
    problem = f"The layout of the model type {plain.config.model_type!r} is wrong"
    remedy = "Compare it with the decoder layer's forward method."

    expected = _logits(plain, ids)
    mhc = retrofit(plain, expansion_rate=2)
    try:
        actual = _logits(mhc, ids)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{problem}: the retrofitted model fails with {error!r}. {remedy}") from error
    difference = (actual - expected).abs().max()
    if not difference <= _TOLERANCE * expected.abs().max():
        raise ValueError(f"{problem}: it moves the logits by up to {difference:.3g}. {remedy}")


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """Of a whole pass, and of two tokens through the cache."""
    steps = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=2,
        max_new_tokens=2,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat([model(input_ids=ids).logits.float(), torch.stack(steps.logits, 1)], 1)
