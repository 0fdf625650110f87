"""The mHC options: their names, their defaults, and the one place that validates them."""

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

DEFAULTS: dict[str, Any] = {
    "expansion_rate": 4,
    "sinkhorn_iters": 20,
    "gating_init": 0.01,
    "checkpoint": False,
    "full_prec_under_bitnet": True,
    "manifold": "sinkhorn",
    "connection": "streams",
    "boundary": "mean",
    "dynamic": True,
    "channel_gains": False,
    "history_size": 4,
    "mixing_temperature": 1.0,
    "identity_floor": 0.1,
}
NAMES = frozenset({*DEFAULTS, "use_mixture_of_depths"})
# These change how a model runs, not what it computes, so they may differ from a checkpoint's.
RUN_TIME = frozenset({"checkpoint"})


class ManifoldEntry(NamedTuple):
    """For the class `Name` in `hf_mhc/manifolds/name.py`, which is built from the options in `arguments`."""

    arguments: tuple[str, ...] = ()
    has_temperature: bool = True
    most_streams: float = math.inf


STREAM_MANIFOLDS = {
    "sinkhorn": ManifoldEntry(("sinkhorn_iters",)),
    "permutations": ManifoldEntry(most_streams=5),
    "simplex": ManifoldEntry(("identity_floor",)),
    "identity": ManifoldEntry(has_temperature=False),
    "unconstrained": ManifoldEntry(has_temperature=False),
}
_HISTORY_MANIFOLDS = ("simplex", "softmax")

_DEFAULT_MANIFOLD = {"streams": "sinkhorn", "history": "simplex"}
_CHOICES = {
    "connection": tuple(_DEFAULT_MANIFOLD),
    "boundary": ("mean", "learned"),
    "manifold": tuple(dict.fromkeys([*STREAM_MANIFOLDS, *_HISTORY_MANIFOLDS])),
}
_LARGEST = {"expansion_rate": 32, "sinkhorn_iters": 1000, "history_size": 64}


def validate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check each option by itself, and return those that a config stores."""
    for name, value in options.items():
        _check(name, value)
    return {name: value for name, value in options.items() if name in DEFAULTS}


def pop_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Take the mHC options out of `kwargs`, validated."""
    return validate({name: kwargs.pop(name) for name in sorted(NAMES & kwargs.keys())})


def merge(current: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Every option, checked as a whole. One that has no effect beside the others draws a warning, and is reset."""
    merged = {**current, **chosen}
    if "manifold" not in chosen and merged["connection"] != current["connection"]:
        merged["manifold"] = _DEFAULT_MANIFOLD[merged["connection"]]
    _check_combination(merged)
    used = in_effect(merged)
    for name in merged.keys() - used.keys():
        if merged[name] != DEFAULTS[name]:
            kind = ", ".join(f"{key}={used[key]!r}" for key in ("connection", "manifold", "dynamic") if key in used)
            warnings.warn(f"{name}={merged[name]!r} has no effect with {kind}. Leave it out.", stacklevel=1)
    return DEFAULTS | used


def in_effect(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that this kind of connection uses."""
    names = {"checkpoint", "connection", "manifold", "channel_gains"}
    if options["connection"] == "history":
        names |= {"history_size", "mixing_temperature", "identity_floor"}
    else:
        entry = STREAM_MANIFOLDS[options["manifold"]]
        names |= {"expansion_rate", "boundary", "dynamic", *entry.arguments}
        names |= {"gating_init", "full_prec_under_bitnet"} if options["dynamic"] else set()
        names |= {"mixing_temperature"} if entry.has_temperature else set()
    return {name: value for name, value in options.items() if name in names}


def _check_combination(options: Mapping[str, Any]) -> None:
    manifold, n = options["manifold"], options["expansion_rate"]
    if options["connection"] == "history":
        if manifold not in _HISTORY_MANIFOLDS:
            raise ValueError(
                f"manifold={manifold!r} gives a square matrix, but a history connection mixes its states by a single "
                "row of weights. Use manifold='simplex' or 'softmax', or connection='streams'."
            )
        if options["boundary"] == "learned":
            raise ValueError("boundary='learned' projects into streams, and a history connection has one. Remove it.")
    elif manifold not in STREAM_MANIFOLDS:
        raise ValueError(
            f"manifold={manifold!r} is for connection='history'. Set that, or use {', '.join(STREAM_MANIFOLDS)}."
        )
    elif n > (most := STREAM_MANIFOLDS[manifold].most_streams):
        raise ValueError(
            f"manifold={manifold!r} needs too many logits for expansion_rate={n}. Use at most {most} streams, "
            "or manifold='sinkhorn'."
        )


def refuse_contradiction(source: Any, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse options under which the connections saved in `source` would compute something else."""
    used = in_effect({**DEFAULTS, **saved}) if saved else {}
    for name, value in wanted.items():
        if name not in RUN_TIME and value != used.get(name, value):
            raise ValueError(
                f"{str(source)!r} was saved with {name}={used[name]!r}, and its connections do not fit "
                f"{name}={value!r}. Leave the option out, or retrofit the plain base model with it."
            )


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """The error for a name that does not exist, with the nearest one that does."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(choices)}."
    return ValueError(f"Unknown {kind} {name!r}. {remedy}")


def _check(name: str, value: Any) -> None:
    if name not in NAMES:
        raise unknown("mHC option", name, DEFAULTS)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if name == "use_mixture_of_depths":
        if value:
            raise ValueError(
                "Mixture-of-depths cannot be combined with mHC: its routing needs a single residual stream. "
                "Turn use_mixture_of_depths off, or use the plain model."
            )
    elif name in _CHOICES:
        if value not in _CHOICES[name]:
            raise unknown(name, value, _CHOICES[name])
    elif name in _LARGEST:
        if type(value) is not int or not 1 <= value <= _LARGEST[name]:
            raise _out_of_range(name, value, f"a whole number from 1 to {_LARGEST[name]}")
    elif name in ("gating_init", "mixing_temperature"):
        if not (is_number and 0 < value < math.inf):
            raise _out_of_range(name, value, "a finite number above 0")
    elif name == "identity_floor":
        if not (is_number and 0 <= value <= 1):
            raise _out_of_range(name, value, "a share from 0 to 1")
    elif not isinstance(value, bool):
        raise _out_of_range(name, value, "true or false")


def _out_of_range(name: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {value!r}. The default is {DEFAULTS[name]!r}.")
