"""Carry out a recipe."""

import json
import math
from pathlib import Path
from typing import Any

import datasets
import peft
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from hf_mhc import compat, options
from hf_mhc.config import MHCConfig
from hf_mhc.connections import is_connection_key
from hf_mhc.integrations import hub
from hf_mhc.integrations.peft import get_peft_model
from hf_mhc.models import MHCForCausalLM, loading
from hf_mhc.training import data, optim, output
from hf_mhc.training.callbacks import DiagnosticsCallback, TemperatureSchedule
from hf_mhc.training.evaluation import mean_loss
from hf_mhc.training.recipe import ModelSection, Recipe
from hf_mhc.training.trainer import prepare_trainer

_LEARNING_RATES = {"connections": optim.RATES_ALONE["phi"], "lora": 1e-3, "full": 1e-4}
_RATE_FROM_SCRATCH = 1e-3
_LORA_DEFAULTS = {"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_TRAINING_DEFAULTS: dict[str, Any] = {
    "report_to": "none",
    "logging_steps": 10,
    "save_strategy": "steps",
    "save_total_limit": 2,
    # Batches of token ids are too small to gain from it, and without a GPU it warns.
    "dataloader_pin_memory": False,
}


def train(recipe: Recipe, overwrite: bool = False) -> dict[str, Any]:
    """Train, and leave the model, `recipe.yaml` and `metrics.json` in the output folder. Returns the metrics."""
    folder = Path(recipe.training["output_dir"])
    output.refuse_occupied(folder, overwrite or bool(recipe.training.get("resume_from_checkpoint")))
    run = Run(recipe)
    metrics = run.fit()
    if not math.isfinite(metrics["eval_loss"]):
        raise ValueError("Training diverged: the held-out loss is not finite, so nothing was saved. Lower the rates.")
    run.export(folder, metrics)
    return metrics


class Run:
    """A recipe's data, model and Trainer."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe = with_defaults(recipe)
        # The push comes at the end, and is of the exported model.
        args = TrainingArguments(**recipe.training | {"push_to_hub": False})
        lora = peft.LoraConfig(**recipe.lora) if recipe.tune == "lora" else None

        with args.main_process_first():
            texts = data.load_splits(recipe.data)
            self.tokenizer = AutoTokenizer.from_pretrained(recipe.model.tokenizer or recipe.model.name_or_path)
            train_set, self.held_out = (
                data.tokenize(split, self.tokenizer, recipe.data.max_length, recipe.data.pack) for split in texts
            )

        set_seed(args.seed)
        if recipe.tune == "connections" and not loading.is_mhc_checkpoint(str(recipe.model.name_or_path)):
            recipe.model.mhc.setdefault("channel_gains", True)
        self.model = _load_model(recipe.model, self.tokenizer)
        self.use_cache = self.model.config.use_cache
        if recipe.model.mhc_enabled:
            recipe.model.mhc |= options.in_effect(self.model.config.mhc_options)
        if recipe.tune == "connections":
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(is_connection_key(name))
        if lora:
            self.model = (get_peft_model if recipe.model.mhc_enabled else peft.get_peft_model)(self.model, lora)
        self.trainer = trainer = Trainer(
            model=self.model,
            args=args,
            train_dataset=train_set,
            eval_dataset=self.held_out,
            data_collator=data.collate,
            processing_class=self.tokenizer,
        )
        self.is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if recipe.model.mhc_enabled:
            prepare_trainer(trainer, recipe.connection_lr)
            if recipe.temperature_schedule is not None:
                trainer.add_callback(TemperatureSchedule(**recipe.temperature_schedule.model_dump()))
            if recipe.diagnostics:
                trainer.add_callback(DiagnosticsCallback(trainer))

    def loss(self, tokens: datasets.Dataset) -> float:
        return mean_loss(self.model, tokens, self.trainer.args.per_device_eval_batch_size)

    def fit(self) -> dict[str, Any]:
        """Train, and measure the held-out loss before and after."""
        metrics: dict[str, Any] = {}
        if self.is_sharded:
            self.trainer.add_callback(_LossBefore(self.trainer, self.held_out, metrics))
        else:
            metrics["eval_loss_before"] = self.loss(self.held_out)
        metrics.update(self.train())
        return metrics | {"eval_loss": self.loss(self.held_out)}

    def train(self) -> dict[str, Any]:
        trainer = self.trainer
        metrics = {"trained_parameters": trainer.get_num_trainable_parameters()}
        metrics |= trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint).metrics
        # Shards cannot be merged, so there the result is the adapter.
        if self.recipe.tune == "lora" and not self.is_sharded:
            self.model = self.model.merge_and_unload()
        return metrics

    def export(self, folder: Path, metrics: dict[str, Any]) -> None:
        trainer, args = self.trainer, self.trainer.args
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
        if self.recipe.training.get("push_to_hub"):
            hub.push_folder(folder, args.hub_model_id or folder.resolve().name, args.hub_private_repo, args.hub_token)


class _LossBefore(TrainerCallback):
    """A sharded model can run only once Trainer has prepared it."""

    def __init__(self, trainer: Trainer, held_out: datasets.Dataset, metrics: dict[str, Any]) -> None:
        self.trainer, self.held_out, self.metrics = trainer, held_out, metrics

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self.metrics["eval_loss_before"] = mean_loss(self.trainer.model, self.held_out, args.per_device_eval_batch_size)


def with_defaults(recipe: Recipe) -> Recipe:
    """The recipe with every rate written out, so that its saved copy repeats the run."""
    recipe = recipe.model_copy(deep=True)
    rate = _RATE_FROM_SCRATCH if recipe.model.config is not None else _LEARNING_RATES[recipe.tune]
    recipe.training = _TRAINING_DEFAULTS | {"learning_rate": rate} | recipe.training
    if recipe.tune == "lora":
        recipe.lora = _LORA_DEFAULTS | recipe.lora
    if recipe.tune == "connections":
        # With nothing else to train, learning_rate is that of phi, and the other rates keep their proportion.
        scale = recipe.training["learning_rate"] / rate
        recipe.connection_lr = {kind: scale * lr for kind, lr in optim.RATES_ALONE.items()} | recipe.connection_lr
    elif recipe.model.mhc_enabled:
        recipe.connection_lr = optim.RATES_BESIDE_OTHER_WEIGHTS | recipe.connection_lr
    return recipe


def _load_model(section: ModelSection, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    if section.config is not None:
        return _new_model(section, section.config, tokenizer)
    if section.mhc_enabled:
        model = MHCForCausalLM.from_pretrained(section.name_or_path, dtype=section.dtype, **section.mhc_options)
        return model.merge_and_unload().requires_grad_() if isinstance(model, peft.PeftModel) else model
    if loading.is_mhc_checkpoint(str(section.name_or_path)):
        raise ValueError(
            f"{section.name_or_path!r} has mHC, but the recipe has it off. Set model.mhc.enabled to true, "
            "or name the plain base model."
        )
    return _checkpointed(AutoModelForCausalLM.from_pretrained(section.name_or_path, dtype=section.dtype), section)


def _new_model(section: ModelSection, fields: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    if "model_type" not in fields:
        raise ValueError("model.config needs a model_type, such as llama.")
    defaults = AutoConfig.for_model(fields["model_type"])
    for name in fields:
        if not hasattr(defaults, name) and name not in ("rope_theta", "use_mixture_of_depths"):
            raise options.unknown("key of model.config", name, defaults.to_dict())
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(**{"vocab_size": len(tokenizer)} | special | fields)
    dtype = None if section.dtype == "auto" else section.dtype
    if section.mhc_enabled:
        return AutoModelForCausalLM.from_config(MHCConfig(config, **section.mhc_options), dtype=dtype)
    return _checkpointed(AutoModelForCausalLM.from_config(config, dtype=dtype), section)


def _checkpointed(plain: PreTrainedModel, section: ModelSection) -> PreTrainedModel:
    """A baseline is checkpointed if its mHC counterpart would be."""
    if section.mhc_options.get("checkpoint"):
        compat.enable_checkpointing(plain)
    return plain
