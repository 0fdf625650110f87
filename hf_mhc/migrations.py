"""What stored data needs in order to open in a later release. Recipes read it before PyTorch is imported."""

import hashlib
import json
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

_HIDDEN_RECORD, _MARKER, _STATE = ".written.json", ".unfinished.json", "trainer_state.json"


def checkpoint_record(checkpoint: Path) -> dict[str, Any]:
    """For a checkpoint from before `run.json`. It has the key `found` only where a run in its folder wrote it."""
    record: dict[str, Any] = {"data_version": 1}
    if (checkpoint / _HIDDEN_RECORD).is_file():
        return record | dict(json.loads((checkpoint / _HIDDEN_RECORD).read_bytes()))
    # At first a checkpoint had no record at all, and only the files beside it show whose it is.
    beside = {path.name for path in checkpoint.parent.glob("*")}
    is_in_run = _HIDDEN_RECORD not in beside and beside & {_MARKER, "recipe.yaml"}
    is_own = is_in_run and checkpoint.name == f"checkpoint-{_read(checkpoint / _STATE).get('global_step')}"
    return record | ({"found": []} if is_own else {})


def sequences_a_step(checkpoint: Path, training: dict[str, Any]) -> int:
    """For a checkpoint that does not record them. Each process saved its own random state."""
    processes = max(1, len(list(checkpoint.glob("rng_state*.pth"))))
    batch = _read(checkpoint / _STATE)["train_batch_size"]
    return int(processes * batch * training.get("gradient_accumulation_steps", 1))


def start_options(checkpoint: Path, used: Container[str]) -> dict[str, Any]:
    """How the connections of a model from scratch began. Before these were options, it was as a retrofit's do."""
    stored = _read(checkpoint / "config.json")
    start = {"stream_start": "equal", "mixing_init": 2.0} if stored else {}
    return {name: stored.get(name, value) for name, value in start.items() if name in used}


def streamed_identity(paths: Sequence[str]) -> str:
    """Streamed files were known by their starts and their sizes."""
    digests = []
    for path in map(Path, paths):
        with path.open("rb") as file:
            digests.append(hashlib.sha256(file.read(4096) + str(path.stat().st_size).encode()).hexdigest())
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def run_settings(
    stored: dict[str, Any], present: dict[str, Any], named: dict[str, Any], earlier: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """A run's settings, with the present identity of data that they know by its name, or in the earlier way."""
    if "chat_template" in stored or "data" not in stored:
        return stored
    ways = named, earlier()["data"]
    same = [part for part in ("train", "eval") if any(stored["data"][part] == way[part] for way in ways)]
    data = stored["data"] | {part: present["data"][part] for part in same}
    return stored | {"data": data, "chat_template": present["chat_template"]}


def may_have_idle_keys(recipe: dict[str, Any]) -> bool:
    """Whether a recipe was saved, or its stopped run began, while keys without effect were still accepted."""
    stopped = _read(Path(recipe["training"]["output_dir"], _MARKER))
    is_saved = "dataloader_pin_memory" in recipe["training"] and recipe.keys() >= {"lora", "diagnostics"}
    return is_saved or ("data" in stopped and "chat_template" not in stopped)


def comparison_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Those under which a comparison may have stored a run, best first. One without its tokens was made again."""
    settings = settings | {"training": {"dataloader_pin_memory": False} | settings["training"]}
    return [settings | {"with_costs": True}, settings]


def comparison_figures(stored: dict[str, Any]) -> dict[str, Any]:
    """At first, a comparison did not count a run's tokens."""
    return {"steps": None, "tokens": None, "held_out": [], "repeats": False, "steps_a_pass": None} | stored


def has_earlier_muon_groups(optimizer_state: dict[str, Any]) -> bool:
    """Only PyTorch's Muon, which ours once held, wrote this key."""
    return any("adjust_lr_fn" in group for group in optimizer_state["param_groups"])


def earlier_muon_matrices(model: "nn.Module") -> "set[nn.Parameter]":
    """In such a state, Muon has every weight of two dimensions but embeddings and the heads that it knew by name."""
    from torch import nn

    heads = ("lm_head", "embed_out", "score", "classifier")
    ends = [m for name, m in model.named_modules() if isinstance(m, nn.Embedding) or name.rpartition(".")[2] in heads]
    return {p for p in model.parameters() if p.ndim == 2} - {p for module in ends for p in module.parameters()}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}
