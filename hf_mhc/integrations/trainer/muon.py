"""Muon for the layers' matrices and AdamW for the rest, as one optimizer.

PyTorch's Muon takes one matrix at a time, always in bf16, and no stack of experts. This takes the same steps.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc.connections.base import roles_of
from hf_mhc.core.mhc_connection import SUFFIX
from hf_mhc.core.mhc_stack import CONTAINERS
from hf_mhc.integrations.trainer import optim, stored_runs

_MUON = {"momentum": 0.95, "ns_steps": 5, "ns_coefficients": (3.4445, -4.775, 2.0315), "eps": 1e-7}
# A batch of matrices that are orthogonalised together has at most this many elements, to bound temporary memory.
_BATCH_ELEMENTS = 2**24
_NOT_LINEAR_LAYERS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d)


def muon(
    model: nn.Module,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    connection_lr: optim.Choice = None,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """Build an optimizer with Muon for the layers' matrices, and AdamW for embeddings, heads, norms and connections.

    Muon's steps are scaled to the size of AdamW's, so one rate serves both. Of stacked experts, each is a matrix.
    A group that is added later gets AdamW.

    Args:
        model: A plain model, or one with mHC.
        lr: The learning rate of the base's weights. The connections' default rates follow it, as in `param_groups`.
        weight_decay: The weight decay of the matrices. Other weights get none.
        connection_lr: The connections' learning rates, as for `param_groups`.
        betas: AdamW's betas.
        eps: AdamW's epsilon.
    """
    optimizer = Muon(model, connection_lr, lr=lr, weight_decay=weight_decay, betas=betas, eps=eps)
    optimizer.register_load_state_dict_pre_hook(functools.partial(stored_runs.restore_muon_groups, model))
    return optimizer


class Muon(torch.optim.Optimizer):
    """An optimizer that steps the groups that have `ns_steps` with Muon, and the others with AdamW."""

    def __init__(self, model: nn.Module, connection_lr: optim.Choice, **adamw: Any) -> None:
        groups = optim.param_groups(model, adamw["weight_decay"], connection_lr, adamw["lr"])
        self.adamw = torch.optim.AdamW([{"params": []}], **adamw)
        super().__init__(_split(groups, layer_matrices(model) - roles_of(model).keys()), self.adamw.defaults)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if "ns_steps" in group:
                self._step_matrices(group)
        # Loading a checkpoint replaces the groups and the state, so AdamW is given the current ones for each step.
        self.adamw.param_groups = [group for group in self.param_groups if "ns_steps" not in group]
        self.adamw.state = self.state
        self.adamw.step()
        return loss

    @torch.no_grad()
    def _step_matrices(self, group: dict[str, Any]) -> None:
        stackable = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                stackable[_layout_of(parameter)].append(parameter)
        for parameters in stackable.values():
            shape = parameters[0].shape
            mesh = getattr(parameters[0], "device_mesh", None)
            orthogonalise = _orthogonalised if mesh is None else _orthogonalised_by_owners
            # This factor gives the step the root mean square of a typical AdamW step.
            rate = group["lr"] * (0.2 * math.sqrt(max(shape[-2:])))
            batch_size = max(1, _BATCH_ELEMENTS // shape.numel()) * (1 if mesh is None else mesh.size())
            for start in range(0, len(parameters), batch_size):
                batch = parameters[start : start + batch_size]
                updates = [self._nesterov(parameter, group["momentum"]) for parameter in batch]
                for parameter, update in zip(batch, orthogonalise(updates, group), strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)

    def _nesterov(self, parameter: Any, momentum: float) -> Tensor:
        """Update the parameter's momentum buffer, and return its gradient with Nesterov momentum."""
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter.grad)
        return parameter.grad.lerp(state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum), momentum)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"adamw": self.adamw}


def layer_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights that multiply a vector inside the backbone's layers. Tables and heads lie outside those."""
    outermost: Any = next((module for module in model.modules() if hasattr(type(module), "base_model_prefix")), None)
    backbone = model if outermost is None else outermost.base_model
    layers: list[nn.Module] = [module for module in backbone.modules() if isinstance(module, nn.ModuleList)]
    layers += [each for each in model.modules() if any(name.endswith(SUFFIX) for name, _ in each.named_children())]
    if outermost is None:
        layers += [block for module in model.modules() for block in _repeated_blocks(module)]
    parts = {part for layer in layers for part in layer.modules() if not isinstance(part, _NOT_LINEAR_LAYERS)}
    return {
        parameter
        for part in parts
        for name, parameter in part.named_parameters(recurse=False)
        if _is_matrix(parameter, name, type(part).__name__)
    }


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the blocks of a container. An `nn.Sequential` may hold a stem and a head too, but only one of each."""
    if not isinstance(module, CONTAINERS):
        return []
    blocks = [each for each in module.children() if not isinstance(each, CONTAINERS) and list(each.children())]
    # Blocks are counted by name, because one that gets connections has a new class with the same name.
    counts = Counter(type(block).__name__ for block in blocks)
    return [block for block in blocks if counts[type(block).__name__] > 1]


def _is_matrix(parameter: Tensor, name: str, owner: str) -> bool:
    # Some 2-D weights act elementwise: a bias for each expert, a norm for each head, and Mamba's A_log.
    is_elementwise = "bias" in name or "Norm" in owner or name in ("A_log", "scale_shift_table")
    return parameter.ndim in (2, 3) and min(parameter.shape[-2:]) > 1 and not is_elementwise


def _split(groups: list[dict[str, Any]], matrices: set[nn.Parameter]) -> list[dict[str, Any]]:
    """Return a Muon group with `matrices`, followed by `groups` without them."""
    everything = [p for group in groups for p in group["params"]]
    return _with_only([_MUON | {"params": everything}], matrices) + _with_only(groups, set(everything) - matrices)


def _with_only(groups: list[dict[str, Any]], parameters: Collection[Tensor]) -> list[dict[str, Any]]:
    """Return copies of the groups that hold only these parameters, and leave out any that become empty."""
    kept = (group | {"params": [p for p in group["params"] if p in parameters]} for group in groups)
    return [group for group in kept if group["params"]]


def _layout_of(parameter: Tensor) -> tuple[Any, ...]:
    """Return what parameters must have in common for their updates to be stacked."""
    sharding = getattr(parameter, "device_mesh", None), getattr(parameter, "placements", None)
    return parameter.shape, parameter.dtype, parameter.device, sharding


def _orthogonalised_by_owners(updates: list[Any], group: dict[str, Any]) -> list[Tensor]:
    """Orthogonalise sharded matrices: each process gathers a few, works on them, and sends their shards back."""
    from torch.distributed.tensor import Shard

    mesh = updates[0].device_mesh
    # Every process must get as many matrices as the others.
    padding = [torch.zeros_like(updates[0])] * (-len(updates) % mesh.size())
    # FSDP's CPU offloading keeps the shards on the CPU, but the collectives run on the mesh's device.
    mesh_device = torch.device(mesh.device_type)
    shards: Any = torch.stack(updates + padding).to(mesh_device, _product_dtype(mesh_device))
    by_matrix = shards.redistribute(mesh, [Shard(0)] * mesh.ndim)
    local_matrices = by_matrix.to_local()
    local_matrices.copy_(torch.stack(_orthogonalised(list(local_matrices), group)))
    results = by_matrix.redistribute(mesh, shards.placements).to(updates[0].device)
    return list(results)[: len(updates)]


def _orthogonalised(updates: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
    """Take every singular value of each matrix close to 1, by Newton and Schulz's iteration."""
    linear, cubic, quintic = group["ns_coefficients"]
    stack = torch.stack(updates).to(_product_dtype(updates[0].device))
    is_tall = stack.shape[-2] > stack.shape[-1]
    wide = stack.flatten(0, -3).mT if is_tall else stack.flatten(0, -3)
    wide = wide / torch.linalg.vector_norm(wide, dim=(-2, -1), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return list((wide.mT if is_tall else wide).reshape(stack.shape))


def _product_dtype(device: torch.device) -> torch.dtype:
    """Return bf16, or fp32 on a CPU that would emulate bf16 several times more slowly."""
    is_emulated = device.type == "cpu" and not any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.float32 if is_emulated else torch.bfloat16
