"""Transformers models with mHC."""

from hf_mhc.models.modeling import MHCForCausalLM, MHCModel, retrofit

__all__ = ["MHCForCausalLM", "MHCModel", "retrofit"]
