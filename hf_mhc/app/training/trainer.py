"""The Trainer of a recipe: streams, packed documents, and a resume that runs what the recipe says."""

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

_CHOSEN = ("initial_lr", "weight_decay", "betas", "eps")


class RecipeTrainer(Trainer):
    first_step = 0
    is_sharded_at_load = False

    def create_accelerator_and_postprocess(self) -> None:
        sizes = self.args.parallelism_config
        if not (sizes and sizes.cp_enabled and getattr(self.model, "is_distributed_loading_by_transformers", False)):
            super().create_accelerator_and_postprocess()
            return
        # Trainer takes each shard of such a model for a process with sequences of its own.
        self.args.parallelism_config = None
        super().create_accelerator_and_postprocess()
        self.args.parallelism_config = sizes
        divide_sequences(self.accelerator, sizes, self.model)

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        # Context parallelism deals out the tokens, with labels that are shifted already.
        if not model.training and "shift_labels" not in inputs:
            loss = evaluation.text_loss(model, inputs)
            return (loss, {}) if return_outputs else loss
        loss, outputs = super().compute_loss(model, model_inputs(inputs), True, **kwargs)
        if not model.training:  # Of a last batch, Trainer would keep only the first process's tokens.
            loss = self.accelerator.reduce(loss, "mean")
        elif kwargs.get("num_items_in_batch") is not None:
            loss = loss - experts.surplus(self, outputs)
        return (loss, outputs) if return_outputs else loss

    def get_train_dataloader(self) -> torch.utils.data.DataLoader[Any]:
        if not isinstance(lanes := self.train_dataset, ShardedStream):
            return super().get_train_dataloader()
        # Nothing may read ahead of the saved state, as accelerate's loader does, or draw the model's random numbers.
        size = self.args.train_batch_size
        return torch.utils.data.DataLoader(lanes, size, collate_fn=self.data_collator, generator=torch.Generator())

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """It is the first step of saving a checkpoint, in every process."""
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

    def go_on_from(self, checkpoint: Path) -> None:
        self.first_step = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME).global_step
        if (checkpoint / CONFIG_NAME).is_file() and not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
            shards.load_whole_weights(self.model, checkpoint)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From a run's last checkpoint, Trainer would take one step more."""
        epochs, *others, steps = super().set_initial_training_values(*args, **kwargs)
        return epochs if self.first_step < steps else 0, *others, steps

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if self.is_sharded_at_load:
            shards.load_whole_optimizer(self.optimizer.optimizer)
        self.pop_callback(_RecipeOverCheckpoint)
        self.add_callback(_RecipeOverCheckpoint(self))
        return scheduler


class _RecipeOverCheckpoint(TrainerCallback):
    """Trainer takes the rates and the intervals from a checkpoint, whatever its arguments say."""

    def __init__(self, trainer: RecipeTrainer) -> None:
        self.trainer, groups = trainer, trainer.optimizer.param_groups
        for group in groups:
            group.setdefault("initial_lr", group["lr"])
        self.chosen = [{key: group[key] for key in _CHOSEN if key in group} for group in groups]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if not state.global_step:
            return
        state.compute_steps(args, state.max_steps)
        scheduler: Any = getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        for index, (group, chosen) in enumerate(zip(self.trainer.optimizer.param_groups, self.chosen, strict=True)):
            old, new = (chosen | group)["initial_lr"], chosen["initial_lr"]
            group.update(chosen)
            if old != new and hasattr(scheduler, "lr_lambdas"):
                scheduler.base_lrs[index] = new
                group["lr"] = new * scheduler.lr_lambdas[index](scheduler.last_epoch)
            elif old != new:
                group["lr"] = group["lr"] * new / old if old else new
