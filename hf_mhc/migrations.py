"""Conversions that let recipes, stopped runs and checkpoints from earlier releases load in this one.

Recipes use this module before PyTorch is imported, so it imports PyTorch only inside functions.
"""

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
_LEGACY_RECORD = ".written.json"  # What checkpoints had before `run.json`.
_UNFINISHED_MARKER = ".unfinished.json"  # Holds the settings of a run that has not finished.
_TRAINER_STATE = "trainer_state.json"


def data_section(values: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's `data` section without the obsolete key `version`, which saved recipes may hold."""
    if values.get("version") == 1:
        _LOGGER.warning("data.version is ignored: this release reads data in only one way. Remove the key.")
    return {name: value for name, value in values.items() if name != "version"}


def values_of_stored_runs(path: Path, in_file: dict[str, Any], output_dir: str) -> list[dict[str, Any]]:
    """Return the recipe values that runs have stored. Their keys must still load, even those that have no effect.

    These are the settings of a stopped run in `output_dir`, and `in_file`, the content of the recipe at `path`, if a
    finished run saved that recipe.
    """
    stopped = _read_json(Path(output_dir, _UNFINISHED_MARKER))
    return [stopped, in_file] if path.with_name("metrics.json").is_file() else [stopped]


def run_settings(stored: dict[str, Any], data_defaults: dict[str, Any], chat_template: str | None) -> dict[str, Any]:
    """Return a stopped run's settings, with the keys filled in that its release did not store."""
    if "data" not in stored:
        return stored
    return {"chat_template": chat_template} | stored | {"data": data_defaults | data_section(stored["data"])}


def identified_data(stored: dict[str, Any]) -> list[str]:
    """Return which of "train" and "eval" the stored settings identify as this release does, so that a change shows.

    Settings without a chat template are from a release that identified streamed data only by its beginning, and Hub
    data only by its name.
    """
    if "chat_template" in stored:
        return ["train", "eval"]

    def is_hashed(given: str | list[dict[str, Any]] | None) -> bool:
        names = [given] if isinstance(given, str) else [each["source"] for each in given or ()]
        return all(re.fullmatch("[0-9a-f]{64}", name) for name in names)

    data = stored["data"]
    return [] if data.get("streaming") else [part for part in ("train", "eval") if is_hashed(data[part])]


def checkpoint_record(checkpoint: Path) -> dict[str, Any]:
    """Return the record of a checkpoint that has no `run.json`. The oldest checkpoints have no record at all."""
    return {"data_version": 1} | _read_json(checkpoint / _LEGACY_RECORD)


def is_data_version_1(record: dict[str, Any]) -> bool:
    """Tell whether a checkpoint's run used data version 1, which truncated long texts and held out rows by position."""
    return record.get("data_version") == 1


def announce_data_rules(checkpoint: Path, record: dict[str, Any]) -> None:
    """Warn that the data's order may change, if the checkpoint's run used data version 1."""
    if is_data_version_1(record):
        _LOGGER.warning(
            "%r has no record of how its data was read. The run keeps its weights, optimizer, step and held-out rows, "
            "and reads the rest of its data as this release does, so the order of the data may change.",
            str(checkpoint),
        )


def legacy_held_out(hashes: Sequence[int | None], is_streamed: bool) -> list[int]:
    """Return the hashes of the rows that a run of data version 1 held out.

    That is every tenth of a stream's first rows, or else the first tenth of the shuffled rows, from 1 to 500 of them.
    """
    chosen = hashes[::10] if is_streamed else hashes[: min(max(len(hashes) // 10, 1), 500)]
    return list(dict.fromkeys(each for each in chosen if each is not None))


def stream_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of a data stream in the present form, converting it if it is from data version 1.

    A converted state keeps its position, but drops the rows that it had read ahead. Those were truncated, and may be
    copies of held-out rows.
    """
    if all("read" in feed for feed in state["feeds"]):
        return state
    feeds = [feed | {"read": {}, "pending": []} for feed in state["feeds"]]
    return state | {"feeds": feeds, "buffers": [[] for _ in feeds]}


def default_rates(
    checkpoint: Path, rules: Sequence[Mapping[str, float]], learning_rate: float, named: Mapping[str, float]
) -> dict[str, float]:
    """Return the connections' default learning rates that a checkpoint was trained with, where they have since changed.

    The checkpoint does not name its defaults, so this takes the rule that explains most of its scheduler's rates.

    Args:
        checkpoint: A checkpoint folder that Trainer wrote.
        rules: The rates by role under each rule that has been the default, with the present rule first.
        learning_rate: The base model's rate. If the checkpoint has another, the user wants new rates, and none is kept.
        named: The rates that the run's recipe gave explicitly.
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
    """Return the number of sequences in one optimizer step, for a checkpoint that does not record it."""
    # Each process saved its own random state.
    processes = max(1, len(list(checkpoint.glob("rng_state*.pth"))))
    batch = _read_json(checkpoint / _TRAINER_STATE)["train_batch_size"]
    return int(processes * batch * training.get("gradient_accumulation_steps", 1))


def start_options(checkpoint: Path, used: Container[str]) -> dict[str, Any]:
    """Return the options with which a from-scratch run initialised its connections, limited to the names in `used`.

    A checkpoint from before these options existed was initialised with equal streams.
    """
    stored = _read_json(checkpoint / "config.json")
    legacy_defaults = {"stream_start": "equal", "mixing_init": 2.0} if stored else {}
    return {name: stored.get(name, value) for name, value in legacy_defaults.items() if name in used}


def has_earlier_muon_groups(optimizer_state: dict[str, Any]) -> bool:
    """Tell whether a Muon state is from a release that wrapped PyTorch's Muon, which alone writes `adjust_lr_fn`."""
    return any("adjust_lr_fn" in group for group in optimizer_state["param_groups"])


def legacy_muon_matrices(model: "nn.Module") -> "set[nn.Parameter]":
    """Return the weights that such a release gave to Muon: all matrices but embeddings and heads of a known name."""
    from torch import nn

    heads = ("lm_head", "embed_out", "score", "classifier")
    excluded = [
        m for name, m in model.named_modules() if isinstance(m, nn.Embedding) or name.rpartition(".")[2] in heads
    ]
    return {p for p in model.parameters() if p.ndim == 2} - {p for module in excluded for p in module.parameters()}


def _read_json(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file, or an empty dictionary if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}
