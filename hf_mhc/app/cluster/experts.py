"""The loss that spreads tokens over a model's experts. Without it, a router from scratch soon uses only a few."""

from torch import Tensor
from transformers import PreTrainedConfig, Trainer
from transformers.utils import ModelOutput

from hf_mhc.app.recipe import Recipe

_SWITCH = "output_router_logits"


def balancing(defaults: PreTrainedConfig) -> dict[str, bool]:
    """Return the field that turns the balancing loss on in a new model's config, if the family has one."""
    return {_SWITCH: True} if getattr(defaults, "router_aux_loss_coef", None) else {}


def stop_balancing(config: PreTrainedConfig, recipe: Recipe) -> None:
    """Turn the balancing loss off in the result, which would otherwise compute it in inference too."""
    if recipe.model.config is not None and _SWITCH not in recipe.model.config and getattr(config, _SWITCH, False):
        setattr(config, _SWITCH, False)


def surplus(trainer: Trainer, outputs: ModelOutput) -> Tensor | float:
    """Return what to subtract from the loss, so that the balancing loss is averaged over batches and processes."""
    if not isinstance(loss := outputs.get("aux_loss"), Tensor):
        return 0.0
    args, weight = trainer.args, getattr(trainer.model.config.get_text_config(), "router_aux_loss_coef", 0)
    processes = args.world_size // trainer.get_tp_size() if args.average_tokens_across_devices else 1
    return weight * (processes - 1 / args.gradient_accumulation_steps) * loss
