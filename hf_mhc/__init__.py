"""Manifold-constrained hyper-connections for Transformers models. Importing this registers the Auto classes."""

from hf_mhc import manifolds
from hf_mhc.config import MHCConfig
from hf_mhc.models import MHCForCausalLM, MHCModel, retrofit
from hf_mhc.training.optim import param_groups, prepare_trainer

__all__ = ["MHCConfig", "MHCForCausalLM", "MHCModel", "manifolds", "param_groups", "prepare_trainer", "retrofit"]
