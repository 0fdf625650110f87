"""The load-balancing loss of a mixture of experts. Without it, a router from scratch soon uses only a few experts."""

from torch import Tensor
from transformers import PreTrainedConfig, Trainer
from transformers.utils import ModelOutput

from hf_mhc.app.recipe import Recipe

_SWITCH = "output_router_logits"


def balancing_fields(defaults: PreTrainedConfig) -> dict[str, bool]:
    """Return the field that turns the balancing loss on in a new model's config, if the family has one."""
    return {_SWITCH: True} if getattr(defaults, "router_aux_loss_coef", None) else {}


def stop_balancing(config: PreTrainedConfig, recipe: Recipe) -> None:
    """Turn the balancing loss off in the result, which would otherwise compute it in inference too."""
    if recipe.model.config is not None and _SWITCH not in recipe.model.config and getattr(config, _SWITCH, False):
        setattr(config, _SWITCH, False)


def excess_balancing_loss(trainer: Trainer, outputs: ModelOutput) -> Tensor | float:
    """Return what to subtract from the loss, so that the balancing loss is averaged over batches and processes.

    Trainer sums the losses of a step, since the cross-entropy is already divided by all of the step's tokens. The
    balancing loss is not, so its weight would otherwise grow with the gradient accumulation and the world size.
    """
    if not isinstance(loss := outputs.get("aux_loss"), Tensor):
        return 0.0
    args = trainer.args
    weight = getattr(trainer.model.config.get_text_config(), "router_aux_loss_coef", 0)
    processes = args.world_size // trainer.get_tp_size() if args.average_tokens_across_devices else 1
    return weight * (processes - 1 / args.gradient_accumulation_steps) * loss
