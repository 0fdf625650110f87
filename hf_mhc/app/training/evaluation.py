"""Held-out loss."""

import math

import torch
from torch.nn.functional import cross_entropy, pad
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_mhc.app.data.encoding import IGNORED_LABEL
from hf_mhc.app.data.sequences import Row, Sequences, collate, model_inputs
from hf_mhc.diagnostics.copies import is_copy

_MOST_LOSS = 700  # The perplexity is capped here, where the exponential is still a finite float.


def text_loss(model: PreTrainedModel, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the mean cross-entropy. A model's own loss may hold more, such as a router's balancing loss."""
    return _token_losses(model, batch).mean()


def _token_losses(model: PreTrainedModel, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the cross-entropy of each scored token, in one dimension."""
    logits = model(**model_inputs(batch) | {"labels": None, "use_cache": False}).logits
    targets = pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL).flatten().to(logits.device)
    logits = logits[:, -batch["labels"].shape[1] :].flatten(0, 1).float()
    return cross_entropy(logits, targets, ignore_index=IGNORED_LABEL, reduction="none")[targets != IGNORED_LABEL]


@torch.no_grad()
def mean_losses(model: PreTrainedModel, tokens: torch.utils.data.Dataset[Row], batch_size: int = 1) -> dict[str, float]:
    """Return the loss per scored token in nats: on all, on copies and on the others. `batch_size` has no effect on it.

    A part that has no token is left out.
    """
    model.eval()
    losses, copies = [], []
    for batch in tqdm(torch.utils.data.DataLoader(tokens, batch_size, collate_fn=collate), "Evaluating", leave=False):
        losses.append(_token_losses(model, {name: each.to(model.device) for name, each in batch.items()}).cpu())
        is_scored = batch["labels"][:, 1:] != IGNORED_LABEL
        copies.append(is_copy(batch["input_ids"], batch.get("position_ids"))[is_scored])
    loss, copied = torch.cat(losses).double(), torch.cat(copies)
    parts = {"eval_loss": loss, "copy_loss": loss[copied], "other_loss": loss[~copied]}
    means = {name: part.mean().item() for name, part in parts.items() if len(part)}
    return means | {"copy_share": copied.double().mean().item()}


def mean_loss(model: PreTrainedModel, tokens: torch.utils.data.Dataset[Row], batch_size: int = 1) -> float:
    """Return the loss per scored token, in nats."""
    return mean_losses(model, tokens, batch_size)["eval_loss"]


def figures(loss: float, tokens: Sequences, tokenizer: PreTrainedTokenizerBase) -> dict[str, float]:
    """Return the loss with its perplexity and bits per byte, counting the UTF-8 bytes of scored, non-special tokens."""
    count = size = 0
    for index in range(len(tokens)):
        labels = tokens[index]["labels"][1:]
        predicted = labels[labels != IGNORED_LABEL].tolist()
        count += len(predicted)
        size += len(tokenizer.decode(predicted, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode())
    bits = loss * count / math.log(2)
    return {"eval_loss": loss, "perplexity": math.exp(min(loss, _MOST_LOSS)), "bits_per_byte": bits / max(size, 1)}
