"""Give one object new behaviour on top of its own class, leaving that class and its other instances alone."""

import codecs
import functools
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
        """It is stored as a plain string. Of the calls that `torch.load` allows, only this one gives a string."""
        return codecs.encode, (codecs.encode(str(self), "rot13"), "rot13")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def lower(self) -> str:
        return Alias(super().lower(), self.family.lower())

    def startswith(self, *args: Any) -> bool:
        return self.family.startswith(*args) or super().startswith(*args)


def combine(mixin: type, host: type, name: str | None = None) -> type:
    """The class that puts `mixin` in front of `host`, by default under the host's name. Its instances pickle.

    What a class lists in its `placeholders` gives way to the next class that has it.
    """
    name = str(name or host.__name__)
    if (mixin, host, name) in _classes:
        return _classes[mixin, host, name]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (_parts(type(self)),), self.__getstate__()

    namespace: dict[str, Any] = {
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
    combined = type(shown, (mixin, host), namespace)
    for each in getattr(mixin, "placeholders", ()):
        owners = [vars(base) for base in combined.__mro__ if each in vars(base)]
        if "placeholders" in owners[0]:
            setattr(combined, each, next((own[each] for own in owners if "placeholders" not in own), None))
    return _classes.setdefault((mixin, host, name), combined)


def innermost_host(kind: type) -> Any:
    """The class that `kind` was before anything was combined with it."""
    return innermost_host(kind.host_class) if hasattr(kind, "host_class") else kind


def mix_into(instance: Any, mixin: type, name: str | None = None) -> None:
    """Change the class of `instance` in place."""
    _set_class(instance, combine(mixin, type(instance), name))


def mix_behind(instance: Any, mixin: type, host: type) -> None:
    """Put `mixin` right in front of `host`, one of the instance's base classes, so that subclasses still come first."""
    _set_class(instance, combine(type(instance), combine(mixin, host), type(instance).__name__))


def unmix(instance: Any) -> None:
    """Undo the last `mix_into`."""
    _set_class(instance, instance.host_class)


def _set_class(instance: Any, kind: type) -> None:
    instance.__class__ = kind
    # Under a device map, accelerate has replaced `forward` by a wrapper around the old class's method.
    if "_old_forward" in vars(instance):
        instance._old_forward = MethodType(type(instance).forward, instance)


def _parts(kind: type) -> Any:
    """A combined class cannot be imported by its name, and its parts may be combined ones too."""
    return (*map(_parts, kind.__bases__), str(kind.__name__)) if "host_class" in vars(kind) else kind


def _assembled(parts: Any) -> type:
    return combine(_assembled(parts[0]), _assembled(parts[1]), parts[2]) if isinstance(parts, tuple) else parts


def _blank(parts: Any) -> Any:
    return object.__new__(_assembled(parts))
