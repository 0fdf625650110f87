"""Which engine spreads a run over its processes, and which of them share their data."""

import os
from typing import Any

from accelerate import ParallelismConfig
from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_mhc.app.recipe import Recipe


def is_sharded_at_load(recipe: Recipe) -> bool:
    """Whether Transformers shards the model as it is built. Otherwise accelerate's FSDP2 does, or nothing does."""
    sizes = recipe.parallelism
    return sizes.processes > sizes.dp_replicate_size and recipe.tune != "lora" and not _has_own_engine(recipe)


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    """Those that stand for `training.parallelism_config`."""
    sizes = recipe.parallelism
    if sizes.tp_size > 1 and _has_own_engine(recipe):
        raise ValueError("With tp_size, the recipe shards the model itself. Launch it without FSDP and DeepSpeed.")
    if sizes.processes == sizes.dp_replicate_size:
        return {"parallelism_config": None}
    # Otherwise each device would hold all of the gradients between two steps.
    given = recipe.training.get("accelerator_config") or {}
    values = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}} | given}
    if is_sharded_at_load(recipe):
        # accelerate then only deals out the batches, and need not tell copies from shards.
        sharing = {"dp_shard_size": sizes.data_size, "cp_size": sizes.cp_size, "tp_size": sizes.tp_size}
        is_shared = sizes.tp_size * sizes.cp_size > 1
        return values | {"parallelism_config": ParallelismConfig(**sharing) if is_shared else None}
    engine = {} if _has_own_engine(recipe) else {"fsdp": True, "fsdp_config": {"version": 2}}
    return values | engine | {"parallelism_config": ParallelismConfig(**sizes.model_dump())}


def refuse_other_launch(recipe: Recipe, args: TrainingArguments) -> None:
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true" and not args.parallelism_config:
        raise ValueError("The launcher has a parallelism_config. Give it as the recipe's training.parallelism_config.")
    if (wanted := recipe.parallelism.processes) not in (1, args.world_size):
        raise ValueError(
            f"The sizes in training.parallelism_config multiply to {wanted} processes, and {args.world_size} were "
            "launched. Change them, or launch as many with torchrun or accelerate launch."
        )


def planned_arguments(recipe: Recipe) -> type[TrainingArguments]:
    """The class of arguments in a single process that stands for those of the recipe."""
    return type("PlannedArguments", (TrainingArguments,), {"world_size": recipe.parallelism.processes})


def sharing_a_batch(args: TrainingArguments) -> int:
    """How many neighbouring processes work on the same sequences."""
    return int(args.parallelism_config.non_data_parallel_size) if args.parallelism_config else 1


def data_rank(args: TrainingArguments) -> int:
    return int(args.process_index) // sharing_a_batch(args)


def data_size(args: TrainingArguments) -> int:
    return int(args.world_size) // sharing_a_batch(args)


def sequences_a_step(args: TrainingArguments) -> int:
    return int(args.train_batch_size * args.gradient_accumulation_steps) * data_size(args)


class CountTokensOnce(TrainerCallback):
    """Trainer adds up the tokens of all processes, though tensor-parallel ones have the same."""

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.before = state.num_input_tokens_seen

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        copies = args.parallelism_config.tp_size if args.parallelism_config else 1
        state.num_input_tokens_seen = self.before + (state.num_input_tokens_seen - self.before) // copies


def _has_own_engine(recipe: Recipe) -> bool:
    is_launched = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    return is_launched or bool(recipe.training.get("fsdp") or recipe.training.get("deepspeed"))
