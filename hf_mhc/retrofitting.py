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

# Several Auto classes may give the same class. These are the ones that users know it by.
_PREFERRED = ("MHCForImageTextToText", "MHCForCausalLM", "MHCForSeq2SeqLM", "MHCForSpeechSeq2Seq", "MHCModel")


def retrofit(
    model: _Model,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    layers: str | Sequence[str] | None = None,
    **options: Any,
) -> _Model:
    """Give a model mHC, so that it starts out computing what it did before.

    No weight is copied: `model` itself gets the connections, and is returned. To keep a plain model as well, pass
    `copy.deepcopy(model)`. A model whose residual cannot be followed raises a ValueError, and is left as it was.

    Args:
        model: A Transformers model, or any module with a list of pre-norm residual blocks.
        example_inputs: The arguments of one call of `model`, as a tuple or a dictionary of keywords, for a trial pass
            that finds the blocks. A Transformers model needs none.
        layers: The names of the lists of blocks that get connections, or of modules that contain them. By default all
            do, and in a vision-language model those of the language model.
        **options: The mHC options.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"retrofit takes a loaded model. For {model!r}, use MHCForCausalLM.from_pretrained.")
    if any(connection_modules(model)):
        raise ValueError("This model already has mHC. Use it as it is, or load the plain base again to retrofit that.")
    if hasattr(model, "peft_config") and not isinstance(model, PreTrainedModel):
        raise ValueError(f"retrofit takes a model, not a {type(model).__name__}. Retrofit first, then wrap it.")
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
            f"A {type(model).__name__} is no Transformers model, so retrofit needs one input to find its residual "
            "blocks. Pass example_inputs=(x,), or a dictionary of keywords."
        )
    typed = registry.chosen(chosen)
    specs = discovery.module_stacks(model, typed, layers, example_inputs)
    site = Site(typed, 0, 0, registry.EPSILON)
    add_connections(model, specs, registry.CONNECTIONS[typed.connection], site, RecomputingLayer)
    fsdp.shard_like_base(model)
    watch_optimizers(model)
    return model


def _class_for(model: PreTrainedModel) -> Any:
    """Return the counterpart of the Auto class that gives the model's class. Without one, the backbone's will do."""
    for name in (*_PREFERRED, *sorted(MODEL_CLASSES, key=lambda name: name == "MHCForPreTraining")):
        mhc_class = MODEL_CLASSES[name]
        has_one = config_class_in(mhc_class.auto_class, type(model.config)) is not None
        if has_one and isinstance(model, mhc_class.family_class(model.config)):
            return mhc_class
    return MODEL_CLASSES["MHCModel"]
