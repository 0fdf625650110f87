"""A model card, in which generated text is told apart from a person's.

Generated text is kept in blocks that end with their checksum. A block is replaced only while its checksum matches, so
a person's edit inside a block is preserved, as is any text outside the blocks.
"""

import functools
import hashlib
import io
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from ruamel.yaml import YAML, YAMLError

from hf_mhc.integrations.hub.local_paths import WITHHELD, PathFilter, is_absolute

TAGS = ("mhc", "hf-mhc")
CARD_FILE = "README.md"

# There are two kinds of block. The summary holds the title or a Trainer's report, and `section.py` writes the other.
SUMMARY = "begin summary"
SECTION = "begin"

_BLOCK = re.compile(
    r"^<!-- hf-mhc: (?P<kind>begin(?: summary)?) -->\r?\n(?P<body>(?:(?!<!-- hf-mhc: begin).)*?)"
    r"(?:^<!-- hf-mhc: checksum (?P<checksum>\w+) -->\r?\n)?^<!-- hf-mhc: end -->",
    re.DOTALL | re.MULTILINE,
)
# Transformers and PEFT add these lines to the Hub's template.
_LIBRARY_LINE = re.compile(
    r"### Framework versions|- PEFT \S+|This is the model card of a . transformers model that has been pushed on the "
    r"Hub\. This model card has been automatically generated\."
)
# Stored cards may have a section without a checksum. It is unedited if it has no other lines than these.
_UNCHECKED_LINE = re.compile(
    r"## Hyper-connections|\| option \| value \||\|---\|---\||\| `\w+` \| \S+ \||```(python)?"
    r"|(A \S+ model|An adapter) with manifold-constrained hyper-connections \S+ "
    r"(built from a config|(retrofitted from|for) `[^`]*`|for a base that is not on the Hub)\."
    r"|It loads with PyTorch and Transformers alone\. This runs `modeling_mhc\.py`, so read that first:"
    r"|(Its author's own [^.]+\. )?It (needs|runs faster, and with no remote code, on) the hf-mhc package, which is "
    r"not on PyPI\. Run `pip install \.` in a clone of its repository\. Then:"
    r"|import hf_mhc  # registers the model type|from \w+ import \w+|(model|base) = \w+\.from_pretrained\(.*\)"
    r"|The call loads its base too, and returns a `PeftModel`\.|`BASE` is the model that it was trained on\."
)
_FOLDER_TITLE = re.compile(r"# `[^`]*`")


@dataclass
class Card:
    """A card's metadata and its Markdown. The metadata keeps its comments and its order."""

    data: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Return the card that a README.md with this content holds."""
        try:
            text = content.decode("utf-8-sig")
            header = REGEX_YAML_BLOCK.search(text)
            data = _yaml().load(header[2]) if header else None
            if not isinstance(data, dict | None):
                raise YAMLError("its metadata is not a mapping")
        except (YAMLError, UnicodeDecodeError) as error:
            raise ValueError(f"The model card cannot be read ({error}). Mend {CARD_FILE}, and try again.") from error
        return cls(data or {}, text[header.end() :] if header else text)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Read the card in `folder`, or return an empty one."""
        path = folder / CARD_FILE
        return cls.parse(path.read_bytes()) if path.is_file() else cls()

    def encode(self) -> bytes:
        """Return the card as the content of a README.md."""
        header = io.StringIO()
        _yaml().dump(self.data, header)
        return f"---\n{header.getvalue()}---\n{self.text}".encode()

    @property
    def tags(self) -> list[str]:
        return _as_list(self.data.get("tags"))

    def add_tags(self, tags: Iterable[str]) -> None:
        """Add the package's tags and these."""
        if new := [tag for tag in dict.fromkeys([*tags, *TAGS]) if tag not in self.tags]:
            self.data["tags"] = self.tags
            self.data["tags"].extend(new)

    def block(self, kind: str) -> str | None:
        """Return the text of the unedited block of this kind, if there is one."""
        found = self._find(kind)
        return found["body"] if found else None

    def put(self, kind: str, body: str) -> None:
        """Replace the unedited block of this kind. If there is none, put a summary first and a section last."""
        body = body.strip()
        block = f"<!-- hf-mhc: {kind} -->\n{body}\n\n<!-- hf-mhc: checksum {_checksum(body)} -->\n<!-- hf-mhc: end -->"
        if found := self._find(kind):
            self.text = self.text[: found.start()] + block + self.text[found.end() :]
        elif kind == SUMMARY:
            if self.written_lines():
                rest = self.text
            else:
                # Apart from our section, the text is a library's empty template, which the summary replaces.
                section = self._find(SECTION)
                rest = f"\n{section[0]}\n" if section else ""
            self.text = f"{block}\n{rest}"
        else:
            self.text = f"{self.text.rstrip()}\n\n{block}\n"

    def written_lines(self) -> list[str]:
        """List the lines that a person may have written."""
        return _meaningful_lines(_BLOCK.sub(lambda found: "" if _is_unedited(found) else found[0], self.text))

    def is_by_user(self) -> bool:
        """Tell whether the text is surely a person's. Trainers write cards too, and leave a mark in the metadata."""
        if all(map(_FOLDER_TITLE.fullmatch, self.written_lines())):
            return False
        has_edited_block = not all(map(_is_unedited, _BLOCK.finditer(self.text)))
        is_marked = "generated_from_trainer" in self.tags or self.data.get("library_name") == "sentence-transformers"
        return has_edited_block or self.block(SUMMARY) is not None or not is_marked

    def without_paths(self, paths: PathFilter) -> Self:
        """Withhold the local paths that this card names, and those that `paths` has found in other files."""
        bases = _as_list(self.data.get("base_model"))
        if local := [name for name in bases if not paths.is_public(str(name))]:
            paths.withheld.update(map(str, local))
            self.data["base_model"] = [name for name in bases if name not in local]
            if not self.data["base_model"]:
                del self.data["base_model"]
        self.data["tags"] = [tag for tag in self.tags if not str(tag).startswith("base_model:")]
        summary = self.block(SUMMARY)
        for path in sorted(paths.withheld, key=len, reverse=True):
            # A name without a slash is left in the text, because it may be an ordinary word there.
            if summary and ("/" in path or is_absolute(path)):
                summary = summary.replace(path, WITHHELD)
        if summary:
            self.put(SUMMARY, summary)
        for path in sorted(filter(is_absolute, paths.withheld), key=len, reverse=True):
            self.text = self.text.replace(path, WITHHELD)
        return self

    def _find(self, kind: str) -> re.Match[str] | None:
        return next(
            (found for found in _BLOCK.finditer(self.text) if found["kind"] == kind and _is_unedited(found)), None
        )


def merged(remote: Card, saved: Card) -> Card:
    """Return the card that a push sends, from the repository's `remote` card and the locally `saved` one."""
    if saved.is_by_user():
        return saved
    is_unwritten = not remote.written_lines()
    if (summary := saved.block(SUMMARY)) and (is_unwritten or remote.block(SUMMARY)):
        # A summary that is only a title must not replace a Trainer's report.
        if not _FOLDER_TITLE.fullmatch(summary.strip()):
            remote.put(SUMMARY, summary)
            if any(entry.get("results") for entry in saved.data.get("model-index") or ()):
                remote.data["model-index"] = saved.data["model-index"]
    elif not all(map(_FOLDER_TITLE.fullmatch, saved.written_lines())):
        if is_unwritten:
            remote.text = saved.text
        else:
            print(
                f"The repository keeps its card, because the folder's {CARD_FILE} is marked as generated. To send "
                "that one, remove its tag generated_from_trainer and any library_name.",
                file=sys.stderr,
            )
    for key, value in saved.data.items():
        remote.data.setdefault(key, value)
    remote.add_tags(saved.tags)
    return remote


def mark_as_generated(folder: Path) -> None:
    """Make a block of the text that a library has just written into the card in `folder`."""
    card = Card.in_folder(folder)
    if card.written_lines():
        generated = Card(card.data)
        generated.put(SUMMARY, _BLOCK.sub("", card.text))
        if section := card.block(SECTION):
            generated.put(SECTION, section)
        (folder / CARD_FILE).write_bytes(generated.encode())


def _is_unedited(block: re.Match[str]) -> bool:
    if block["checksum"]:
        return block["checksum"] == _checksum(block["body"])
    return all(map(_UNCHECKED_LINE.fullmatch, _meaningful_lines(block["body"])))


def _checksum(text: str) -> str:
    return hashlib.sha256("\n".join(_meaningful_lines(text)).encode()).hexdigest()[:12]


def _meaningful_lines(text: str) -> list[str]:
    """List the lines that are not blank, and not from a library's template."""
    lines = filter(None, map(str.strip, text.splitlines()))
    return [line for line in lines if line not in _template_lines() and not _LIBRARY_LINE.fullmatch(line)]


@functools.cache
def _template_lines() -> frozenset[str]:
    return frozenset(map(str.strip, ModelCard.from_template(ModelCardData()).text.splitlines()))


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    return yaml
