"""The rules of a push. Every route ends in `upload`, and nothing else makes a commit."""

import json
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import CommitInfo
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_FILE, CONFIG_NAME

from hf_mhc.integrations.hub import cards, model_files, section
from hf_mhc.integrations.hub.cards import CARD_FILE, Card
from hf_mhc.integrations.hub.repository import Destination, Repository

# The name begins with an underscore, because Trainer's own uploads skip such folders.
SCRATCH_PREFIX = "_push-"

_PICKLED_ARGUMENTS = "training_args.bin"  # It is never sent, since it holds local paths and any hub_token.
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"


def upload(
    folder: Path,
    names: Iterable[str],
    destination: Destination,
    model: Any = None,
    tags: Iterable[str] = (),
    metadata: Mapping[str, Any] | None = None,
) -> CommitInfo:
    """Send these files of `folder` in one commit, without local paths and with a card.

    Args:
        folder: The folder with the saved files, and perhaps a card.
        names: The files, relative to `folder`.
        destination: The repository and the revision that get them.
        model: The model or config that was saved, if it is at hand. The card takes its class and its tags.
        tags: More tags for the card.
        metadata: The user's values for the card's metadata. They replace those that the card has.
    """
    sent = [name for name in names if PurePosixPath(name).name not in (CARD_FILE, _PICKLED_ARGUMENTS)]
    is_config = isinstance(model, PreTrainedConfig)
    if not is_config and not any(model_files.has_weights(each) for each in model_files.by_folder(sent).values()):
        raise ValueError(
            "Saving the model wrote no whole weights, so nothing was sent. Under FSDP, choose FULL_STATE_DICT. "
            "Under ZeRO-3, set stage3_gather_16bit_weights_on_model_save."
        )
    repository = Repository(destination)
    removed = _shadowing_files(folder, sent, repository)
    if model_files.adapter_subfolder(sent) is not None:
        refuse_adapter_over_model(repository)
        if repository.is_new_branch:
            # The new branch would inherit the whole model, which the adapter hides. The main branch keeps it.
            removed |= set(model_files.whole_model(repository.files))
    files = repository.without_paths(folder, sent)
    card = Card.parse(repository.read(CARD_FILE)) if CARD_FILE in repository.files else Card()
    if not is_config:
        card = cards.merged(card, Card.in_folder(folder).without_paths(repository.paths))
        section.describe(card, folder, sent, repository, model)
    card.data.update(metadata or {})
    card.add_tags([*(getattr(model, "model_tags", None) or ()), *tags])
    files[CARD_FILE] = card.encode()
    _report_other_vocabulary(sent, [name for name in repository.files if name not in removed])
    return repository.commit(files, sorted(removed - files.keys()))


def refuse_adapter_over_model(repository: Repository) -> None:
    """Raise if the repository holds a whole model. An adapter would load in its place, and it may be the base."""
    if model_files.has_whole_model(repository.files) and not repository.is_new_branch:
        raise ValueError(
            f"{repository.name!r} holds a whole model, which an adapter would hide, so nothing was sent. "
            "Push the adapter to another repository, or to a new branch."
        )


def _shadowing_files(folder: Path, sent: Collection[str], repository: Repository) -> set[str]:
    """Return the repository's files that would load in place of those that are sent."""
    found: set[str] = set()
    remote = model_files.by_folder(repository.files)
    for subfolder, new in model_files.by_folder(sent).items():
        old = set(remote.get(subfolder, ())) - set(new)
        stale = set(model_files.stale_weights(new, old))
        if model_files.has_whole_model(new) and CONFIG_NAME in new:
            stale.add(ADAPTER_CONFIG_NAME)
        if CHAT_TEMPLATE_FILE in new:
            stale.add("chat_template.json")
        found |= {subfolder + name for name in stale & old}
    if _TOKENIZER_CONFIG in sent:
        settings = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
        if settings.get("chat_template") or any(map(model_files.CHAT_TEMPLATE.fullmatch, sent)):
            found |= set(filter(model_files.CHAT_TEMPLATE.fullmatch, repository.files))
        if _SPECIAL_TOKENS in repository.files and _overrides_tokens(repository.read(_SPECIAL_TOKENS), settings):
            found.add(_SPECIAL_TOKENS)
    return found


def _overrides_tokens(special_tokens_map: bytes, settings: dict[str, Any]) -> bool:
    """Tell whether an older tokenizer's map would replace a special token of the tokenizer with these settings."""
    try:
        older = json.loads(special_tokens_map)
    except ValueError:
        return False
    # Transformers reads the map only if the settings do not list the added tokens.
    if "added_tokens_decoder" in settings or not isinstance(older, dict):
        return False
    return any(_token_text(older[name]) != _token_text(settings[name]) for name in older.keys() & settings.keys())


def _token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _report_other_vocabulary(sent: Collection[str], kept: Iterable[str]) -> None:
    """Print a note if the repository keeps vocabulary files that the pushed tokenizer does not have."""
    others = [name for name in kept if model_files.VOCABULARY.fullmatch(name) and name not in sent]
    if others and any(map(model_files.VOCABULARY.fullmatch, sent)):
        print(
            f"The repository keeps {', '.join(others)}. If that belongs to another tokenizer, delete it on the Hub.",
            file=sys.stderr,
        )
