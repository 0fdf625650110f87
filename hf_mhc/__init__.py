"""Manifold-constrained hyper-connections for Transformers models. Importing this registers the Auto classes."""

from hf_mhc import manifolds
from hf_mhc.config import MHCConfig
from hf_mhc.diagnostics import inspect
from hf_mhc.integrations.peft import get_peft_model
from hf_mhc.models import (
    Layout,
    MHCForCausalLM,
    MHCForSequenceClassification,
    MHCForTokenClassification,
    MHCModel,
    check_layout,
    register_layout,
    retrofit,
)
from hf_mhc.training.callbacks import DiagnosticsCallback, TemperatureSchedule
from hf_mhc.training.optim import param_groups
from hf_mhc.training.trainer import prepare_trainer

__all__ = [
    "DiagnosticsCallback",
    "Layout",
    "MHCConfig",
    "MHCForCausalLM",
    "MHCForSequenceClassification",
    "MHCForTokenClassification",
    "MHCModel",
    "TemperatureSchedule",
    "check_layout",
    "get_peft_model",
    "inspect",
    "manifolds",
    "param_groups",
    "prepare_trainer",
    "register_layout",
    "retrofit",
]
