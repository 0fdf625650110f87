"""The vLLM plugin. vLLM's Transformers backend builds the model, once importing this package has registered its config.

Every vLLM process calls `register`, whatever it serves. So the models are imported only by a checkpoint that has mHC.
"""

import json
import sys
from pathlib import Path
from typing import Any

from hf_mhc._upstream import patches
from hf_mhc._upstream import vllm as upstream
from hf_mhc.integrations.patching import names_connections

_MERGE = "Merge it with merge_and_unload(), save that model, and serve it."


def register() -> None:
    """The entry point in `vllm.general_plugins`. Importing the package has done all that is needed."""


def require_fit() -> None:
    """As an mHC model is built. It shows that vLLM serves one, even if none of our patches fits any more."""
    if "vllm.model_executor.models.transformers" in sys.modules:
        patches.require("vLLM")


def on_built(call: patches.PatchedCall) -> None:
    from hf_mhc.integrations.distributed import stages
    from hf_mhc.models.stacks import decoder_of

    decoder = decoder_of(call.instance)
    # In a pipeline, vLLM has removed the layers of other stages, and expects one stream from the stage before.
    if upstream.is_pipelined(call.instance):
        stages.make_stage(decoder)
        upstream.receive_streams(call.instance, stages.arriving_streams(decoder))
    # Only our own `forward` brings the token ids to the first layer.
    if decoder.mhc_stacks[0].needs_token_ids:
        upstream.compile_present_forward(decoder)


def on_choose_draft_inputs(call: patches.PatchedCall) -> Any:
    """Give a draft model, such as EAGLE-3's, the hidden states that Transformers reports, and not the streams."""
    from hf_mhc.models.stacks import decoder_of

    upstream.collapse_recorded_streams(call.instance, decoder_of(call.instance).mhc_stacks[0].kind.exit)
    return call.proceed()


def on_compile_class(call: patches.PatchedCall) -> Any:
    """vLLM sets compilation up in a class's constructor, and our classes are put in front after that has run."""
    from hf_mhc.core.mhc_mixins import original_class

    call.arguments["cls"] = original_class(call.arguments["cls"])
    return call.proceed()


def on_load_adapter(call: patches.PatchedCall) -> Any:
    """vLLM would apply an adapter's LoRA matrices, and pass over all else."""
    _check_adapter(upstream.adapter_folder(call.arguments["lora_request"]), upstream.served_config(call.instance))
    return call.proceed()


def _check_adapter(folder: Path, served: Any) -> None:
    from hf_mhc.connections import registry
    from hf_mhc.core.mhc_config import BaseConfig
    from hf_mhc.integrations.peft import adapter_files

    sidecar, adapter = adapter_files.read_sidecar(folder, {}), json.loads((folder / "adapter_config.json").read_bytes())
    if names_connections(adapter.get("modules_to_save")) or sidecar.get("has_changed_connections"):
        raise ValueError(f"The adapter {str(folder)!r} holds mHC connections, which vLLM cannot swap. {_MERGE}")
    if not isinstance(served, BaseConfig):
        raise ValueError(f"The adapter {str(folder)!r} was trained on an mHC model, and this one is plain. {_MERGE}")
    try:
        registry.refuse_contradiction(folder, sidecar["options"], served.mhc_options)
    except ValueError as error:
        raise ValueError(f"The adapter {str(folder)!r} was trained with other mHC options. {_MERGE}") from error
