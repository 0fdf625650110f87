"""A trial pass: run a model on one input, see what its blocks do to their residual, and check the exact start."""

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

Run = Callable[[], Any]

# These take channels first, and connections take them last.
_CHANNELS_FIRST = ("conv", "batch_norm", "group_norm", "instance_norm")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNEL_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm, nn.PReLU)
# Running statistics are smaller than this. A larger buffer is a weight, and is not copied.
_LARGEST_STATISTIC = 1 << 20
_NEVER_ADDS = "never adds to its input as it is, without scaling or normalising that"
_BUILDING_BLOCK = "Blocks that cannot be followed can be built from hf_mhc.nn.HyperConnection."


def find_stacks(model: nn.Module, run: Run, scopes: list[str], first_layer: int) -> list[StackSpec]:
    """Return the stacks of residual blocks in the modules named by `scopes`, or raise a ValueError that says why not.

    `run` calls the model. The model, its running statistics and the random state are left as they were.
    A block that comes before `first_layer` in its list stays plain, so it need not be one that can be followed.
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
    seen = _observe(model, run, lists)
    specs = []
    for scope in scopes:
        found = _Findings()
        for name, container in _outermost_lists(model.get_submodule(scope), scope):
            found.extend(_examine(name, container, seen, first_layer))
        if found.problems or not found.specs:
            raise _refusal(model, scope, found)
        specs += [spec for spec in found.specs if spec not in specs]
    _check_start(model, run, specs, expected)
    return specs


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model eagerly and in evaluation mode, with fixed seeds and with copies of its running statistics."""
    modes = {module: module.training for module in model.modules()}
    statistics = [(module, *each) for module in modes for each in module.named_buffers(recurse=False)]
    statistics = [each for each in statistics if each[2].numel() < _LARGEST_STATISTIC]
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
def _changing(model: nn.Module) -> Iterator[None]:
    """Undo whatever is done meanwhile to the class, the attributes or the parts of any module."""
    before = [(module, type(module), vars(module)) for module in model.modules()]
    try:
        for module, _, attributes in before:
            copied = {name: copy.copy(each) if isinstance(each, dict) else each for name, each in attributes.items()}
            object.__setattr__(module, "__dict__", copied)
        with evaluating(model):
            yield
    finally:
        for module, own_class, attributes in before:
            module.__class__ = own_class
            object.__setattr__(module, "__dict__", attributes)


class _Observer(Follower):
    """Follows the residual through one call of one module, and changes nothing."""

    readers: list[str]

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.readers, self.readers_by_addition = [], list[list[str]]()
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
        """Call `forward`, and note what it does with its first argument."""
        hidden = args[0] if args else kwargs.get(input_name)
        if self.input is not None or not (isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.ndim):
            return forward(*args, **kwargs)
        self.input = hidden.clone()
        others = {name: value for name, value in kwargs.items() if args or name != input_name}
        output = self.run(forward, hidden, None if args else input_name, args[1:], others)
        place, readers = self.place_in(output), ", ".join(dict.fromkeys(self.readers[-4:]))
        plain = output._make(map(unmarked, output)) if hasattr(output, "_make") else unmarked(output)
        self.keeps_shape = hidden.shape in [each.shape for each in _tensors_in(plain)]
        if place is not None:
            self.output = (plain if isinstance(plain, Tensor) else plain[place]).clone()
        elif self.additions:
            self.refuse(
                f"loses its residual after addition number {self.additions}: it goes on through {readers or 'nothing'} "
                "and is never added to or returned as it is, as in a post-norm block"
            )
        return plain

    @property
    def is_residual(self) -> bool:
        """Tell whether the module adds to its input something that it has computed from that, with channels last."""
        return any(self.readers_by_addition) and not self.has_channels_first

    @property
    def has_channels_first(self) -> bool:
        """Tell whether the residual's channels are not its last axis, by what reads it or by the module's weights."""
        if self.input is None or not self.additions:
            return False
        # In a batch of vectors, the axis that a batch norm takes is also the last.
        signs = _CHANNELS_FIRST if self.input.ndim > 2 else ("conv",)
        if any(reader.startswith(signs) for each in self.readers_by_addition for reader in each):
            return True
        # An activation or a padding may come first. The last axis is then a length, which no weight fits.
        parts, shape = list(self.module.modules()), self.input.shape
        others = (part for part in parts if not isinstance(part, _CONVOLUTIONS + _CHANNEL_NORMS))
        fits_last_axis = any(
            each.shape[-1:] == shape[-1:] for part in others for each in part.parameters(recurse=False)
        )
        channels = {part.out_channels for part in parts if isinstance(part, _CONVOLUTIONS)}
        return len(shape) > 2 and shape[1] in channels and not fits_last_axis

    @property
    def sublayers(self) -> Sublayers:
        """Name the additions. One that follows another without a read in between is of the same parallel block."""
        sizes: list[int] = []
        for readers in self.readers_by_addition:
            if readers or not sizes:
                sizes.append(0)
            sizes[-1] += 1
        names = ("attn", "ffn") if len(sizes) <= 2 else [f"sublayer{index}" for index in range(len(sizes))]
        return tuple((name,) * size for name, size in zip(names, sizes, strict=False))


@dataclass
class _Findings:
    specs: list[StackSpec] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # Why a list is no stack. That is no fault, unless there is no stack at all.
    remarks: list[str] = field(default_factory=list)

    def extend(self, other: "_Findings") -> None:
        self.specs += other.specs
        self.problems += other.problems
        self.remarks += other.remarks


def _outermost_lists(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, CONTAINERS):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _outermost_lists(child, f"{name}.{child_name}".lstrip("."))


def _members(name: str, container: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the modules of a list with their names. Unlike `named_children`, it has a repeated one each time."""
    return [(f"{name}.{key}".lstrip("."), each) for key, each in container._modules.items() if each is not None]


def _observe(model: nn.Module, run: Run, lists: dict[str, nn.Module]) -> dict[nn.Module, _Observer]:
    """Watch the members of these lists, and of lists within them. A tensor has one mark, so each depth is a pass."""
    seen: dict[nn.Module, _Observer] = {}
    while lists:
        members = [member for name, container in lists.items() for member in _members(name, container)]
        # A container would call the connections that it got, so it cannot be a block.
        watched = {
            each: _Observer(each) for _, each in members if not isinstance(each, CONTAINERS) and each not in seen
        }
        with _changing(model):
            for module, observer in watched.items():
                input_name = next(iter(inspect.signature(module.forward).parameters), "")
                module.forward = partial(observer.watch, module.forward, input_name)
            run()
        seen |= watched
        unsettled = {
            name: each for name, each in lists.items() if not all(_is_block(seen.get(m)) for m in each.children())
        }
        members = [member for name, container in unsettled.items() for member in _members(name, container)]
        lists = {name: each for member_name, member in members for name, each in _outermost_lists(member, member_name)}
    return seen


def _is_block(observer: _Observer | None) -> bool:
    return observer is not None and observer.is_residual and observer.problem is None


def _examine(name: str, container: nn.Module, seen: dict[nn.Module, _Observer], first_layer: int) -> _Findings:
    """Return the stacks among the members of a list, and within them."""
    members, found = _members(name, container), _Findings()
    within: dict[str, _Findings] = {member_name: _Findings() for member_name, _ in members}
    if not all(_is_block(seen.get(member)) for _, member in members):
        for member_name, member in members:
            for inner in _outermost_lists(member, member_name):
                within[member_name].extend(_examine(*inner, seen, first_layer))
    # A stage that has no downsampling looks like one long block. It is a stage if others of its class are.
    stages = {type(each) for key, each in members if within[key].specs and not _is_block(seen.get(each))}
    blocks = [each for _, each in members if _is_block(seen.get(each)) and type(each) not in stages]

    previous: _Observer | None = None
    for index, (member_name, member) in enumerate(members):
        observer, title = seen.get(member), f"{member_name} ({type(member).__name__})"
        if member in blocks:
            assert observer is not None and observer.input is not None
            if blocks.count(member) > 1:
                found.problems.append(
                    f"{title} is at several places of its list, and each needs connections of its own"
                )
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
                found.remarks.append(f"{title} has its channels first, and connections take them last")
            elif observer.input is not None and list(member.children()):
                found.remarks.append(f"{title} {_NEVER_ADDS}")
    return found


def _is_same(first: Tensor | None, second: Tensor) -> bool:
    if first is None or first.shape != second.shape:
        return False
    return first.is_meta or torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)


def _refusal(model: nn.Module, scope: str, found: _Findings) -> ValueError:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    subject = f"This {model_type!r} model" if model_type else f"This {type(model).__name__}"
    subject = f"{scope!r} in {subject[0].lower()}{subject[1:]}" if scope else subject
    reason = (found.problems or found.remarks or ["it runs no list of residual blocks, such as an nn.ModuleList"])[0]
    remedy = "Connections need pre-norm blocks, which compute x + f(x) in their own forward."
    if others := [spec.layers for spec in found.specs if not reason.startswith(f"{spec.layers}.")]:
        remedy = f"To leave that list plain, name the others, as in layers={others[0]!r}."
    elif found.specs:
        remedy = "To leave that block and those before it plain, set first_layer to the index of the next."
    return ValueError(f"{subject} cannot have connections: {reason}. {remedy} {_BUILDING_BLOCK}")


def _check_start(model: nn.Module, run: Run, specs: list[StackSpec], expected: list[Tensor]) -> None:
    """Raise a ValueError unless the model's outputs stay the same with connections in these stacks."""
    names = ", ".join(dict.fromkeys(repr(spec.layers) for spec in specs))
    advice = (
        "Between blocks there are several streams, so the model must do nothing with a block's output but pass it to "
        f"the next. Choose other blocks with layers=. {_BUILDING_BLOCK}"
    )
    if not expected:
        raise ValueError(
            "The model returns no tensor, so its exact start cannot be checked. Let it return its outputs."
        )
    try:
        with _changing(model):
            add_connections(model, specs, Streams, Site(registry.chosen({"expansion_rate": 3}), 0, 0, registry.EPSILON))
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
                raise ValueError(f"With connections in {names}, the outputs move by {error_size:.2g}. {advice}")


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping) or hasattr(output, "__dataclass_fields__"):
        output = list((output if isinstance(output, Mapping) else vars(output)).values())
    return [tensor for each in output for tensor in _tensors_in(each)] if isinstance(output, tuple | list) else []
