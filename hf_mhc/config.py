"""The core's config with validated options, and with the kinds of connection that users have registered."""

from typing import Any

from hf_mhc import options
from hf_mhc.connections import Connection, registry
from hf_mhc.core.mhc_config import BaseConfig

# Transformers passes these to any config, although a config need not have them as attributes.
_COMMON_ARGUMENTS = {"name_or_path", "attn_implementation", "experts_implementation", "quantization_config"}
# Users add these to a config.json, whether or not its family still has them.
_OLDER_SETTINGS = {"rope_theta", "torch_dtype"}


class ValidatedConfig(BaseConfig):
    """All of `MHCConfig` but its model classes."""

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        return options.defaults()

    def pop_options(self, values: dict[str, Any]) -> dict[str, Any]:
        return options.pop_options(values, self.option_values["connection"])

    def with_changes(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return the options with those that are `chosen`. What was at an old kind's default takes the new kind's."""
        current = self.option_values
        chosen, usual = options.validate(chosen, current["connection"]), options.defaults(current["connection"])
        new = options.defaults(chosen.get("connection", current["connection"]))
        return new | {name: value for name, value in current.items() if name in new and value != usual[name]} | chosen

    def set_options(self, chosen: dict[str, Any]) -> None:
        """Change some options, and check all of them as a whole."""
        options.validate({"use_mixture_of_depths": vars(self).get("use_mixture_of_depths", False)})
        self.option_values = registry.resolve(self.with_changes(chosen))

    def refuse_unknown(self, settings: dict[str, Any]) -> None:
        for name in settings.keys() - _COMMON_ARGUMENTS - _OLDER_SETTINGS:
            if not hasattr(self.base_config, name):
                raise options.unknown("mHC option", name, self.option_values)

    def kind_and_options(self) -> tuple[type[Connection], Any]:
        chosen = registry.typed(self.option_values)
        return registry.CONNECTIONS[chosen.connection], chosen


def has_mhc(model: Any) -> bool:
    """Tell whether `model` is a Transformers model with an mHC config, or shows the config of one."""
    return isinstance(getattr(model, "config", None), BaseConfig)


def is_multimodal(config: BaseConfig) -> bool:
    """Tell whether the config has a text config within it."""
    return hasattr(config.base_config, "text_config")


def require_mhc(model: Any, subject: str = "This model") -> None:
    """Raise a ValueError unless `has_mhc(model)`."""
    if not has_mhc(model):
        raise ValueError(f"{subject} has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")
