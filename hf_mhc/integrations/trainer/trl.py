"""TRL loads its reference model by the policy's name, which for a retrofit is that of the plain base.

Only a constructor's arguments tell that reference from one that the user has passed, so each constructor is patched.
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
    config = copy.copy(policy.config)
    config.checkpoint = False
    base = policy.get_base_model() if hasattr(policy, "get_base_model") else policy
    base.public_class().connect(reference, config)
    reference.load_state_dict({k: v for k, v in policy.state_dict().items() if is_connection_key(k)}, strict=False)
