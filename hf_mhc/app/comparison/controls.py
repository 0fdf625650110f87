"""The default methods of a comparison, with controls that show how much of an improvement is due to the streams."""

from typing import Any

from hf_mhc import options
from hf_mhc.app.recipe import Recipe

# For each method's name, its changes to the recipe.
Methods = dict[str, dict[str, Any] | None]

# "one stream" has the gates and tables of the others without the further streams. Its cheapest form is grouped.
_FROM_SCRATCH: dict[str, dict[str, object]] = {
    "mHC": {},
    "one stream": {"connection": "grouped", "expansion_rate": 1},
    "grouped": {"connection": "grouped"},
}
# The controls keep these options, so that the effect of tables or of an initialisation is not credited to the streams.
_KEPT = {*options.Options.model_fields, "boundary", "stream_start", "gating_init", "dynamic"}


def default_methods(recipe: Recipe) -> Methods:
    """Return the methods to compare when the recipe lists none. The first is the baseline."""
    if not recipe.model.mhc_enabled:
        raise ValueError("mHC is off, so there is nothing to compare. Set model.mhc.enabled, or list compare.methods.")
    plain = {"model.mhc.enabled": False}
    if recipe.tune == "connections":
        # A frozen plain model has nothing to train, so the baseline is LoRA, at its own default rate.
        default_rate = {"training.learning_rate": None} if "learning_rate" in recipe.training else {}
        return {"LoRA": plain | {"tune": "lora"} | default_rate, "mHC": None}
    if recipe.model.config is None:
        return {"plain": plain, "mHC": None}
    kind = recipe.model.mhc.get("connection", "streams")
    count = streams(recipe)
    if count == 1:
        recipe_method = "one stream"
    elif kind == "streams":
        recipe_method = "mHC"
    else:
        recipe_method = kind
    cleared = [f"model.mhc.{name}" for name in recipe.model.mhc_options if name not in _KEPT]
    cleared.append("temperature_schedule")
    # Another kind may name rates for roles that the controls lack.
    if count is None and isinstance(recipe.connection_lr, dict):
        cleared.append("connection_lr")
    methods: Methods = {"plain": plain, recipe_method: None}
    for name, chosen in _FROM_SCRATCH.items():
        methods.setdefault(name, dict.fromkeys(cleared) | {"model.mhc": {"connection": "streams"} | chosen})
    return methods


def streams(recipe: Recipe) -> int | None:
    """Return the number of streams, for the built-in kinds that have them."""
    kind = recipe.model.mhc.get("connection", "streams")
    if not recipe.model.mhc_enabled or kind not in ("streams", "grouped"):
        return None
    return int((options.defaults(kind) | recipe.model.mhc_options)["expansion_rate"])
