"""A family's decoder layer, with connections in place of its residual additions."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc._upstream.torch import children
from hf_mhc._upstream.transformers import is_checkpointed
from hf_mhc.connections import Connection
from hf_mhc.kernels import recompute
from hf_mhc.models import token_ids
from hf_mhc.models.layout import Plan
from hf_mhc.options import Options

ENTRY, EXIT = "entry_hc", "exit_hc"

# For the id of each state: that state, and how it is shown.
Shown = dict[int, tuple[Tensor, Tensor]]

_shown: contextvars.ContextVar[Shown | None] = contextvars.ContextVar("shown", default=None)


@contextlib.contextmanager
def showing_states(shown: Shown) -> Iterator[None]:
    """While hidden states are wanted with gradients. The layers fill `shown`."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


@dataclass
class Wiring:
    """What a layer needs to know. One object, because wrappers pass on the reading of attributes, not the setting."""

    kind: type[Connection]
    options: Options
    plan: Plan
    argument_names: tuple[str, ...]
    is_last: bool = False
    needs_token_ids: bool = False


class MHCLayer(nn.Module):
    """Takes `[B, S, C]` or a state `[B, S, K, C]`, and returns a state. The last layer returns `[B, S, C]`."""

    mhc_wiring: Wiring

    def forward(self, hidden_states: Tensor, *args: Any, **call: Any) -> Any:
        wiring, modules, state = self.mhc_wiring, children(self), hidden_states
        kind, plan = wiring.kind, wiring.plan
        ids = call.pop(token_ids.KEYWORD, None)
        if args:
            call.update(zip(wiring.argument_names, args, strict=False))
        if plan.prepare is not None:
            state = plan.prepare(self, state, call)
        if state.ndim == 3:
            state = self._enter(state, ids)
        for branches in plan.sublayers:
            hidden, pending = modules[branches[0].name + plan.suffix](state)
            update = branches[0].compute(self, hidden, call)
            if len(branches) == 1:
                state = kind.write(pending, update)
            elif plan.sums_first:
                state = kind.write(pending, update + branches[1].compute(self, hidden, call))
            else:
                state = kind.write_in_turn(pending, update, branches[1].compute(self, hidden, call))
        state = kind.settle(state)
        if wiring.is_last:
            state = modules[EXIT](state)[0] if EXIT in modules else kind.exit(state)
        return state if plan.finish is None else plan.finish(self, state, call)

    def _enter(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        wiring, entry = self.mhc_wiring, children(self).get(ENTRY)
        if entry is None:
            return wiring.kind.enter(hidden, wiring.options)
        if wiring.needs_token_ids:
            return entry(hidden, token_ids.fitting(ids, hidden, wiring.options))[0]
        return entry(hidden)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.mhc_wiring.needs_token_ids:
            args, kwargs = token_ids.supply(self, args, kwargs)
        is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if not is_recorded:
            return super().__call__(*args, **kwargs)
        with recompute.around_layer(self.training and is_checkpointed(self)):
            output = super().__call__(*args, **kwargs)
        if (shown := _shown.get()) is None or self.mhc_wiring.is_last:
            return output
        state, kind = output[0] if isinstance(output, tuple) else output, self.mhc_wiring.kind
        # Adding a difference of zero puts the shown state on the path to the loss, as it is in a plain model.
        hidden = kind.exit(state)
        onward = kind.add(state, (hidden - kind.exit(state)).nan_to_num())
        shown.update({id(state): (state, hidden), id(onward): (onward, hidden)})
        return (onward, *output[1:]) if isinstance(output, tuple) else onward
