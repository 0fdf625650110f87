"""The methods of a comparison that lists none, and how much of a gain is the streams'."""

from typing import Any

from hf_mhc import options
from hf_mhc.app.recipe import Recipe

# For each name, its changes to the recipe.
Methods = dict[str, dict[str, Any] | None]

# One stream has all that the others have but their number, and costs the least as a group.
_FROM_SCRATCH: dict[str, dict[str, object]] = {
    "mHC": {},
    "one stream": {"connection": "grouped", "expansion_rate": 1},
    "grouped": {"connection": "grouped"},
}
# The controls keep these, so that the gain of tables or of another start is not credited to the streams.
_KEPT = {*options.Options.model_fields, "boundary", "stream_start", "gating_init", "dynamic"}


def default_methods(recipe: Recipe) -> Methods:
    if not recipe.model.mhc_enabled:
        raise ValueError("mHC is off, so there is nothing to compare. Set model.mhc.enabled, or list compare.methods.")
    plain = {"model.mhc.enabled": False}
    if recipe.tune == "connections":
        # A frozen plain model has nothing to train.
        own_rate = {"training.learning_rate": None} if "learning_rate" in recipe.training else {}
        return {"LoRA": plain | {"tune": "lora"} | own_rate, "mHC": None}
    if recipe.model.config is None:
        return {"plain": plain, "mHC": None}
    kind, count = recipe.model.mhc.get("connection", "streams"), streams(recipe)
    own = "one stream" if count == 1 else "mHC" if kind == "streams" else kind
    cleared = [f"model.mhc.{name}" for name in recipe.model.mhc_options if name not in _KEPT]
    cleared.append("temperature_schedule")
    # Another kind may name rates for roles that the controls lack.
    if count is None and isinstance(recipe.connection_lr, dict):
        cleared.append("connection_lr")
    methods: Methods = {"plain": plain, own: None}
    for name, chosen in _FROM_SCRATCH.items():
        methods.setdefault(name, dict.fromkeys(cleared) | {"model.mhc": {"connection": "streams"} | chosen})
    return methods


def streams(recipe: Recipe) -> int | None:
    """Return the number of streams, for the built-in kinds that have them."""
    kind = recipe.model.mhc.get("connection", "streams")
    if not recipe.model.mhc_enabled or kind not in ("streams", "grouped"):
        return None
    return int((options.defaults(kind) | recipe.model.mhc_options)["expansion_rate"])
