"""Register the model type "mhc" with `AutoConfig`, without the cost of importing any model."""

from typing import Any

from transformers import AutoConfig


class MHCConfig:
    """A placeholder that forwards to the real `MHCConfig`, which is imported only when an mHC checkpoint is loaded."""

    model_type = "mhc"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _real_class()(*args, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return _real_class().from_dict(config_dict, **kwargs)


def _real_class() -> Any:
    from hf_mhc import modeling

    return modeling.MHCConfig


AutoConfig.register(MHCConfig.model_type, MHCConfig)
