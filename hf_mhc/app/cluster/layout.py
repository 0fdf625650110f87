"""Choose the engine that distributes a run, and work out which ranks share a batch."""

import os
from typing import Any

from accelerate import ParallelismConfig
from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_mhc.app.recipe import Recipe


def is_sharded_at_load(recipe: Recipe) -> bool:
    """Return whether Transformers shards the model as it is built. If not, FSDP2 or DeepSpeed may do so later."""
    sizes = recipe.parallelism
    return sizes.processes > sizes.dp_replicate_size and recipe.tune != "lora" and not _has_explicit_engine(recipe)


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    """Translate the recipe's `training.parallelism_config` into keyword arguments of `TrainingArguments`."""
    sizes = recipe.parallelism
    if sizes.tp_size > 1 and _has_explicit_engine(recipe):
        raise ValueError("With tp_size, the recipe shards the model itself. Launch it without FSDP and DeepSpeed.")
    if sizes.processes == sizes.dp_replicate_size:
        return {"parallelism_config": None}
    # Without `sync_each_batch`, each device would hold unsharded gradients while they accumulate.
    given = recipe.training.get("accelerator_config") or {}
    values = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}} | given}
    if is_sharded_at_load(recipe):
        # accelerate then only distributes the batches, so it need not tell replicas from shards.
        sharing = {"dp_shard_size": sizes.data_size, "cp_size": sizes.cp_size, "tp_size": sizes.tp_size}
        is_shared = sizes.tp_size * sizes.cp_size > 1
        return values | {"parallelism_config": ParallelismConfig(**sharing) if is_shared else None}
    engine = {} if _has_explicit_engine(recipe) else {"fsdp": True, "fsdp_config": {"version": 2}}
    return values | engine | {"parallelism_config": ParallelismConfig(**sizes.model_dump())}


def refuse_other_launch(recipe: Recipe, args: TrainingArguments) -> None:
    """Raise if the launcher's parallelism or number of processes contradicts the recipe's."""
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true" and not args.parallelism_config:
        raise ValueError("The launcher has a parallelism_config. Give it as the recipe's training.parallelism_config.")
    if (wanted := recipe.parallelism.processes) not in (1, args.world_size):
        raise ValueError(
            f"The sizes in training.parallelism_config multiply to {wanted} processes, and {args.world_size} were "
            "launched. Change them, or launch as many with torchrun or accelerate launch."
        )


def planned_arguments(recipe: Recipe) -> type[TrainingArguments]:
    """Return a `TrainingArguments` class that reports the recipe's world size, for a preview in a single process."""
    return type("PlannedArguments", (TrainingArguments,), {"world_size": recipe.parallelism.processes})


def ranks_per_batch(args: TrainingArguments) -> int:
    """Return how many neighbouring ranks work on the same sequences, under tensor or context parallelism."""
    return int(args.parallelism_config.non_data_parallel_size) if args.parallelism_config else 1


def data_rank(args: TrainingArguments) -> int:
    """Return this process's data-parallel rank."""
    return int(args.process_index) // ranks_per_batch(args)


def data_size(args: TrainingArguments) -> int:
    """Return the number of data-parallel ranks."""
    return int(args.world_size) // ranks_per_batch(args)


def global_batch_size(args: TrainingArguments) -> int:
    """Return the global batch size: the sequences of one optimizer step, over all ranks."""
    return int(args.train_batch_size * args.gradient_accumulation_steps) * data_size(args)


class CountTokensOnce(TrainerCallback):
    """A callback that corrects Trainer's token count, which counts the same tokens on each tensor-parallel rank."""

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.before = state.num_input_tokens_seen

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        copies = args.parallelism_config.tp_size if args.parallelism_config else 1
        state.num_input_tokens_seen = self.before + (state.num_input_tokens_seen - self.before) // copies


def _has_explicit_engine(recipe: Recipe) -> bool:
    """Return whether the launcher or the recipe configures FSDP or DeepSpeed explicitly."""
    is_launched = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    return is_launched or bool(recipe.training.get("fsdp") or recipe.training.get("deepspeed"))
