"""Add a mixin to one object at run time, without affecting the other instances of its class.

The object's class is replaced by a generated subclass of the mixin and of the original class, called the host.
"""

import functools
from types import MethodType
from typing import Any

# A mixin wraps one of these methods by defining `around_<name>(self, host_method, *args, **kwargs)`.
_WRAPPED_METHODS = ("forward", "prepare_inputs_for_generation")

# The classes generated so far, by mixin, host and name.
_classes: dict[tuple[type, type, str], type] = {}


def with_mixin(mixin: type, host: type, name: str | None = None) -> Any:
    """Return a subclass of `mixin` and `host`, whose `host_class` is `host`, and whose instances can be pickled.

    It keeps the host's module and, unless `name` is given, the host's name, because libraries recognise a model,
    a layer or a config by those. The same arguments always give the same class.
    """
    name = name or host.__name__
    key = (mixin, host, name)
    if key not in _classes:
        namespace: dict[str, Any] = {"__module__": host.__module__, "host_class": host, "_made_from": key}
        namespace["__qualname__"] = host.__qualname__ if name == host.__name__ else name
        mixin_is_generated = hasattr(mixin, "_made_from")
        if mixin.__reduce_ex__ is object.__reduce_ex__ or mixin_is_generated:
            namespace["__reduce_ex__"] = _reduce
        for method in _WRAPPED_METHODS:
            # A generated class has wrapped its methods already.
            if hasattr(mixin, f"around_{method}") and not mixin_is_generated and hasattr(host, method):
                namespace[method] = _wrap_method(method, mixin, host)
        _classes[key] = type(name, (mixin, host), namespace)
    return _classes[key]


def set_class(module: Any, new_class: type) -> None:
    """Change the class of a module in place."""
    module.__class__ = new_class
    # Under a device map, accelerate has replaced `forward` by a wrapper around the old class's method.
    if "_old_forward" in vars(module):
        module._old_forward = MethodType(type(module).forward, module)


def add_mixin(module: Any, mixin: type) -> None:
    """Change the class of `module` to a subclass of `mixin` and of its present class."""
    set_class(module, with_mixin(mixin, type(module)))


def original_class(mixed: type) -> Any:
    """Return the class that `mixed` was generated from, without any of its mixins."""
    return original_class(mixed.host_class) if hasattr(mixed, "host_class") else mixed


def _wrap_method(method: str, mixin: Any, host: Any) -> Any:
    """Return a method that calls the mixin's `around_<method>`.

    It has the signature of the method that it wraps, since Trainer and `generate` inspect that to choose their
    arguments.
    """
    around = getattr(mixin, f"around_{method}")
    # A user's subclass of the mixin may override the method too.
    overrides = [vars(base)[method] for base in mixin.__mro__ if method in vars(base) and base not in host.__mro__]
    inner = overrides[0] if overrides else getattr(host, method)

    @functools.wraps(inner)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, overrides[0] if overrides else getattr(host, method), *args, **kwargs)

    return wrapper


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Implement `__reduce_ex__`, so that unpickling generates the class again before it restores the instance."""
    return _new_instance, (_describe_class(type(module)),), module.__getstate__()


def _describe_class(cls: Any) -> Any:
    """Return a picklable description of a class. A generated class cannot be pickled by its name, as others are."""
    if "_made_from" not in vars(cls):
        return cls
    mixin, host, name = cls._made_from
    return _describe_class(mixin), _describe_class(host), name


def _rebuild_class(description: Any) -> type:
    """Return the class that `_describe_class` described."""
    if not isinstance(description, tuple):
        return description
    mixin, host, name = description
    return with_mixin(_rebuild_class(mixin), _rebuild_class(host), name)


def _new_instance(description: Any) -> Any:
    """Return an empty instance of the described class. Pickles refer to this function by its name."""
    return object.__new__(_rebuild_class(description))
