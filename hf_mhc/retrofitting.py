"""`retrofit`: give connections to a model that is already built."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hf_mhc import options as mhc_options
from hf_mhc.connections import registry
from hf_mhc.core.mhc_config import config_class_in
from hf_mhc.core.mhc_connection import Site, connection_modules
from hf_mhc.core.mhc_stack import add_connections
from hf_mhc.integrations.distributed import fsdp
from hf_mhc.integrations.trainer.slow_rate_warning import watch_optimizers
from hf_mhc.modeling import MODEL_CLASSES, MHCConfig
from hf_mhc.models import discovery, loading, origin
from hf_mhc.models.stacks import RecomputingLayer

_Model = TypeVar("_Model", bound=nn.Module)

# Several Auto classes may map to the same model class. These are tried first, because users know them best.
_PREFERRED = ("MHCForImageTextToText", "MHCForCausalLM", "MHCForSeq2SeqLM", "MHCForSpeechSeq2Seq", "MHCModel")


def retrofit(
    model: _Model,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    layers: str | Sequence[str] | None = None,
    **options: Any,
) -> _Model:
    """Add mHC connections to a model in place, initialised so that it computes what it did before.

    No weight is copied. To keep a plain model as well, pass `copy.deepcopy(model)`.

    Args:
        model: A Transformers model, or any module with a list of pre-norm residual blocks.
        example_inputs: The arguments of one call of `model`, as a tuple or a dictionary of keywords. The model is run
            on them to find its residual blocks. A Transformers model usually needs none.
        layers: The names of the lists of blocks that get connections, or of modules that contain such lists. By
            default, all lists get them, and in a vision-language model only those of the language model.
        **options: The mHC options, such as `expansion_rate` and `manifold`.

    Returns:
        `model` itself.

    Raises:
        ValueError: If an option is invalid, or the model's blocks cannot have connections. The message gives the
            reason, and the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"retrofit takes a loaded model. For {model!r}, use MHCForCausalLM.from_pretrained.")
    if any(connection_modules(model)):
        raise ValueError("This model already has mHC. Use it as it is, or load the plain base again to retrofit that.")
    if hasattr(model, "peft_config") and not isinstance(model, PreTrainedModel):
        raise ValueError(
            f"retrofit takes a model, not a {type(model).__name__}. Retrofit the base first, then add the adapter."
        )
    chosen = mhc_options.validate(options)
    if isinstance(model, PreTrainedModel):
        config = MHCConfig(model.config, loading.public_name(model.name_or_path), **chosen)
        config.has_plain_base = True
        if example_inputs is not None or layers is not None:
            config.stacks = discovery.stored_stacks(model, config, layers, example_inputs)
        _class_for(model).connect(model, config)
        origin.note(model, origin.origin_of_retrofitted(model))
        return model

    if example_inputs is None:
        raise ValueError(
            f"A {type(model).__name__} is not a Transformers model, so retrofit must run it to find its residual "
            "blocks. Pass example_inputs=(x,), or a dictionary of keywords."
        )
    typed_options = registry.chosen(chosen)
    specs = discovery.module_stacks(model, typed_options, layers, example_inputs)
    site = Site(typed_options, 0, 0, registry.EPSILON)
    add_connections(model, specs, registry.CONNECTIONS[typed_options.connection], site, RecomputingLayer)
    fsdp.shard_like_base(model)
    watch_optimizers(model)
    return model


def _class_for(model: PreTrainedModel) -> Any:
    """Return the mHC counterpart of the Auto class that builds the model's class, or `MHCModel` if none does."""
    # AutoModelForPreTraining maps to the classes of other tasks too, so it is tried last.
    for name in (*_PREFERRED, *sorted(MODEL_CLASSES, key=lambda name: name == "MHCForPreTraining")):
        mhc_class = MODEL_CLASSES[name]
        supports_family = config_class_in(mhc_class.auto_class, type(model.config)) is not None
        if supports_family and isinstance(model, mhc_class.family_class(model.config)):
            return mhc_class
    return MODEL_CLASSES["MHCModel"]
