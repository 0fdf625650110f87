"""Remove the paths of this machine from a model's settings before they are published."""

import io
import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from ruamel.yaml import YAML

from hf_mhc.integrations.patching import BASE_GUARD

# A lookup takes a name and its kind, "model" or "dataset", and tells whether the Hub has it.
HubLookup = Callable[[str, str], bool]

WITHHELD = "(local)"
BASE_KEY = "base_model_name_or_path"

_FILE_ENDING = re.compile(r"\.[a-z]+\d?$", re.IGNORECASE)
_SETTINGS_FILE = re.compile(r"(.*config.*|.*metrics|trainer_state)\.json")
_PATH_KEY = re.compile(r".*_(path|file|dir|checkpoint)")
_RECIPE_KEYS = {
    **dict.fromkeys(("train", "eval", "source", "validation"), "dataset"),
    **dict.fromkeys(("chat_template", "deepspeed", "fsdp_config", "accelerator_config"), "file"),
    "tokenizer": "model",
}


class PathFilter:
    """A filter that removes local paths from settings, and collects them in `withheld`.

    A name such as `data/rows` may be a folder relative to another directory, so it stays only if the Hub has it.
    """

    def __init__(self, is_on_hub: HubLookup = lambda name, kind: False) -> None:
        self.is_on_hub = is_on_hub
        self.withheld: set[str] = set()

    def content(self, file: Path) -> bytes | None:
        """Return what to send in place of `file`, or None if it can go as it is."""
        if file.name == "recipe.yaml":
            yaml = YAML(typ="safe", pure=True)
            yaml.default_flow_style = False
            text = io.BytesIO()
            yaml.dump(self._cleaned(yaml.load(file), "", is_recipe=True), text)
            return text.getvalue()
        if not _SETTINGS_FILE.fullmatch(file.name):
            return None
        stored = json.loads(file.read_bytes())
        cleaned = self._cleaned(stored, "", is_recipe=False)
        return None if cleaned == stored else (json.dumps(cleaned, indent=2) + "\n").encode()

    def is_public(self, name: str, kind: str = "model") -> bool:
        """Tell whether `name` is that of a model or a data set on the Hub, and of nothing on this machine."""
        if kind == "file" or not _is_hub_name(name) or Path(name).exists():
            return False
        return not (kind == "dataset" and _FILE_ENDING.search(name)) and self.is_on_hub(name, kind)

    def _cleaned(self, value: object, key: str, is_recipe: bool) -> object:
        if isinstance(value, list):
            return [self._cleaned(each, key, is_recipe) for each in value]
        if isinstance(value, dict):
            items = {name: self._cleaned(each, str(name), is_recipe) for name, each in value.items()}
            # A recipe keeps the placeholder, which shows its reader what to fill in. Other settings lose the key,
            # because a loader would take the placeholder for a path.
            dropped = {"hub_token"} | {name for name in items if items[name] is WITHHELD and not is_recipe}
            return {name: each for name, each in items.items() if name not in dropped}
        if not isinstance(value, str) or not self._is_local(value, key, is_recipe):
            return value
        self.withheld.add(value)
        return BASE_GUARD if key == BASE_KEY and not is_recipe else WITHHELD

    def _is_local(self, value: str, key: str, is_recipe: bool) -> bool:
        if value in ("", BASE_GUARD) or "{{" in value or "{%" in value:
            return False
        if key.endswith("name_or_path"):
            return not self.is_public(value)
        if is_recipe and key in _RECIPE_KEYS:
            return not self.is_public(value, _RECIPE_KEYS[key])
        # mlx-lm's model_file names a file in the model's own folder.
        if _PATH_KEY.fullmatch(key) and not (key == "model_file" and Path(value).name == value):
            return True
        # A token or a label may look like a path, so under other keys a value counts as one only if it exists.
        return is_absolute(value) and (is_recipe or key == "base_model_name" or _exists(value))


def remove_from(folder: Path) -> None:
    """Rewrite the settings in `folder` itself, without asking the Hub about any name."""
    for file in folder.glob("*.json"):
        if content := PathFilter().content(file):
            file.write_bytes(content)


def is_absolute(text: str) -> bool:
    """Tell whether `text` is an absolute path on POSIX or Windows, or one in the home folder."""
    return any(kind(text.removeprefix("~")).is_absolute() for kind in (PurePosixPath, PureWindowsPath))


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _exists(text: str) -> bool:
    return len(Path(text).parts) > 2 and os.path.exists(text)  # noqa: PTH110 (Path raises on a long name)
