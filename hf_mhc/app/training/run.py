"""A recipe's data, model and Trainer."""

import json
import math
from pathlib import Path
from typing import Any

import datasets
import peft
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from hf_mhc.app import output, pretrained
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import data, model
from hf_mhc.app.training.defaults import with_defaults
from hf_mhc.app.training.evaluation import mean_loss
from hf_mhc.connections import registry
from hf_mhc.integrations.callbacks import DiagnosticsCallback, TemperatureSchedule
from hf_mhc.integrations.trainer import prepare_trainer

_FIXED_ARGUMENTS = {
    # The push comes at the end, and is of the exported model. Trainer would pickle a token into each checkpoint.
    "push_to_hub": False,
    "hub_token": None,
    "logging_nan_inf_filter": False,
}


class DivergedError(ValueError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: by step {step} the loss or its gradient is not finite. Nothing more was saved, and "
            "earlier checkpoints are intact. Lower the learning rates."
        )


class Run:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe = with_defaults(recipe)
        args = TrainingArguments(**recipe.training | _FIXED_ARGUMENTS)
        lora = peft.LoraConfig(**recipe.lora) if recipe.tune == "lora" else None
        if not model.check_source(recipe.model) and recipe.tune == "connections":
            recipe.model.mhc.setdefault("channel_gains", True)

        with args.main_process_first():
            texts = data.load_splits(recipe.data)
            self.tokenizer = pretrained.load_tokenizer(str(recipe.model.tokenizer or recipe.model.name_or_path))
            train_set, self.held_out = (
                data.tokenize(split, self.tokenizer, recipe.data.max_length, recipe.data.pack) for split in texts
            )

        set_seed(args.seed)
        self.model = model.build(recipe, self.tokenizer, lora)
        self.use_cache = self.model.config.use_cache
        if recipe.model.mhc_enabled:
            recipe.model.mhc |= registry.in_effect(self.model.config.mhc_options)
        self.trainer = trainer = Trainer(
            model=self.model,
            args=args,
            train_dataset=train_set,
            eval_dataset=self.held_out,
            data_collator=data.collate,
            processing_class=self.tokenizer,
        )
        self.is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        self.trained_parameters = trainer.get_num_trainable_parameters()
        trainer.add_callback(_StopOnDivergence(trainer.accelerator.mixed_precision))
        if recipe.model.mhc_enabled:
            prepare_trainer(trainer, recipe.connection_lr)
            if recipe.temperature_schedule is not None:
                trainer.add_callback(TemperatureSchedule(**recipe.temperature_schedule.model_dump()))
            if recipe.diagnostics:
                trainer.add_callback(DiagnosticsCallback(trainer))

    def loss(self, tokens: datasets.Dataset) -> float:
        return mean_loss(self.model, tokens, self.trainer.args.per_device_eval_batch_size)

    def fit(self, checkpoint: Path | None) -> dict[str, Any]:
        """Train, and measure the held-out loss before and after."""
        metrics: dict[str, Any] = {"trained_parameters": self.trained_parameters}
        if self.is_sharded:
            self.trainer.add_callback(_LossBefore(self.trainer, self.held_out, metrics))
        else:
            metrics["eval_loss_before"] = self.loss(self.held_out)
        metrics.update(self.train(checkpoint), eval_loss=self.loss(self.held_out))
        if not math.isfinite(metrics["eval_loss"]):
            raise DivergedError(self.trainer.state.global_step)
        return metrics

    def train(self, checkpoint: Path | None = None) -> dict[str, Any]:
        trainer = self.trainer
        try:
            metrics = dict(trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint)).metrics)
        except Exception as error:
            if trainer.control.should_save and not isinstance(error, DivergedError):
                raise output.failed_save(Path(trainer.args.output_dir), error) from error
            raise
        # Shards cannot be merged, so there the result is the adapter.
        if self.recipe.tune == "lora" and not self.is_sharded:
            self.model = self.model.merge_and_unload()
        return metrics

    def export(self, folder: Path, metrics: dict[str, Any]) -> None:
        trainer = self.trainer
        # Every process takes part in gathering the shards.
        weights = trainer.accelerator.get_state_dict(trainer.model_wrapped) if self.is_sharded else None
        if not trainer.is_world_process_zero():
            return
        # Trainer turns the cache off in the config, where it would be saved.
        self.model.config.use_cache = self.use_cache
        with output.staged(folder) as scratch:
            self.model.save_pretrained(scratch, state_dict=weights)
            self.tokenizer.save_pretrained(scratch)
            self.recipe.save(scratch / "recipe.yaml")
            (scratch / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")


class _StopOnDivergence(TrainerCallback):
    """Checks at each log and before each save, so that a broken checkpoint never pushes out a good one."""

    def __init__(self, mixed_precision: str) -> None:
        # In fp16 the gradients overflow now and then, and the step is skipped.
        self.watched = ("loss",) if mixed_precision == "fp16" else ("loss", "grad_norm")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= control.should_save

    on_epoch_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not all(math.isfinite(logs.get(name, 0)) for name in self.watched):
            raise DivergedError(state.global_step)


class _LossBefore(TrainerCallback):
    """A sharded model can run only once Trainer has prepared it."""

    def __init__(self, trainer: Trainer, held_out: datasets.Dataset, metrics: dict[str, Any]) -> None:
        self.trainer, self.held_out, self.metrics = trainer, held_out, metrics

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self.metrics["eval_loss_before"] = mean_loss(self.trainer.model, self.held_out, args.per_device_eval_batch_size)
