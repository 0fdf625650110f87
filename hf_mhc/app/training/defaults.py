"""What a recipe leaves unsaid."""

from typing import Any

from hf_mhc.app.recipe import Recipe
from hf_mhc.integrations.trainer import optim

_LEARNING_RATES = {"connections": 3e-3, "lora": 3e-3, "full": 1e-4}
_RATE_FROM_SCRATCH = 1e-3
LORA_DEFAULTS = {"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_TRAINING_DEFAULTS: dict[str, Any] = {
    "report_to": "none",
    "logging_steps": 10,
    "save_strategy": "steps",
    "save_total_limit": 2,
}


def with_defaults(recipe: Recipe) -> Recipe:
    """The recipe with every rate written out."""
    recipe = recipe.model_copy(deep=True)
    rate = _RATE_FROM_SCRATCH if recipe.model.config is not None else _LEARNING_RATES[recipe.tune]
    recipe.training = _TRAINING_DEFAULTS | {"learning_rate": rate} | recipe.training
    if recipe.tune == "lora":
        recipe.lora = LORA_DEFAULTS | recipe.lora
    roles = optim.known_roles(recipe.model.mhc.get("connection", "streams")).values()
    rates = {role.name: lr for role in roles if (lr := optim.default_rate(role, recipe.tune == "connections"))}
    if recipe.tune == "connections":
        # With nothing else to train, learning_rate is that of phi, and the other rates keep their proportion.
        scale = recipe.training["learning_rate"] / rate
        recipe.connection_lr = {kind: scale * lr for kind, lr in rates.items()} | recipe.connection_lr
    elif recipe.model.mhc_enabled:
        if recipe.model.config is not None:
            rates |= optim.chosen_rates("pretraining", roles, recipe.training["learning_rate"]) or {}
        recipe.connection_lr = rates | recipe.connection_lr
    return recipe
