"""The reference model of TRL's trainers. TRL loads it by the policy's name, which for a retrofit gives the plain base.

Only a constructor's arguments show whether the user has passed the reference, so each constructor is monkeypatched.
"""

import copy
from typing import TYPE_CHECKING

from hf_mhc._upstream.patches import PatchedCall
from hf_mhc.config import has_mhc
from hf_mhc.connections import is_connection_key
from hf_mhc.core.mhc_connection import connection_modules

if TYPE_CHECKING:
    from transformers import Trainer


def on_init(call: PatchedCall) -> None:
    """Match the reference that TRL has loaded to the policy, and leave a user's own alone."""
    if call.arguments.get("ref_model") is None:
        match_reference(call.instance)


def match_reference(trainer: "Trainer") -> None:
    """Give a reference that is the policy's plain base the policy's connections."""
    policy = trainer.model
    reference = getattr(trainer, "ref_model", None)
    if reference is None or not has_mhc(policy) or reference.config.name_or_path != policy.config.name_or_path:
        return
    if has_mhc(reference):
        return
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        # ZeRO-3 partitions a model while loading it, so connections that have no checksum cannot have changed yet.
        has_moved = any(
            each.checksum() not in (None, each.checksum_as_loaded) for _, each in connection_modules(policy)
        )
        if has_moved or getattr(trainer.args, "sync_ref_model", False):
            raise ValueError(
                "The reference is the plain base, and sharded, so it cannot take the policy's connections. Save the "
                "policy, and give the trainer the model loaded from that folder."
            )
        return
    # The reference is changed in place, because TRL and accelerate have already wrapped its `forward`.
    config = copy.copy(policy.config)
    config.checkpoint = False
    base = policy.get_base_model() if hasattr(policy, "get_base_model") else policy
    base.public_class().connect(reference, config)
    reference.load_state_dict({k: v for k, v in policy.state_dict().items() if is_connection_key(k)}, strict=False)
