"""What a Trainer, or one of TRL's, needs in order to train an mHC model."""

import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft

from hf_mhc.config import MHCConfig, require_mhc
from hf_mhc.connections import Connection, is_connection_key
from hf_mhc.integrations import adapter_files, hub
from hf_mhc.integrations.peft import include_connections
from hf_mhc.models import retrofit
from hf_mhc.training import optim

if TYPE_CHECKING:
    from transformers import Trainer


def prepare_trainer(trainer: "Trainer", connection_lr: Mapping[str, float] | None = None) -> "Trainer":
    """Give the connections their own rates in `trainer`, and a place in its adapter, reference and model card.

    Call it before `train`. Everything else follows the trainer's arguments. Returns `trainer`.
    """
    require_mhc(trainer.model, "This trainer's model")
    if trainer.optimizer is not None:
        raise ValueError(
            "This trainer already has an optimizer. Call prepare_trainer before training and pass no optimizer, "
            "or build yours from hf_mhc.param_groups(model)."
        )
    if trainer.is_deepspeed_enabled and "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        raise ValueError(
            "An optimizer in the DeepSpeed config would give the connections the base's rate. Remove that section, "
            "and Trainer builds the optimizer."
        )
    optim.check_rates(connection_lr or {})
    adapted_class = _prepare_adapter(trainer) if isinstance(trainer.model, peft.PeftModel) else None
    _prepare_reference(trainer)
    create_optimizer, create_model_card = trainer.create_optimizer, trainer.create_model_card

    @functools.wraps(create_optimizer)
    def create_with_rates(*args: Any, **kwargs: Any) -> Any:
        is_new = trainer.optimizer is None
        optimizer = create_optimizer(*args, **kwargs)
        if is_new:
            optim.regroup(optimizer, trainer.model, trainer.args.weight_decay, connection_lr)
        return optimizer

    @functools.wraps(create_model_card)
    def create_with_section(*args: Any, **kwargs: Any) -> None:
        create_model_card(*args, **kwargs)
        if trainer.is_world_process_zero():
            folder = trainer.args.output_dir
            hub.update_card_file(folder, trainer.model.config, trainer.hub_model_id or Path(folder).name, adapted_class)

    trainer.create_optimizer, trainer.create_model_card = create_with_rates, create_with_section
    return trainer


def _prepare_adapter(trainer: "Trainer") -> str:
    """Returns the name of the adapted model's class."""
    was_ours = hasattr(type(trainer.model), "host_class")
    base = include_connections(trainer.model).get_base_model()
    config = trainer.model.active_peft_config
    has_experts = any(p.ndim == 3 and "experts" in name for name, p in base.named_parameters())
    if has_experts and not was_ours and not getattr(config, "target_parameters", None):
        warnings.warn(
            "PEFT does not find the experts of an mHC model by itself, so they have no adapter. To give them one, "
            "pass hf_mhc.get_peft_model(model, config) to the trainer, in place of peft_config.",
            stacklevel=3,
        )
    if trainer.args.push_to_hub and trainer.is_world_process_zero():
        # Of each checkpoint, Trainer pushes only the files that it knows, along with those in this folder.
        adapter_files.write_sidecar(Path(trainer.args.output_dir), base)
    return type(base).__name__


def _prepare_reference(trainer: "Trainer") -> None:
    """TRL loads its reference by the policy's name, which for a retrofit is that of the plain base."""
    policy, reference = trainer.model, getattr(trainer, "ref_model", None)
    if reference is None or isinstance(reference.config, MHCConfig):
        return
    if reference.config.name_or_path != policy.config.name_or_path:
        return
    connections = [module for module in policy.modules() if isinstance(module, Connection)]
    # ZeRO-3 partitions a model as it loads, so its connections are as loaded.
    if any(p.numel() == 0 for p in connections[0].parameters()) or not any(c.has_moved() for c in connections):
        return
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError(
            "The reference is the plain base, but the policy's connections have been trained. Save the policy, and "
            "give the trainer the model loaded from that folder."
        )
    retrofit(reference, **policy.config.mhc_options | {"checkpoint": False})
    reference.load_state_dict({k: v for k, v in policy.state_dict().items() if is_connection_key(k)}, strict=False)
