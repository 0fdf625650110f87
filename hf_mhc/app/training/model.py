"""Build the model that a recipe describes, with the right weights set to train."""

from collections.abc import Mapping

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_mhc import options
from hf_mhc.app import pretrained
from hf_mhc.app.cluster import experts, layout, shards
from hf_mhc.app.recipe import ModelSection, Recipe
from hf_mhc.connections.base import roles_of
from hf_mhc.core.mhc_model import enable_checkpointing
from hf_mhc.integrations.peft.adapter_files import describe_base
from hf_mhc.integrations.peft.merging import merged
from hf_mhc.integrations.peft.wrapping import get_peft_model
from hf_mhc.modeling import MHCConfig
from hf_mhc.models.loading import resolve_config


def prepare(recipe: Recipe) -> peft.LoraConfig | None:
    """Check what can fail before the data is read, and return the LoRA config, if any.

    It also turns `channel_gains` on by default in `recipe`, where new connections are all that trains.
    """
    lora = peft.LoraConfig(**recipe.lora) if recipe.tune == "lora" else None
    if not _check_source(recipe.model) and recipe.tune == "connections":
        recipe.model.mhc.setdefault("channel_gains", True)
    return lora


def _check_source(section: ModelSection) -> bool:
    """Return whether the model has mHC already. Only its config is read, so that a wrong name fails early."""
    has_mhc = section.name_or_path is not None and pretrained.has_mhc(section.name_or_path)
    if has_mhc and not section.mhc_enabled:
        raise ValueError(
            f"{section.name_or_path!r} has mHC, but the recipe has it off. Set model.mhc.enabled to true, "
            "or name the plain base model."
        )
    return has_mhc


def build(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, lora: peft.LoraConfig | None) -> PreTrainedModel:
    """Load or initialise the model, sharded if the recipe says so, and set it to train."""

    def new() -> PreTrainedModel:
        return _from_config(AutoModelForCausalLM, _config(recipe, tokenizer), recipe.model)

    if not layout.is_sharded_at_load(recipe):
        model = new() if recipe.model.config is not None else _pretrained(recipe.model)
    elif recipe.model.config is not None:
        model = shards.from_scratch(new, shards.distributed_config(recipe))
    else:
        model = _pretrained(recipe.model, distributed_config=shards.distributed_config(recipe))
    return set_to_train(model, recipe, lora)


def set_to_train(model: PreTrainedModel, recipe: Recipe, lora: peft.LoraConfig | None) -> PreTrainedModel:
    """Freeze the weights that the recipe does not train, and add the LoRA adapter, if any."""
    section = recipe.model
    # A baseline uses activation checkpointing if its mHC counterpart would.
    if not section.mhc_enabled and section.mhc_options.get("checkpoint"):
        enable_checkpointing(model)
    if recipe.tune == "connections":
        model.requires_grad_(False)
        for parameter in roles_of(model):
            parameter.requires_grad_(True)
    if lora is None:
        return model
    return (get_peft_model if section.mhc_enabled else peft.get_peft_model)(model, lora)


def skeleton(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, changes: Mapping[str, int] = {}) -> PreTrainedModel:
    """Build the model on the meta device, without any adapter. `changes` override fields of its config."""
    section = recipe.model
    source = str(section.name_or_path)
    mhc_options = section.mhc_options
    if section.config is None and (adapter := describe_base(source, {})) is not None:
        source = adapter["base_model_name_or_path"]
        mhc_options = adapter["options"] | mhc_options
    if section.config is not None:
        config = _config(recipe, tokenizer)
        auto_class = AutoModelForCausalLM
    elif section.mhc_enabled:
        config = resolve_config(pretrained.mhc_class(source), source, mhc_options)[0]
        auto_class = pretrained.auto_class(source)
    else:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        auto_class = pretrained.auto_class(source)
        config = config.base_config if isinstance(config, MHCConfig) else config
    config.get_text_config().update(changes)
    with torch.device("meta"):
        return _from_config(auto_class, config, section)


def _pretrained(section: ModelSection, **sharding: object) -> PreTrainedModel:
    """Load the recipe's pretrained model. An mHC adapter is merged into its base, so that all of it can train."""
    source = str(section.name_or_path)
    if not section.mhc_enabled:
        return pretrained.load_plain(source, dtype=section.dtype, **sharding)
    settings = section.mhc_options | sharding
    model = pretrained.mhc_class(source).from_pretrained(source, dtype=section.dtype, **settings)
    return merged(model).requires_grad_() if isinstance(model, peft.PeftModel) else model


def _config(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    """Return the config of a model from scratch, with the tokenizer's size and special tokens as defaults."""
    section = recipe.model
    fields = section.config or {}
    if "model_type" not in fields:
        raise ValueError("model.config needs a model_type, such as llama.")
    defaults = AutoConfig.for_model(fields["model_type"])
    for name in fields:
        if not hasattr(defaults, name) and name not in ("attn_implementation", "rope_theta", "use_mixture_of_depths"):
            raise options.unknown("key of model.config", name, defaults.to_dict())
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    derived = {"vocab_size": len(tokenizer)} | special | experts.balancing_fields(defaults)
    config = AutoConfig.for_model(**derived | fields)
    return MHCConfig(config, **section.mhc_options) if section.mhc_enabled else config


def _from_config(
    auto_class: type[AutoModelForCausalLM], config: PreTrainedConfig, section: ModelSection
) -> PreTrainedModel:
    dtype = config.dtype if section.dtype == "auto" else section.dtype
    return auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
