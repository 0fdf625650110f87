"""Held-out loss."""

import math

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_mhc.app.data.encoding import IGNORED_LABEL
from hf_mhc.app.data.sequences import Row, Sequences, collate, model_inputs

_MOST_LOSS = 700  # Its exponential is still a finite number.


def text_loss(model: PreTrainedModel, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean cross-entropy. A model's own loss may hold more, such as a router's balancing loss."""
    logits, labels = model(**model_inputs(batch) | {"labels": None, "use_cache": False}).logits, batch["labels"]
    return ForCausalLMLoss(logits[:, -labels.shape[1] :].contiguous(), labels, logits.shape[-1])


@torch.no_grad()
def mean_loss(model: PreTrainedModel, tokens: torch.utils.data.Dataset[Row], batch_size: int = 1) -> float:
    """Per predicted token, in nats. It does not depend on `batch_size`."""
    model.eval()
    total, count = 0.0, 0
    for batch in tqdm(torch.utils.data.DataLoader(tokens, batch_size, collate_fn=collate), "Evaluating", leave=False):
        count += (predicted := int((batch["labels"][:, 1:] != IGNORED_LABEL).sum()))
        total += text_loss(model, {name: each.to(model.device) for name, each in batch.items()}).item() * predicted
    return total / count


def figures(loss: float, tokens: Sequences, tokenizer: PreTrainedTokenizerBase) -> dict[str, float]:
    """The loss in other units. The bytes are those of the predicted tokens in UTF-8, and a special token has none."""
    count = size = 0
    for index in range(len(tokens)):
        labels = tokens[index]["labels"][1:]
        predicted = labels[labels != IGNORED_LABEL].tolist()
        count += len(predicted)
        size += len(tokenizer.decode(predicted, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode())
    bits = loss * count / math.log(2)
    return {"eval_loss": loss, "perplexity": math.exp(min(loss, _MOST_LOSS)), "bits_per_byte": bits / max(size, 1)}
