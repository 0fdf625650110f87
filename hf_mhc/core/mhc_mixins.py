"""Give one object a mixin, without changing its class's other instances."""

import functools
from types import MethodType
from typing import Any

# A mixin's method `around_forward(self, forward, ...)` wraps `forward`, and likewise for the other name.
_WRAPPED_METHODS = ("forward", "prepare_inputs_for_generation")

_classes: dict[tuple[type, type, str], type] = {}


def with_mixin(mixin: type, host: type, name: str | None = None) -> Any:
    """Return a subclass of both classes, whose `host_class` is `host`, and whose instances can be pickled.

    It keeps the host's name and module, because libraries recognise a model, a layer or a config by those.
    """
    name = name or host.__name__
    if (mixin, host, name) not in _classes:
        namespace: dict[str, Any] = {"__module__": host.__module__, "host_class": host, "_mixed": (mixin, host, name)}
        namespace["__qualname__"] = host.__qualname__ if name == host.__name__ else name
        if mixin.__reduce_ex__ is object.__reduce_ex__ or hasattr(mixin, "_mixed"):
            namespace["__reduce_ex__"] = _reduce
        for method in _WRAPPED_METHODS:
            if hasattr(mixin, f"around_{method}") and not hasattr(mixin, "_mixed") and hasattr(host, method):
                namespace[method] = _wrapped(method, mixin, host)
        _classes[mixin, host, name] = type(name, (mixin, host), namespace)
    return _classes[mixin, host, name]


def set_class(module: Any, new_class: type) -> None:
    """Change the class of a module in place."""
    module.__class__ = new_class
    # Under a device map, accelerate has replaced `forward` by a wrapper around the old class's method.
    if "_old_forward" in vars(module):
        module._old_forward = MethodType(type(module).forward, module)


def add_mixin(module: Any, mixin: type) -> None:
    """Put `mixin` in front of the class of `module`."""
    set_class(module, with_mixin(mixin, type(module)))


def original_class(mixed: type) -> Any:
    """Return the class that `mixed` was before it got any mixin."""
    return original_class(mixed.host_class) if hasattr(mixed, "host_class") else mixed


def _wrapped(method: str, mixin: Any, host: Any) -> Any:
    """Return a method with the host's signature, from which Trainer and `generate` choose their arguments."""
    around = getattr(mixin, f"around_{method}")
    # A user's subclass of the mixin may override the method too.
    overrides = [vars(base)[method] for base in mixin.__mro__ if method in vars(base) and base not in host.__mro__]
    inner = overrides[0] if overrides else getattr(host, method)

    @functools.wraps(inner)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, overrides[0] if overrides else getattr(host, method), *args, **kwargs)

    return wrapper


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    return _new_instance, (_recipe(type(module)),), module.__getstate__()


def _recipe(mixed: type) -> Any:
    """Describe a class by importable parts, because a class with a mixin cannot be imported by its name."""
    return tuple(map(_recipe, mixed._mixed[:2])) + mixed._mixed[2:] if "_mixed" in vars(mixed) else mixed  # type: ignore[attr-defined]


def _rebuilt(recipe: Any) -> type:
    return with_mixin(_rebuilt(recipe[0]), _rebuilt(recipe[1]), recipe[2]) if isinstance(recipe, tuple) else recipe


def _new_instance(recipe: Any) -> Any:
    return object.__new__(_rebuilt(recipe))
