"""Every option, once. The config, the recipe keys, the flags and the manual's table are made from these models.

Nothing here needs PyTorch, so that `--help` and a mistyped key are answered at once.
"""

import difflib
import functools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field
from pydantic.fields import FieldInfo


class Options(pydantic.BaseModel):
    """The options that every kind of connection has. A kind adds its own as the fields of a subclass."""

    model_config = pydantic.ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    connection: str = Field(
        "streams", description="the kind of connection: streams, grouped, history, or a registered one"
    )
    channel_gains: bool = Field(False, description="a gain for each channel that a sublayer reads and writes")
    first_layer: int = Field(0, ge=0, description="the first layer with connections; those before it stay plain")
    checkpoint: bool = Field(False, description="recompute each layer in the backward pass")


_MANIFOLD = "what constrains the mixing: sinkhorn, permutations, simplex, identity, unconstrained, or a registered one"
_STREAM_START = "blocks gives each stream its own block of layers; unset, the streams start equal"
_BOUNDARY = "how the streams begin and end; tables gives each an embedding of its own"
Temperature = Annotated[float, Field(gt=0, description="divides the mixing logits")]
Floor = Annotated[float, Field(ge=0, le=1, description="on the simplex, the least share of the own or latest state")]


class StreamOptions(Options):
    expansion_rate: int = Field(4, ge=1, le=32, description="the number of streams; 2 by default for grouped")
    manifold: str = Field("sinkhorn", description=_MANIFOLD)
    sinkhorn_iters: int = Field(20, ge=1, le=1000, description="the rounds of Sinkhorn's normalisation")
    gating_init: float = Field(0.01, gt=0, description="the start of alpha; ten times this with blocks")
    stream_start: Literal["equal", "blocks"] | None = Field(None, description=_STREAM_START)
    mixing_init: float | None = Field(
        None, ge=0, le=20, description="the diagonal of Sinkhorn's first logits; unset, 2, or 8 with blocks"
    )
    boundary: Literal["mean", "learned", "tables"] = Field("mean", description=_BOUNDARY)
    dynamic: bool = Field(True, description="whether a connection depends on the token")
    full_prec_under_bitnet: bool = Field(True, description="false makes phi ternary, in a BitNet model")
    mixing_temperature: Temperature = 1.0
    identity_floor: Floor = 0.1


class GroupedOptions(StreamOptions):
    expansion_rate: int = Field(2, ge=1, le=32, description="the number of streams")
    manifold: Literal["identity"] = Field("identity", description="the streams do not mix")


class HistoryOptions(Options):
    history_size: int = Field(4, ge=1, le=64, description="the number of states that a history connection mixes")
    manifold: str = Field("simplex", description="simplex, or softmax")
    mixing_temperature: Temperature = 1.0
    identity_floor: Floor = 0.1


KINDS: dict[str, type[Options]] = {"streams": StreamOptions, "grouped": GroupedOptions, "history": HistoryOptions}
# Every config names all of these, whatever its kind.
BUILT_IN: dict[str, FieldInfo] = StreamOptions.model_fields | {
    "history_size": HistoryOptions.model_fields["history_size"]
}
_DEPTH_ROUTING = "use_mixture_of_depths"


def fields(kind: Any = None) -> dict[str, FieldInfo]:
    """The options that a config of this kind has."""
    if kind is None:
        return BUILT_IN
    if not isinstance(kind, str) or kind not in KINDS:
        remedy = "If it is a kind of your own, register it first with hf_mhc.register_connection, or pass --plugin."
        raise ValueError(f"{unknown('connection', kind, KINDS)} {remedy}")
    return BUILT_IN | KINDS[kind].model_fields


def defaults(kind: Any = None) -> dict[str, Any]:
    return {name: field.default for name, field in fields(kind).items()} | ({"connection": kind} if kind else {})


def names(kind: Any = None) -> list[str]:
    """What counts as an option among other arguments."""
    return [*fields(kind), _DEPTH_ROUTING]


def validate(chosen: Mapping[str, Any], kind: str | None = None) -> dict[str, Any]:
    """Check each option by itself, and return those that a config stores."""
    known, valid = fields(chosen.get("connection", kind)), {}
    for name, value in chosen.items():
        if name in known:
            valid[name] = _checked(name, known[name], value)
        elif name != _DEPTH_ROUTING:
            raise unknown("mHC option", name, known)
        elif value:
            raise ValueError(
                "Mixture-of-depths cannot be combined with mHC: its routing needs a single residual stream. "
                "Turn use_mixture_of_depths off, or use the plain model."
            )
    return valid


def pop_options(kwargs: dict[str, Any], kind: str | None = None) -> dict[str, Any]:
    """Take the mHC options out of `kwargs`, validated."""
    return validate({name: kwargs.pop(name) for name in names(kwargs.get("connection", kind)) if name in kwargs}, kind)


def schema(field: FieldInfo) -> dict[str, Any]:
    """The field's type and limits, as JSON Schema. Of an optional one, those of a value that is set."""
    found = _adapter(field).json_schema()
    return found["anyOf"][0] if found.get("anyOf", [])[1:] == [{"type": "null"}] else found


def allowed(field: FieldInfo) -> str:
    """The values of an option, in words."""
    limits = schema(field)
    if "enum" in limits or "const" in limits:
        return " or ".join(map(str, limits.get("enum") or [limits["const"]]))
    nouns = {"boolean": "true or false", "integer": "a whole number", "number": "a finite number", "string": "a name"}
    bounds = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "below"}
    words = (f"{word} {limits[key]:g}" for key, word in bounds.items() if key in limits)
    return " ".join([nouns.get(limits.get("type", ""), str(field.annotation)), *words])


def unknown(kind: str, name: Any, known: Iterable[str]) -> ValueError:
    """The error for a name that does not exist, with the nearest one that does."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(choices)}."
    return ValueError(f"Unknown {kind} {name!r}. {remedy}")


@functools.cache
def _adapter(field: FieldInfo) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(field.rebuild_annotation(), config=Options.model_config)


def _checked(name: str, field: FieldInfo, value: Any) -> Any:
    try:
        return _adapter(field).validate_python(value)
    except pydantic.ValidationError:
        raise ValueError(f"{name} must be {allowed(field)}, not {value!r}. The default is {field.default!r}.") from None
