"""LoRA beside the connections, through PEFT."""

import dataclasses

import peft
from transformers import PreTrainedModel

from hf_mhc.config import MHCConfig
from hf_mhc.connections import CONNECTION_NAMES


def add_lora(model: PreTrainedModel, config: peft.LoraConfig) -> peft.PeftModel:
    """Wrap `model` so that LoRA, and any connections, train and go into Trainer's checkpoints."""
    if not isinstance(model.config, MHCConfig):
        return peft.get_peft_model(model, config)
    config = dataclasses.replace(config, modules_to_save=[*(config.modules_to_save or []), *CONNECTION_NAMES])
    wrapped = peft.get_peft_model(model, config)
    # Auto classes would load the adapter onto the plain base and drop the connections. They stop at this name.
    config.base_model_name_or_path = "(an mHC adapter: resume it with hf-mhc train to get a model)"
    return wrapped
