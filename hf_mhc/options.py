"""The mHC options: their names, their defaults, and the one place that validates them."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

DEFAULTS: dict[str, Any] = {
    "expansion_rate": 4,
    "sinkhorn_iters": 20,
    "gating_init": 0.01,
    "checkpoint": False,
    "full_prec_under_bitnet": True,
    "manifold": "sinkhorn",
}
# These change how a model runs, not what it computes, so they may differ from a checkpoint's.
RUN_TIME = frozenset({"checkpoint"})

_LARGEST = {"expansion_rate": 32, "sinkhorn_iters": 1000}
# Options of which one value is built. Asking for that value is honoured; any other is refused.
_ONLY_VALUE: dict[str, Any] = {
    "manifold": "sinkhorn",
    "connection": "streams",
    "boundary": "mean",
    "dynamic": True,
    "use_mixture_of_depths": False,
}
_NOT_BUILT = ("history_size", "mixing_temperature", "identity_floor")
NAMES = frozenset({*DEFAULTS, *_ONLY_VALUE, *_NOT_BUILT})


def validate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check every option, and return those that a config stores."""
    for name, value in options.items():
        _check(name, value)
    return {name: value for name, value in options.items() if name in DEFAULTS}


def pop_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Take the mHC options out of `kwargs`, validated."""
    return validate({name: kwargs.pop(name) for name in sorted(NAMES & kwargs.keys())})


def refuse_contradiction(source: Any, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse options under which the connections saved in `source` would compute something else."""
    for name, value in wanted.items():
        if name not in RUN_TIME and value != saved.get(name, value):
            raise ValueError(
                f"{str(source)!r} was saved with {name}={saved[name]!r}, and its connections do not fit "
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
    if name == "use_mixture_of_depths":
        if value:
            raise ValueError(
                "Mixture-of-depths cannot be combined with mHC: its routing needs a single residual stream. "
                "Turn use_mixture_of_depths off, or use the plain model."
            )
    elif name in _NOT_BUILT:
        raise ValueError(f"The mHC option {name!r} is not available in this version of hf-mhc. Remove it.")
    elif name in _ONLY_VALUE:
        if value != _ONLY_VALUE[name]:
            raise ValueError(
                f"{name}={value!r} is not available in this version of hf-mhc. "
                f"Remove it, or use {name}={_ONLY_VALUE[name]!r}."
            )
    elif name in _LARGEST:
        if type(value) is not int or not 1 <= value <= _LARGEST[name]:
            raise _out_of_range(name, value, f"a whole number from 1 to {_LARGEST[name]}")
    elif name == "gating_init":
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise _out_of_range(name, value, "a finite number above 0")
    elif not isinstance(value, bool):
        raise _out_of_range(name, value, "true or false")


def _out_of_range(name: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {value!r}. The default is {DEFAULTS[name]!r}.")
