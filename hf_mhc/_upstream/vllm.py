"""The places in vLLM that have no hook. Each is wrapped once its module is imported, so nothing is imported here."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import wrapt

# As wrapt calls it: with the method, its instance, and its arguments.
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

PLACES = {
    "choose_class": ("vllm.config.model", "ModelConfig._get_transformers_backend_cls"),
    "check_parallelism": ("vllm.config.model", "ModelConfig.verify_with_parallel_config"),
    "compile_class": ("vllm.model_executor.models.transformers.base", "Base._decorate_cls_for_torch_compile"),
    "load_adapter": ("vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter"),
}
# The places that this version of vLLM lacks.
moved: list[str] = []


@functools.cache
def intercept(place: str, wrapper: Wrapper) -> None:
    module_name, method = PLACES[place]

    def wrap(module: Any) -> None:
        try:
            wrapt.wrap_function_wrapper(module, method, wrapper)
        except AttributeError:
            # An error here would stop those who serve other models.
            moved.append(method)
            logging.getLogger(__name__).warning("This vLLM has no %s, which hf-mhc needs for mHC models.", method)

    wrapt.register_post_import_hook(wrap, module_name)


def served_config(adapter_manager: Any) -> Any:
    return getattr(adapter_manager._adapter_manager.model, "config", None)
