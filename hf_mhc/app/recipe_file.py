"""Read and write a recipe's raw values: YAML of limited size, with `key=value` overrides.

OmegaConf is not used, because it would parse a template as YAML, and take `${` in it for a reference.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError

_MOST_BYTES = 256 * 1024
_MOST_DEPTH = 32
_MOST_VALUES = 100_000
# On the command line these are text as typed, although `Q: {question}` would also parse as YAML.
_TEXT_KEYS = {
    "data.template",
    "data.train",
    "data.eval",
    "data.subset",
    "data.chat_template",
    "model.name_or_path",
    "model.tokenizer",
    "training.output_dir",
    "compare.baseline",
    "compare.second_text.source",
    "compare.second_text.template",
}


def read_values(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the recipe's values as plain data, with the overrides applied."""
    if not path.is_file():
        raise ValueError(
            f"There is no recipe at {str(path)!r}. Give the path of a YAML file; `hf-mhc recipes` writes examples."
        )
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over {_MOST_BYTES // 1024} KiB, too large for a recipe. Give data as data.train.")
    values = _parse(path, str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path} is not a recipe: it must hold the keys model, data and training.")
    for override in overrides:
        _apply_override(values, override)
    return values


def write_values(path: Path, values: dict[str, Any]) -> None:
    writer = _yaml()
    writer.default_flow_style = False
    writer.dump(values, path)


def _apply_override(values: dict[str, Any], override: str) -> None:
    """Apply one `key=value`. The value is parsed as YAML, unless the key is among `_TEXT_KEYS`."""
    key, equals, text = override.partition("=")
    if not equals:
        raise ValueError(f"Cannot read the override {override!r}. Write key=value, as in training.max_steps=100.")
    is_text = key in _TEXT_KEYS and text != "null" and not text.startswith('"')
    is_list = key in ("data.train", "data.eval") and text[:1] + text[-1:] == "[]" and not Path(text).exists()
    set_value(values, key, text if is_text and not is_list else _parse(text, f"The value of {key}"))


def set_value(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. None removes it, which restores its default."""
    *parents, name = key.split(".")
    for parent in parents:
        section = values.get(parent) or {}
        if not isinstance(section, dict):
            raise ValueError(f"Cannot set {key}: {parent} is a single value. Set {parent} itself.")
        # The section is copied, because YAML aliases can share one mapping between sections.
        values[parent] = dict(section)
        values = values[parent]
    if value is None and name in values:
        del values[name]
    else:
        values[name] = value


def _parse(source: Path | str, what: str) -> Any:
    try:
        _refuse_oversized(_yaml().compose(source), what)
        return _yaml().load(source)
    except RecursionError:
        raise ValueError(f"{what} is nested more than {_MOST_DEPTH} deep. Flatten it.") from None
    except YAMLError as error:
        raise ValueError(f"{what} is not valid YAML in UTF-8: {error}") from None


def _refuse_oversized(root: Any, what: str) -> None:
    """Raise if the YAML is too deep or too large. An alias counts at each use, as a few can stand for billions."""
    pending = [(root, 0)]
    for _ in range(_MOST_VALUES):
        node, depth = pending.pop()
        if depth > _MOST_DEPTH:
            raise RecursionError
        if isinstance(node, MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        if not pending:
            return
    raise ValueError(f"{what} holds more than {_MOST_VALUES:,} values, with its aliases written out. Use fewer.")


def _yaml() -> YAML:
    # ruamel.yaml reads YAML 1.2, in which 2e-3 is a number. PyYAML would take it for text.
    return YAML(typ="safe", pure=True)
