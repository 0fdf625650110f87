"""What a Trainer, or one of TRL's, needs in order to train an mHC model. Every Trainer of one gets it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_utils import get_last_checkpoint

from hf_mhc._upstream import patches
from hf_mhc._upstream.torch import stored_rates
from hf_mhc.config import require_mhc
from hf_mhc.connections.base import roles_of
from hf_mhc.integrations.trainer import optim, trl
from hf_mhc.integrations.trainer.muon import Muon

if TYPE_CHECKING:
    from transformers import Trainer


def prepare_trainer(trainer: "Trainer", connection_lr: optim.Choice = None) -> "Trainer":
    """Choose the connections' rates in `trainer`. Without this call, they have the default rates.

    It also puts the connections into the model's adapter if they have been trained before, and gives them their rates
    in an optimizer that a subclass of Trainer builds. Call it before `train`.

    Args:
        trainer: A Transformers `Trainer`, or a subclass such as TRL's, whose model has mHC.
        connection_lr: Rates by role, such as `{"phi": 1e-3}`, in place of the defaults, or "pretraining" for those of
            a model from scratch.

    Returns:
        The same trainer.
    """
    if not roles_of(trainer.model):
        require_mhc(trainer.model, "This trainer's model")
    if not isinstance(trainer.optimizer, Muon) or connection_lr:
        _refuse_own_optimizer(trainer)
    _refuse_single_rate(trainer)
    optim.rates_for(trainer.model, connection_lr, trainer.args.learning_rate)
    _include_connections(trainer.model)
    if isinstance(trainer.optimizer, Muon):
        _add_to_muon(trainer)
    trl.match_reference(trainer)
    create_optimizer, call_model_init = trainer.create_optimizer, trainer.call_model_init

    @functools.wraps(call_model_init)
    def rebuild_prepared(*args: Any, **kwargs: Any) -> Any:
        model = call_model_init(*args, **kwargs)
        require_mhc(model, "The model from model_init")
        _include_connections(model)
        return model

    @functools.wraps(create_optimizer)
    def create_with_rates(*args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        return _with_rates(trainer, functools.partial(create_optimizer, *args, **kwargs), connection_lr)

    trainer.create_optimizer, trainer.call_model_init = create_with_rates, rebuild_prepared
    return trainer


def on_train(call: patches.Call) -> Any:
    trainer, checkpoint = call.instance, call.arguments.get("resume_from_checkpoint")
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and not kind.__module__.startswith("trl.experimental"):
            patches.require(kind.__name__)
    _refuse_single_rate(trainer)
    if checkpoint is True:
        checkpoint = get_last_checkpoint(trainer.args.output_dir)
    trainer.mhc_resumes = Path(checkpoint) if checkpoint else None
    _follow_stored_adapter(trainer, trainer.model)
    if trainer.model_init is None or not checkpoint:
        return call.proceed()
    build = trainer.call_model_init
    trainer.call_model_init = lambda *args, **kwargs: _follow_stored_adapter(trainer, build(*args, **kwargs))
    try:
        return call.proceed()
    finally:
        trainer.call_model_init = build


def on_create_optimizer(call: patches.Call) -> torch.optim.Optimizer:
    _, own_arguments = call.instance.optimizer_cls_and_kwargs or (None, {})
    # These are groups that the user has made.
    return call.proceed() if "params" in own_arguments else _with_rates(call.instance, call.proceed, None)


def _with_rates(
    trainer: "Trainer", create: Callable[[], torch.optim.Optimizer], connection_lr: optim.Choice
) -> torch.optim.Optimizer:
    is_new = trainer.optimizer is None
    optimizer = create()
    if is_new and not _resumes_with_one_rate(trainer):
        # A search of hyperparameters changes the base's rate between runs.
        rates = optim.rates_for(trainer.model, connection_lr, trainer.args.learning_rate)
        optim.regroup(trainer.optimizer, trainer.model, trainer.args.weight_decay, rates)
    return optimizer


def _resumes_with_one_rate(trainer: "Trainer") -> bool:
    """Whether the checkpoint has the groups that Trainer makes by itself. Its state fits no others."""
    checkpoint = getattr(trainer, "mhc_resumes", None)
    # Under FSDP and DeepSpeed, the optimizer's files have other forms, and the scheduler's does not.
    if checkpoint is None or not (path := checkpoint / "scheduler.pt").is_file():
        return False
    rates = stored_rates(torch.load(path, map_location="cpu", weights_only=True))
    return len(set(map(float, rates))) == 1 < len(rates) == len(trainer.optimizer.param_groups)


def _follow_stored_adapter(trainer: "Trainer", model: Any) -> Any:
    """A run whose connections were frozen resumes with them frozen."""
    if trainer.mhc_resumes is not None and getattr(model, "peft_config", None):
        from hf_mhc.integrations.peft import follow_stored_run

        follow_stored_run(model, trainer.mhc_resumes)
        if isinstance(trainer.optimizer, Muon):
            trainer.optimizer.keep_only({p for p in model.parameters() if p.requires_grad})
    return model


def _refuse_own_optimizer(trainer: "Trainer") -> None:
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


def _refuse_single_rate(trainer: "Trainer") -> None:
    if trainer.args.optim in ("lomo", "adalomo") and any(p.requires_grad for p in roles_of(trainer.model)):
        raise ValueError(
            f"optim={trainer.args.optim.value!r} gives every weight the same rate, and the connections need their own. "
            "Choose another optimizer."
        )


def _include_connections(model: Any) -> None:
    if getattr(model, "peft_config", None):
        from hf_mhc.integrations.peft import include_connections

        include_connections(model)


def _add_to_muon(trainer: "Trainer") -> None:
    groups = trainer.optimizer.groups_for_new_connections(trainer.model)
    if groups and trainer.lr_scheduler is not None:
        raise ValueError(
            "The connections join the adapter only now, and the scheduler of this Muon has no place for them. "
            "Wrap the model with hf_mhc.get_peft_model before you build the optimizer."
        )
    for group in groups:
        trainer.optimizer.add_param_group(group)
