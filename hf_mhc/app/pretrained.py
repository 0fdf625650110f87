"""Load what a command is given, without running any code that a checkpoint brings."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from hf_mhc.classes import MHCForCausalLM
from hf_mhc.config import MHCConfig
from hf_mhc.integrations.adapter_files import describe_base
from hf_mhc.models import loading


def has_mhc(source: str) -> bool:
    """Whether `source` holds connections: as a whole model, or as an adapter."""
    adapter = describe_base(source, {})
    if adapter is not None:
        return bool(adapter["options"])
    stored = PreTrainedConfig.get_config_dict(source)[0]
    if "model_type" not in stored:
        raise loading.not_a_model(source)
    if stored["model_type"] == MHCConfig.model_type:
        MHCConfig.from_dict(stored)  # Refuses a newer format, and options beyond their limits.
    return bool(stored["model_type"] == MHCConfig.model_type)


def load_plain(source: str, **kwargs: Any) -> PreTrainedModel:
    with loading.naming_damage(source):
        return AutoModelForCausalLM.from_pretrained(source, trust_remote_code=False, **kwargs)


def load_any(source: str, **kwargs: Any) -> Any:
    return MHCForCausalLM.from_pretrained(source, **kwargs) if has_mhc(source) else load_plain(source, **kwargs)


def load_tokenizer(source: str) -> Any:
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
