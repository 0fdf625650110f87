"""Hash the contents of what a recipe names, so that a stored run is reused only if its inputs are unchanged."""

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_mhc._upstream.transformers import optional_file
from hf_mhc.app.data import corpus, files
from hf_mhc.app.recipe import DataSource, Recipe
from hf_mhc.connections import registry
from hf_mhc.core.mhc_manifolds import MANIFOLDS
from hf_mhc.integrations.hub import model_files
from hf_mhc.integrations.peft.adapter_files import describe_base


def contents(recipe: Recipe) -> dict[str, str]:
    """Return a hash of each input except the data. An input on the Hub is identified by its commit."""
    model = recipe.model
    found = {
        "model": model.name_or_path and _model(model.name_or_path),
        "tokenizer": model.tokenizer and _saved(model.tokenizer, (model_files.TOKENIZER,)),
        "chat_template": (template := recipe.data.chat_template_text()) and _hashed(template),
    }
    if model.mhc_enabled:
        chosen = registry.typed(model.mhc_options)
        found["connection"] = _users_code(registry.CONNECTIONS[chosen.connection])
        found["manifold"] = _users_code(MANIFOLDS.get(getattr(chosen, "manifold", "")))
    return {name: value for name, value in found.items() if value}


def data(source: DataSource, streaming: bool = False) -> str:
    """Return the identity of a source's contents, from a cache that lasts for one comparison."""
    return _data(source.model_dump_json(), streaming)


def clear_caches() -> None:
    """Drop the cached hashes, because the inputs may have changed since the last comparison in this process."""
    for function in (_data, _model, _saved):
        function.cache_clear()


@functools.cache
def _data(source: str, streaming: bool) -> str:
    return corpus.identity(DataSource.model_validate_json(source), streaming)


@functools.cache
def _model(name: str) -> str:
    """Identify a model's weights and tokenizer, and those of its base if it is an adapter."""
    parts = model_files.WEIGHTS, model_files.TOKENIZER
    if (adapter := describe_base(name, {})) is None:
        return _saved(name, parts)
    where = adapter.get("base_arguments") or {}
    base = _saved(adapter["base_model_name_or_path"], parts, where.get("revision"), where.get("subfolder") or "")
    return f"{_saved(name, parts)} on {base}"


@functools.cache
def _saved(name: str, parts: Sequence[re.Pattern[str]], revision: str | None = None, subfolder: str = "") -> str:
    """Return a hash of a local folder's files that match `parts`, or the commit of a Hub repository."""
    if (folder := Path(name, subfolder)).is_dir():
        return _hashed(*(f"{file} {files.digest(str(folder / file))}" for file in model_files.in_folder(folder, parts)))
    known = (CONFIG_NAME, ADAPTER_CONFIG_NAME, "tokenizer_config.json", "tokenizer.json")
    found = (optional_file(name, file, revision=revision, subfolder=subfolder) for file in known)
    if (path := next(filter(None, found), None)) is None:
        raise ValueError(f"{name!r} holds no model and no tokenizer. Give a Hub name or a folder.")
    # The Hub's cache keeps a commit's files in a folder that is named after the commit.
    return Path(path).parents[len(Path(subfolder).parts)].name


def _users_code(kind: type | None) -> str | None:
    """Hash the source of a user's class: a plugin's whole file, or only the class if it is in the running script."""
    if kind is not None and not kind.__module__.startswith("hf_mhc."):
        # A class that was typed into an interpreter has no source.
        with contextlib.suppress(KeyError, OSError, TypeError):
            return _hashed(inspect.getsource(kind if kind.__module__ == "__main__" else sys.modules[kind.__module__]))
    return None


def _hashed(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()
