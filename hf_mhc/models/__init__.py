"""Transformers models with mHC."""

from hf_mhc.models.families import Layout, register_layout
from hf_mhc.models.layout_check import check_layout
from hf_mhc.models.modeling import (
    MHCForCausalLM,
    MHCForSequenceClassification,
    MHCForTokenClassification,
    MHCModel,
    retrofit,
)

__all__ = [
    "Layout",
    "MHCForCausalLM",
    "MHCForSequenceClassification",
    "MHCForTokenClassification",
    "MHCModel",
    "check_layout",
    "register_layout",
    "retrofit",
]
