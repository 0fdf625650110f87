"""Held-out loss."""

import datasets
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_mhc.app.training.data import IGNORED_LABEL, collate


@torch.no_grad()
def mean_loss(model: PreTrainedModel, tokens: datasets.Dataset, batch_size: int = 1) -> float:
    """Cross-entropy per predicted token, in nats. It does not depend on `batch_size`."""
    model.eval()
    total, count = 0.0, 0
    batches = torch.utils.data.DataLoader(tokens, batch_size=batch_size, collate_fn=collate)
    for batch in tqdm(batches, desc="Evaluating", leave=False):
        predicted = int((batch["labels"][:, 1:] != IGNORED_LABEL).sum())
        loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}, use_cache=False).loss
        total += loss.item() * predicted
        count += predicted
    return total / count
