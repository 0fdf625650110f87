"""Which files in a folder or a repository belong to a model."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_DIR, CONFIG_NAME

from hf_mhc.integrations.patching import CHANGED, SIDECAR

CODE_FILE = "modeling_mhc.py"
# sentence-transformers lists here the modules around the model, each with its folder.
MODULES_FILE = "modules.json"


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Compile alternatives, in which a dot stands for itself."""
    return re.compile("|".join(patterns).replace(".", r"\."))


_TENSORS = re.compile(
    r"(?:pytorch_)?(?P<owner>model|adapter_model)(?P<variant>\.\w+)?(?:-\d+-of-\d+)?"
    r"\.(?P<format>safetensors|bin)(?P<index>\.index(?P<index_variant>\.\w+)?\.json)?"
)
_MODEL_SETTINGS = _any_of(CONFIG_NAME, CODE_FILE, r"mhc_\w+.py")
_ADAPTER_SETTINGS = _any_of(ADAPTER_CONFIG_NAME, SIDECAR, CHANGED)
VOCABULARY = _any_of(
    "(tokenizer|added_tokens|tekken|normalizer|vocab|entity_vocab|target_vocab|vocab-src|vocab-tgt).json",
    r"(vocab|merges|dict).txt|bpe.codes|(source|target).spm|tokenizer.model(.v\d+)?",
    "(spiece|spm|spm_char|sentencepiece|sentencepiece.bpe).model",
)
CHAT_TEMPLATE = _any_of("chat_template.(jinja|json)", f"{CHAT_TEMPLATE_DIR}/[^/]+.jinja")

WEIGHTS = re.compile(
    "|".join([_TENSORS.pattern, _MODEL_SETTINGS.pattern, _ADAPTER_SETTINGS.pattern, r"generation_config\.json"])
)
TOKENIZER = re.compile(
    "|".join([VOCABULARY.pattern, CHAT_TEMPLATE.pattern, r"(tokenizer_config|special_tokens_map)\.json"])
)
PROCESSOR = _any_of("(pre|video_pre)?processor_config.json")
RECORDS = _any_of("recipe.yaml", "metrics.json", "(LICENSE|NOTICE)(.md|.txt)?")
MODULES = _any_of(MODULES_FILE, "config_sentence_transformers.json", "sentence_bert_config.json")
PARTS = (WEIGHTS, TOKENIZER, PROCESSOR, RECORDS, MODULES)


def all_below(folder: Path) -> list[str]:
    """List every file in `folder` and its subfolders, relative to it."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def in_folder(folder: Path, parts: Collection[re.Pattern[str]] = PARTS) -> list[str]:
    """List the files of these `parts` that loading from `folder` would use, without leftovers of previous saves."""
    paths = (*folder.glob("*"), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*"))
    names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    unused = set(filter(_TENSORS.fullmatch, names))
    for config, owner, settings in (
        (CONFIG_NAME, "model", _MODEL_SETTINGS),
        (ADAPTER_CONFIG_NAME, "adapter_model", _ADAPTER_SETTINGS),
    ):
        if config in names and (loaded := _loaded_tensors(folder, names, owner)):
            unused -= loaded
        else:
            unused |= set(filter(settings.fullmatch, names))
    if SIDECAR in names and not json.loads((folder / SIDECAR).read_bytes()).get("has_changed_connections"):
        unused.add(CHANGED)
    if not {"tokenizer.json", "tokenizer_config.json"} & names:
        unused |= {name for name in names if TOKENIZER.fullmatch(name) and not CHAT_TEMPLATE.fullmatch(name)}
    found = {name for name in names - unused if any(part.fullmatch(name) for part in parts)}
    if MODULES_FILE in found:
        subfolders = {module["path"] for module in json.loads((folder / MODULES_FILE).read_bytes())}
        for path in folder.iterdir():
            if path.name in subfolders:
                found |= {f"{path.name}/{name}" for name in all_below(path)}
    return sorted(found)


def _loaded_tensors(folder: Path, names: Collection[str], owner: str) -> set[str]:
    """Return the weight files that Transformers would load. Variants count only if there are no usual weights."""
    matches = [match for name in names if (match := _TENSORS.fullmatch(name)) and match["owner"] == owner]
    entries = [match for match in matches if "-of-" not in match[0]]
    entries = [match for match in entries if not _variant(match)] or entries
    loaded: set[str] = set()
    for variant in set(map(_variant, entries)):
        # Transformers prefers safetensors to a pickle, and a single file to an index of shards.
        candidates = (match for match in entries if _variant(match) == variant)
        first = min(candidates, key=lambda match: (match["format"] == "bin", bool(match["index"])))
        loaded.add(first[0])
        if first["index"]:
            shards = set(json.loads((folder / first[0]).read_bytes())["weight_map"].values())
            if missing := shards - set(names):
                raise ValueError(
                    f"{str(folder)!r} lacks {min(missing)}, which {first[0]} lists. Save or copy the model again."
                )
            loaded |= shards
    return loaded


def by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    """Group file names by their folder, which is "" or ends in a slash."""
    groups: dict[str, list[str]] = {}
    for name in names:
        subfolder, slash, file = name.rpartition("/")
        groups.setdefault(subfolder + slash, []).append(file)
    return groups


def is_mhc(folder: Path) -> bool:
    """Tell whether `folder` holds the config of an mHC model or of an adapter for one."""
    if (folder / ADAPTER_CONFIG_NAME).is_file():
        return (folder / SIDECAR).is_file()
    config = folder / CONFIG_NAME
    return config.is_file() and json.loads(config.read_bytes()).get("model_type") == "mhc"


def is_adapter(names: Collection[str]) -> bool:
    """Tell whether these files include an adapter's config."""
    return ADAPTER_CONFIG_NAME in names


def adapter_subfolder(names: Collection[str]) -> str | None:
    """Return the folder of the first adapter in a save, or None if the save is of a whole model.

    PEFT saves the default adapter at the top, and each named one in a subfolder.
    """
    if has_whole_model(names):
        return None
    return min((subfolder for subfolder, files in by_folder(names).items() if is_adapter(files)), default=None)


def has_weights(names: Iterable[str]) -> bool:
    """Tell whether these files include the weights of a model or an adapter."""
    return any(map(_TENSORS.fullmatch, names))


def has_whole_model(names: Iterable[str]) -> bool:
    """Tell whether these files include the weights of a whole model, and not only an adapter's."""
    return any((match := _TENSORS.fullmatch(name)) and match["owner"] == "model" for name in names)


def whole_model(names: Collection[str]) -> list[str]:
    """List the weights and the config of a whole model among `names`, if there is one."""
    if not has_whole_model(names):
        return []
    return [name for name in names if name == CONFIG_NAME or has_whole_model([name])]


def stale_weights(new: Collection[str], old: Iterable[str]) -> list[str]:
    """List the old weight files that are another form of the new ones, and that could load in their place.

    Another variant is not stale, and neither is a pickle beside new safetensors, which Transformers prefers.
    """
    replaced = set()
    for match in filter(None, map(_TENSORS.fullmatch, new)):
        replaced |= {(match["owner"], _variant(match), form) for form in (match["format"], "safetensors")}
    matches = filter(None, (_TENSORS.fullmatch(name) for name in old if name not in new))
    return sorted(match[0] for match in matches if (match["owner"], _variant(match), match["format"]) in replaced)


def _variant(match: re.Match[str]) -> str:
    return match["variant"] or match["index_variant"] or ""
