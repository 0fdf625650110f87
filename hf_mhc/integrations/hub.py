"""Model cards, and pushing a saved model to the Hub."""

import os
import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import EntryNotFoundError
from transformers.utils import CHAT_TEMPLATE_DIR

from hf_mhc._upstream.transformers import has_native_adapter
from hf_mhc.config import AUTO_CLASSES, MHCConfig
from hf_mhc.connections import registry
from hf_mhc.integrations.adapter_files import SIDECAR
from hf_mhc.models.base import Retrofitted

TAGS = ("mhc", "hf-mhc")

_CARD_FILE = "README.md"
_BEGIN, _END = "<!-- hf-mhc: begin -->", "<!-- hf-mhc: end -->"
_SECTION = re.compile(f"^{_BEGIN}$.*?^{_END}$", re.DOTALL | re.MULTILINE)
_PLACEHOLDER_TITLE = "# Model Card for Model ID"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Publishable(Retrofitted):
    def complete(self, config: MHCConfig) -> None:
        super().complete(config)
        self.add_model_tags(list(TAGS))

    def before_upload(self, folder: str | os.PathLike[str], repo_id: str) -> None:
        update_card_file(
            folder, self.config, repo_id, self.public_class().__name__ if has_native_adapter(self) else None
        )


def describe(card: ModelCard, config: MHCConfig, repo_id: str, adapted_class: str | None = None) -> ModelCard:
    """Put the mHC section into `card`, keeping what its author wrote. For an adapter, name the class that loads it."""
    section = _section(config, repo_id, adapted_class)
    if _SECTION.search(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text, count=1)
    elif not card.text.strip() or card.text.lstrip().startswith(_PLACEHOLDER_TITLE):
        card.text = f"\n# {_as_code(repo_id)}\n\n{section}\n"
    else:
        card.text = f"{card.text.rstrip()}\n\n{section}\n"
    card.data["library_name"] = card.data.get("library_name") or "transformers"
    tags = [tag for tag in card.data.get("tags") or [] if not tag.startswith("base_model:adapter:")]
    card.data["tags"] = list(dict.fromkeys([*tags, *TAGS]))
    # PEFT names a local base by its path, which the Hub rejects.
    if isinstance(card.data.get("base_model"), str) and Path(card.data["base_model"]).is_dir():
        card.data["base_model"] = None
    if _HUB_NAME.fullmatch(config.base_model_name or ""):
        card.data["base_model"] = card.data.get("base_model") or config.base_model_name
    return card


def update_card_file(
    folder: str | os.PathLike[str], config: MHCConfig, repo_id: str, adapted_class: str | None = None
) -> None:
    """Put the mHC section into the card that is in `folder`."""
    path = Path(folder, _CARD_FILE)
    describe(ModelCard.load(path), config, repo_id, adapted_class).save(path)


def push_folder(folder: Path, repo_id: str, private: bool | None = None, token: str | None = None) -> str:
    """Upload a saved mHC model or adapter, with its card, in one commit. Returns the repository's address."""
    stored = MHCConfig.get_config_dict(folder)[0] if folder.is_dir() else {}
    paths = (*folder.glob("[!.]*"), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*.jinja"))
    files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    is_model = stored.get("model_type") == MHCConfig.model_type and any(map(_WEIGHTS_FILE.fullmatch, files))
    if not is_model and not {SIDECAR, "adapter_model.safetensors"} <= files.keys():
        raise ValueError(
            f"{str(folder)!r} holds no saved mHC model. Give a folder written by hf-mhc train or hf-mhc retrofit."
        )
    api = HfApi(token=token)
    url = api.create_repo(repo_id, private=private, exist_ok=True)
    try:
        card = ModelCard.load(files.pop(_CARD_FILE, url.repo_id), token=token)
    except EntryNotFoundError:
        card = ModelCard("---\n{}\n---\n")
    if is_model:
        describe(card, MHCConfig.from_dict(stored), url.repo_id)
    else:  # An adapter's card has its section, written for the folder's name.
        card.text = re.sub(
            r"(?m)^(model = MHC\w+\.from_pretrained)\(.*\)$", lambda m: f"{m[1]}({url.repo_id!r})", card.text
        )
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationAdd(_CARD_FILE, str(card).encode()),
        *(CommitOperationAdd(name, path) for name, path in sorted(files.items())),
        # Loaders prefer an earlier single file to new shards.
        *(
            CommitOperationDelete(name)
            for name in api.list_repo_files(url.repo_id)
            if _WEIGHTS_FILE.fullmatch(name) and name not in files
        ),
    ]
    api.create_commit(url.repo_id, operations, commit_message="Upload mHC model")
    return str(url)


def _section(config: MHCConfig, repo_id: str, adapted_class: str | None) -> str:
    family = config.base_config.model_type
    origin = f"retrofitted from {_as_code(config.base_model_name)}" if config.base_model_name else "built from a config"
    rows = "\n".join(f"| `{name}` | {value} |" for name, value in registry.in_effect(config.mhc_options).items())
    if adapted_class:
        loader, imports = adapted_class, f"from hf_mhc import {adapted_class}"
        remark = "This is an adapter: the call loads its base too, and returns a `PeftModel`."
    else:
        fitting = (auto for auto, name in AUTO_CLASSES.items() if [name] == config.architectures)
        loader = next(fitting, "AutoModelForCausalLM")
        imports = f"import hf_mhc  # registers the model type\nfrom transformers import {loader}"
        remark = "`trust_remote_code=True` does the import for you."
    return f"""{_BEGIN}
## Hyper-connections

A {family} model with manifold-constrained hyper-connections ([mHC](https://arxiv.org/abs/2512.24880)), {origin}.

| option | value |
|---|---|
{rows}

It needs the hf-mhc package. Install that from a clone of its repository, with `pip install ./hf-mhc`. Then:

```python
{imports}

model = {loader}.from_pretrained({repo_id!r})
```

{remark}
{_END}"""


def _as_code(text: str) -> str:
    """`text` as a Markdown code span, in which nothing is markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
