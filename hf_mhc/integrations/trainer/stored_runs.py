"""Fit a new optimizer to a checkpoint whose optimizer had other groups, so that the stored state loads."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hf_mhc import migrations
from hf_mhc._upstream.torch import stored_rates
from hf_mhc.connections.base import roles_of


def has_trainers_own_groups(checkpoint: Path, optimizer: Optimizer) -> bool:
    """Tell whether a checkpoint was trained at one rate, in the groups that Trainer has just given `optimizer`."""
    # The scheduler's file is read first, because FSDP and DeepSpeed store the optimizer in other formats.
    if not (scheduler_file := checkpoint / "scheduler.pt").is_file():
        return False
    rates = stored_rates(torch.load(scheduler_file, map_location="cpu", weights_only=True))
    if len(rates) < 2 or len(rates) != len(optimizer.param_groups) or len(set(map(float, rates))) > 1:
        return False
    if not (optimizer_file := checkpoint / "optimizer.pt").is_file():
        return True
    # Groups by role could match in number and rate by chance, so their sizes are compared too.
    stored = torch.load(optimizer_file, map_location="cpu", weights_only=True, mmap=True)
    return _sizes(stored["param_groups"]) == _sizes(optimizer.param_groups)


def freeze_as_stored(checkpoint: Path, model: nn.Module, optimizer: Optimizer | None) -> None:
    """Freeze an adapter's connections if the stored run did not train them, and take them out of `optimizer`."""
    from hf_mhc.integrations.peft.wrapping import follow_stored_run

    before = _trainable_connections(model)
    follow_stored_run(model, checkpoint)
    if optimizer is not None and (frozen := before - _trainable_connections(model)):
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in frozen]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]


def restore_muon_groups(model: nn.Module, muon: Optimizer, state: dict[str, Any]) -> None:
    """Divide the base's matrices between Muon and AdamW as `state` does, if an earlier release stored it."""
    if not migrations.has_earlier_muon_groups(state):
        return
    connections = roles_of(model)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter not in connections]
    # Only the first two groups differ: the matrices that Muon steps, and those that AdamW does.
    leading = [group for group in muon.param_groups[:2] if set(group["params"]) <= set(matrices)]
    trained = {parameter for group in leading for parameter in group["params"]}
    for_muon = trained & migrations.legacy_muon_matrices(model)
    parts = [[parameter for parameter in matrices if parameter in part] for part in (for_muon, trained - for_muon)]
    muon.param_groups[: len(leading)] = [{"params": part} for part in parts if part]


def _trainable_connections(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter in roles_of(model) if parameter.requires_grad}


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
