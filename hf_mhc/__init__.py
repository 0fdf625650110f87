"""Manifold-constrained hyper-connections for PyTorch models. Importing this registers the Auto classes."""

import importlib
from typing import Any

import wrapt

from hf_mhc.integrations import patching

# Each public name is imported from its module at its first use, so that the command line and vLLM can start without
# importing PyTorch.
_NAMES_BY_MODULE = {
    "modeling": [
        "MHCConfig",
        "MHCForCausalLM",
        "MHCForImageTextToText",
        "MHCForSequenceClassification",
        "MHCForTokenClassification",
        "MHCModel",
    ],
    "retrofitting": ["retrofit"],
    "checks": ["check_connection"],
    "connections": ["Connection", "ConnectionModule", "Role", "Site", "StreamConnection", "register_connection"],
    "diagnostics": ["ablate", "inspect", "record_mappings"],
    "integrations.trainer.callbacks": ["DiagnosticsCallback", "TemperatureSchedule"],
    "integrations.trainer.muon": ["muon"],
    "integrations.trainer.optim": ["param_groups"],
    "integrations.peft.wrapping": ["get_peft_model"],
    "integrations.distributed.pipelines": ["pipeline_stage"],
    "integrations.distributed.sharded_start": ["build_sharded"],
    "integrations.trainer.hooks": ["prepare_trainer"],
    "manifolds": ["Manifold", "register_manifold"],
    "native": ["fuse"],
    "options": ["Options"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = [*sorted(_MODULE_OF), "manifolds", "nn"]


def __getattr__(name: str) -> Any:
    # Each Auto class of the installed Transformers has a counterpart, such as MHCForImageClassification.
    if name.startswith("MHC") and name not in __all__:
        return getattr(importlib.import_module("hf_mhc.modeling"), name)
    if name not in __all__:
        raise AttributeError(f"module 'hf_mhc' has no attribute {name!r}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"hf_mhc.{_MODULE_OF[name]}"), name)
    return importlib.import_module(f"hf_mhc.{name}")


def __dir__() -> list[str]:
    return __all__


# The Auto classes learn of mHC checkpoints as soon as Transformers is imported, or now if it has been.
wrapt.register_post_import_hook(lambda _: importlib.import_module("hf_mhc.auto"), "transformers")
patching.install()
