"""Load models and tokenizers for the commands, without running any code that a checkpoint brings."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto

from hf_mhc._upstream.transformers import optional_file
from hf_mhc.core.mhc_config import stored_base
from hf_mhc.integrations.peft.adapter_files import describe_base
from hf_mhc.modeling import MHCConfig, MHCForCausalLM, MHCForImageTextToText, MHCPreTrainedModel
from hf_mhc.models import loading

# These files are copied, because loading a processor can need libraries that nothing here uses.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATE_FILES = ("chat_template.json", "chat_template.jinja")


def has_mhc(source: str) -> bool:
    """Return whether `source`, a model or an adapter, holds connections. Raise if it is neither."""
    adapter = describe_base(source, {})
    if adapter is not None:
        return bool(adapter["options"])
    stored = PreTrainedConfig.get_config_dict(source)[0]
    if "model_type" not in stored:
        raise loading.not_a_model(source)
    if stored_base(stored) is not None:
        MHCConfig.from_dict(stored)  # This raises for a newer format, and for options beyond their limits.
    return stored_base(stored) is not None


def model_type(source: str) -> str:
    """Return the `model_type` of a model or a config's JSON file, or that of the base for mHC and for an adapter."""
    if not Path(source).is_file() and (adapter := describe_base(source, {})) is not None:
        return model_type(adapter["base_model_name_or_path"])
    stored = PreTrainedConfig.get_config_dict(source)[0]
    return str((stored_base(stored) or stored).get("model_type"))


def needs_vision(source: str, keep_vision: bool = False) -> bool:
    """Return whether to load `source` as a vision-language model. Unless `keep_vision`, text-only is preferred."""
    if not Path(source).is_file() and (describe_base(source, {}) or {}).get("is_multimodal"):
        return True
    name = model_type(source)
    has_vision = name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return has_vision and (keep_vision or name not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def mhc_class(source: str, keep_vision: bool = False) -> type[MHCPreTrainedModel]:
    return MHCForImageTextToText if needs_vision(source, keep_vision) else MHCForCausalLM


def auto_class(source: str) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    return AutoModelForImageTextToText if needs_vision(source) else AutoModelForCausalLM


def load_plain(source: str, **kwargs: Any) -> PreTrainedModel:
    with loading.naming_damaged_file(source):
        return auto_class(source).from_pretrained(source, trust_remote_code=False, **kwargs)


def load_any(source: str, **kwargs: Any) -> PreTrainedModel:
    return mhc_class(source).from_pretrained(source, **kwargs) if has_mhc(source) else load_plain(source, **kwargs)


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def learned_positions(config: PreTrainedConfig) -> int | None:
    """Return the size of the model's table of position embeddings, or None if it has no limit, as with RoPE."""
    text = config.get_text_config()
    if getattr(text, "rope_parameters", None):
        return None
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


def check_positions(config: PreTrainedConfig, length: int, remedy: str = "Lower max_length") -> None:
    if (limit := learned_positions(config)) and length > limit:
        raise ValueError(f"A sequence has {length:,} tokens, and the model has positions for {limit:,}. {remedy}.")


def save_preprocessors(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save the tokenizer and, for a vision-language model, the processor of the checkpoint that it was loaded from."""
    _copy_processor(model, folder)
    source = model.name_or_path
    template = tokenizer.chat_template
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
    is_from_elsewhere = tokenizer.name_or_path != source
    if has_processor and template and (is_from_elsewhere or template != load_tokenizer(source).chat_template):
        _remove_templates(folder)
    tokenizer.save_pretrained(folder)


def _copy_processor(model: PreTrainedModel, folder: Path) -> None:
    if "vision_config" in model.config.sub_configs and model.name_or_path:
        for name in (*_PROCESSOR_FILES, *_TEMPLATE_FILES):
            if path := optional_file(model.name_or_path, name):
                shutil.copyfile(path, folder / name)


def _remove_templates(folder: Path) -> None:
    """Remove the processor's chat templates, which it would prefer to the one that the tokenizer saves."""
    for name in _TEMPLATE_FILES:
        (folder / name).unlink(missing_ok=True)
    for path in filter(Path.is_file, (folder / name for name in _PROCESSOR_FILES)):
        settings = json.loads(path.read_bytes())
        if settings.pop("chat_template", None):
            path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
