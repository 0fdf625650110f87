"""`MHCConfig`: the mHC options around a base model's config, and their stored form."""

import os
from pathlib import Path
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, LlamaConfig, PreTrainedConfig

from hf_mhc import options

FORMAT_VERSION = 1

_SHIM_MODULE = "modeling_mhc"
AUTO_CLASSES = {
    "AutoConfig": "MHCConfig",
    "AutoModel": "MHCModel",
    "AutoModelForCausalLM": "MHCForCausalLM",
    "AutoModelForSequenceClassification": "MHCForSequenceClassification",
    "AutoModelForTokenClassification": "MHCForTokenClassification",
}
# A family's own class would find `text_config` and load the base without its connections. It stops at a
# weights file that it cannot read, and prints that file's name.
_PLAIN_LOAD_GUARD = {"transformers_weights": "(this is an mHC checkpoint: load it with hf_mhc.MHCForCausalLM)"}
_OWN = frozenset(options.DEFAULTS).union(
    ("text_config", "base_model_name", "architectures", "transformers_version", "_name_or_path", "_heterogeneity_spec")
)
# Transformers passes these to any config, although a config need not have them as attributes.
_COMMON_ARGUMENTS = frozenset({"name_or_path", "attn_implementation", "experts_implementation", "quantization_config"})


class MHCConfig(PreTrainedConfig):
    """The config of an mHC model.

    Any attribute that is not an mHC option is read from, and written to, `text_config`.

    Args:
        text_config: The base model's config, or its dictionary with a `model_type`.
        base_model_name: The pretrained model that was retrofitted, for the model card.
        expansion_rate: The number of residual streams.
        sinkhorn_iters: The rounds of Sinkhorn normalisation.
        gating_init: The initial gain of the input-dependent part of each connection.
        checkpoint: Whether to recompute each layer's activations in the backward pass.
        full_prec_under_bitnet: False makes the projections ternary, in a BitNet model.
        manifold: What constrains the mixing: "sinkhorn", "permutations", "simplex", "identity" or "unconstrained".
            With history connections it is "simplex", their default, or "softmax".
        connection: "streams", or "history" for a single stream whose skip mixes its last states.
        boundary: "mean", or "learned" for projections into and out of the streams.
        dynamic: False makes each connection the same for every token.
        channel_gains: Whether each channel of what a sublayer reads and writes has a gain. For a frozen base.
        history_size: The number of states that a history connection mixes.
        mixing_temperature: Divides the mixing logits.
        identity_floor: The least share of a stream's own state, or of the latest one.
    """

    model_type = "mhc"
    # TRL reads this of any class that Transformers lacks. Once this package is imported, there is no code to fetch.
    auto_map: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        base_model_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_format(kwargs.pop("format_version", FORMAT_VERSION))
        chosen = options.pop_options(kwargs)
        super().__init__()
        self.__dict__.update(options.merge(options.DEFAULTS, chosen), base_model_name=base_model_name)
        self.text_config = _as_config(text_config)
        for name, value in kwargs.items():
            if name in ("model_type", "auto_map"):
                continue
            if not hasattr(self, name) and name not in _COMMON_ARGUMENTS:
                raise options.unknown("mHC option", name, options.DEFAULTS)
            setattr(self, f"_{name}" if name.endswith("_implementation") else name, value)

    @property
    def mhc_options(self) -> dict[str, Any]:
        """Every mHC option, by name."""
        return {name: getattr(self, name) for name in options.DEFAULTS}

    @property
    def per_layer_config(self) -> Any:
        return self.text_config.per_layer_config

    def validate(self) -> None:
        """Options are checked as they are set, and the rest is the base's."""
        self.text_config.validate()

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.text_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in options.NAMES:
            self.__dict__.update(options.validate({name: value}))
        elif name == "text_config":
            options.validate({"use_mixture_of_depths": getattr(value, "use_mixture_of_depths", False)})
            self.__dict__[name] = value
            self._mirror()
        elif name in _OWN or "text_config" not in vars(self) or isinstance(getattr(type(self), name, None), property):
            super().__setattr__(name, value)
        else:
            setattr(self.text_config, name, value)
            self._mirror()

    def _mirror(self) -> None:
        # The settings that every config has are class attributes too, out of reach of `__getattr__`.
        own, base = self.__dict__, vars(self.text_config)
        own.update({name: base[name] for name in (own.keys() - _OWN) & base.keys()})

    def __delattr__(self, name: str) -> None:
        self.__dict__.pop(name, None)
        if name not in _OWN:
            delattr(self.text_config, name)

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = super().to_dict()
        stored["text_config"].pop("_name_or_path", None)
        stored["text_config"].pop("auto_map", None)
        stored["text_config"].update(_PLAIN_LOAD_GUARD)
        stored["format_version"] = FORMAT_VERSION
        stored["auto_map"] = {auto: f"{_SHIM_MODULE}.{name}" for auto, name in AUTO_CLASSES.items()}
        return stored

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Read an mHC config or a plain one. Transformers would warn about the latter, as when PEFT saves."""
        stored, rest = cls.get_config_dict(pretrained_model_name_or_path, **kwargs)
        return cls.from_dict(stored, **rest)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Read a stored mHC config, or put mHC options around a plain one."""
        if config_dict.get("model_type", cls.model_type) != cls.model_type:
            config_dict = {"text_config": config_dict}
        chosen = options.pop_options(kwargs)
        return super().from_dict(config_dict | chosen, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write `config.json`, and the one-line module that `trust_remote_code=True` imports."""
        super().save_pretrained(save_directory, push_to_hub, **kwargs)
        shim = f"from hf_mhc import {', '.join(sorted(AUTO_CLASSES.values()))}\n"
        Path(save_directory, f"{_SHIM_MODULE}.py").write_text(shim, encoding="utf-8")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registration would make every later save copy this package's source."""


def require_mhc(model: Any, subject: str = "This model") -> None:
    if not isinstance(getattr(model, "config", None), MHCConfig):
        raise ValueError(f"{subject} has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")


def check_format(version: Any) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has mHC format version {version!r}, and this hf-mhc reads up to version "
            f"{FORMAT_VERSION}. Upgrade hf-mhc."
        )


def _as_config(text_config: PreTrainedConfig | dict[str, Any] | None) -> PreTrainedConfig:
    if text_config is None:
        return LlamaConfig()
    if isinstance(text_config, dict):
        model_type = text_config.get("model_type")
        if model_type not in CONFIG_MAPPING:
            raise ValueError(
                f"The base model's type is {model_type!r}, which this version of transformers does not know. "
                "Give a model_type such as 'llama', or upgrade transformers."
            )
        fields = {name: value for name, value in text_config.items() if (name, value) not in _PLAIN_LOAD_GUARD.items()}
        text_config = CONFIG_MAPPING[model_type](**fields)
    if isinstance(text_config, MHCConfig):
        raise ValueError("This config already has mHC. Use it as it is, or pass its `text_config`.")
    if not isinstance(text_config, PreTrainedConfig):
        raise ValueError(
            f"text_config must be a config such as LlamaConfig(...), not {text_config!r}. "
            "To start from a checkpoint, use MHCForCausalLM.from_pretrained."
        )
    return text_config
