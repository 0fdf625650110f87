"""The section of a model card that names the base and the options, and says how to load the model."""

import json
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from hf_mhc.config import has_mhc
from hf_mhc.connections import registry
from hf_mhc.core.mhc_config import stored_base
from hf_mhc.integrations.hub import model_files
from hf_mhc.integrations.hub.cards import CARD_FILE, SECTION, SUMMARY, Card
from hf_mhc.integrations.hub.local_paths import BASE_KEY, is_absolute
from hf_mhc.integrations.hub.model_files import CODE_FILE
from hf_mhc.integrations.hub.repository import Repository
from hf_mhc.integrations.patching import SIDECAR
from hf_mhc.options import defaults

_MHC = "manifold-constrained hyper-connections ([mHC](https://arxiv.org/abs/2512.24880))"
_INSTALL = "which is not on PyPI. Run `pip install .` in a clone of its repository."
_NEEDS_PACKAGE = f"It needs the hf-mhc package, {_INSTALL}"
_NEEDS_AUTHORS_CLASS = (
    "It was saved from a class of its author's own, whose code is not in this repository. Load it with that class: "
    f"another would give a different model. {_NEEDS_PACKAGE}"
)
_LIBRARIES = ("hf_mhc", "transformers", "peft", "torch")


def describe(card: Card, folder: Path, names: Collection[str], repository: Repository, model: Any) -> None:
    """Put the section into `card`, for a save that wrote the files `names`. `model` is what was saved, or None."""
    subfolder = model_files.adapter_subfolder(names)
    if (
        _only_contains_mhc(model)
        or model_files.MODULES_FILE in names
        or not model_files.is_mhc(folder / (subfolder or ""))
    ):
        base = library = None
        text = f"A model in it has {_MHC}. {_NEEDS_PACKAGE} Run `import hf_mhc` before you load it."
    elif subfolder is None:
        stored = json.loads((folder / CONFIG_NAME).read_bytes())
        library = "transformers"
        base = stored.get("base_model_name")
        base = None if base and is_absolute(base) else base
        text = _for_model(folder, stored, base, repository.name, model)
    else:
        sidecar = json.loads((folder / subfolder / SIDECAR).read_bytes())
        library = "peft"
        base = sidecar[BASE_KEY]
        if not repository.paths.is_public(base or ""):
            base = None
            print("The adapter's base is not on the Hub, so whoever loads the adapter must bring it.", file=sys.stderr)
        loader = _stored_loader(folder, sidecar) if model is None else _loader(model)
        text = _for_adapter(sidecar["options"], base, repository.name, subfolder.rstrip("/"), loader)
    # If the old section names the card's base_model, then a previous push wrote it, for the model that is replaced.
    if _as_code(str(card.data.get("base_model"))) in (card.block(SECTION) or ""):
        card.data.pop("base_model", None)
    if base and "/" in base and repository.paths.is_public(base):
        card.data.setdefault("base_model", base)
    if library and card.data.get("library_name") in (None, "transformers", "peft"):
        card.data["library_name"] = library
    _put(card, repository.name, text)


def write_adapter_card(model: Any, directory: str | os.PathLike[str]) -> None:
    """Put the section into the card that PEFT has saved for `model`. It records which class loads the adapter."""
    folder = Path(directory)
    card = Card.in_folder(folder)
    # PEFT names a local base by its path, which the Hub rejects.
    if isinstance(base := card.data.get("base_model"), str) and Path(base).is_dir():
        del card.data["base_model"]
    card.data["tags"] = [tag for tag in card.tags if not tag.startswith("base_model:adapter:")]
    card.add_tags(())
    config = model.config
    _put(card, folder.name, _for_adapter(config.mhc_options, config.base_model_name, folder.name, "", _loader(model)))
    (folder / CARD_FILE).write_bytes(card.encode())


def auto_class(stored: Mapping[str, Any]) -> str | None:
    """Return the Auto class that gives the class which saved this `config.json`, or None if none does."""
    saved_by = stored.get("architectures") or ()
    fitting = (auto for auto, target in stored.get("auto_map", {}).items() if target.rpartition(".")[2] in saved_by)
    return next(fitting, None)


def _put(card: Card, title: str, text: str) -> None:
    """Put `text` into the card's section, and give the card a title if it has no other text."""
    if not card.written_lines() and card.block(SUMMARY) is None:
        card.put(SUMMARY, f"# {_as_code(title)}")
    card.put(SECTION, f"## Hyper-connections\n\n{text}")


def _for_model(folder: Path, stored: dict[str, Any], base: str | None, repo_id: str, model: Any) -> str:
    """Return the section's text for a whole model, whose `config.json` is `stored`."""
    family = (stored_base(stored) or {})["model_type"]
    options = {name: stored.get(name, usual) for name, usual in defaults(stored.get("connection")).items()}
    origin = f"retrofitted from {_as_code(base)}" if base else "built from a config"
    opening = f"A {family} model with {_MHC}, {origin}.\n\n{_table(options)}\n\n"
    auto = auto_class(stored)
    if auto is None or (model is not None and _loader(model) is None):
        return opening + _NEEDS_AUTHORS_CLASS
    call = f"from transformers import {auto}\n\nmodel = {auto}.from_pretrained({repo_id!r}"
    with_package = _code_block(f"import hf_mhc  # registers the model type\n{call})")
    if not registry.is_built_in(options):
        custom_parts = "Its author's own connection or manifold must be registered first."
        return f"{opening}{custom_parts} {_NEEDS_PACKAGE} Then:\n\n{with_package}"
    if not _has_standalone_code(folder):
        return f"{opening}{_NEEDS_PACKAGE} Then:\n\n{with_package}"
    return (
        f"{opening}It loads with PyTorch and Transformers alone. This runs `{CODE_FILE}`, so read that first:\n\n"
        f"{_code_block(f'{call}, trust_remote_code=True)')}\n\n"
        f"It runs faster, and with no remote code, on the hf-mhc package, {_INSTALL} Then:\n\n{with_package}"
    )


def _for_adapter(options: Mapping[str, Any], base: str | None, repo_id: str, subfolder: str, loader: str | None) -> str:
    """Return the section's text for an adapter. `loader` names the class that loads it, if the package has one."""
    origin = _as_code(base) if base else "a base that is not on the Hub"
    opening = f"An adapter with {_MHC}, for {origin}.\n\n{_table(options)}\n\n"
    if loader is None:
        return opening + _NEEDS_AUTHORS_CLASS
    source = f"{repo_id!r}, subfolder={subfolder!r}" if subfolder else repr(repo_id)
    if base:
        code = f"from hf_mhc import {loader}\n\nmodel = {loader}.from_pretrained({source})"
        remark = "The call loads its base too, and returns a `PeftModel`."
    else:
        arguments = "".join(f", {name}={value!r}" for name, value in registry.in_effect(options).items())
        code = (
            f"from hf_mhc import {loader}\nfrom peft import PeftModel\n\n"
            f"base = {loader}.from_pretrained(BASE{arguments})\nmodel = PeftModel.from_pretrained(base, {source})"
        )
        remark = "`BASE` is the model that it was trained on."
    return f"{opening}{_NEEDS_PACKAGE} Then:\n\n{_code_block(code)}\n\n{remark}"


def _only_contains_mhc(model: Any) -> bool:
    """Tell whether `model` only contains an mHC model. Loading that one alone would drop the rest."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return model is not None and not (isinstance(inner, PreTrainedModel) and has_mhc(inner))


def _has_standalone_code(folder: Path) -> bool:
    """Tell whether the folder's code runs without the package. Some stored checkpoints only import from it."""
    path = folder / CODE_FILE
    return path.is_file() and not re.search(rb"^(from|import) hf_mhc\b", path.read_bytes(), re.MULTILINE)


def _loader(model: Any) -> str | None:
    """Return the name of the package's class that loads `model`, or None if that would drop a user's `forward`."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    kinds = [kind for part in parts for kind in type(part).__mro__]
    if any("forward" in vars(kind) and kind.__module__.partition(".")[0] not in _LIBRARIES for kind in kinds):
        return None
    outermost = type(next(filter(has_mhc, parts)))
    ours = (kind.__name__ for kind in outermost.__mro__ if kind.__module__.startswith("hf_mhc."))
    return next((name for name in ours if name.startswith("MHC")), None)


def _stored_loader(folder: Path, sidecar: Mapping[str, Any]) -> str | None:
    """Return what `_loader` gave when the adapter in `folder` was saved."""
    text = Card.in_folder(folder).text
    if _NEEDS_AUTHORS_CLASS in text:
        return None
    if named := re.search(r"^from hf_mhc import (MHC\w+)$", text, re.MULTILINE):
        return named[1]
    return "MHCForImageTextToText" if sidecar.get("is_multimodal") else "MHCForCausalLM"


def _table(options: Mapping[str, Any]) -> str:
    rows = [f"| `{name}` | {_as_cell(str(value))} |" for name, value in registry.in_effect(options).items()]
    return "\n".join(["| option | value |", "|---|---|", *rows])


def _code_block(code: str) -> str:
    return f"```python\n{code}\n```"


def _as_cell(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9.-]+", text) else _as_code(text).replace("|", r"\|")


def _as_code(text: str) -> str:
    """Return `text` as a Markdown code span, in which nothing is markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
