"""The defaults for what a recipe leaves out."""

from hf_mhc.app.recipe import Recipe
from hf_mhc.integrations.trainer import optim

_LEARNING_RATES = {"connections": 3e-3, "lora": 3e-3, "full": 1e-4}
_RATE_FROM_SCRATCH = 1e-3
LORA_DEFAULTS = {"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_TRAINING_DEFAULTS = {"report_to": "none", "logging_steps": 10, "save_strategy": "steps", "save_total_limit": 2}


def with_defaults(recipe: Recipe) -> Recipe:
    """Return a copy of the recipe with every default and every rate written out."""
    recipe = recipe.model_copy(deep=True)
    rate = _RATE_FROM_SCRATCH if recipe.model.config is not None else _LEARNING_RATES[recipe.tune]
    recipe.training = _TRAINING_DEFAULTS | {"learning_rate": rate} | recipe.training
    if recipe.tune == "lora":
        recipe.lora = LORA_DEFAULTS | recipe.lora
    if recipe.model.mhc_enabled:
        default, pretraining, _ = rules_for_rates(recipe)
        given = recipe.connection_lr
        recipe.connection_lr = pretraining if given == "pretraining" else default | given
    return recipe


def rules_for_rates(recipe: Recipe) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
    """Return the connections' rates by role: the defaults, those of "pretraining", and the defaults before scaling.

    The recipe must already have a `learning_rate`.
    """
    roles = optim.known_roles(recipe.model.mhc.get("connection", "streams")).values()
    lr = recipe.training["learning_rate"]
    is_alone = recipe.tune == "connections"
    unscaled = {role.name: rate for role in roles if (rate := optim.default_rate(role, is_alone))}
    # When only the connections train, learning_rate is the rate of phi, and the other rates keep their proportion.
    scale = lr / _LEARNING_RATES["connections"] if is_alone else optim.Rate(1.0, "capped").at(lr) or 0.0
    default = {name: scale * rate for name, rate in unscaled.items()}
    return default, default | dict(optim.chosen_rates("pretraining", roles, lr) or {}), unscaled
