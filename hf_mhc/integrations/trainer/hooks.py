"""`prepare_trainer`, and the handlers of the monkeypatches by which any Trainer, or TRL's, trains an mHC model."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from hf_mhc._upstream import patches
from hf_mhc._upstream.transformers import TRAINER_LOADS_WEIGHTS
from hf_mhc.connections.base import roles_of
from hf_mhc.integrations.trainer import optim, sentence_transformers, stored_runs
from hf_mhc.integrations.trainer.muon import Muon

if TYPE_CHECKING:
    from transformers import Trainer

_LOGGER = logging.getLogger(__name__)


@dataclass
class _SharedState:
    """The state of one trainer that `prepare_trainer` and the monkeypatches share."""

    is_prepared: bool = False
    connection_lr: optim.Choice = None
    checkpoint: Path | None = None  # The running call of `train` resumes from this checkpoint.
    has_built_optimizer: bool = False
    logged_rates: str = ""


def prepare_trainer(trainer: "Trainer", connection_lr: optim.Choice = None) -> "Trainer":
    """Choose the connections' rates in `trainer`. Without this call, they have the default rates.

    It also puts the connections into the model's adapter if they have been trained before. Call it before `train`.

    Args:
        trainer: A Transformers `Trainer`, or a subclass such as TRL's, whose model has mHC.
        connection_lr: Rates by role, such as `{"phi": 1e-3}`, in place of the defaults, or "pretraining" for fixed
            multiples of the optimizer's rate.

    Returns:
        The same trainer.
    """
    _require_connections(trainer.model, "This trainer's model")
    if not isinstance(trainer.optimizer, Muon) or connection_lr:
        _refuse_users_optimizer(trainer)
    _refuse_single_rate(trainer)
    optim.rates_for(trainer.model, connection_lr)  # A mistyped role is refused now, and not when training starts.
    _include_connections(trainer.model)
    _refuse_incomplete_optimizer(trainer)
    shared = _shared_state(trainer)
    shared.is_prepared = True
    shared.connection_lr = connection_lr
    return trainer


def on_train(call: patches.PatchedCall) -> Any:
    """Run `Trainer.train`, with the model fitted to the checkpoint that it resumes, and with its rates logged."""
    trainer = call.instance
    checkpoint = call.arguments.get("resume_from_checkpoint")
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and not kind.__module__.startswith("trl.experimental"):
            patches.require(kind.__name__)
    _refuse_single_rate(trainer)
    if checkpoint is True:
        checkpoint = get_last_checkpoint(trainer.args.output_dir)
    shared = _shared_state(trainer)
    shared.checkpoint = Path(checkpoint) if checkpoint else None
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, shared, "checkpoint", None)
        _follow_checkpoint(trainer, trainer.model)
        before_first_step = _BeforeFirstStep(trainer)
        trainer.add_callback(before_first_step)
        undo.callback(trainer.remove_callback, before_first_step)
        if trainer.model_init is not None:
            build = functools.partial(_build_and_prepare, trainer, trainer.call_model_init)
            undo.enter_context(_replacing(trainer, "call_model_init", build))
        if sentence_transformers.needs_loading_in_place(trainer.model):
            undo.enter_context(_replacing(trainer, TRAINER_LOADS_WEIGHTS, functools.partial(_load_in_place, trainer)))
        return call.proceed()


def on_create_optimizer(call: patches.PatchedCall) -> Optimizer:
    """Run `Trainer.create_optimizer`, and give the connections their rates if it builds the optimizer."""
    trainer = call.instance
    shared = _shared_state(trainer)
    _, optimizer_arguments = trainer.optimizer_cls_and_kwargs or (None, {})
    has_users_groups = "params" in optimizer_arguments and not shared.connection_lr
    if trainer.optimizer is not None or has_users_groups:
        return call.proceed()
    optimizer = call.proceed()
    shared.has_built_optimizer = True
    if shared.checkpoint is None or not stored_runs.has_trainers_own_groups(shared.checkpoint, optimizer):
        optim.regroup(optimizer, trainer.model, trainer.args.weight_decay, shared.connection_lr)
    # The rates are logged now, because DeepSpeed is about to flatten the groups. A resumed run logs them at its first
    # step instead, when its checkpoint has loaded.
    if shared.checkpoint is None:
        _log_rates(trainer)
    return optimizer


class _BeforeFirstStep(TrainerCallback):
    """A callback that checks and logs the learning rates at the first step, when nothing can change them any more."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.has_run = False

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.has_run:
            return
        self.has_run = True
        shared = _shared_state(self.trainer)
        if shared.connection_lr and not shared.has_built_optimizer:
            raise ValueError(
                f"{type(self.trainer).__name__} did not leave the optimizer to Trainer.create_optimizer, so it lacks "
                "the rates that prepare_trainer was given. Build it from hf_mhc.param_groups(model, connection_lr=...)."
            )
        _log_rates(self.trainer)


def _log_rates(trainer: "Trainer") -> None:
    """Log the rate of each role in the trainer's optimizer, unless the same rates have been logged already."""
    roles = roles_of(trainer.model)
    shared = _shared_state(trainer)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it.
    # A layer-wise optimizer has a real one for each parameter.
    parts = getattr(optimizer, "optimizer_dict", {}).values() or [optimizer]
    entries = {
        f"{roles[parameter].name} {rate:.3g}"
        for part in parts
        for group in part.param_groups
        if (rate := optim.peak_rate(group)) is not None
        for parameter in group["params"]
        if parameter in roles and parameter.requires_grad
    }
    rates = ", ".join(sorted(entries))
    is_wanted = trainer.is_world_process_zero() and trainer.args.get_process_log_level() <= logging.WARNING
    if is_wanted and rates and rates != shared.logged_rates:
        shared.logged_rates = rates
        # Users must see these rates, which are not among their arguments, and by default only warnings are shown.
        _LOGGER.warning("The learning rates of the mHC connections: %s.", rates)


@contextlib.contextmanager
def _replacing(trainer: "Trainer", method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of this one trainer for the length of the block."""
    original = getattr(trainer, method)
    setattr(trainer, method, replacement)
    try:
        yield
    finally:
        setattr(trainer, method, original)


def _build_and_prepare(trainer: "Trainer", build: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Build a model with `model_init`, and prepare it in the same way as the trainer's current model."""
    model = build(*args, **kwargs)
    if _shared_state(trainer).is_prepared:
        _require_connections(model, "The model from model_init")
        _include_connections(model)
    _follow_checkpoint(trainer, model)
    return model


def _load_in_place(trainer: "Trainer", checkpoint: str) -> None:
    sentence_transformers.load_checkpoint(trainer.model, checkpoint)


def _follow_checkpoint(trainer: "Trainer", model: nn.Module) -> None:
    """If the run resumes with an adapter, freeze the connections that the stored run did not train."""
    if (checkpoint := _shared_state(trainer).checkpoint) is not None and optim.has_adapter(model):
        # Only our Muon may need new groups. Any other optimizer here is the user's, built as in the stored run.
        muon = trainer.optimizer if isinstance(trainer.optimizer, Muon) else None
        stored_runs.freeze_as_stored(checkpoint, model, muon)


def _shared_state(trainer: "Trainer") -> _SharedState:
    return vars(trainer).setdefault("mhc_shared_state", _SharedState())


def _require_connections(model: nn.Module, subject: str) -> None:
    if not roles_of(model):
        raise ValueError(f"{subject} has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")


def _refuse_users_optimizer(trainer: "Trainer") -> None:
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


def _refuse_incomplete_optimizer(trainer: "Trainer") -> None:
    if trainer.optimizer is None:
        return
    held = {parameter for group in trainer.optimizer.param_groups for parameter in group["params"]}
    if any(parameter.requires_grad and parameter not in held for parameter in roles_of(trainer.model)):
        raise ValueError(
            "The optimizer was built while the connections were frozen or outside the adapter, so it would not train "
            "them. Wrap the model with hf_mhc.get_peft_model, and build the optimizer after that."
        )


def _include_connections(model: nn.Module) -> None:
    """Put the connections into the active adapter of each part of `model` that has one."""
    if optim.has_adapter(model):
        from hf_mhc.integrations.peft import wrapping as peft

        for part in peft.adapted_parts(model):
            peft.include_connections(part)
