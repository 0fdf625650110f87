"""PyTorch's Muon for the layers' matrices and its AdamW for the rest, as one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hf_mhc.connections.base import roles_of
from hf_mhc.integrations import optim


def muon(
    model: nn.Module,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    connection_lr: optim.Choice = None,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """An optimizer with Muon for the layers' matrices, and AdamW for the embeddings, the head, norms and connections.

    Muon's steps are scaled to the size of AdamW's, so one rate serves both. Experts that are stacked into one tensor
    get AdamW, because PyTorch's Muon takes only matrices.

    Args:
        model: A plain model, or one with mHC.
        lr: For everything but the connections.
        weight_decay: For the matrices alone.
        connection_lr: As for `param_groups`.
        betas: Of AdamW.
        eps: Of AdamW.
    """
    ends = [module for name, module in model.named_modules() if isinstance(module, nn.Embedding) or _is_head(name)]
    others = {p for module in ends for p in module.parameters()} | roles_of(model).keys()
    groups = optim.param_groups(model, weight_decay, connection_lr, lr)
    matrices = {p: None for group in groups for p in group["params"] if p.ndim == 2 and p not in others}
    groups = [group | {"params": [p for p in group["params"] if p not in matrices]} for group in groups]
    parts: list[torch.optim.Optimizer] = []
    if matrices:
        parts.append(torch.optim.Muon(list(matrices), lr, weight_decay, adjust_lr_fn="match_rms_adamw"))
    if groups := [group for group in groups if group["params"]]:
        parts.append(torch.optim.AdamW(groups, lr, betas, eps))
    return Muon(parts)


class Muon(torch.optim.Optimizer):
    """It holds the groups and the state of its parts, so that schedulers and checkpoints see one optimizer."""

    def __init__(self, parts: list[torch.optim.Optimizer]) -> None:
        self.parts = parts
        super().__init__([group for part in parts for group in part.param_groups], {})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Loading a checkpoint replaces the groups and the state.
        for part in self.parts:
            is_muon = isinstance(part, torch.optim.Muon)
            part.param_groups = [group for group in self.param_groups if ("ns_steps" in group) == is_muon]
            part.state = self.state
            part.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}


def _is_head(name: str) -> bool:
    return name.rpartition(".")[2] in ("lm_head", "embed_out", "score", "classifier")
