"""The section of a model card that names the base and the options, and says how to load the model."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import ModelCard

from hf_mhc import standalone
from hf_mhc.config import AUTO_CLASSES, CODE_FILE, MHCConfig
from hf_mhc.connections import registry

TAGS = ("mhc", "hf-mhc")
CARD_FILE = "README.md"

_BEGIN, _END = "<!-- hf-mhc: begin -->", "<!-- hf-mhc: end -->"
_SECTION = re.compile(f"^{_BEGIN}$.*?^{_END}$", re.DOTALL | re.MULTILINE)
_OUR_TITLE = re.compile(r"\A\s*# `.*`$", re.MULTILINE)
_PLACEHOLDER_TITLE = "# Model Card for Model ID"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_INSTALL = "which is not on PyPI. Run `pip install .` in a clone of its repository. Then:"
_NEEDS_PACKAGE = f"It needs the hf-mhc package, {_INSTALL}"
_WITHOUT_PACKAGE = f"""It loads with PyTorch and Transformers alone. This runs `{CODE_FILE}`, so read that first:

```python
{{code}}
```

It runs faster, and with no remote code, on the hf-mhc package, {_INSTALL}"""


def blank() -> ModelCard:
    return ModelCard("---\n{}\n---\n")


def is_authored(card: ModelCard) -> bool:
    """Whether it has any text beyond what Transformers' template and this module write."""
    text = _SECTION.sub("", _OUR_TITLE.sub("", card.text)).strip()
    return bool(text) and not text.startswith(_PLACEHOLDER_TITLE)


def adapted_class_in(card: ModelCard) -> str | None:
    found = re.search(r"^from hf_mhc import (MHC\w+)$", card.text, re.MULTILINE)
    return found[1] if found else None


def describe(card: ModelCard, config: MHCConfig, repo_id: str, adapted_class: str | None = None) -> ModelCard:
    """Put the mHC section into `card`, keeping what its author wrote. For an adapter, name the class that loads it."""
    base, options = config.base_model_name, config.mhc_options
    if adapted_class:
        return describe_adapter(card, options, base, repo_id, adapted_class)
    fitting = (auto for auto, name in AUTO_CLASSES.items() if [name] == config.architectures)
    loader = next(fitting, "AutoModelForCausalLM")
    origin = f"retrofitted from {_as_code(base)}" if base else "built from a config"
    imports, call = f"from transformers import {loader}\n\n", f"model = {loader}.from_pretrained({repo_id!r}"
    if standalone.parts_of(config).is_complete:
        loading = _WITHOUT_PACKAGE.format(code=f"{imports}{call}, trust_remote_code=True)")
    else:
        loading = f"Its author's own connection, manifold or layout must be registered first. {_NEEDS_PACKAGE}"
    loading += _block(f"import hf_mhc  # registers the model type\n{imports}{call})")
    if card.data.get("library_name") == "peft":
        card.data["library_name"] = None
    subject = f"A {config.base_config.model_type} model"
    return _with_section(card, repo_id, base, _section(subject, origin, options, loading))


def describe_adapter(
    card: ModelCard, options: Mapping[str, object], base: str | None, repo_id: str, loader: str
) -> ModelCard:
    """Without a `base`, the reader must bring it."""
    if base:
        origin, remark = f"for {_as_code(base)}", "The call loads its base too, and returns a `PeftModel`."
        code = f"from hf_mhc import {loader}\n\nmodel = {loader}.from_pretrained({repo_id!r})"
    else:
        origin, remark = "for a base that is not on the Hub", "`BASE` is the model that it was trained on."
        arguments = "".join(f", {name}={value!r}" for name, value in registry.in_effect(dict(options)).items())
        code = f"from hf_mhc import {loader}\nfrom peft import PeftModel\n\n"
        code += (
            f"base = {loader}.from_pretrained(BASE{arguments})\nmodel = PeftModel.from_pretrained(base, {repo_id!r})"
        )
    loading = f"{_NEEDS_PACKAGE}{_block(code)}\n\n{remark}"
    return _with_section(card, repo_id, base, _section("An adapter", origin, options, loading))


def update_card_file(
    folder: str | os.PathLike[str], config: MHCConfig, repo_id: str, adapted_class: str | None = None
) -> None:
    """Put the mHC section into the card in `folder`, or into a new one."""
    path = Path(folder, CARD_FILE)
    describe(ModelCard.load(path) if path.is_file() else blank(), config, repo_id, adapted_class).save(path)


def _with_section(card: ModelCard, repo_id: str, base: str | None, section: str) -> ModelCard:
    # A base that an earlier section names was that of an earlier model.
    if (earlier := _SECTION.search(card.text)) and _as_code(str(card.data.get("base_model"))) in earlier[0]:
        card.data["base_model"] = None
    if not is_authored(card):
        card.text = f"\n# {_as_code(repo_id)}\n\n{section}\n"
    elif _SECTION.search(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text, count=1)
    else:
        card.text = f"{card.text.rstrip()}\n\n{section}\n"
    card.data["library_name"] = card.data.get("library_name") or "transformers"
    tags = [tag for tag in card.data.get("tags") or [] if not tag.startswith("base_model:adapter:")]
    card.data["tags"] = list(dict.fromkeys([*tags, *TAGS]))
    # PEFT names a local base by its path, which the Hub rejects.
    if isinstance(card.data.get("base_model"), str) and Path(card.data["base_model"]).is_dir():
        card.data["base_model"] = None
    if _HUB_NAME.fullmatch(base or ""):
        card.data["base_model"] = card.data.get("base_model") or base
    return card


def _section(subject: str, origin: str, options: Mapping[str, object], loading: str) -> str:
    rows = "\n".join(f"| `{name}` | {value} |" for name, value in registry.in_effect(dict(options)).items())
    return f"""{_BEGIN}
## Hyper-connections

{subject} with manifold-constrained hyper-connections ([mHC](https://arxiv.org/abs/2512.24880)), {origin}.

| option | value |
|---|---|
{rows}

{loading}
{_END}"""


def _block(code: str) -> str:
    return f"\n\n```python\n{code}\n```"


def _as_code(text: str) -> str:
    """`text` as a Markdown code span, in which nothing is markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
