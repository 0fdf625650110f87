"""vLLM's private names. Its plugins load in every process, so nothing is imported until it is needed."""

from pathlib import Path
from typing import Any

from hf_mhc._upstream.patches import leaning_on


@leaning_on("vllm")
def served_config(adapter_manager: Any) -> Any:
    return getattr(adapter_manager._adapter_manager.model, "config", None)


@leaning_on("vllm")
def adapter_folder(request: Any) -> Path:
    """An adapter on the Hub is downloaded, as vLLM is about to do."""
    if Path(request.lora_path).is_dir():
        return Path(request.lora_path)
    from vllm.lora.utils import get_adapter_absolute_path

    return Path(get_adapter_absolute_path(request.lora_path))
