"""Give one object new behaviour on top of its own class, leaving that class and its other instances alone."""

import functools
import inspect
from types import MethodType
from typing import Any, Self

_classes: dict[tuple[type, type, str], type] = {}


class Alias(str):
    """A name of ours that also answers to the family's.

    Tools recognise a model by comparing its class name or `model_type` with tables of their own, in hundreds of places.
    Our name must be the one that is printed and saved, or a checkpoint would load without its connections.
    """

    family: str

    def __new__(cls, own: str, family: str) -> Self:
        alias = super().__new__(cls, own)
        alias.family = family
        return alias

    def __eq__(self, other: object) -> bool:
        return other == self.family or str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.family)

    def __contains__(self, part: object) -> bool:
        return isinstance(part, str) and (part in self.family or part in str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Alias, (str(self), self.family)

    def lower(self) -> str:
        return Alias(super().lower(), self.family.lower())

    def startswith(self, *args: Any) -> bool:
        return self.family.startswith(*args) or super().startswith(*args)


def combine(mixin: type, host: type, name: str | None = None) -> type:
    """The class that puts `mixin` in front of `host`, by default under the host's name. Its instances pickle.

    What the mixin lists in `placeholders` stays the host's.
    """
    name = str(name or host.__name__)
    if (mixin, host, name) in _classes:
        return _classes[mixin, host, name]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (_parts(type(self)),), self.__getstate__()

    namespace = {each: inspect.getattr_static(host, each, None) for each in getattr(mixin, "placeholders", ())}
    namespace |= {
        "__module__": mixin.__module__,
        # Transformers keys its output recorders by the qualified name, so each host needs its own.
        "__qualname__": f"{mixin.__name__}[{host.__name__}]",
        "__reduce_ex__": reduce,
        "host_class": host,
    }
    if own_forward := getattr(mixin, "own_forward", None):
        # Trainer and generate choose their arguments from the signature of `forward`.
        @functools.wraps(host.forward)  # type: ignore[attr-defined]
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return own_forward(self, *args, **kwargs)

        namespace["forward"] = forward
    shown = name if name == host.__name__ else Alias(name, host.__name__)
    return _classes.setdefault((mixin, host, name), type(shown, (mixin, host), namespace))


def mix_into(instance: Any, mixin: type, name: str | None = None) -> None:
    """Change the class of `instance` in place."""
    _set_class(instance, combine(mixin, type(instance), name))


def unmix(instance: Any) -> None:
    """Undo the last `mix_into`."""
    _set_class(instance, instance.host_class)


def _set_class(instance: Any, kind: type) -> None:
    instance.__class__ = kind
    # Under a device map, accelerate has replaced `forward` by a wrapper around the old class's method.
    if "_old_forward" in vars(instance):
        instance._old_forward = MethodType(type(instance).forward, instance)


def _parts(kind: type) -> Any:
    """A combined class cannot be imported by its name, and neither can its host, if that is one too."""
    return (kind.__bases__[0], _parts(kind.__bases__[1]), str(kind.__name__)) if "host_class" in vars(kind) else kind


def _assembled(parts: Any) -> type:
    return combine(parts[0], _assembled(parts[1]), parts[2]) if isinstance(parts, tuple) else parts


def _blank(parts: Any) -> Any:
    return object.__new__(_assembled(parts))
