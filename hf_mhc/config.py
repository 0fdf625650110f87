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
    """The core's config with validation. `MHCConfig` adds the model classes, which this module cannot import."""

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        return options.defaults()

    def pop_options(self, values: dict[str, Any]) -> dict[str, Any]:
        return options.pop_options(values, self.option_values["connection"])

    def with_changes(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return all options, updated with those in `chosen`.

        If the kind of connection changes, an option that was at the old kind's default takes the new kind's default.
        """
        old_kind = self.option_values["connection"]
        chosen = options.validate(chosen, old_kind)
        old_defaults = options.defaults(old_kind)
        new_defaults = options.defaults(chosen.get("connection", old_kind))
        kept = {
            name: value
            for name, value in self.option_values.items()
            if name in new_defaults and value != old_defaults[name]
        }
        return new_defaults | kept | chosen

    def set_options(self, chosen: dict[str, Any]) -> None:
        """Update the config's options with those in `chosen`, and check that all of them fit together."""
        # The base's own config may have mixture-of-depths turned on.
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
    """Tell whether `model.config` is an mHC config, as it is for an mHC model and for a wrapper such as a PeftModel."""
    return isinstance(getattr(model, "config", None), BaseConfig)


def is_multimodal(config: BaseConfig) -> bool:
    """Tell whether the base's config has a nested text config."""
    return hasattr(config.base_config, "text_config")


def require_mhc(model: Any, subject: str = "This model") -> None:
    """Raise a ValueError unless `has_mhc(model)`. The message calls the model `subject`."""
    if not has_mhc(model):
        raise ValueError(f"{subject} has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")
