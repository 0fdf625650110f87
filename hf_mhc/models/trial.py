"""The trial pass, which finds the residual blocks of any model by running it.

It runs the model on one input, and observes what each member of each list of modules does to its input. Consecutive
residual blocks form a stack. Finally, it adds connections for a moment, and checks that the outputs stay the same.
"""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_mhc.connections import registry
from hf_mhc.core.mhc_connection import Site
from hf_mhc.core.mhc_kinds import Streams
from hf_mhc.core.mhc_layer import Sublayers
from hf_mhc.core.mhc_residual import Follower, unmarked
from hf_mhc.core.mhc_stack import CONTAINERS, StackSpec, add_connections

# Calls the model on the example input, and returns its output.
Run = Callable[[], Any]

# The names of operations that take channels first begin like this. Connections need the channels on the last axis.
_CHANNELS_FIRST_OPS = ("conv", "batch_norm", "group_norm", "instance_norm")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNEL_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm, nn.PReLU)
# A buffer with fewer elements may hold running statistics, and is copied. A larger one is taken to be a fixed weight.
_LARGEST_STATISTIC = 1 << 20
_NEVER_ADDS = "never adds to its input as it is, that is, without first scaling or normalising the input"
_BUILD_BY_HAND = "Other blocks can be given connections by hand, with hf_mhc.nn.HyperConnection."


def find_stacks(model: nn.Module, run: Run, scopes: list[str], first_layer: int) -> list[StackSpec]:
    """Return the stacks of residual blocks in the modules named by `scopes`, or raise a ValueError that says why not.

    The model, its running statistics and the random state are left as they were. A block that comes before
    `first_layer` in its list stays plain, so it is not refused for what it does to its residual.
    """
    try:
        with evaluating(model):
            expected = _tensors_in(run())
    except Exception as error:
        raise ValueError(
            f"The plain {type(model).__name__} does not run on the example ({type(error).__name__}: {error}). "
            "Pass example_inputs that it takes: a tuple of arguments, or a dictionary of keywords."
        ) from error

    lists = {name: each for scope in scopes for name, each in _outermost_lists(model.get_submodule(scope), scope)}
    observers = _observe(model, run, lists)
    specs = []
    for scope in scopes:
        found = _Findings()
        for name, container in _outermost_lists(model.get_submodule(scope), scope):
            found.extend(_find_in_list(name, container, observers, first_layer))
        if found.problems or not found.specs:
            raise _refusal_error(model, scope, found)
        specs += [spec for spec in found.specs if spec not in specs]
    _check_outputs_unchanged(model, run, specs, expected)
    return specs


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the body eagerly, in evaluation mode, without gradients and with fixed seeds.

    Afterwards, the modules' modes, their running statistics and the random state are as they were before.
    """
    modes = {module: module.training for module in model.modules()}
    statistics = [
        (module, name, buffer)
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() < _LARGEST_STATISTIC
    ]
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for module, name, buffer in statistics:
            setattr(module, name, buffer.clone())
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(list(devices)), torch.compiler.set_stance("force_eager"):
            for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, name, buffer in statistics:
            setattr(module, name, buffer)
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _undoing_changes(model: nn.Module) -> Iterator[None]:
    """Run the body as `evaluating` does, and then undo its changes to any module's class, attributes and children."""
    before = [(module, type(module), vars(module)) for module in model.modules()]
    try:
        for module, _, attributes in before:
            copied = {name: copy.copy(each) if isinstance(each, dict) else each for name, each in attributes.items()}
            object.__setattr__(module, "__dict__", copied)
        with evaluating(model):
            yield
    finally:
        for module, original_class, attributes in before:
            module.__class__ = original_class
            object.__setattr__(module, "__dict__", attributes)


class _Observer(Follower):
    """A record of what one module does to its input during its first call. It does not change the module's result.

    Attributes:
        readers: The names of the operations that have read the residual since the last addition.
        readers_by_addition: For each addition to the residual, the operations that read it before that addition.
        problem: Why the module cannot have connections, as the predicate of a sentence, or None.
        input: A copy of the module's input, or None if it was never called with a floating-point tensor.
        output: A copy of the residual that the module returned, or None if it returned none.
        keeps_shape: Whether any of the module's results has the shape of its input.
    """

    readers: list[str]

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.readers = []
        self.readers_by_addition: list[list[str]] = []
        self.problem: str | None = None
        self.input: Tensor | None = None
        self.output: Tensor | None = None
        self.keeps_shape = False

    def add(self, residual: Tensor, update: Tensor) -> Tensor:
        self.readers_by_addition.append(self.readers)
        self.readers = []
        return (residual + update).to(residual.dtype)

    def refuse(self, what_it_did: str) -> None:
        self.problem = self.problem or what_it_did

    def watch(self, forward: Callable[..., Any], input_name: str, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and record what it does with its first argument, whose name is `input_name`."""
        hidden = args[0] if args else kwargs.get(input_name)
        if self.input is not None or not (isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.ndim):
            return forward(*args, **kwargs)
        self.input = hidden.clone()
        others = {name: value for name, value in kwargs.items() if args or name != input_name}
        output = self.run(forward, hidden, None if args else input_name, args[1:], others)
        residual_index = self.place_in(output)
        last_readers = ", ".join(dict.fromkeys(self.readers[-4:])) or "nothing"
        plain_output = output._make(map(unmarked, output)) if hasattr(output, "_make") else unmarked(output)
        self.keeps_shape = hidden.shape in [each.shape for each in _tensors_in(plain_output)]
        if residual_index is not None:
            self.output = (plain_output if isinstance(plain_output, Tensor) else plain_output[residual_index]).clone()
        elif self.additions:
            self.refuse(
                f"loses its residual after addition number {self.additions}: the sum goes on through {last_readers}, "
                "and is neither added to again nor returned unchanged, as happens in a post-norm block"
            )
        return plain_output

    @property
    def is_residual(self) -> bool:
        """Tell whether the module computes `x + f(x)` at least once, with the channels on the last axis."""
        return any(self.readers_by_addition) and not self.has_channels_first

    @property
    def has_channels_first(self) -> bool:
        """Tell whether the residual has its channels first, judging by what reads it and by the module's weights."""
        if self.input is None or not self.additions:
            return False
        # In a batch of vectors, the channel axis of a batch norm is also the last axis, so only a convolution counts.
        prefixes = _CHANNELS_FIRST_OPS if self.input.ndim > 2 else ("conv",)
        if any(reader.startswith(prefixes) for each in self.readers_by_addition for reader in each):
            return True
        # An activation or a padding may stand between the residual and a convolution. The channels are then first if
        # the second axis fits a convolution, and the last axis fits no other weight.
        parts = list(self.module.modules())
        shape = self.input.shape
        others = (part for part in parts if not isinstance(part, _CONVOLUTIONS + _CHANNEL_NORMS))
        fits_last_axis = any(
            each.shape[-1:] == shape[-1:] for part in others for each in part.parameters(recurse=False)
        )
        channels = {part.out_channels for part in parts if isinstance(part, _CONVOLUTIONS)}
        return len(shape) > 2 and shape[1] in channels and not fits_last_axis

    @property
    def sublayers(self) -> Sublayers:
        """Return the names of the additions, grouped by connection.

        Additions with no read of the residual between them belong to a parallel block, and share one connection.
        """
        sizes: list[int] = []
        for readers in self.readers_by_addition:
            if readers or not sizes:
                sizes.append(0)
            sizes[-1] += 1
        names = ("attn", "ffn") if len(sizes) <= 2 else [f"sublayer{index}" for index in range(len(sizes))]
        return tuple((name,) * size for name, size in zip(names, sizes, strict=False))


@dataclass
class _Findings:
    """What the trial pass has found in one part of a model."""

    specs: list[StackSpec] = field(default_factory=list)
    # Why a residual block cannot have connections. Any one of these refuses the model.
    problems: list[str] = field(default_factory=list)
    # Why a module is not a residual block. These are reported only if no stack is found at all.
    remarks: list[str] = field(default_factory=list)

    def extend(self, other: "_Findings") -> None:
        self.specs += other.specs
        self.problems += other.problems
        self.remarks += other.remarks


def _outermost_lists(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and module of each container in `module` that is not inside another container."""
    if isinstance(module, CONTAINERS):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _outermost_lists(child, f"{name}.{child_name}".lstrip("."))


def _members(name: str, container: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the names and modules of a list's members. Unlike `named_children`, this includes every repetition."""
    return [(f"{name}.{key}".lstrip("."), each) for key, each in container._modules.items() if each is not None]


def _observe(model: nn.Module, run: Run, lists: dict[str, nn.Module]) -> dict[nn.Module, _Observer]:
    """Run the model, and return an observer for each member of these lists and of the lists nested in them.

    A tensor can be followed by only one observer at a time, so each depth of nesting takes a run of its own. A list
    whose members are all residual blocks is not searched further.
    """
    observers: dict[nn.Module, _Observer] = {}
    while lists:
        members = [member for name, container in lists.items() for member in _members(name, container)]
        # A container cannot be a block: connections would become its members, and nn.Sequential would call them.
        watched = {
            each: _Observer(each) for _, each in members if not isinstance(each, CONTAINERS) and each not in observers
        }
        with _undoing_changes(model):
            for module, observer in watched.items():
                input_name = next(iter(inspect.signature(module.forward).parameters), "")
                module.forward = partial(observer.watch, module.forward, input_name)
            run()
        observers |= watched
        to_search = {
            name: each for name, each in lists.items() if not all(_is_block(observers.get(m)) for m in each.children())
        }
        members = [member for name, container in to_search.items() for member in _members(name, container)]
        lists = {name: each for member_name, member in members for name, each in _outermost_lists(member, member_name)}
    return observers


def _is_block(observer: _Observer | None) -> bool:
    """Tell whether the observed module is a residual block that can have connections."""
    return observer is not None and observer.is_residual and observer.problem is None


def _find_in_list(
    name: str, container: nn.Module, observers: dict[nn.Module, _Observer], first_layer: int
) -> _Findings:
    """Return the stacks that the members of a list form or contain, and the reasons against the other members."""
    members = _members(name, container)
    found = _Findings()
    within: dict[str, _Findings] = {member_name: _Findings() for member_name, _ in members}
    if not all(_is_block(observers.get(member)) for _, member in members):
        for member_name, member in members:
            for inner in _outermost_lists(member, member_name):
                within[member_name].extend(_find_in_list(*inner, observers, first_layer))
    # A stage of a hierarchical model contains blocks. One without downsampling looks like a single long block, so it is
    # recognised by having the class of another stage.
    stages = {type(each) for key, each in members if within[key].specs and not _is_block(observers.get(each))}
    blocks = [each for _, each in members if _is_block(observers.get(each)) and type(each) not in stages]

    previous: _Observer | None = None
    for index, (member_name, member) in enumerate(members):
        observer = observers.get(member)
        title = f"{member_name} ({type(member).__name__})"
        if member in blocks:
            assert observer is not None and observer.input is not None
            if blocks.count(member) > 1:
                found.problems.append(
                    f"{title} is at several places of its list, but each place needs connections of its own"
                )
            # A block continues a stack only if its input is the previous block's output, unchanged.
            if previous is not None and _is_same(previous.output, observer.input):
                found.specs[-1] = found.specs[-1]._replace(sublayers=[*found.specs[-1].sublayers, observer.sublayers])
            else:
                found.specs.append(
                    StackSpec(name, index, observer.input.shape[-1], [observer.sublayers], observer.input.ndim)
                )
            previous = observer
            continue
        previous = None
        if observer is None or within[member_name].specs or index < first_layer:
            found.extend(within[member_name])
        elif observer.input is None and type(member) in map(type, blocks):
            found.problems.append(f"{title} does not run on the example, as others of its list do")
        elif observer.is_residual:
            found.problems.append(f"{title} {observer.problem}")
        elif observer.keeps_shape and type(member) in map(type, blocks):
            found.problems.append(f"{title} {_NEVER_ADDS}")
        else:
            found.extend(within[member_name])
            if observer.has_channels_first:
                found.remarks.append(f"{title} has its channels first, and connections need them on the last axis")
            elif observer.input is not None and list(member.children()):
                found.remarks.append(f"{title} {_NEVER_ADDS}")
    return found


def _is_same(first: Tensor | None, second: Tensor) -> bool:
    """Tell whether two tensors have equal shapes and values. For meta tensors, only the shapes are compared."""
    if first is None or first.shape != second.shape:
        return False
    return first.is_meta or torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)


def _refusal_error(model: nn.Module, scope: str, found: _Findings) -> ValueError:
    """Return the error for a scope that cannot have connections, with the first reason found and a remedy."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    model_name = f"{model_type!r} model" if model_type else type(model).__name__
    subject = f"{scope!r} in this {model_name}" if scope else f"This {model_name}"
    reason = (found.problems or found.remarks or ["it runs no list of residual blocks, such as an nn.ModuleList"])[0]
    remedy = "Connections need pre-norm blocks, which compute x + f(x) in their own forward."
    if others := [spec.layers for spec in found.specs if not reason.startswith(f"{spec.layers}.")]:
        remedy = f"To leave that list plain, name the others, as in layers={others[0]!r}."
    elif found.specs:
        remedy = "To leave that block and those before it plain, set first_layer to the index of the next block."
    return ValueError(f"{subject} cannot have connections: {reason}. {remedy} {_BUILD_BY_HAND}")


def _check_outputs_unchanged(model: nn.Module, run: Run, specs: list[StackSpec], expected: list[Tensor]) -> None:
    """Raise a ValueError unless the model still returns `expected` with new connections in these stacks."""
    names = ", ".join(dict.fromkeys(repr(spec.layers) for spec in specs))
    advice = (
        "Between blocks there are several streams, so the model must do nothing with a block's output but pass it to "
        f"the next. Choose other blocks with layers=. {_BUILD_BY_HAND}"
    )
    if not expected:
        raise ValueError(
            "The model returns no tensor, so retrofit cannot check that connections leave its outputs unchanged. "
            "Let its forward return its outputs."
        )
    try:
        with _undoing_changes(model):
            site = Site(registry.chosen({"expansion_rate": 3}), width=0, position=0, eps=registry.EPSILON)
            add_connections(model, specs, Streams, site)
            actual = _tensors_in(run())
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"With connections in {names}, the model fails ({problem}). {advice}") from error
    if [each.shape for each in actual] != [each.shape for each in expected]:
        raise ValueError(f"With connections in {names}, the model's outputs have other shapes. {advice}")
    for new, old in zip(actual, expected, strict=True):
        if old.is_floating_point() and old.numel() and not old.is_meta:
            tolerance = max(1e-3, 4 * torch.finfo(old.dtype).eps) * old.nan_to_num(0, 0, 0).abs().max().item()
            if not torch.allclose(new, old, rtol=0, atol=tolerance, equal_nan=True):
                error_size = (new - old).nan_to_num().abs().max().item()
                raise ValueError(f"With connections in {names}, the outputs change by {error_size:.2g}. {advice}")


def _tensors_in(output: Any) -> list[Tensor]:
    """Return every tensor in a model's output, however it is nested in tuples, lists, mappings and dataclasses."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif hasattr(output, "__dataclass_fields__"):
        output = list(vars(output).values())
    if not isinstance(output, tuple | list):
        return []
    return [tensor for each in output for tensor in _tensors_in(each)]
