"""Estimate a run's FLOPs and memory, without loading any weights."""

import copy
import logging
from collections.abc import Callable, Iterable

import torch
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from hf_mhc._upstream import tracing
from hf_mhc.app.recipe import Recipe
from hf_mhc.core.mhc_kinds import TableEntry
from hf_mhc.integrations.trainer.muon import layer_matrices

# Builds the model as the recipe would train it, on the meta device, with the given fields of its config changed.
Build = Callable[[Recipe, dict[str, int]], PreTrainedModel]

_LOGGER = logging.getLogger(__name__)
_DIVIDED_BY_TP = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size")


def flops_and_memory(
    recipe: Recipe, args: TrainingArguments, build: Build, tokens: int, mean_length: float, longest: int
) -> dict[str, float | None]:
    """Estimate the FLOPs and the memory of a run of so many tokens."""
    model = build(recipe, {})
    flops = _flops_per_token(model, mean_length)
    memory = _memory(recipe, args, build, model, longest)
    total, of_streams = (round(each / 2**20, 1) for each in memory) if memory else (None, None)
    return {
        "flops_a_token": flops,
        "flops_in_the_run": flops * tokens,
        "devices": args.world_size,
        "mib_a_device": total,
        "mib_of_that_for_the_streams": of_streams,
    }


def _flops_per_token(model: PreTrainedModel, length: float) -> int:
    """Count the FLOPs of matrix products and causal attention, forward and backward, without recomputation."""
    config = model.config.get_text_config()
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    embeddings |= {module.table for module in model.modules() if isinstance(module, TableEntry)}
    embeddings -= {getattr(model.get_output_embeddings(), "weight", None)}
    total = 6.0 * config.num_hidden_layers * length * getattr(config, "num_attention_heads", 0) * _head_size(model)
    for weight in set(model.parameters()) - embeddings:
        if weight.ndim > 1:
            # A weight of three dimensions is a stack of experts, of which each token uses only a few.
            used = getattr(config, "num_experts_per_tok", len(weight)) / len(weight) if weight.ndim == 3 else 1
            total += (6 if weight.requires_grad else 4) * weight.numel() * used
    return round(total)


def _memory(
    recipe: Recipe, args: TrainingArguments, build: Build, model: PreTrainedModel, length: int
) -> tuple[int, int] | None:
    """Estimate one device's peak bytes of tensors, and how many fewer the plain model needs. None means unknown."""
    plain = recipe.model_copy(deep=True)
    plain.model.mhc["enabled"] = False
    plain.tune = "full" if recipe.tune == "connections" else recipe.tune
    try:
        activations = _activations(recipe, args, build, model, length)
        plain_activations = _activations(plain, args, build, model, length) if recipe.model.mhc_enabled else activations
    except Exception as error:  # Any layer may branch on its input's values, and the traced tensors have none.
        _LOGGER.warning("This model's memory cannot be estimated: %s", str(error).partition("\n")[0])
        return None
    total = _peak(recipe, args, model, activations)
    plain_model = build(plain, {})
    if recipe.tune == "connections":
        plain_model.requires_grad_(False)
    return total, max(0, total - _peak(plain, args, plain_model, plain_activations))


def _peak(recipe: Recipe, args: TrainingArguments, model: PreTrainedModel, activations: int) -> int:
    """Add the bytes of the weights, gradients, optimizer state and communication buffers to the `activations`."""
    sizes = recipe.parallelism
    shards = sizes.processes // sizes.dp_replicate_size
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = _bytes(trained)
    # AdamW keeps two moments for each trained weight, and Muon keeps one.
    by_muon = layer_matrices(model) if recipe.training.get("optim") == "muon" else set()
    persistent = _bytes(model.parameters()) + 2 * gradients - _bytes(by_muon.intersection(trained))
    buffers = 0
    if shards > sizes.tp_size:  # FSDP gathers what lies outside the layers, and two layers at a time.
        layer = _bytes(layer_matrices(model)) // model.config.get_text_config().num_hidden_layers
        outside = _bytes(set(model.parameters()) - layer_matrices(model))
        buffers = (outside + 2 * layer) // sizes.tp_size // (2 if args.bf16 else 1)
    elif shards == 1 and args.world_size > 1:  # DDP keeps a copy of the gradients.
        buffers = gradients
    in_a_batch = activations
    if args.gradient_accumulation_steps > 1:
        in_a_batch += gradients // shards
    in_the_optimizer = (gradients + 2 * max((_bytes([each]) for each in trained), default=0)) // shards
    return persistent // shards + buffers + max(in_a_batch, in_the_optimizer)


def _activations(recipe: Recipe, args: TrainingArguments, build: Build, whole: PreTrainedModel, length: int) -> int:
    """Trace the peak bytes of one batch, forward and backward. A tensor-parallel device runs a narrower model."""
    sizes = recipe.parallelism
    config = whole.config.get_text_config()
    narrower = {}
    if sizes.tp_size > 1:
        present = [name for name in _DIVIDED_BY_TP if getattr(config, name, None)]
        narrower = {name: getattr(config, name) // sizes.tp_size for name in present} | {"head_dim": _head_size(whole)}
    model = build(recipe, narrower).train()
    with tracing.without_memory():
        # PEFT cannot adapt a model of fake tensors, so they replace those on the meta device only now.
        model = copy.deepcopy(model, {id(each): _on_cpu(each) for each in (*model.parameters(), *model.buffers())})
        if args.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        ids = torch.zeros(args.per_device_train_batch_size, length // sizes.cp_size, dtype=torch.long)
        with tracing.PeakBytes() as traced:
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16 or args.fp16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
    return traced.peak


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _head_size(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    return int(getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1))


def _bytes(parameters: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in parameters)
