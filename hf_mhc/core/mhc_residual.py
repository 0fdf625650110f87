"""Follow a layer's residual through its own `forward`, so that each addition to it can become a write to the streams.

The layer gets a marked tensor. To a norm or a sublayer it is an ordinary input, and their results have no mark. Adding
to it calls `Follower.add`, and gives a marked tensor again. Casts and reshapes keep the mark.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A clamp or a scaling of the residual, with its other arguments.
Step = tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]
# Computes the residual after some steps. Most layers never read their result, so it is computed on demand.
Deferred = Callable[[tuple[Step, ...]], Tensor]

# What an operation means for the residual, by the operation's name. Any other operation only reads it.
_EFFECTS = {
    **dict.fromkeys(("size", "dim", "numel", "is_floating_point", "is_contiguous"), "describes"),
    **dict.fromkeys(("shape", "dtype", "device", "ndim", "is_cuda", "is_nested", "layout"), "describes"),
    **dict.fromkeys(("add", "radd", "iadd"), "adds"),
    "addcmul": "adds a product",
    **dict.fromkeys(("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"), "keeps"),
    **dict.fromkeys(("squeeze", "unsqueeze", "clone", "contiguous"), "keeps"),
    **dict.fromkeys(("to", "type", "type_as", "double", "float", "half", "bfloat16"), "keeps"),
    **dict.fromkeys(("mul", "rmul", "imul"), "scales"),
    "clamp": "clamps",
}
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")

_known_effects: dict[Any, tuple[str, bool]] = {}


class Follower:
    """Follows the residual during one call of one layer. A subclass says what an addition does."""

    additions = 0
    marked_class: type[Tensor] | None
    # The number of additions after which the residual is the layer's result. None if that is not known.
    expected_additions: int | None = None
    # A trial pass lists here the operations that read the residual.
    readers: list[str] | None = None

    def add(self, residual: Tensor, update: Tensor) -> Tensor | Deferred:
        """Add `update`, and return the new residual, which is to have the shape and dtype of `residual`."""
        raise NotImplementedError

    def refuse(self, what_it_did: str) -> None:
        """Report that the layer cannot be followed."""
        raise NotImplementedError

    def run(self, forward: Callable[..., Any], hidden: Tensor, keyword: str | None, args: Any, kwargs: Any) -> Any:
        """Call `forward` with `hidden`, marked: as the argument `keyword`, or else in front of `args`."""
        # A fake or a distributed tensor cannot change its class, so a mode must watch every operation for it.
        if type(hidden) is not Tensor or torch.compiler._is_exporting_flag:
            self.marked_class = None
        else:
            self.marked_class = Residual if torch.compiler.is_compiling() else _EagerResidual
        self.is_running, self.had_grad = True, torch.is_grad_enabled()
        residual = Mark(self, 0, hidden, hidden).on_new_tensor()
        args, kwargs = ((residual, *args), kwargs) if keyword is None else (args, {keyword: residual, **kwargs})
        if self.marked_class is None:
            with _Intercepting():
                output = forward(*args, **kwargs)
        else:
            output = forward(*args, **kwargs)
        self.is_running = False
        return output

    def place_in(self, output: Any) -> int | None:
        """Return the index of the latest residual among a layer's results, or None if it is not there."""
        for index, each in enumerate(output if isinstance(output, (tuple, list)) else (output,)):
            mark = getattr(each, "mhc_mark", None)
            if mark is not None and mark.follower is self and mark.age == self.additions:
                return index
        return None


class Mark:
    """What is known of a marked tensor: whose residual it is, after which addition, and what its value is."""

    was_added_to_in_place = False

    def __init__(
        self, follower: Follower, age: int, like: Tensor, value: Tensor | Deferred, steps: tuple[Step, ...] = ()
    ) -> None:
        self.follower = follower
        self.age = age  # How many additions it contains, or -1 once it has been overwritten.
        self.like = like  # An ordinary tensor of its shape and dtype.
        self.value = value  # Its value before the steps.
        self.steps = steps

    def on_new_tensor(self) -> Tensor:
        """Return a tensor with this mark."""
        like, marked_class = self.like, self.follower.marked_class
        residual: Any = like.view_as(like) if marked_class is None else like.as_subclass(marked_class)
        residual.mhc_mark = self
        return residual

    def read(self, reader: Any) -> Tensor:
        """Return the marked tensor's value as an ordinary tensor, for the operation `reader`."""
        follower = self.follower
        if follower.readers is not None and self.age == follower.additions:
            follower.readers.append(getattr(reader, "__name__", ""))
        # Gradients are off inside a custom autograd function. Autograd links that function to the tensor as it was
        # before the addition, so it would get a wrong gradient.
        if self.was_added_to_in_place and follower.is_running and follower.had_grad and not torch.is_grad_enabled():
            follower.refuse("gives the residual to a custom autograd function after add_. Write x = x + update")
        return self.like if self.value is self.like and not self.steps else self.tensor()

    def tensor(self) -> Tensor:
        """Return the marked tensor's value, as an ordinary tensor."""
        if not isinstance(self.value, Tensor):
            return self.value(self.steps).reshape(self.like.shape).to(self.like.dtype)
        return after_steps(self.value, self.steps) if self.steps else self.value


class Residual(Tensor):
    """A marked tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})

    @property
    def _base(self) -> Tensor | None:  # type: ignore[override]
        # After a graph break, the compiler asks what this tensor itself is a view of.
        with torch._C.DisableTorchFunctionSubclass():
            return super()._base


class _Intercepting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})


def after_steps(values: Tensor, steps: tuple[Step, ...]) -> Tensor:
    """Return `values` after each clamp or scaling of `steps`."""
    for function, args, kwargs in steps:
        values = function(values, *args, **kwargs)
    return values


def unmarked(value: Any, reader: Any = None) -> Any:
    """Return `value` with an ordinary tensor in place of each marked one."""
    if not isinstance(value, Tensor):
        return type(value)([unmarked(each, reader) for each in value]) if type(value) in (tuple, list) else value
    mark = getattr(value, "mhc_mark", None)
    return value if mark is None else mark.read(reader)


def _live_mark(value: Any) -> Any:
    """Return the mark of `value`, or None unless it is a residual of a layer that is still running."""
    # The compiler cannot look for an attribute of a symbolic size.
    mark = getattr(value, "mhc_mark", None) if isinstance(value, Tensor) else None
    return mark if mark is not None and mark.age >= 0 and mark.follower.is_running else None


@torch.compiler.assume_constant_result
def _effect_of(func: Any) -> tuple[str, bool]:
    """Return what an operation means for the residual, and whether it works in place."""
    if func not in _known_effects:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" and hasattr(func.__self__, "__name__") else name
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        _known_effects[func] = _EFFECTS.get(name.strip("_"), "reads"), is_in_place and name != "requires_grad_"
    return _known_effects[func]


def _intercept(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on marked tensors: through its handler if it continues the residual, or else on their values."""
    effect, is_in_place = _effect_of(func)
    mark = getattr(args[0], "mhc_mark", None) if args and isinstance(args[0], Tensor) else None
    if effect == "describes" and mark is not None:
        return func(mark.like, *args[1:], **kwargs)
    if effect in _HANDLERS and "out" not in kwargs:
        result = _HANDLERS[effect](func, is_in_place, *args, **kwargs)
        if result is not None:
            return result
    if kwargs:
        kwargs = {key: unmarked(value, func) for key, value in kwargs.items()}
    result = func(*[unmarked(each, func) for each in args], **kwargs)
    if mark is not None and (is_in_place or (kwargs and kwargs.get("inplace"))):
        # The streams have not seen this change, so the tensor is no longer the residual.
        mark.age, mark.steps = -1, ()
        mark.value = result if isinstance(result, Tensor) else mark.value
    return result


def _add(func: Any, is_in_place: bool, input: Any, other: Any, *, alpha: Any = 1) -> Tensor | None:
    """Handle `input + alpha * other`, where either may be the residual."""
    first = _live_mark(input)
    if not isinstance(other, Tensor):
        # Python's `sum` begins by adding to 0.
        return input if first is not None and other == 0 else None
    is_other_marked = hasattr(other, "mhc_mark")
    second = _live_mark(other) if is_other_marked else None
    if first is not None and (second is None or first.age >= second.age):
        update = unmarked(other, func) if is_other_marked else other
        mark = _after_addition(first, update if alpha == 1 else update * alpha)
    elif second is not None and alpha == 1 and isinstance(input, Tensor):
        # A tensor that is added to in place gets a mark below, which must not reach the streams.
        mark = _after_addition(second, unmarked(input, func).view_as(input) if is_in_place else unmarked(input))
    else:
        return None
    if mark is None:
        return None
    if is_in_place:
        _mark_in_place(input, Mark(mark.follower, mark.age, mark.like, mark.value))
    return mark.on_new_tensor()


def _addcmul(func: Any, is_in_place: bool, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Tensor | None:
    """Handle `input + value * tensor1 * tensor2`, where `input` may be the residual."""
    if _live_mark(input) is None:
        return None
    return _add(func, is_in_place, input, unmarked(tensor1, func) * unmarked(tensor2, func), alpha=value)


def _after_addition(mark: Mark, update: Tensor) -> Mark | None:
    """Hand an update to the follower, and return the result's mark. None means that this is no residual addition."""
    follower, like = mark.follower, mark.like
    shape = like.shape
    if update.shape != shape:
        if torch.broadcast_shapes(update.shape, shape) != shape:
            return None
        update = update.expand_as(like)
    if mark.steps:
        if any(function is torch.mul for function, _, _ in mark.steps):
            return None
        # What a clamp has taken from the residual is taken from the streams with this update.
        update = update + (mark.tensor() - Mark(follower, mark.age, like, mark.value).tensor())
    if mark.age != follower.additions:
        follower.refuse(f"adds to an older residual, from before its addition number {mark.age + 1}")
        return None
    if update.dtype is torch.float32 and like.dtype.itemsize < 4:
        like = like.float()
    value = follower.add(like, update)
    follower.additions += 1
    if isinstance(value, Tensor):
        like = value = value if value.shape == shape else value.reshape(shape)
    return Mark(follower, follower.additions, like, value)


def _mark_in_place(target: Any, mark: Mark) -> None:
    """Let the target of `add_` stand for the sum. Its memory stays as it was, since autograd may have saved it."""
    mark.was_added_to_in_place = True
    if not (mark.follower.marked_class is None or hasattr(target, "mhc_mark")):
        if torch.compiler.is_compiling():
            return
        target.__class__ = Residual
    target.mhc_mark = mark


def _keep_mark(func: Any, is_in_place: bool, residual: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    """Handle a cast, a copy or a reshape. The result is still the residual if it has the same channels."""
    mark = _live_mark(residual)
    if mark is None:
        return None
    result = func(mark.like, *args, **kwargs)
    if result is mark.like:
        return residual
    if not isinstance(result, Tensor) or result.shape[-1:] != mark.like.shape[-1:] or not result.is_floating_point():
        return None
    value = result if isinstance(mark.value, Tensor) else mark.value
    return Mark(mark.follower, mark.age, result, value, mark.steps).on_new_tensor()


def _scale(func: Any, is_in_place: bool, input: Any, other: Any) -> Tensor | None:
    """Handle a scaling of the layer's result by one number. Any earlier product, as in a norm, only reads."""
    residual, factor, mark = input, other, _live_mark(input)
    if mark is None and not is_in_place:
        residual, factor, mark = other, input, _live_mark(other)
    if mark is None or mark.follower.expected_additions not in (None, mark.age):
        return None
    return _with_step(torch.mul, is_in_place, residual, factor)


def _clamp(func: Any, is_in_place: bool, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    return _with_step(torch.clamp, is_in_place, input, *args, **kwargs)


def _with_step(function: Any, is_in_place: bool, residual: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Record a step that treats all elements of the residual alike, so that it can be applied to each stream."""
    mark = _live_mark(residual)
    if mark is None:
        return None
    if any(isinstance(each, Tensor) and each.numel() > 1 for each in (*args, *kwargs.values())):
        return None
    steps = (*mark.steps, (function, args, kwargs))
    if is_in_place:
        mark.steps = steps
    return Mark(mark.follower, mark.age, mark.like, mark.value, steps).on_new_tensor()


# A handler returns the marked result, or None if the operation only reads the residual after all.
_HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    "adds": _add,
    "adds a product": _addcmul,
    "keeps": _keep_mark,
    "scales": _scale,
    "clamps": _clamp,
}


def _method(func: Any) -> Any:
    """Return a method that does what `_intercept` would for `func`, which must not work in place."""
    handler = _HANDLERS.get(_effect_of(func)[0])

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = None if handler is None else handler(func, False, self, *args, **kwargs)
        return func(self.mhc_mark.read(func), *args, **kwargs) if result is None else result

    return method


class _EagerResidual(Residual):
    """A marked tensor whose commonest operations bypass `__torch_function__`, which is slow enough to show."""

    dtype = property(lambda self: self.mhc_mark.like.dtype)
    shape = property(lambda self: self.mhc_mark.like.shape)
    __add__, __mul__, to, float, pow = map(_method, (Tensor.add, Tensor.mul, Tensor.to, Tensor.float, Tensor.pow))
