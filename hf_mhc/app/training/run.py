"""Assemble a recipe's data, model and Trainer, and train, evaluate and save the model."""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from hf_mhc.app import output, pretrained
from hf_mhc.app.cluster import experts, layout
from hf_mhc.app.cluster.sharded_stream import ShardedStream
from hf_mhc.app.data import sequences
from hf_mhc.app.data.sequences import Sequences
from hf_mhc.app.data.streaming import StreamingDataset
from hf_mhc.app.recipe import DataSource, Recipe
from hf_mhc.app.training import evaluation, model
from hf_mhc.app.training.data import RecipeData
from hf_mhc.app.training.defaults import with_defaults
from hf_mhc.app.training.evaluation import mean_loss
from hf_mhc.app.training.trainer import RecipeTrainer
from hf_mhc.connections import registry
from hf_mhc.integrations.peft.merging import merged
from hf_mhc.integrations.trainer.callbacks import DiagnosticsCallback, TemperatureSchedule
from hf_mhc.integrations.trainer.hooks import prepare_trainer
from hf_mhc.integrations.trainer.muon import muon

_FIXED_ARGUMENTS = {
    # A recipe pushes the finished model itself. Given a token, Trainer would also pickle it into each checkpoint.
    "push_to_hub": False,
    "hub_token": None,
    # The filter would hide a diverged loss from the logs, where `_StopOnDivergence` looks for it.
    "logging_nan_inf_filter": False,
    # Trainer would prune every folder that is named like a checkpoint.
    "save_total_limit": None,
}


def arguments(recipe: Recipe, kind: type[TrainingArguments] = TrainingArguments) -> TrainingArguments:
    """Return the recipe's `TrainingArguments`, leaving out the keys and values that only a recipe understands."""
    # Batches of token ids are too small to benefit from pinned memory, which also warns where there is no GPU.
    values = {"include_num_input_tokens_seen": "non_padding", "dataloader_pin_memory": False}
    values |= with_defaults(recipe).training | _FIXED_ARGUMENTS
    values |= layout.trainer_arguments(recipe)
    values.pop("max_tokens", None)
    if values.get("optim") == "muon":
        del values["optim"]
    if recipe.data.streaming:  # The dataset restores its own position, so Trainer must skip no batches.
        values["ignore_data_skip"] = True
    return kind(**values)


class DivergedError(ValueError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: by step {step} the loss or its gradient is not finite. Nothing more was saved, and "
            "earlier checkpoints are intact. Lower the learning rates."
        )


class Run:
    """A recipe that is ready to train. `resume_from` and `reserved` are as in `RecipeData`."""

    def __init__(
        self,
        recipe: Recipe,
        args: TrainingArguments,
        resume_from: Path | None = None,
        reserved: Sequence[DataSource] = (),
    ) -> None:
        layout.refuse_other_launch(recipe, args)
        self.given_rates = recipe.connection_lr
        self.recipe = recipe = with_defaults(recipe)
        lora = model.prepare(recipe)
        with args.main_process_first():
            self.data = data = RecipeData(recipe, args, resume_from, reserved)
        self.tokenizer, self.held_out = data.tokenizer, data.held_out
        if budget := recipe.training.get("max_tokens"):
            args.max_steps = data.steps(args, budget)

        set_seed(args.seed)
        self.model = model.build(recipe, self.tokenizer, lora)
        pretrained.check_positions(self.model.config, data.longest)
        if self.tokenizer.chat_template is not None:  # Generation must stop where the template ends a reply.
            stops = np.ravel(self.model.generation_config.eos_token_id).tolist()
            if missing := [each for each in data.encoder.stop_ids if each not in stops]:
                self.model.generation_config.eos_token_id = [each for each in stops if each is not None] + missing
        self.use_cache = getattr(self.model.config, "use_cache", True)
        if recipe.model.mhc_enabled:
            recipe.model.mhc |= registry.in_effect(self.model.config.mhc_options)
        train: Sequences | StreamingDataset | ShardedStream = data.train
        if isinstance(train, StreamingDataset):
            train = ShardedStream(data.open_shard, args, resume_from)
            data.train = next(iter(train.shards.values()))
        # Context parallelism needs every batch to have the full length, which it divides evenly.
        length = recipe.data.max_length if recipe.parallelism.cp_size > 1 else 0
        collate = functools.partial(sequences.collate, length=length)
        # For a model that is sharded at load, Trainer's constructor insists on `save_only_model`. The user's value is
        # put back afterwards, because `RecipeTrainer` can save the optimizer.
        save_only_model = args.save_only_model
        args.save_only_model = is_sharded_at_load = layout.is_sharded_at_load(recipe)
        self.trainer = trainer = RecipeTrainer(self.model, args, collate, train, self.held_out, self.tokenizer)
        args.save_only_model = save_only_model
        trainer.is_sharded_at_load = is_sharded_at_load
        self.is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded_at_load
        rates = recipe.connection_lr
        if recipe.training.get("optim") == "muon":
            if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2):
                raise ValueError("DeepSpeed and FSDP1 flatten the matrices that Muon needs. Use FSDP2, or AdamW.")
            betas = args.adam_beta1, args.adam_beta2
            trainer.optimizer = muon(self.model, args.learning_rate, args.weight_decay, rates, betas, args.adam_epsilon)
            rates = {}  # The optimizer has them already.
        self.trained_parameters = trainer.get_num_trainable_parameters()
        if recipe.data.isolate_documents and not trainer.is_deepspeed_enabled:
            sequences.refuse_leaks(self.model)
        trainer.add_callback(layout.CountTokensOnce())
        trainer.add_callback(_StopOnDivergence(trainer.accelerator.mixed_precision))
        if recipe.model.mhc_enabled:
            prepare_trainer(trainer, rates)
            if recipe.temperature_schedule is not None:
                trainer.add_callback(TemperatureSchedule(**recipe.temperature_schedule.model_dump()))
            if recipe.diagnostics:
                trainer.add_callback(DiagnosticsCallback(trainer))

    def loss(self, tokens: Sequences) -> float:
        return mean_loss(self.model, tokens, self.trainer.args.per_device_eval_batch_size)

    def fit(self, checkpoint: Path | None) -> dict[str, Any]:
        """Train, and measure the held-out loss before and after."""
        metrics: dict[str, Any] = {"trained_parameters": self.trained_parameters}
        if self.is_sharded:
            self.trainer.add_callback(_LossBefore(self.trainer, self.held_out, metrics))
        else:
            metrics["eval_loss_before"] = self.loss(self.held_out)
        metrics |= self.train(checkpoint) | evaluation.figures(self.loss(self.held_out), self.held_out, self.tokenizer)
        if not math.isfinite(metrics["eval_loss"]):
            raise DivergedError(self.trainer.state.global_step)
        return metrics | self.held_out_facts()

    def held_out_facts(self) -> dict[str, int]:
        """Return the metrics that qualify the held-out loss, such as dropped rows. Every process calls this."""
        train = self.trainer.train_dataset
        dropped = train.dropped_rows() if isinstance(train, ShardedStream) else train.counts["dropped"]
        facts = {"dropped_rows": dropped, "eval_loss_is_on_training_data": self.data.evaluates_on_training_data}
        return {name: value for name, value in facts.items() if value}

    def resume(self, checkpoint: Path, has_other_data: bool = False) -> None:
        """Prepare Trainer to resume from `checkpoint`, and restore the position of a streaming dataset."""
        self.trainer.resume(checkpoint)
        if isinstance(dataset := self.trainer.train_dataset, ShardedStream) and not self.data.restarts_streaming:
            dataset.restore(checkpoint, has_other_data)

    def train(self, checkpoint: Path | None = None) -> dict[str, Any]:
        """Train, merge a LoRA adapter into the model if that is possible, and return Trainer's metrics."""
        trainer = self.trainer
        if checkpoint and not trainer.first_step:
            self.resume(checkpoint)
        try:
            metrics = dict(trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint)).metrics)
        except Exception as error:
            if trainer.control.should_save and not isinstance(error, DivergedError):
                raise output.failed_save(Path(trainer.args.output_dir), error) from error
            raise
        if isinstance(self.data.train, StreamingDataset):
            sequences.warn_of_omissions(self.data.train.counts)
        # An adapter cannot be merged into a sharded model, so there the adapter itself is the result.
        if self.recipe.tune == "lora" and not self.is_sharded:
            self.model = merged(self.model)
        return metrics

    def export(self, folder: Path, metrics: dict[str, Any]) -> None:
        """Save the model, its tokenizer, the recipe and the metrics into `folder`. Every process calls this."""
        trainer = self.trainer
        # Every process takes part in gathering the shards.
        is_wrapped = self.is_sharded and not trainer.is_sharded_at_load
        weights = trainer.accelerator.get_state_dict(trainer.model_wrapped) if is_wrapped else None
        if not trainer.is_world_process_zero():
            if trainer.is_sharded_at_load:
                self.model.save_pretrained(folder, is_main_process=False)
            return
        # Trainer turns the cache off in the config, where it would be saved.
        self.model.config.use_cache = self.use_cache
        experts.stop_balancing(self.model.config, self.recipe)
        # Only the rates that the user gave are saved, so that the others still follow a changed learning_rate.
        self.recipe.connection_lr = self.given_rates
        with output.staged(folder, replaces_result=True) as scratch:
            self.model.save_pretrained(scratch, state_dict=weights)
            pretrained.save_preprocessors(self.model, self.tokenizer, scratch)
            self.recipe.save(scratch / "recipe.yaml")
            (scratch / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")


class _StopOnDivergence(TrainerCallback):
    """A callback that checks for divergence at each log and before each save, so that good checkpoints are kept."""

    def __init__(self, mixed_precision: str) -> None:
        # In fp16 the gradients overflow now and then, and the step is skipped.
        self.watched = ("loss",) if mixed_precision == "fp16" else ("loss", "grad_norm")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_log |= control.should_save

    on_epoch_end = on_step_end

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, float], **__: object
    ) -> None:
        if not all(math.isfinite(logs.get(name, 0)) for name in self.watched):
            raise DivergedError(state.global_step)


class _LossBefore(TrainerCallback):
    """A callback that evaluates before the first step. A sharded model can run only once Trainer has prepared it."""

    def __init__(self, trainer: Trainer, held_out: Sequences, metrics: dict[str, Any]) -> None:
        self.trainer, self.held_out, self.metrics = trainer, held_out, metrics

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self.metrics["eval_loss_before"] = mean_loss(self.trainer.model, self.held_out, args.per_device_eval_batch_size)
