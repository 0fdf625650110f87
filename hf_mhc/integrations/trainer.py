"""What a Trainer, or one of TRL's, needs in order to train an mHC model."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_mhc.config import require_mhc
from hf_mhc.connections.base import roles_of
from hf_mhc.integrations import adapter_files, hub, optim, trl
from hf_mhc.integrations.muon import Muon

if TYPE_CHECKING:
    from transformers import Trainer


def prepare_trainer(trainer: "Trainer", connection_lr: optim.Choice = None) -> "Trainer":
    """Give the connections their own rates in `trainer`, and a place in its adapter, reference and model card.

    Call it before `train`. Everything else follows the trainer's arguments.

    Args:
        trainer: A Transformers `Trainer`, or a subclass such as TRL's, whose model has mHC.
        connection_lr: Rates by role, such as `{"phi": 1e-3}`, in place of the defaults, or "pretraining" for a model
            from scratch.

    Returns:
        The same trainer.
    """
    require_mhc(trainer.model, "This trainer's model")
    if not isinstance(trainer.optimizer, Muon) or connection_lr:
        _refuse_fixed_rates(trainer)

    def rates() -> optim.Rates | None:
        # A search of hyperparameters changes the rate between runs.
        return optim.chosen_rates(connection_lr, roles_of(trainer.model).values(), trainer.args.learning_rate)

    optim.check_rates(rates() or {}, roles_of(trainer.model).values())
    _prepare_adapter(trainer, trainer.model)
    trl.match_reference(trainer)
    create_optimizer, create_model_card = trainer.create_optimizer, trainer.create_model_card
    call_model_init = trainer.call_model_init

    @functools.wraps(call_model_init)
    def rebuild_prepared(*args: Any, **kwargs: Any) -> Any:
        model = call_model_init(*args, **kwargs)
        require_mhc(model, "The model from model_init")
        _prepare_adapter(trainer, model)
        return model

    @functools.wraps(create_optimizer)
    def create_with_rates(*args: Any, **kwargs: Any) -> Any:
        is_new = trainer.optimizer is None
        optimizer = create_optimizer(*args, **kwargs)
        if is_new:
            optim.regroup(trainer.optimizer, trainer.model, trainer.args.weight_decay, rates())
        return optimizer

    @functools.wraps(create_model_card)
    def create_with_section(*args: Any, **kwargs: Any) -> None:
        create_model_card(*args, **kwargs)
        if trainer.is_world_process_zero():
            model, folder = trainer.model, trainer.args.output_dir
            adapted_class = model.public_class().__name__ if hasattr(model, "peft_config") else None
            hub.update_card_file(folder, model.config, trainer.hub_model_id or Path(folder).name, adapted_class)

    trainer.create_optimizer, trainer.create_model_card = create_with_rates, create_with_section
    trainer.call_model_init = rebuild_prepared
    return trainer


def _refuse_fixed_rates(trainer: "Trainer") -> None:
    if trainer.optimizer is not None:
        raise ValueError(
            "This trainer already has an optimizer. Call prepare_trainer before training and pass no optimizer, "
            "or build yours with hf_mhc.muon or from hf_mhc.param_groups(model), and give connection_lr there."
        )
    if trainer.is_deepspeed_enabled and "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        raise ValueError(
            "An optimizer in the DeepSpeed config would give the connections the base's rate. Remove that section, "
            "and Trainer builds the optimizer."
        )
    if trainer.args.optim in ("lomo", "adalomo") and any(p.requires_grad for p in roles_of(trainer.model)):
        raise ValueError(
            f"optim={trainer.args.optim.value!r} gives every weight the same rate, and the connections need their own. "
            "Choose another optimizer."
        )


def _prepare_adapter(trainer: "Trainer", model: Any) -> None:
    if not getattr(model, "peft_config", None):
        return
    from hf_mhc.integrations.peft import include_connections

    include_connections(model)
    if trainer.args.push_to_hub and trainer.is_world_process_zero():
        # Of each checkpoint, Trainer pushes only the files that it knows, along with those in this folder.
        adapter_files.write_sidecar(Path(trainer.args.output_dir), model)
