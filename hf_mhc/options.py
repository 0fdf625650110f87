"""The definition of every option. The config, the recipe keys, the flags and the manual's table are made from it.

Nothing here imports PyTorch, so that `--help` and a mistyped key are answered at once.
"""

import difflib
import functools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field
from pydantic.fields import FieldInfo


class Options(pydantic.BaseModel):
    """The options that every kind of connection has, as a pydantic model.

    A kind declares further options as the fields of a subclass. Each field needs a default.
    """

    model_config = pydantic.ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    connection: str = Field(
        "streams", description="the kind of connection: streams, grouped, history, or a registered one"
    )
    channel_gains: bool = Field(False, description="learn a gain for each channel of every sublayer's input and output")
    first_layer: int = Field(
        0, ge=0, description="the index of the first layer with connections; earlier layers stay plain"
    )
    checkpoint: bool = Field(
        False, description="use activation checkpointing: recompute each layer in the backward pass"
    )


_MANIFOLD = (
    "the constraint on the matrix that mixes the streams: sinkhorn, permutations, simplex, identity, unconstrained, "
    "or a registered one"
)
_GATING_INIT = "the initial value of alpha, the scale of the token-dependent logits; ten times this with blocks"
_STREAM_START = (
    "the initialisation: equal (also if unset) computes what the plain model does; "
    "small_ffn, for pretraining, sets each FFN's write gate to 0.2; "
    "with blocks, each block of consecutive sublayers writes mostly to its own stream"
)
_MIXING_INIT = "the initial diagonal of Sinkhorn's logits; if unset, it is 2, or 8 with blocks"
_BOUNDARY = (
    "how the streams begin and end: mean copies the embedding and averages the streams; "
    "learned adds a projection at both ends; tables adds a token embedding for each stream"
)
_FLOOR = "the least weight of a stream's own value on the simplex manifold, or of the latest state in a history"
Temperature = Annotated[float, Field(gt=0, description="the temperature that divides the mixing logits")]
Floor = Annotated[float, Field(ge=0, le=1, description=_FLOOR)]


class StreamOptions(Options):
    """The options of the kind "streams"."""

    expansion_rate: int = Field(4, ge=1, le=32, description="the number of residual streams; 2 by default for grouped")
    manifold: str = Field("sinkhorn", description=_MANIFOLD)
    sinkhorn_iters: int = Field(20, ge=1, le=1000, description="the number of Sinkhorn-Knopp iterations")
    gating_init: float = Field(0.01, gt=0, description=_GATING_INIT)
    stream_start: Literal["equal", "small_ffn", "blocks"] | None = Field(None, description=_STREAM_START)
    mixing_init: float | None = Field(None, ge=0, le=20, description=_MIXING_INIT)
    boundary: Literal["mean", "learned", "tables"] = Field("mean", description=_BOUNDARY)
    dynamic: bool = Field(
        True, description="compute the read, write and mixing weights for each token; false makes them static"
    )
    full_prec_under_bitnet: bool = Field(
        True, description="in a BitNet model, keep the projection phi in full precision; false makes it ternary"
    )
    mixing_temperature: Temperature = 1.0
    identity_floor: Floor = 0.1


class GroupedOptions(StreamOptions):
    """The options of the kind "grouped"."""

    expansion_rate: int = Field(2, ge=1, le=32, description="the number of streams")
    manifold: Literal["identity"] = Field("identity", description="the streams do not mix")


class HistoryOptions(Options):
    """The options of the kind "history"."""

    history_size: int = Field(4, ge=1, le=64, description="the number of states that a history connection mixes")
    manifold: str = Field("simplex", description="what makes the states' weights sum to 1: simplex or softmax")
    mixing_temperature: Temperature = 1.0
    identity_floor: Floor = 0.1


KINDS: dict[str, type[Options]] = {"streams": StreamOptions, "grouped": GroupedOptions, "history": HistoryOptions}
# Every config has all of these options, whatever its kind of connection.
BUILT_IN: dict[str, FieldInfo] = StreamOptions.model_fields | {
    "history_size": HistoryOptions.model_fields["history_size"]
}
# This key is accepted only so that turning it on can be refused with a reason. No config stores it as an option.
_DEPTH_ROUTING = "use_mixture_of_depths"


def fields(kind: Any = None) -> dict[str, FieldInfo]:
    """Return the pydantic field of each option that a config of this kind has. None gives the built-in options."""
    if kind is None:
        return BUILT_IN
    if not isinstance(kind, str) or kind not in KINDS:
        remedy = "If it is a kind of your own, register it first with hf_mhc.register_connection, or pass --plugin."
        raise ValueError(f"{unknown('connection', kind, KINDS)} {remedy}")
    return BUILT_IN | KINDS[kind].model_fields


def defaults(kind: Any = None) -> dict[str, Any]:
    """Return the default of each option that a config of this kind has."""
    values = {name: field.default for name, field in fields(kind).items()}
    if kind:
        values["connection"] = kind
    return values


def names(kind: Any = None) -> list[str]:
    """Return the names of the keyword arguments that count as mHC options for this kind."""
    return [*fields(kind), _DEPTH_ROUTING]


def validate(chosen: Mapping[str, Any], kind: str | None = None) -> dict[str, Any]:
    """Check the name, type and limits of each option, and return the options to store.

    `kind` applies if `chosen` names no connection. `registry.resolve` checks that the options fit together.
    """
    known = fields(chosen.get("connection", kind))
    valid = {}
    for name, value in chosen.items():
        if name in known:
            valid[name] = _validate_value(name, known[name], value)
        elif name != _DEPTH_ROUTING:
            raise unknown("mHC option", name, known)
        elif value:
            raise ValueError(
                "Mixture-of-depths cannot be combined with mHC: its routing needs a single residual stream. "
                "Turn use_mixture_of_depths off, or use the plain model."
            )
    return valid


def pop_options(kwargs: dict[str, Any], kind: str | None = None) -> dict[str, Any]:
    """Remove the mHC options from `kwargs`, and return them validated."""
    return validate({name: kwargs.pop(name) for name in names(kwargs.get("connection", kind)) if name in kwargs}, kind)


def schema(field: FieldInfo) -> dict[str, Any]:
    """Return the field's type and limits as JSON Schema. For an optional field, they describe the non-null values."""
    found = _adapter(field).json_schema()
    return found["anyOf"][0] if found.get("anyOf", [])[1:] == [{"type": "null"}] else found


def allowed(field: FieldInfo) -> str:
    """Describe the values that an option takes, as in "a whole number from 1 to 32"."""
    limits = schema(field)
    if "enum" in limits or "const" in limits:
        return " or ".join(map(str, limits.get("enum") or [limits["const"]]))
    nouns = {"boolean": "true or false", "integer": "a whole number", "number": "a finite number", "string": "a name"}
    bounds = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "below"}
    words = (f"{word} {limits[key]:g}" for key, word in bounds.items() if key in limits)
    return " ".join([nouns.get(limits.get("type", ""), str(field.annotation)), *words])


def unknown(what: str, name: Any, known: Iterable[str]) -> ValueError:
    """Return the error for an unknown name, which suggests the closest known name or else lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(choices)}."
    return ValueError(f"Unknown {what} {name!r}. {remedy}")


@functools.cache
def _adapter(field: FieldInfo) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(field.rebuild_annotation(), config=Options.model_config)


def _validate_value(name: str, field: FieldInfo, value: Any) -> Any:
    try:
        return _adapter(field).validate_python(value)
    except pydantic.ValidationError:
        raise ValueError(f"{name} must be {allowed(field)}, not {value!r}. The default is {field.default!r}.") from None
