"""Find the tokens that a language model could predict by copying from its context."""

import torch
from torch import Tensor


def is_copy(input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
    """Return `[B, S - 1]`: for each token after the first, whether it has followed the token before it earlier on.

    Only the same row counts as earlier. With `position_ids` that restart at 0, only the same packed document does.
    """
    begins = torch.zeros_like(input_ids) if position_ids is None else (position_ids == 0).long()
    begins[:, 0] = 1
    documents = begins.flatten().cumsum(0).view_as(input_ids)
    bigrams = torch.stack([documents[:, :-1], input_ids[:, :-1], input_ids[:, 1:]], -1)
    # Sorting keeps the memory linear in the length, where comparing all pairs of positions would square it.
    distinct, labels = bigrams.flatten(0, 1).cpu().unique(dim=0, return_inverse=True)
    places = torch.arange(len(labels))
    first_places = places.new_empty(len(distinct)).scatter_reduce(0, labels, places, "amin", include_self=False)
    return (places > first_places[labels]).view(bigrams.shape[:2]).to(input_ids.device)
