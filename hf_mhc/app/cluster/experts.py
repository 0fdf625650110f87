"""The loss that spreads tokens over a model's experts. Without it, a router from scratch soon uses only a few."""

from torch import Tensor
from transformers import PreTrainedConfig, Trainer
from transformers.utils import ModelOutput

from hf_mhc.app.recipe import Recipe

_SWITCH = "output_router_logits"


def balancing(defaults: PreTrainedConfig, recipe: Recipe) -> dict[str, bool]:
    """The field that turns it on in a new model's config. A run that began without it goes on without."""
    return {_SWITCH: True} if getattr(defaults, "router_aux_loss_coef", None) and recipe.data.version > 1 else {}


def stop_balancing(config: PreTrainedConfig, recipe: Recipe) -> None:
    """In the result, which would otherwise compute it in inference too."""
    if recipe.model.config is not None and _SWITCH not in recipe.model.config and getattr(config, _SWITCH, False):
        setattr(config, _SWITCH, False)


def surplus(trainer: Trainer, outputs: ModelOutput) -> Tensor | float:
    """Trainer adds it up over a step's batches and processes. Less this, it is their mean, whatever the layout."""
    if not isinstance(loss := outputs.get("aux_loss"), Tensor):
        return 0.0
    args, weight = trainer.args, getattr(trainer.model.config.get_text_config(), "router_aux_loss_coef", 0)
    processes = args.world_size // trainer.get_tp_size() if args.average_tokens_across_devices else 1
    return weight * (processes - 1 / args.gradient_accumulation_steps) * loss
