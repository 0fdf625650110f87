"""Pushing to the Hub. Each route chooses its files, and hands them to `rules.upload`."""

import dataclasses
import inspect
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mhc.integrations.hub import cards, model_files, rules
from hf_mhc.integrations.hub.cards import TAGS
from hf_mhc.integrations.hub.repository import Destination, Repository
from hf_mhc.integrations.hub.section import write_adapter_card
from hf_mhc.integrations.processes import is_writer

__all__ = [
    "TAGS",
    "Destination",
    "Repository",
    "push",
    "push_model",
    "push_to_hub",
    "save_and_push",
    "write_adapter_card",
]

_DESTINATION_ARGUMENTS = {field.name for field in dataclasses.fields(Destination)}
_SAVE_ARGUMENTS = inspect.signature(PreTrainedModel.save_pretrained).parameters.keys() - {"self", "kwargs"}
# Transformers 4 took these, and scripts still pass them.
_IGNORED_ARGUMENTS = {"safe_serialization", "save_function", "use_temp_dir"}


def push(folder: Path, destination: Destination) -> CommitInfo:
    """Push the mHC model or adapter that loads from `folder`, with its tokenizer, records and card."""
    names = model_files.in_folder(folder)
    if model_files.is_adapter(names) and model_files.has_whole_model(names):
        raise ValueError(f"{str(folder)!r} holds both a model and an adapter. Give each a folder of its own.")
    if not model_files.has_weights(names) or not model_files.is_mhc(folder):
        raise ValueError(
            f"{str(folder)!r} holds no saved mHC model. Give a folder written by hf-mhc train or hf-mhc retrofit."
        )
    return rules.upload(folder, names, destination)


def push_to_hub(
    self: PreTrainedModel | PreTrainedConfig, repo_id: str, *, tags: str | Iterable[str] | None = None, **kwargs: Any
) -> CommitInfo | None:
    """Save this model, adapter or config, and push the files that the save wrote.

    It takes the arguments of Transformers' `push_to_hub`. A private push to a public repository is refused, and so is
    an adapter's push to a repository that holds a whole model.
    """
    destination, saving = _split_arguments(kwargs | {"repo_id": repo_id})
    return push_model(self, destination, tags=[tags] if isinstance(tags, str) else tags or (), **saving)


def save_and_push(model: PreTrainedModel | PreTrainedConfig, directory: str | os.PathLike[str], **kwargs: Any) -> None:
    """Do what `save_pretrained(directory, push_to_hub=True, **kwargs)` asks for."""
    folder = Path(directory)
    destination, saving = _split_arguments(kwargs | {"repo_id": kwargs.get("repo_id") or folder.resolve().name})
    # Saving empties the state_dict that it is given, and the push saves a second time, so the first save gets a copy.
    copied = {} if saving.get("state_dict") is None else {"state_dict": dict(saving["state_dict"])}
    model.save_pretrained(folder, **saving | copied)
    push_model(model, destination, scratch_in=folder if folder.is_dir() else None, **saving)


def push_model(
    model: PreTrainedModel | PreTrainedConfig,
    destination: Destination,
    tags: Iterable[str] = (),
    scratch_in: Path | None = None,
    **saving: Any,
) -> CommitInfo | None:
    """Save `model` into an empty folder and push that, so that no file of the user's or of another save is sent.

    Every process of a distributed run must call this. It returns the commit on rank 0, and None on the others.
    """
    with tempfile.TemporaryDirectory(prefix=rules.SCRATCH_PREFIX, dir=scratch_in) as name:
        model.save_pretrained(name, **saving)
        if not is_writer(saving):
            return None
        folder = Path(name)
        cards.mark_as_generated(folder)
        return rules.upload(folder, model_files.all_below(folder), destination, model, tags)


def _split_arguments(kwargs: dict[str, Any]) -> tuple[Destination, dict[str, Any]]:
    """Return the destination and the arguments of the save.

    Unknown arguments are refused, because a misspelt `private` would otherwise end in a public push.
    """
    if unknown := kwargs.keys() - _DESTINATION_ARGUMENTS - _SAVE_ARGUMENTS - _IGNORED_ARGUMENTS:
        known = ", ".join(sorted(_DESTINATION_ARGUMENTS))
        raise TypeError(f"A push takes no argument {min(unknown)!r}. It takes {known}, and those of save_pretrained.")
    destination = Destination(**{name: kwargs[name] for name in kwargs.keys() & _DESTINATION_ARGUMENTS})
    return destination, {name: kwargs[name] for name in (kwargs.keys() & _SAVE_ARGUMENTS) - _DESTINATION_ARGUMENTS}
