"""The vLLM plugin. vLLM's Transformers backend builds the model, once importing this package has registered its config.

Every vLLM process calls `register`, whatever it serves. So the models are imported only by a checkpoint that has mHC.
"""

import json
from pathlib import Path
from typing import Any

from hf_mhc._upstream import vllm as upstream

_MERGE = "Merge it with merge_and_unload(), save that model, and serve it."


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    upstream.intercept("choose_class", _choose_class)
    upstream.intercept("check_parallelism", _refuse_pipelines)
    upstream.intercept("compile_class", _compile_the_familys_class)
    upstream.intercept("load_adapter", _refuse_lost_connections)


def _has_mhc(config: Any) -> bool:
    return type(config).__name__ == "MHCConfig"


def _choose_class(choose: Any, model_config: Any, args: Any, kwargs: Any) -> str:
    """vLLM takes any config with a text config inside it for a multimodal one."""
    name, config = choose(*args, **kwargs), model_config.hf_config
    return name.replace("MultiModal", "") if _has_mhc(config) and config.text_config is config.base_config else name


def _refuse_pipelines(verify: Any, model_config: Any, args: Any, kwargs: Any) -> Any:
    if _has_mhc(model_config.hf_config):
        parallel = args[0] if args else kwargs["parallel_config"]
        if parallel.pipeline_parallel_size > 1:
            raise ValueError(
                "Pipeline parallelism sends one residual stream between its stages, and an mHC model has several. "
                "Leave pipeline_parallel_size at 1, and use tensor_parallel_size."
            )
        if upstream.moved:
            raise ValueError(f"hf-mhc does not know this version of vLLM, which lacks {upstream.moved[0]}. Upgrade it.")
    return verify(*args, **kwargs)


def _compile_the_familys_class(decorate: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """vLLM sets compilation up in a class's constructor, and our classes are put in front after that has run."""
    while hasattr(kwargs.get("cls"), "host_class"):
        kwargs["cls"] = kwargs["cls"].host_class
    return decorate(*args, **kwargs)


def _refuse_lost_connections(load: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """vLLM would apply an adapter's LoRA matrices, and pass over all else."""
    from vllm.lora.utils import get_adapter_absolute_path

    request = args[0] if args else kwargs["lora_request"]
    if getattr(request, "lora_path", None):
        check_adapter(Path(get_adapter_absolute_path(request.lora_path)), upstream.served_config(manager))
    return load(*args, **kwargs)


def check_adapter(folder: Path, served: Any) -> None:
    if not (folder / "mhc_config.json").is_file():
        return
    from hf_mhc.connections import registry
    from hf_mhc.integrations import adapter_files

    sidecar, adapter = adapter_files.read_sidecar(folder, {}), json.loads((folder / "adapter_config.json").read_bytes())
    is_held = any(name.endswith("_hc") for name in adapter.get("modules_to_save") or ())
    if is_held or sidecar.get("has_changed_connections"):
        raise ValueError(f"The adapter {str(folder)!r} holds mHC connections, which vLLM cannot swap. {_MERGE}")
    if not _has_mhc(served):
        raise ValueError(f"The adapter {str(folder)!r} was trained on an mHC model, and this one is plain. {_MERGE}")
    try:
        registry.refuse_contradiction(folder, sidecar["options"], served.mhc_options)
    except ValueError as error:
        raise ValueError(f"The adapter {str(folder)!r} was trained with other mHC options. {_MERGE}") from error
