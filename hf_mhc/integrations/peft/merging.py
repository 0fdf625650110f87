"""Merge an adapter so that the result computes what was trained."""

import collections

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel


def merged(model: PreTrainedModel | peft.PeftModel) -> PreTrainedModel:
    """Return the model with its adapter merged into the weights, or unchanged if it has no adapter."""
    if not isinstance(model, peft.PeftModel):
        return model
    untie_adapted(model)
    return model.merge_and_unload()


def untie_adapted(model: peft.PeftModel) -> None:
    """Give each adapted layer a weight of its own. A merge into a tied head would change the embedding too."""
    base = model.get_base_model()
    owners = collections.Counter(id(each) for module in base.modules() for each in module.parameters(recurse=False))
    adapted = {each.get_base_layer() for each in base.modules() if isinstance(each, BaseTunerLayer)}
    tied = [layer for layer in adapted if owners[id(getattr(layer, "weight", None))] > 1]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
    if tied:
        base.config.tie_word_embeddings = False
        base.config.get_text_config().tie_word_embeddings = False
        base.all_tied_weights_keys = {}
