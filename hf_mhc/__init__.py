"""Manifold-constrained hyper-connections for Transformers models. Importing this registers the Auto classes."""

import importlib
from typing import Any

import wrapt

from hf_mhc.integrations import patching

# Each name is imported at its first use, so that the command line and vLLM can start without PyTorch.
_HOMES = {
    "classes": """
        MHCForCausalLM MHCForImageTextToText MHCForSequenceClassification MHCForTokenClassification MHCModel retrofit
    """,
    "checks": "check_connection check_layout",
    "config": "MHCConfig",
    "connections": "Connection ConnectionModule Role Site StreamConnection register_connection",
    "diagnostics": "inspect",
    "integrations.trainer.callbacks": "DiagnosticsCallback TemperatureSchedule",
    "integrations.trainer.muon": "muon",
    "integrations.trainer.optim": "param_groups",
    "integrations.peft": "get_peft_model",
    "integrations.pipelines": "pipeline_stage",
    "integrations.sharded_start": "build_sharded",
    "integrations.trainer.hooks": "prepare_trainer",
    "manifolds": "Manifold register_manifold",
    "models.families": "register_layout",
    "models.layout": "Layout",
    "native": "fuse",
    "options": "Options",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [*sorted(_HOME_OF), "manifolds"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hf_mhc' has no attribute {name!r}")
    home = importlib.import_module(f"hf_mhc.{_HOME_OF.get(name, name)}")
    return getattr(home, name) if name in _HOME_OF else home


def __dir__() -> list[str]:
    return __all__


def _register_models_with(config: Any) -> None:
    config.before_use.append(lambda: importlib.import_module("hf_mhc.classes"))


wrapt.register_post_import_hook(_register_models_with, "hf_mhc.config")
wrapt.register_post_import_hook(lambda _: importlib.import_module("hf_mhc.config"), "transformers")
patching.install()
