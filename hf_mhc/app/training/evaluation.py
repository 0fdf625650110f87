"""Held-out loss."""

import math
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_mhc.app.data.encoding import IGNORED_LABEL
from hf_mhc.app.data.sequences import Sequences, collate, model_inputs

_MOST_LOSS = 700  # Its exponential is still a finite number.


@torch.no_grad()
def mean_loss(model: PreTrainedModel, tokens: torch.utils.data.Dataset[Any], batch_size: int = 1) -> float:
    """Cross-entropy per predicted token, in nats. It does not depend on `batch_size`."""
    model.eval()
    total, count = 0.0, 0
    batches = torch.utils.data.DataLoader(tokens, batch_size=batch_size, collate_fn=collate)
    for batch in tqdm(batches, desc="Evaluating", leave=False):
        predicted = int((batch["labels"][:, 1:] != IGNORED_LABEL).sum())
        inputs = model_inputs({name: tensor.to(model.device) for name, tensor in batch.items()})
        total += model(**inputs | {"use_cache": False}).loss.item() * predicted
        count += predicted
    return total / count


def figures(loss: float, tokens: Sequences, tokenizer: Any) -> dict[str, float]:
    """The loss in other units. The bytes are those of the predicted tokens in UTF-8, and a special token has none."""
    count = size = 0
    for index in range(len(tokens)):
        labels = tokens[index]["labels"][1:]
        predicted = labels[labels != IGNORED_LABEL].tolist()
        count += len(predicted)
        size += len(tokenizer.decode(predicted, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode())
    bits = loss * count / math.log(2)
    return {"eval_loss": loss, "perplexity": math.exp(min(loss, _MOST_LOSS)), "bits_per_byte": bits / max(size, 1)}
