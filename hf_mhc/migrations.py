"""What stored data needs in order to open in a later release. Recipes read it before PyTorch is imported."""

import json
import logging
import math
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

_LOGGER = logging.getLogger(__name__)
_HIDDEN_RECORD, _MARKER, _STATE = ".written.json", ".unfinished.json", "trainer_state.json"


def data_section(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the key `version`, which saved recipes hold."""
    if values.get("version") == 1:
        _LOGGER.warning("data.version is ignored: the data is read by today's rules. Remove the key.")
    return {name: value for name, value in values.items() if name != "version"}


def values_of_stored_runs(path: Path, in_file: dict[str, Any], output_dir: str) -> list[dict[str, Any]]:
    """Return the values that runs have stored, whose keys must still load even if they have no effect.

    They are those of the recipe at `path`, if a finished run saved it, and those of a stopped run in `output_dir`.
    """
    stopped = _read(Path(output_dir, _MARKER))
    return [stopped, in_file] if path.with_name("metrics.json").is_file() else [stopped]


def run_settings(stored: dict[str, Any], data_defaults: dict[str, Any], chat_template: str | None) -> dict[str, Any]:
    """Fill in the settings that a stopped run did not store."""
    if "data" not in stored:
        return stored
    return {"chat_template": chat_template} | stored | {"data": data_defaults | data_section(stored["data"])}


def identified_data(stored: dict[str, Any]) -> list[str]:
    """Return the keys of `data` whose contents a run's settings record as today's do, so that a change shows.

    Before settings held the chat template, they knew a stream only by its start, and Hub data only by its name.
    """
    if "chat_template" in stored:
        return ["train", "eval"]

    def is_hashed(given: str | list[dict[str, Any]] | None) -> bool:
        names = [given] if isinstance(given, str) else [each["source"] for each in given or ()]
        return all(re.fullmatch("[0-9a-f]{64}", name) for name in names)

    data = stored["data"]
    return [] if data.get("streaming") else [part for part in ("train", "eval") if is_hashed(data[part])]


def checkpoint_record(checkpoint: Path) -> dict[str, Any]:
    """Return the record of a checkpoint from before `run.json`. The first checkpoints had none at all."""
    return {"data_version": 1} | _read(checkpoint / _HIDDEN_RECORD)


def has_first_data_rules(record: dict[str, Any]) -> bool:
    """Return whether a checkpoint's run cut long texts, and held out rows by their places."""
    return record.get("data_version") == 1


def announce_data_rules(checkpoint: Path, record: dict[str, Any]) -> None:
    if has_first_data_rules(record):
        _LOGGER.warning(
            "%r has no record of how its data was read. The run keeps its weights, optimizer, step and held-out rows, "
            "and reads the rest of its data by today's rules, so the order of the data may change.",
            str(checkpoint),
        )


def held_out_by_place(hashes: Sequence[int | None], is_streamed: bool) -> list[int]:
    """Return the hashes of the rows that such a run held out, of a stream's first rows or of all the shuffled rows."""
    chosen = hashes[::10] if is_streamed else hashes[: min(max(len(hashes) // 10, 1), 500)]
    return list(dict.fromkeys(each for each in chosen if each is not None))


def stream_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the state of such a run's stream. It keeps its place, but not the rows that it had read ahead.

    Those were cut to length, and may be copies of held-out rows.
    """
    if all("read" in feed for feed in state["feeds"]):
        return state
    feeds = [feed | {"read": {}, "pending": []} for feed in state["feeds"]]
    return state | {"feeds": feeds, "buffers": [[] for _ in feeds]}


def default_rates(
    checkpoint: Path, rules: Sequence[Mapping[str, float]], learning_rate: float, named: Mapping[str, float]
) -> dict[str, float]:
    """Return the connections' default rates in a checkpoint's schedule, where they differ from today's.

    Args:
        checkpoint: One that Trainer wrote.
        rules: The rates by role under each rule that has been the default, with today's first.
        learning_rate: The base's rate. If the checkpoint has another, the user has asked for new rates.
        named: The rates that the run's recipe gave.
    """
    import torch

    path = checkpoint / "scheduler.pt"
    stored = set(torch.load(path, weights_only=True).get("base_lrs", ())) if path.is_file() else set()
    if learning_rate not in stored:
        return {}

    def count_explained(rule: Mapping[str, float]) -> int:
        rates = [learning_rate, *{**rule, **named}.values()]
        return sum(any(math.isclose(each, rate) for rate in rates) for each in stored)

    best = max(rules, key=count_explained)
    return {role: rate for role, rate in best.items() if role not in named and rate != rules[0].get(role)}


def sequences_a_step(checkpoint: Path, training: dict[str, Any]) -> int:
    """Count a step's sequences, for a checkpoint that does not record them. Each process saved a random state."""
    processes = max(1, len(list(checkpoint.glob("rng_state*.pth"))))
    batch = _read(checkpoint / _STATE)["train_batch_size"]
    return int(processes * batch * training.get("gradient_accumulation_steps", 1))


def start_options(checkpoint: Path, used: Container[str]) -> dict[str, Any]:
    """Return how the connections of a model from scratch began. Before these were options, they began equal."""
    stored = _read(checkpoint / "config.json")
    start = {"stream_start": "equal", "mixing_init": 2.0} if stored else {}
    return {name: stored.get(name, value) for name, value in start.items() if name in used}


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
