"""Manifold-constrained hyper-connections for PyTorch models. Importing this registers the Auto classes."""

import importlib
from typing import Any

import wrapt

from hf_mhc.integrations import patching

# Each name is imported at its first use, so that the command line and vLLM can start without PyTorch.
_HOMES = {
    "modeling": """
        MHCConfig MHCForCausalLM MHCForImageTextToText MHCForSequenceClassification MHCForTokenClassification MHCModel
    """,
    "retrofitting": "retrofit",
    "checks": "check_connection",
    "connections": "Connection ConnectionModule Role Site StreamConnection register_connection",
    "diagnostics": "inspect",
    "integrations.trainer.callbacks": "DiagnosticsCallback TemperatureSchedule",
    "integrations.trainer.muon": "muon",
    "integrations.trainer.optim": "param_groups",
    "integrations.peft.wrapping": "get_peft_model",
    "integrations.distributed.pipelines": "pipeline_stage",
    "integrations.distributed.sharded_start": "build_sharded",
    "integrations.trainer.hooks": "prepare_trainer",
    "manifolds": "Manifold register_manifold",
    "native": "fuse",
    "options": "Options",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [*sorted(_HOME_OF), "manifolds", "nn"]


def __getattr__(name: str) -> Any:
    # Each Auto class of the installed Transformers has a counterpart, such as MHCForImageClassification.
    if name.startswith("MHC") and name not in __all__:
        return getattr(importlib.import_module("hf_mhc.modeling"), name)
    if name not in __all__:
        raise AttributeError(f"module 'hf_mhc' has no attribute {name!r}")
    home = importlib.import_module(f"hf_mhc.{_HOME_OF.get(name, name)}")
    return getattr(home, name) if name in _HOME_OF else home


def __dir__() -> list[str]:
    return __all__


wrapt.register_post_import_hook(lambda _: importlib.import_module("hf_mhc.auto"), "transformers")
patching.install()
