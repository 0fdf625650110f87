"""Give the layers of a model their connections, and keep the streams' entry and exit in place when layers change."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .mhc_connection import SUFFIX, BaseConnection, ChannelGain, ConnectionModule, Site, connection_modules
from .mhc_layer import (
    ENTRY,
    EXIT,
    TOKEN_IDS,
    Branches,
    MHCLayer,
    Stack,
    Sublayers,
    Wiring,
    current_call,
    with_token_ids,
)
from .mhc_mixins import add_mixin, set_class, with_mixin

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)

Wanted = dict[str, tuple[type[ConnectionModule], Site]]


class StackSpec(NamedTuple):
    """Says which layers of a model form a stack, and which connections each of them has."""

    layers: str  # The name of their list.
    start: int  # The index of the first.
    width: int
    sublayers: Sequence[Sublayers]  # For each layer.
    ndim: int = 3
    branches: Branches | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, in which a layer reads like "attn ffn", or for a parallel block "attn+attn"."""
        connections = [" ".join(map("+".join, layer)) for layer in self.sublayers]
        return {name: getattr(self, name) for name in ("layers", "start", "width", "ndim")} | {
            "connections": connections
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "StackSpec":
        """Read what `to_dict` returns."""
        sublayers = [tuple(tuple(each.split("+")) for each in layer.split()) for layer in stored["connections"]]
        return cls(stored["layers"], stored["start"], stored["width"], sublayers, stored["ndim"])


class StackOwner(nn.Module):
    """The mixin for a module that runs stacks of layers. It keeps each stack's entry and exit in the right layers."""

    mhc_stacks: Sequence[Stack] = ()
    # Only a Transformers model has a config. Its connections follow changes to the options there.
    mhc_config: Any = None
    config: Any
    mhc_applied_options: dict[str, Any] | None = None

    def around_forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Bring the connections up to date with the config and the list of layers, and run the module's `forward`."""
        config = self.mhc_config
        wants_streams = kwargs.pop("output_streams", False)
        if config is not None and self.mhc_applied_options != config.option_values:
            config.pass_options_to(self)
        needs_token_ids = False
        for stack in self.mhc_stacks:
            self.arrange(stack)
            needs_token_ids |= stack.needs_token_ids
        # Only a Transformers model has this setting, and returns hidden states.
        is_default = getattr(self.__dict__.get("config"), "output_hidden_states", None)
        if is_default is not None and (is_default or wants_streams or kwargs.get("output_hidden_states")):
            return self._with_hidden_states(forward, wants_streams, needs_token_ids, args, kwargs)
        return self._run(forward, needs_token_ids, args, kwargs)

    def _run(self, forward: Callable[..., Any], needs_token_ids: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `forward`, and raise a ValueError if the streams never reached their exit."""
        if needs_token_ids:
            current_call.token_ids = kwargs.pop(TOKEN_IDS, token_ids_in(args, kwargs))
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        outer, current_call.open_stack = current_call.open_stack, None
        try:
            output = forward(self, *args, **kwargs)
            left_open = current_call.open_stack
        finally:
            current_call.open_stack, current_call.token_ids = outer, None
        if left_open is not None and left_open.has_exit:
            raise ValueError(
                f"The last layer that ran in {left_open.path!r} is not the last of that list, so its connections "
                "returned several streams. Turn LayerDrop off, and remove from the list any layer that is skipped."
            )
        return output

    def _with_hidden_states(
        self, forward: Callable[..., Any], wants_streams: bool, needs_token_ids: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Run the layers, and merge the streams in each of the `hidden_states`, unless `wants_streams`."""
        if wants_streams:
            if not hasattr(self.mhc_stacks[0].site.options, "expansion_rate"):
                raise ValueError("This kind of connection has a single stream. Use output_hidden_states=True.")
            kwargs["output_hidden_states"] = True
        return_dict = kwargs.get("return_dict")
        kwargs["return_dict"] = True
        collected: dict[int, tuple[Tensor, Tensor]] = {}
        if torch.is_grad_enabled() and not wants_streams and not torch.compiler.is_compiling():
            outer, current_call.hidden_states = current_call.hidden_states, collected
            try:
                outputs = self._run(forward, needs_token_ids, args, kwargs)
            finally:
                current_call.hidden_states = outer
        else:
            outputs = self._run(forward, needs_token_ids, args, kwargs)

        def collapse(state: Any) -> Any:
            if isinstance(state, tuple):
                return tuple(map(collapse, state))
            for stack in self.mhc_stacks:
                if isinstance(state, Tensor) and (state.ndim, state.shape[-1]) == (stack.ndim + 1, stack.site.width):
                    return collected[id(state)][1] if collected and id(state) in collected else stack.kind.exit(state)
            return state

        if getattr(outputs, "hidden_states", None) is not None and not wants_streams:
            outputs.hidden_states = collapse(tuple(outputs.hidden_states))
        wants_tuple = not (self.config.return_dict if return_dict is None else return_dict)
        return outputs.to_tuple() if wants_tuple and hasattr(outputs, "to_tuple") else outputs

    def layers_of(self, stack: Stack) -> dict[int, MHCLayer]:
        """Return the layers of a stack by their index in its list, without the wrappers that are around them."""
        found = {}
        for index, child in enumerate(self._list_of(stack)):
            layer = next((each for each in nn.Module.modules(child) if isinstance(each, MHCLayer)), None)
            if layer is not None and layer.mhc_wiring.stack.number == stack.number:
                found[index] = layer
        return found

    def _list_of(self, stack: Stack) -> tuple[nn.Module, ...]:
        container: Any = self
        for name in filter(None, stack.path.split(".")):
            container = getattr(container, name)
        children = container._modules.values() if isinstance(container, nn.Module) else container
        return tuple(child for child in children if child is not None)

    def arrange(self, stack: Stack, is_strict: bool = True) -> None:
        """If the list has changed, give the entry to the layer that now runs first, and the exit to the last."""
        children = self._list_of(stack)
        # Early exit lowers the number of layers in the config of a language model.
        if self.mhc_config is not None and self.mhc_config.stacks is None:
            children = children[: self.config.num_hidden_layers]
        if children == stack.arranged:
            return
        running = {index: layer for index, layer in self.layers_of(stack).items() if index < len(children)}
        if problem := _arrangement_problem(children, running):
            if is_strict:
                raise ValueError(problem)
            return
        layers = list(running.values())
        if layers:
            everywhere = [*stack.ends, *self.layers_of(stack).values()]
            _move_boundary(ENTRY, everywhere, layers[0] if stack.has_entry else None)
            _move_boundary(EXIT, everywhere[::-1], layers[-1] if stack.has_exit else None)
        for index, layer in running.items():
            wiring = layer.mhc_wiring
            wiring.stack = stack
            # A first layer that runs again tells the streams from its input by their shape.
            wiring.is_first = stack.has_entry and layer is layers[0] and layers.count(layer) == 1
            wiring.is_last = stack.has_exit and layer is layers[-1]
            # What has been put around the layer may checkpoint it, as PyTorch's `checkpoint_wrapper` does.
            is_wrapped = children[index] is not layer and stack.needs_token_ids and layer is layers[0]
            if is_wrapped and hasattr(children[index], "mhc_wiring") and TOKEN_IDS not in vars(children[index]):
                vars(children[index])[TOKEN_IDS] = (
                    children[index].register_forward_pre_hook(with_token_ids, with_kwargs=True).id
                )
        if not getattr(self, "_is_replica", False):
            stack.arranged, stack.ends = children, (layers[0], layers[-1]) if layers else stack.ends

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # An optimizer that is built right after the first layer was removed must get the entry's parameters.
        for stack in self.mhc_stacks:
            self.arrange(stack, is_strict=False)
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for stack in self.mhc_stacks:
            self.arrange(stack, is_strict=False)
        super()._save_to_state_dict(*args, **kwargs)

    @torch.no_grad()
    def refit(self, stack: Stack) -> None:
        """Renumber the connections after the list of layers has changed, so that a saved model loads in this order."""
        self.arrange(stack)
        layers = self.layers_of(stack)
        wirings = {index: layer.mhc_wiring for index, layer in layers.items()}
        for layer, wanted in zip(layers.values(), _wanted(stack, wirings), strict=True):
            for name, (_, site) in wanted.items():
                for _, connection in connection_modules(getattr(layer, name, nn.Module())):
                    # An adapter's copy may have a temperature of its own, and tables follow the embeddings.
                    move(
                        connection,
                        site._replace(options=connection.site.options, vocab_size=connection.site.vocab_size),
                    )

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ConnectionModule):
            module.reset_parameters()
        else:
            super()._init_weights(module)  # type: ignore[misc]

    def _deepstack_process(self, hidden_states: Tensor, visual_pos_masks: Tensor, visual_embeds: Tensor) -> Tensor:
        """Add image features to every stream, where Qwen3-VL and its like add them between their first layers."""
        zeros = hidden_states.new_zeros(*hidden_states.shape[:2], hidden_states.shape[-1])
        change = super()._deepstack_process(zeros, visual_pos_masks, visual_embeds)  # type: ignore[misc]
        return hidden_states + change if hidden_states.ndim == 3 else self.mhc_stacks[0].kind.add(hidden_states, change)


def add_connections(
    model: nn.Module,
    specs: Sequence[StackSpec],
    kind: type[BaseConnection],
    site: Site,
    layer_mixin: type[MHCLayer] = MHCLayer,
) -> list[StackOwner]:
    """Give these stacks of `model` their connections, and return the modules that own them.

    `site` has what all of them share. Nothing changes unless every connection can be built.
    """
    needs_token_ids = kind.boundaries(site.options).get("enter", ConnectionModule).needs_token_ids
    owned, built = [], []
    for number, spec in enumerate(specs):
        owner, path = _owner_of(model, spec.layers)
        stack = Stack(path, number, kind, site._replace(width=spec.width), needs_token_ids, spec.ndim)
        owned.append((owner, stack))
        children = [each for each in model.get_submodule(spec.layers)._modules.values() if each is not None]
        layers = dict(list(enumerate(children))[spec.start : spec.start + len(spec.sublayers)])
        wirings = {
            index: Wiring(stack, f"{spec.layers}.{index}".lstrip(".") + f" ({type(layer).__name__})", sublayers, "")
            for (index, layer), sublayers in zip(layers.items(), spec.sublayers, strict=False)
        }
        for wiring in wirings.values():
            wiring.branches = spec.branches if site.options.channel_gains else None
        for layer, wiring, wanted in zip(layers.values(), wirings.values(), _wanted(stack, wirings), strict=True):
            device = execution_device(layer)
            modules = {name: module(place, device).train(layer.training) for name, (module, place) in wanted.items()}
            built.append((layer, wiring, modules))

    for layer, wiring, modules in built:
        for name, module in modules.items():
            layer.add_module(name, module)
        if "forward" in vars(layer) and "_old_forward" not in vars(layer):
            wiring.own_forward = vars(layer).pop("forward")
        wiring.input_name = [*inspect.signature(type(layer).forward).parameters, "", ""][1]
        layer.mhc_wiring = wiring  # type: ignore[assignment]
        add_mixin(layer, layer_mixin)
    for owner, stack in owned:
        if not isinstance(owner, StackOwner):
            _make_owner(owner)
        owner.mhc_stacks = (*owner.mhc_stacks, stack)
        owner.arrange(stack)
    return list(dict.fromkeys(owner for owner, _ in owned))


def stack_owners(model: nn.Module) -> list[StackOwner]:
    """Return the modules of `model` that run layers with connections, however it is wrapped."""
    return [module for module in model.modules() if isinstance(module, StackOwner)]


def connection_names(model: nn.Module) -> list[str]:
    """Return the attributes under which the model's layers hold connections."""
    children = (each for module in model.modules() for each in module.named_children())
    names = (name for name, child in children if name.endswith(SUFFIX) and any(connection_modules(child)))
    return list(dict.fromkeys(names))


@torch.no_grad()
def move(connection: ConnectionModule, site: Site) -> None:
    """Give a connection a new site, and resize the parameters whose shape depends on it."""
    if connection.site != site:
        connection.move_to(site)
        for name, initial in connection.initial_values().items():
            if (parameter := getattr(connection, name)).shape != initial.shape:
                setattr(
                    connection, name, nn.Parameter(connection.resized(name, initial.shape), parameter.requires_grad)
                )


def token_ids_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the token ids of a model's call. In generation, embeddings may bring theirs along."""
    ids = args[0] if args else kwargs.get("input_ids")
    return getattr(kwargs.get("inputs_embeds"), TOKEN_IDS, None) if ids is None else ids


def execution_device(module: nn.Module) -> torch.device:
    """Return where `module` computes. Offloading by accelerate leaves its weights on the meta device between calls."""
    for part in module.modules():
        if (device := getattr(getattr(part, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next((parameter.device for parameter in module.parameters()), torch.get_default_device())


def _owner_of(model: nn.Module, layers: str) -> tuple[Any, str]:
    """Return the module that owns a list of layers, and the list's name within it.

    That is the nearest Transformers model above the list, since it collects the hidden states, or else the nearest
    module that is no container.
    """
    names = layers.split(".")
    above = [(model.get_submodule(".".join(names[:cut])), ".".join(names[cut:])) for cut in range(len(names))][::-1]
    pretrained = (each for each in above if hasattr(each[0], "base_model_prefix"))
    callers = (each for each in above if not isinstance(each[0], CONTAINERS))
    return next(pretrained, None) or next(callers, above[-1])


def _make_owner(owner: nn.Module) -> None:
    """Add the mixin. A user's override of a Transformers `forward` stays outermost, and so sees single streams."""
    owner_class = type(owner)
    defining = [
        base for base in owner_class.__mro__ if "forward" in vars(base) and not base.__module__.startswith("torch.")
    ]
    defining = [base for base in defining if "host_class" not in vars(base)]
    family = next((base for base in defining if base.__module__.startswith("transformers.models.")), None)
    if family is None or family is defining[0]:
        add_mixin(owner, StackOwner)
    else:
        set_class(owner, with_mixin(owner_class, with_mixin(StackOwner, family), owner_class.__name__))


def _wanted(stack: Stack, wirings: dict[int, Wiring]) -> Iterator[Wanted]:
    """Yield the modules of each layer. Their order is that of a stored optimizer's state."""
    boundaries = stack.kind.boundaries(stack.site.options)
    site = stack.site._replace(position=0, total=sum(len(wiring.sublayers) for wiring in wirings.values()))
    for index, wiring in wirings.items():
        site = site._replace(layer=index, total_in_layer=len(wiring.sublayers))
        first, wanted = site._replace(sublayer="enter", position_in_layer=0), Wanted()
        if site.options.channel_gains:
            for name in ("attn", "ffn") if wiring.branches else sum(wiring.sublayers, ()):
                gain = (ChannelGain, first._replace(sublayer=name))
                wanted |= {f"{name}_read{SUFFIX}": gain, f"{name}_write{SUFFIX}": gain}
        for in_layer, (name, *_) in enumerate(wiring.sublayers):
            wanted[name + SUFFIX] = (stack.kind, site._replace(sublayer=name, position_in_layer=in_layer))
            site = site._replace(position=site.position + 1)
        if index == min(wirings) and "enter" in boundaries:
            wanted[ENTRY] = (boundaries["enter"], first)
        if index == max(wirings) and "exit" in boundaries:
            wanted[EXIT] = (boundaries["exit"], site._replace(sublayer="exit", position_in_layer=site.total_in_layer))
        yield wanted


def _arrangement_problem(children: Sequence[nn.Module], running: dict[int, MHCLayer]) -> str | None:
    """Return why the streams cannot pass through the layers in this order, or None if they can."""
    if not running:
        return None
    between = (children[index] for index in range(min(running), max(running)) if index not in running)
    # A module without parts, such as `nn.Identity`, stands for a layer that was removed.
    if any(list(child.children()) for child in between):
        return "A plain layer lies among layers with connections. Insert it into the plain model, and retrofit that."
    if list(running.values()).count(running[max(running)]) > 1:
        return (
            "The last layer is also at an earlier place in the list of layers. It merges the streams into one, so it "
            "can run only at the end. Put a copy.deepcopy of it at the earlier place."
        )
    return None


def _move_boundary(name: str, layers: Sequence[MHCLayer], holder: MHCLayer | None) -> None:
    """Let `holder` alone have the entry or the exit, if any of `layers` has one."""
    found = next((layer._modules[name] for layer in (holder, *layers) if layer and name in layer._modules), None)
    for layer in layers:
        if layer is not holder and not getattr(holder, "_is_replica", False):
            layer._modules.pop(name, None)
    if found is not None and holder is not None and name not in holder._modules:
        device = execution_device(holder)
        holder.add_module(name, found if hasattr(found, "_hf_hook") else found.to(device))
