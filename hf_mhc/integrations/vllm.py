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
    """Do nothing. vLLM calls this entry point of `vllm.general_plugins`, and importing the package is all it needs."""


def require_fit() -> None:
    """Raise if vLLM is building an mHC model, and our monkeypatches do not fit this version of vLLM.

    The model calls this itself, because it may be that none of the monkeypatches could be installed.
    """
    if "vllm.model_executor.models.transformers" in sys.modules:
        patches.require("vLLM")


def on_built(call: patches.PatchedCall) -> None:
    """Adapt the model that vLLM has built to pipeline parallelism, and to connections that need token ids."""
    from hf_mhc.integrations.distributed import stages
    from hf_mhc.models.stacks import decoder_of

    decoder = decoder_of(call.instance)
    # In a pipeline, vLLM has removed the layers of other stages, and expects one stream from the previous stage.
    if upstream.is_pipelined(call.instance):
        stages.make_stage(decoder)
        upstream.receive_streams(call.instance, stages.arriving_streams(decoder))
    # Our mixin's `forward` passes the token ids to the first layer, and the family's does not.
    if decoder.mhc_stacks[0].needs_token_ids:
        upstream.compile_current_forward(decoder)


def on_choose_draft_inputs(call: patches.PatchedCall) -> Any:
    """Give a draft model, such as EAGLE-3's, the hidden states that Transformers reports, and not the streams."""
    from hf_mhc.models.stacks import decoder_of

    upstream.collapse_recorded_streams(call.instance, decoder_of(call.instance).mhc_stacks[0].kind.exit)
    return call.proceed()


def on_compile_class(call: patches.PatchedCall) -> Any:
    """Make vLLM set up compilation on the family's class, whose constructor runs before our mixins are added."""
    from hf_mhc.core.mhc_mixins import original_class

    call.arguments["cls"] = original_class(call.arguments["cls"])
    return call.proceed()


def on_load_adapter(call: patches.PatchedCall) -> Any:
    """Load an adapter, or refuse one that vLLM would serve wrongly, since it applies only the LoRA matrices."""
    _check_adapter(upstream.adapter_folder(call.arguments["lora_request"]), upstream.served_config(call.instance))
    return call.proceed()


def _check_adapter(folder: Path, served: Any) -> None:
    from hf_mhc.connections import registry
    from hf_mhc.core.mhc_config import BaseConfig
    from hf_mhc.integrations.peft import adapter_files

    sidecar = adapter_files.read_sidecar(folder, {})
    adapter = json.loads((folder / "adapter_config.json").read_bytes())
    if names_connections(adapter.get("modules_to_save")) or sidecar.get("has_changed_connections"):
        raise ValueError(f"The adapter {str(folder)!r} holds mHC connections, which vLLM cannot swap. {_MERGE}")
    if not isinstance(served, BaseConfig):
        raise ValueError(f"The adapter {str(folder)!r} was trained on an mHC model, and this one is plain. {_MERGE}")
    try:
        registry.refuse_contradiction(folder, sidecar["options"], served.mhc_options)
    except ValueError as error:
        raise ValueError(f"The adapter {str(folder)!r} was trained with other mHC options. {_MERGE}") from error
