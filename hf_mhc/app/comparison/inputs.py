"""What a recipe's names stand for today. A stored run counts only for the same contents."""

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
    """A hash of each input but the data. For what is on the Hub, its commit."""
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
    return _data(source.model_dump_json(), streaming)


def forget() -> None:
    """Within one comparison, each input is read once."""
    for function in (_data, _model, _saved):
        function.cache_clear()


@functools.cache
def _data(source: str, streaming: bool) -> str:
    return corpus.identity(DataSource.model_validate_json(source), streaming)


@functools.cache
def _model(name: str) -> str:
    parts = model_files.WEIGHTS, model_files.TOKENIZER
    if (adapter := describe_base(name, {})) is None:
        return _saved(name, parts)
    where = adapter.get("base_arguments") or {}
    base = _saved(adapter["base_model_name_or_path"], parts, where.get("revision"), where.get("subfolder") or "")
    return f"{_saved(name, parts)} on {base}"


@functools.cache
def _saved(name: str, parts: Sequence[re.Pattern[str]], revision: str | None = None, subfolder: str = "") -> str:
    if (folder := Path(name, subfolder)).is_dir():
        return _hashed(*(f"{file} {files.digest(str(folder / file))}" for file in model_files.in_folder(folder, parts)))
    known = (CONFIG_NAME, ADAPTER_CONFIG_NAME, "tokenizer_config.json", "tokenizer.json")
    found = (optional_file(name, file, revision=revision, subfolder=subfolder) for file in known)
    if (path := next(filter(None, found), None)) is None:
        raise ValueError(f"{name!r} holds no model and no tokenizer. Give a Hub name or a folder.")
    # The cache keeps each commit's files in a folder of its name.
    return Path(path).parents[len(Path(subfolder).parts)].name


def _users_code(kind: type | None) -> str | None:
    """Of a plugin, the whole file. Of a script, which also holds the comparison, only the class."""
    if kind is not None and not kind.__module__.startswith("hf_mhc."):
        # What was typed into an interpreter has no source.
        with contextlib.suppress(KeyError, OSError, TypeError):
            return _hashed(inspect.getsource(kind if kind.__module__ == "__main__" else sys.modules[kind.__module__]))
    return None


def _hashed(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()
