"""Which files in a folder or a repository belong to a model."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_DIR, CONFIG_NAME

from hf_mhc.config import CODE_FILE
from hf_mhc.integrations.adapter_files import CHANGED, SIDECAR


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.replace(".", r"\.").split()))


# A variant, such as fp16, and a shard's number.
_ENDING = r"(.\w+)?(-\d+-of-\d+)?.(safetensors|bin)(.index(.\w+)?.json)?"
_TENSORS = _any_of(f"(pytorch_|adapter_)?model{_ENDING}")
WEIGHTS = _any_of(f"""
    {CONFIG_NAME} generation_config.json {CODE_FILE} (pytorch_|adapter_)?model{_ENDING}
    {ADAPTER_CONFIG_NAME} {SIDECAR} {CHANGED}
""")
TOKENIZER = _any_of(rf"""
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt
    tokenizer.model(.v\d+)? spiece.model sentencepiece(.bpe)?.model tekken.json
    chat_template.(jinja|json) {CHAT_TEMPLATE_DIR}/[^/]+.jinja
""")
PROCESSOR = _any_of("(pre|video_pre)?processor_config.json")
RECORDS = _any_of("recipe.yaml metrics.json (LICENSE|NOTICE)(.md|.txt)?")
PARTS = (WEIGHTS, TOKENIZER, PROCESSOR, RECORDS)

_ADAPTERS_OWN = ("adapter_", "mhc_", "generation_")


def in_folder(folder: Path, parts: Iterable[re.Pattern[str]] = PARTS) -> list[str]:
    """The files of these parts, without what an earlier model or adapter has left there."""
    paths = (*folder.glob("*"), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*"))
    names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    found = {name for part in parts for name in names if part.fullmatch(name)}
    if ADAPTER_CONFIG_NAME not in names:
        found -= {name for name in found if name.startswith(("adapter_", "mhc_"))}
    elif CONFIG_NAME not in names:
        found -= {name for name in found if WEIGHTS.fullmatch(name) and not name.startswith(_ADAPTERS_OWN)}
    if not {"tokenizer.json", "tokenizer_config.json"} & names:
        found -= {name for name in found if TOKENIZER.fullmatch(name) and "chat_template" not in name}
    return sorted(found)


def has_tensors(names: Iterable[str]) -> bool:
    return any(map(_TENSORS.fullmatch, names))


def replaced_by(new: Collection[str], old: Iterable[str]) -> list[str]:
    """The old files that could load in place of the new ones, or with them. A part is replaced whole."""
    parts = [part for part in (WEIGHTS, TOKENIZER, PROCESSOR) if any(map(part.fullmatch, new))]
    stale = {name for name in old if name not in new and any(part.fullmatch(name) for part in parts)}
    if CONFIG_NAME in new:
        # A model's variants lie side by side, and only a loader that asks for one gets it.
        variants = {_variant(name) for name in new if _TENSORS.fullmatch(name)}
        stale -= {name for name in stale if _TENSORS.fullmatch(name) and _is_other_variant(name, variants)}
    return sorted(stale)


def _is_other_variant(name: str, variants: set[str]) -> bool:
    return not name.startswith("adapter_") and _variant(name) not in variants


def _variant(name: str) -> str:
    return re.sub(r"^\w+|-\d+-of-\d+|\.(safetensors|bin|index|json)\b", "", name)
