"""A family's decoder layer, with connections in place of its residual additions."""

import contextvars
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc._upstream.torch import children
from hf_mhc._upstream.transformers import is_checkpointed
from hf_mhc.connections import Connection
from hf_mhc.kernels import recompute
from hf_mhc.models.layout import Plan

ENTRY, EXIT = "entry_hc", "exit_hc"

# While hidden states are wanted with gradients: for the id of each state, that state and how it is shown.
shown_states: contextvars.ContextVar[dict[int, tuple[Tensor, Tensor]] | None] = contextvars.ContextVar(
    "shown_states", default=None
)


@dataclass
class Wiring:
    """What a layer needs to know. One object, because wrappers pass on the reading of attributes, not the setting."""

    kind: type[Connection]
    options: Any
    plan: Plan
    argument_names: tuple[str, ...]
    is_last: bool = False


class MHCLayer(nn.Module):
    """Takes `[B, S, C]` or a state `[B, S, K, C]`, and returns a state. The last layer returns `[B, S, C]`."""

    mhc_wiring: Wiring

    def forward(self, hidden_states: Tensor, *args: Any, **call: Any) -> Any:
        wiring, modules, state = self.mhc_wiring, children(self), hidden_states
        kind, plan = wiring.kind, wiring.plan
        if args:
            call.update(zip(wiring.argument_names, args, strict=False))
        if plan.prepare is not None:
            state = plan.prepare(self, state)
        if state.ndim == 3:
            state = modules[ENTRY](state)[0] if ENTRY in modules else kind.enter(state, wiring.options)

        for branches in plan.sublayers:
            hidden, pending = modules[branches[0].name + "_hc"](state)
            first, *others = [
                (branch.with_gains if wiring.options.channel_gains else branch.compute)(self, hidden, call)
                for branch in branches
            ]
            if not others:
                state = kind.write(pending, first)
            elif plan.sums_first:
                state = kind.write(pending, first + others[0])
            else:
                state = kind.write_in_turn(pending, first, others[0])
        state = kind.settle(state)
        if wiring.is_last:
            state = modules[EXIT](state)[0] if EXIT in modules else kind.exit(state)
        return state if plan.finish is None else plan.finish(self, state, call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        with recompute.around_layer(self.training and is_checkpointed(self)):
            output = super().__call__(*args, **kwargs)
        if (shown := shown_states.get()) is None or self.mhc_wiring.is_last:
            return output
        state, kind = output[0] if isinstance(output, tuple) else output, self.mhc_wiring.kind
        # Adding a difference of zero puts the shown state on the path to the loss, as it is in a plain model.
        hidden = kind.exit(state)
        onward = kind.add(state, (hidden - kind.exit(state)).nan_to_num())
        shown.update({id(state): (state, hidden), id(onward): (onward, hidden)})
        return (onward, *output[1:]) if isinstance(output, tuple) else onward
