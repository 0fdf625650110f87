"""Load a checkpoint into a sentence-transformers model that has an adapter on an mHC model.

That library's Trainer builds a second model from the checkpoint, and copies its weights. It builds an adapter's base
with the Auto classes, which cannot give a plain base its connections. So we load the adapter in place.
"""

import json
from pathlib import Path
from typing import Any

from torch import nn

from hf_mhc.connections.base import roles_of
from hf_mhc.integrations.trainer.optim import has_adapter


def needs_loading_in_place(model: nn.Module) -> bool:
    """Tell whether `model` is a sentence-transformers model with an adapter."""
    is_from_library = any(base.__module__.startswith("sentence_transformers.") for base in type(model).__mro__)
    return is_from_library and has_adapter(model)


def load_checkpoint(model: nn.Module, checkpoint: str | Path) -> None:
    """Load each module of `model` from its folder in `checkpoint`."""
    if not (listing := Path(checkpoint, "modules.json")).is_file():
        raise ValueError(f"{str(checkpoint)!r} lacks modules.json. Give a checkpoint that this trainer has saved.")
    for entry in json.loads(listing.read_bytes()):
        _load_module(model.get_submodule(entry["name"]), Path(checkpoint, entry["path"]))


def _load_module(module: Any, folder: Path) -> None:
    from hf_mhc.integrations.peft import wrapping as peft

    # A router saves the modules of each route in folders of their own.
    if routes := getattr(module, "sub_modules", None):
        folders = json.loads((folder / module.config_file_name).read_bytes())["structure"]
        for route, steps in routes.items():
            for step, name in zip(steps, folders[route], strict=True):
                _load_module(step, folder / name)
    elif roles_of(module) and has_adapter(module):
        for part in peft.adapted_parts(module):
            peft.reload_adapter(part, folder)
    elif module.state_dict():
        module.load_state_dict(type(module).load(str(folder)).state_dict())
