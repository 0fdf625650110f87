"""The registry of the kinds of connection, and the checks that need all of a model's options together."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from hf_mhc import manifolds, options
from hf_mhc.connections.base import Connection
from hf_mhc.core.mhc_kinds import KINDS as BUILT_IN_KINDS
from hf_mhc.core.mhc_kinds import RUN_TIME

CONNECTIONS: dict[str, type[Connection]] = {}
# A connection adds this to the mean square of the streams, where the model has no config with an epsilon of its own.
EPSILON = 1e-6


def register_connection(name: str, kind: type[Connection]) -> None:
    """Make `connection=name` available in this process, for every family. Test it with `check_connection`.

    A checkpoint holds the name but not the code, so register the kind wherever such a model is loaded.

    Args:
        name: The name by which configs and recipes choose the kind.
        kind: A subclass of `Connection`.
    """
    if not (isinstance(kind, type) and issubclass(kind, Connection) and issubclass(kind.Options, options.Options)):
        raise ValueError(
            "register_connection takes a subclass of hf_mhc.Connection, whose Options are a subclass of "
            f"hf_mhc.Options. {kind!r} is not."
        )
    if name in CONNECTIONS and name in BUILT_IN_KINDS:
        raise ValueError(f"The connection {name!r} is built in, and checkpoints rely on it. Choose another name.")
    for method in ("start", "enter", "read", "write", "exit"):
        if getattr(kind, method) is getattr(Connection, method):
            raise ValueError(
                f"{kind.__name__} lacks the method {method}, which every kind needs. "
                "Add it: help(hf_mhc.Connection) describes the methods."
            )
    for option, field in kind.Options.model_fields.items():
        if field.is_required():
            raise ValueError(f"The option {option} of {kind.__name__} has no default. Give it one.")
    CONNECTIONS[name] = kind
    options.KINDS[name] = kind.Options


def typed(values: Mapping[str, Any]) -> Any:
    """Return an instance of the `Options` of the kind that `values` name. Options of other kinds are left out."""
    complete = options.defaults(values.get("connection", "streams")) | dict(values)
    options_class = options.KINDS[complete["connection"]]
    return options_class(**{name: complete[name] for name in options_class.model_fields})


def in_effect(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that have an effect on the kind that `values` name. Raise a ValueError if some contradict."""
    kind_options = typed(values)
    unused = CONNECTIONS[kind_options.connection].unused(kind_options)
    return dict(kind_options.model_dump(exclude=unused))


def resolve(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for every option. One that has no effect beside the others draws a warning, and is reset."""
    used = in_effect(values)
    defaults = options.defaults(used["connection"])
    for name, value in values.items():
        if name not in used and value != defaults[name]:
            kind = ", ".join(f"{key}={used[key]!r}" for key in ("connection", "manifold", "dynamic") if key in used)
            if name == "boundary":
                raise ValueError(
                    f"boundary={value!r} is for several streams, and a model with {kind} has one. Leave boundary out."
                )
            warnings.warn(f"{name}={value!r} has no effect with {kind}. Leave it out.", stacklevel=1)
    return defaults | used


def chosen(values: Mapping[str, Any]) -> Any:
    """Return the `Options` for a user's keywords, after checking each by itself and all of them together."""
    valid = options.validate(values)
    return typed(resolve(options.defaults(valid.get("connection")) | valid))


def refuse_contradiction(
    source: str | os.PathLike[str] | None, saved: Mapping[str, Any], wanted: Mapping[str, Any]
) -> None:
    """Raise a ValueError if the connections saved in `source` would compute something else under `wanted`."""
    used = in_effect(saved) if saved else {}
    for name, value in wanted.items():
        if name not in RUN_TIME and value != used.get(name, value):
            raise ValueError(
                f"{str(source)!r} was saved with {name}={used[name]!r}, and its connections do not fit "
                f"{name}={value!r}. Leave the option out, or retrofit the plain base model with it."
            )


def is_built_in(values: Mapping[str, Any]) -> bool:
    """Tell whether the code that is saved with a checkpoint has the kind and the manifold that these options name."""
    # History connections implement softmax themselves, so it is not among the built-in manifolds.
    is_history_softmax = values["manifold"] == "softmax" and values["connection"] == "history"
    return values["connection"] in BUILT_IN_KINDS and (values["manifold"] in manifolds.BUILT_IN or is_history_softmax)
