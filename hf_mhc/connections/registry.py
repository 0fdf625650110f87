"""The kinds by name, and their options as a whole."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from hf_mhc import manifolds, options
from hf_mhc.connections.base import Connection
from hf_mhc.core.mhc_kinds import KINDS as BUILT_IN_KINDS
from hf_mhc.core.mhc_kinds import RUN_TIME

CONNECTIONS: dict[str, type[Connection]] = {}
# Under the root of a connection's RMS, in a model that has no config to give one.
EPSILON = 1e-6


def register_connection(name: str, kind: type[Connection]) -> None:
    """Make `connection=name` available in this process, for every family. Test it with `check_connection`.

    A checkpoint holds the name but not the code, so register the kind wherever such a model is loaded.

    Args:
        name: What configs and recipes call it.
        kind: A subclass of `Connection`.
    """
    if not (isinstance(kind, type) and issubclass(kind, Connection) and issubclass(kind.Options, options.Options)):
        raise ValueError(
            f"register_connection takes a subclass of hf_mhc.Connection, whose Options are a subclass of "
            f"hf_mhc.Options. {kind!r} is not."
        )
    if name in CONNECTIONS and name in BUILT_IN_KINDS:
        raise ValueError(f"The connection {name!r} is built in, and checkpoints rely on it. Choose another name.")
    for method in ("start", "enter", "read", "write", "exit"):
        if getattr(kind, method) is getattr(Connection, method):
            raise ValueError(f"{kind.__name__} lacks the method {method}. Add it, as help(hf_mhc.Connection) says.")
    for option, field in kind.Options.model_fields.items():
        if field.is_required():
            raise ValueError(f"The option {option} of {kind.__name__} has no default. Give it one.")
    CONNECTIONS[name], options.KINDS[name] = kind, kind.Options


def typed(values: Mapping[str, Any]) -> Any:
    """An instance of the `Options` of the kind that `values` name. Options of other kinds are left out."""
    chosen = options.defaults(values.get("connection", "streams")) | dict(values)
    model = options.KINDS[chosen["connection"]]
    return model(**{name: chosen[name] for name in model.model_fields})


def in_effect(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those options that the kind uses, checked as a whole."""
    own = typed(values)
    return dict(own.model_dump(exclude=CONNECTIONS[own.connection].unused(own)))


def resolve(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Every option, checked as a whole. One that has no effect beside the others draws a warning, and is reset."""
    used = in_effect(chosen)
    defaults = options.defaults(used["connection"])
    for name, value in chosen.items():
        if name not in used and value != defaults[name]:
            kind = ", ".join(f"{key}={used[key]!r}" for key in ("connection", "manifold", "dynamic") if key in used)
            if name == "boundary":
                raise ValueError(f"boundary={value!r} is for several streams, and {kind} has one. Remove it.")
            warnings.warn(f"{name}={value!r} has no effect with {kind}. Leave it out.", stacklevel=1)
    return defaults | used


def chosen(values: Mapping[str, Any]) -> Any:
    """Return the `Options` for a user's keywords, checked one by one and as a whole."""
    valid = options.validate(values)
    return typed(resolve(options.defaults(valid.get("connection")) | valid))


def refuse_contradiction(
    source: str | os.PathLike[str] | None, saved: Mapping[str, Any], wanted: Mapping[str, Any]
) -> None:
    """Refuse options under which the connections saved in `source` would compute something else."""
    used = in_effect(saved) if saved else {}
    for name, value in wanted.items():
        if name not in RUN_TIME and value != used.get(name, value):
            raise ValueError(
                f"{str(source)!r} was saved with {name}={used[name]!r}, and its connections do not fit "
                f"{name}={value!r}. Leave the option out, or retrofit the plain base model with it."
            )


def is_built_in(values: Mapping[str, Any]) -> bool:
    """Tell whether a checkpoint's own code has the kind and the manifold that these options name."""
    is_own_softmax = values["manifold"] == "softmax" and values["connection"] == "history"
    return values["connection"] in BUILT_IN_KINDS and (values["manifold"] in manifolds.BUILT_IN or is_own_softmax)
