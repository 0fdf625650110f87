"""Judge a report's figures, and say what to do about each problem."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_LARGEST_GAIN = 2.0
_SMALLEST_MOVEMENT = 0.01
_LARGEST_SIMILARITY = 0.9999
# In small models that never learned to copy from their context, attention's mean write gate was 0.45 at most. In those
# that did, it was 0.79 at least, and the mean over all sublayers was 0.68 at least.
_SMALLEST_WRITE_GATE = 0.55
_ROUNDING = 1e-6


class Verdict(NamedTuple):
    """One finding about a model's connections."""

    name: str
    heading: str
    advice: str

    def __str__(self) -> str:
        return f"{self.heading} {self.advice}"


def judge(summary: dict[str, float], sublayers: list[dict[str, Any]], options: dict[str, Any]) -> list[Verdict]:
    """Return every problem that a report's figures show, with the gravest first, or else the verdict "well"."""
    well = Verdict(
        "well", "All is well.", "The connections have moved, the gain is bounded, and nothing has collapsed."
    )
    return list(_problems(summary, sublayers, options)) or [well]


def _problems(summary: dict[str, float], sublayers: list[dict[str, Any]], options: dict[str, Any]) -> Iterator[Verdict]:
    # A figure that a kind of connection lacks takes a harmless value. A gain of NaN fails the comparison.
    is_bounded = all(summary.get(name, 1) <= _LARGEST_GAIN for name in ("forward_gain", "backward_gain"))
    if not (is_bounded and np.isfinite(summary.get("stream_norms", 0))):
        yield Verdict(
            "gain_growing",
            "The gain is growing.",
            "The mixing amplifies signals over depth. Lower connection_lr, or use a doubly stochastic manifold.",
        )
    if summary.get("movement", 1) < _SMALLEST_MOVEMENT:
        yield Verdict(
            "not_moved",
            "The connections have not moved.",
            "They are still at their initial values. Leave them unfrozen, and train with Trainer or "
            "hf_mhc.param_groups. If they still do not move, raise connection_lr.",
        )
    # A native model has no initial values here, and nothing is known of the size that its gates should have.
    write_gate = summary.get("attention_post", summary.get("post", 1))
    if "initial_post" in sublayers[0] and write_gate < _SMALLEST_WRITE_GATE:
        yield _small_writes(write_gate, "attention_post" in summary, options)
    if summary.get("similarity", 0) > _LARGEST_SIMILARITY and not _may_still_diverge(sublayers, options):
        yield Verdict(
            "collapsed",
            "The streams have collapsed into one.",
            "They carry the same state in every sublayer. Lower connection_lr for the biases, or use "
            "manifold='identity'.",
        )


def _small_writes(write_gate: float, is_of_attention: bool, options: dict[str, Any]) -> Verdict:
    where = "in attention" if is_of_attention else "over all sublayers"
    finding = (
        f"Their mean {where} is {write_gate:.2f}, where a plain model has 1. Small language models with such gates "
        "did not learn to copy from their context, so check the loss on copies with hf-mhc evaluate."
    )
    if options.get("stream_start") == "blocks":
        remedy = "stream_start='blocks' initialises them this low. Train without that option."
        return Verdict("writes_collapsed", "The write gates are small.", f"{finding} {remedy}")
    remedy = "Train with a lower connection_lr, above all for the biases."
    return Verdict("writes_collapsed", "The write gates have collapsed.", f"{finding} {remedy}")


def _may_still_diverge(sublayers: list[dict[str, Any]], options: dict[str, Any]) -> bool:
    """Tell whether the streams were initialised equal, and the mixing has not learned to erase their differences."""
    if options.get("stream_start") == "blocks" or "h_res" not in sublayers[0]:
        return False
    kept_now = np.mean([_kept_difference(each["h_res"]) for each in sublayers])
    kept_initially = _kept_difference(sublayers[0]["initial_h_res"]) if "initial_h_res" in sublayers[0] else 1.0
    return bool(kept_now >= kept_initially / 2 - _ROUNDING)


def _kept_difference(rows: list[list[float]]) -> float:
    """Return the share of the streams' differences that a mixing matrix keeps: 1 for the identity, 0 for the mean."""
    h_res = np.array(rows)
    return float(np.linalg.norm(h_res - h_res.mean(0)) / np.sqrt(len(h_res) - 1))
