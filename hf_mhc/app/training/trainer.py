"""The Trainer that runs a recipe."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from hf_mhc._upstream.context_parallel import divide_sequences
from hf_mhc.app.cluster import experts, shards
from hf_mhc.app.cluster.sharded_stream import ShardedStream
from hf_mhc.app.data.sequences import model_inputs
from hf_mhc.app.training import evaluation

_HYPERPARAMETERS = ("initial_lr", "weight_decay", "betas", "eps")


class RecipeTrainer(Trainer):
    """A Trainer with streaming, isolated documents, models sharded at load, and resumes that obey the recipe."""

    first_step = 0
    is_sharded_at_load = False

    def create_accelerator_and_postprocess(self) -> None:
        sizes = self.args.parallelism_config
        if not (sizes and sizes.cp_enabled and getattr(self.model, "is_distributed_loading_by_transformers", False)):
            super().create_accelerator_and_postprocess()
            return
        # Trainer would take each shard of such a model for a data-parallel rank, so context parallelism is set up here.
        self.args.parallelism_config = None
        super().create_accelerator_and_postprocess()
        self.args.parallelism_config = sizes
        divide_sequences(self.accelerator, sizes, self.model)

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        """Return the loss, with a router's balancing loss averaged in training and left out of evaluation."""
        # Under context parallelism, each rank has only a part of the tokens, whose `shift_labels` Trainer's loss uses.
        if not model.training and "shift_labels" not in inputs:
            loss = evaluation.text_loss(model, inputs)
            return (loss, {}) if return_outputs else loss
        loss, outputs = super().compute_loss(model, model_inputs(inputs), True, **kwargs)
        if not model.training:  # Without this mean, Trainer would keep only the first rank's loss for a last batch.
            loss = self.accelerator.reduce(loss, "mean")
        elif kwargs.get("num_items_in_batch") is not None:
            loss = loss - experts.excess_balancing_loss(self, outputs)
        return (loss, outputs) if return_outputs else loss

    def get_train_dataloader(self) -> torch.utils.data.DataLoader[Any]:
        if not isinstance(dataset := self.train_dataset, ShardedStream):
            return super().get_train_dataloader()
        # accelerate's loader would read ahead of the saved state. The generator leaves the global random state alone.
        size = self.args.train_batch_size
        return torch.utils.data.DataLoader(dataset, size, collate_fn=self.data_collator, generator=torch.Generator())

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model, with the checkpoint's record and the data's state. Every process's save begins here."""
        folder = Path(output_dir or self.args.output_dir)
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "before_save") and self.args.should_save:
                callback.before_save(folder)
        self.accelerator.wait_for_everyone()
        if isinstance(self.train_dataset, ShardedStream):
            self.train_dataset.save(folder)
        super().save_model(output_dir, *args, **kwargs)
        if self.is_sharded_at_load and not self.args.save_only_model:
            shards.save_whole_optimizer(self.optimizer.optimizer, self.args)

    def resume(self, checkpoint: Path) -> None:
        """Prepare for `train` to resume from `checkpoint`."""
        self.first_step = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME).global_step
        if (checkpoint / CONFIG_NAME).is_file() and not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
            shards.load_whole_weights(self.model, checkpoint)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Plan no epochs when resuming from a run's final step, where Trainer would otherwise take one step more."""
        epochs, *others, steps = super().set_initial_training_values(*args, **kwargs)
        return epochs if self.first_step < steps else 0, *others, steps

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Create the scheduler, and hook the loading of the optimizer's state, which Trainer does next."""
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if self.is_sharded_at_load:
            shards.load_whole_optimizer(self.optimizer.optimizer)
        self.pop_callback(_RecipeOverCheckpoint)
        self.add_callback(_RecipeOverCheckpoint(self))
        return scheduler


class _RecipeOverCheckpoint(TrainerCallback):
    """A callback that restores the recipe's rates and intervals, which Trainer overwrites with the checkpoint's."""

    def __init__(self, trainer: RecipeTrainer) -> None:
        self.trainer = trainer
        groups = trainer.optimizer.param_groups
        for group in groups:
            group.setdefault("initial_lr", group["lr"])
        self.from_recipe = [{key: group[key] for key in _HYPERPARAMETERS if key in group} for group in groups]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if not state.global_step:
            return
        state.compute_steps(args, state.max_steps)
        scheduler: Any = getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        for index, (group, from_recipe) in enumerate(
            zip(self.trainer.optimizer.param_groups, self.from_recipe, strict=True)
        ):
            old, new = (from_recipe | group)["initial_lr"], from_recipe["initial_lr"]
            group.update(from_recipe)
            if old != new and hasattr(scheduler, "lr_lambdas"):
                scheduler.base_lrs[index] = new
                group["lr"] = new * scheduler.lr_lambdas[index](scheduler.last_epoch)
            elif old != new:
                group["lr"] = group["lr"] * new / old if old else new
