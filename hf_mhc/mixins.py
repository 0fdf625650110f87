"""Give one object new behaviour on top of its own class, leaving that class and its other instances alone."""

import functools
from types import MethodType
from typing import Any

_classes: dict[tuple[type, type, str], type] = {}


def combine(mixin: type, host: type, name: str) -> type:
    """The class called `name` that puts `mixin` in front of `host`. Its instances pickle."""
    if (mixin, host, name) in _classes:
        return _classes[mixin, host, name]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (mixin, host, name), self.__getstate__()

    namespace = {
        "__module__": mixin.__module__,
        # Transformers keys its output recorders by the qualified name, so each host needs its own.
        "__qualname__": f"{mixin.__name__}[{host.__name__}]",
        "__reduce_ex__": reduce,
        "host_class": host,
    }
    if own_forward := vars(mixin).get("forward"):
        # Trainer and generate choose their arguments from the signature of `forward`.
        @functools.wraps(host.forward)  # type: ignore[attr-defined]
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return own_forward(self, *args, **kwargs)

        namespace["forward"] = forward
    return _classes.setdefault((mixin, host, name), type(name, (mixin, host), namespace))


def mix_into(instance: Any, mixin: type, name: str | None = None) -> None:
    """Change the class of `instance` in place. By default the class keeps its name."""
    host = type(instance)
    instance.__class__ = combine(mixin, host, name or host.__name__)
    # Under a device map, accelerate has replaced `forward` by a wrapper around the old class's method.
    if "_old_forward" in vars(instance):
        instance._old_forward = MethodType(type(instance).forward, instance)


def _blank(mixin: type, host: type, name: str) -> Any:
    return object.__new__(combine(mixin, host, name))
