"""TRL loads its reference model by the policy's name, which for a retrofit is that of the plain base."""

import inspect
from collections.abc import Callable
from typing import Any

import wrapt

from hf_mhc.config import MHCConfig, has_mhc
from hf_mhc.connections import is_connection_key
from hf_mhc.connections.base import connection_modules

_WITH_REFERENCE = ("DPO", "GRPO", "KTO", "RLOO")


def match_reference(trainer: Any) -> None:
    """Give a reference that is the policy's plain base the policy's connections."""
    policy, reference = trainer.model, getattr(trainer, "ref_model", None)
    if reference is None or not has_mhc(policy) or reference.config.name_or_path != policy.config.name_or_path:
        return
    if has_mhc(reference):
        return
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        # ZeRO-3 partitions a model as it loads, so connections without a checksum are as loaded.
        has_moved = any(
            each.checksum() not in (None, each.checksum_as_loaded) for _, each in connection_modules(policy)
        )
        if has_moved or getattr(trainer.args, "sync_ref_model", False):
            raise ValueError(
                "The reference is the plain base, and sharded, so it cannot take the policy's connections. Save the "
                "policy, and give the trainer the model loaded from that folder."
            )
        return
    # TRL and accelerate have wrapped the old class's `forward`, which goes on running the same layers.
    config = MHCConfig(reference.config, **policy.config.mhc_options | {"checkpoint": False})
    base = policy.get_base_model() if hasattr(policy, "get_base_model") else policy
    base.public_class().retrofit(reference, config)
    reference.load_state_dict({k: v for k, v in policy.state_dict().items() if is_connection_key(k)}, strict=False)


def _on_init(init: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    if inspect.signature(init).bind(*args, **kwargs).arguments.get("ref_model") is None:
        match_reference(trainer)


def _intercept(method: str) -> None:
    def wrap(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, f"{method}Trainer.__init__", _on_init)

    wrapt.register_post_import_hook(wrap, f"trl.trainer.{method.lower()}_trainer")


for _method in _WITH_REFERENCE:
    _intercept(_method)
