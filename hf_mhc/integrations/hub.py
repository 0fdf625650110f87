"""Pushing to the Hub. Every route saves first, and then sends the model's own files in one commit."""

import functools
import inspect
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, hf_hub_download
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_mhc import standalone
from hf_mhc._upstream.transformers import has_native_adapter
from hf_mhc.config import CODE_FILE, MHCConfig
from hf_mhc.integrations import cards, local_paths, model_files
from hf_mhc.integrations.adapter_files import SIDECAR
from hf_mhc.integrations.adapters import is_writer
from hf_mhc.integrations.cards import CARD_FILE, update_card_file
from hf_mhc.integrations.local_paths import BASE_KEY, PathFilter
from hf_mhc.models.base import Retrofitted


@dataclass(frozen=True)
class Destination:
    """The arguments of Transformers' `push_to_hub` that say where a commit goes, and what it is called."""

    repo_id: str
    private: bool | None = None
    token: bool | str | None = None
    revision: str | None = None
    create_pr: bool = False
    commit_message: str | None = None
    commit_description: str | None = None


class Repository:
    """A destination that exists, and is private if it is meant to be."""

    def __init__(self, destination: Destination) -> None:
        self.destination, self.api = destination, HfApi(token=destination.token)
        self.name = self.api.create_repo(destination.repo_id, private=destination.private, exist_ok=True).repo_id
        if destination.private and not self.api.repo_info(self.name).private:
            raise ValueError(
                f"The repository {self.name!r} is public, and this push is private, so nothing was sent. "
                "Make it private in its settings, or choose another name."
            )
        branch = destination.revision
        # A pull request may go to a repository in which its author can make no branch.
        if branch and not branch.startswith("refs/pr/") and not destination.create_pr:
            self.api.create_branch(self.name, branch=branch, exist_ok=True)
        self.files = self.api.list_repo_files(self.name, revision=branch)
        self.paths = PathFilter(functools.cache(lambda name, kind: self.api.repo_exists(name, repo_type=kind)))

    def card(self) -> ModelCard:
        if CARD_FILE not in self.files:
            return cards.blank()
        where = self.destination
        return ModelCard.load(hf_hub_download(self.name, CARD_FILE, revision=where.revision, token=where.token))

    def commit(self, files: dict[str, Path | bytes], removed: Sequence[str]) -> CommitInfo:
        where = self.destination
        lines = [f"Pushing to {self.name}" + (f", on {where.revision}:" if where.revision else ":")]
        lines += [f"  {name}" for name in sorted(files)]
        if removed:
            lines += ["Removing there what would load in their place:", *(f"  {name}" for name in removed)]
        print(*lines, sep="\n", file=sys.stderr)
        return self.api.create_commit(
            self.name,
            [*(CommitOperationAdd(name, files[name]) for name in sorted(files)), *map(CommitOperationDelete, removed)],
            commit_message=where.commit_message or "Upload mHC model",
            commit_description=where.commit_description,
            revision=where.revision,
            create_pr=where.create_pr,
        )

    def without_paths(self, folder: Path, names: Iterable[str], prefix: str = "") -> dict[str, Path | bytes]:
        return {prefix + name: self.paths.content(folder / name) or folder / name for name in names}


def push(
    folder: Path,
    destination: Destination,
    parts: Sequence[re.Pattern[str]] = model_files.PARTS,
    adapters: Iterable[str] = ("default",),
    tags: Iterable[str] = (),
) -> CommitInfo:
    """Upload these parts of a saved mHC model or adapter, with a card. PEFT saves named `adapters` in subfolders."""
    prefixes = ["" if name == "default" else f"{name}/" for name in sorted(adapters, key="default".__ne__)]
    sidecars = {prefix: _sidecar(folder / prefix) for prefix in prefixes}
    repository = Repository(destination)
    _refuse_replacing_base(sidecars.get(""), repository)
    files: dict[str, Path | bytes] = {}
    removed: list[str] = []
    for prefix in dict.fromkeys(["", *prefixes]):
        wanted = [part for part in parts if prefix in sidecars or part is not model_files.WEIGHTS]
        names = model_files.in_folder(folder / prefix, wanted)
        files |= repository.without_paths(folder / prefix, names, prefix)
        if CONFIG_NAME in names:
            # An older checkpoint has only an import there, and the card promises more.
            names.append(CODE_FILE)
            files[prefix + CODE_FILE] = standalone.code_for(MHCConfig.from_pretrained(folder / prefix)).encode()
        there = (name.removeprefix(prefix) for name in repository.files if name.startswith(prefix))
        removed += [prefix + name for name in model_files.replaced_by(names, there)]
    files[CARD_FILE] = _card(folder, sidecars[prefixes[0]], repository, tags, model_files.RECORDS in parts).encode()
    return repository.commit(files, removed)


def push_model(model: PreTrainedModel, folder: Path, destination: Destination, **choices: Any) -> CommitInfo:
    """What `model`, which may be a PeftModel, has saved in `folder`. The `choices` are those of `push`."""
    if hasattr(model, "get_base_model"):
        return push(folder, destination, adapters=list(model.peft_config), **choices)
    if has_native_adapter(model):
        update_card_file(folder, model.config, destination.repo_id, model.public_class().__name__)
    return push(folder, destination, **choices)


class Pushable:
    """For a model or a PeftModel."""

    def push_to_hub(
        self: PreTrainedModel,
        repo_id: str,
        *,
        max_shard_size: int | str | None = "50GB",
        tags: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> CommitInfo:
        """As in Transformers, but it refuses a private push to a public repository, and leaves no older model."""
        destination = Destination(repo_id, **kwargs)
        tags = [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            return push_model(self, Path(folder), destination, tags=tags)


class Publishable(Pushable, Retrofitted):
    def complete(self, config: MHCConfig) -> None:
        super().complete(config)
        self.add_model_tags(list(cards.TAGS))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if not kwargs.pop("push_to_hub", False):
            return super().save_pretrained(save_directory, *args, **kwargs)
        folder, saving = Path(save_directory), inspect.signature(PreTrainedModel.save_pretrained).parameters
        where = {name: kwargs.pop(name) for name in list(kwargs) if name == "token" or name not in saving}
        destination = Destination(where.pop("repo_id", folder.resolve().name), **where)
        self.save_pretrained(folder, *args, **kwargs)
        if is_writer(kwargs):
            push_model(self, folder, destination, parts=[model_files.WEIGHTS], tags=self.model_tags)


def _sidecar(folder: Path) -> dict[str, Any] | None:
    """That of an adapter, or None for a whole model. Anything else is refused."""
    names = model_files.in_folder(folder, [model_files.WEIGHTS])
    if {CONFIG_NAME, ADAPTER_CONFIG_NAME} <= set(names):
        raise ValueError(f"{str(folder)!r} holds both a model and an adapter. Give each a folder of its own.")
    if model_files.has_tensors(names):
        if SIDECAR in names:
            return dict(json.loads((folder / SIDECAR).read_bytes()))
        if CONFIG_NAME in names and MHCConfig.get_config_dict(folder)[0].get("model_type") == MHCConfig.model_type:
            return None
    raise ValueError(
        f"{str(folder)!r} holds no saved mHC model. Give a folder written by hf-mhc train or hf-mhc retrofit."
    )


def _refuse_replacing_base(sidecar: dict[str, Any] | None, repository: Repository) -> None:
    if sidecar and str(sidecar[BASE_KEY]).lower() == repository.name.lower():
        raise ValueError(
            f"{repository.name!r} is this adapter's base, which the push would replace. Choose another repository."
        )


def _card(
    folder: Path, sidecar: dict[str, Any] | None, repository: Repository, tags: Iterable[str], takes_text: bool
) -> str:
    """The repository's card, unless it `takes_text` from the folder's, and someone wrote some there."""
    saved = ModelCard.load(folder / CARD_FILE) if (folder / CARD_FILE).is_file() else cards.blank()
    card = saved if takes_text and cards.is_authored(saved) else repository.card()
    tags = [*(card.data.get("tags") or ()), *(saved.data.get("tags") or ()), *tags]
    card.data = type(card.data)(**card.data.to_dict() | saved.data.to_dict() | {"tags": tags})
    if isinstance(named := card.data.get("base_model"), str) and not repository.paths.is_public(named):
        repository.paths.withheld.add(named)
        card.data["base_model"] = None
    if sidecar is None:
        cards.describe(card, MHCConfig.from_pretrained(folder), repository.name)
    else:
        usual = "MHCForImageTextToText" if sidecar.get("is_multimodal") else "MHCForCausalLM"
        base = sidecar[BASE_KEY] if repository.paths.is_public(sidecar[BASE_KEY] or "") else None
        if base is None:
            print("The adapter's base is not on the Hub, so whoever loads the adapter must bring it.", file=sys.stderr)
        cards.describe_adapter(card, sidecar["options"], base, repository.name, cards.adapted_class_in(saved) or usual)
    text = str(card)
    for path in filter(local_paths.is_absolute, sorted(repository.paths.withheld, key=len, reverse=True)):
        text = text.replace(path, local_paths.WITHHELD)
    return text
