"""`check_connection`, which tests a kind of connection that a user has written."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel

from hf_mhc.connections import registry
from hf_mhc.connections.base import roles_of
from hf_mhc.core.mhc_connection import connection_modules
from hf_mhc.retrofitting import retrofit

_TOLERANCE = 1e-4


def check_connection(name: str, **options: Any) -> None:
    """Test a registered kind of connection in a tiny Llama, and raise a ValueError that explains any fault.

    If the kind's `starts_exactly` is true, the model must compute what the plain one does at initialisation. Then the
    connections' parameters are perturbed, and these must hold:

    - `read` returns no parameter, and no view of one.
    - The gradients agree with finite differences.
    - A row gives the same logits alone as in a batch.
    - Decoding gives the same logits with the cache as without.
    - The model gives the same logits after it is saved and loaded.

    Args:
        name: The name given to `register_connection`. To test a manifold of your own, pass "streams" and `manifold=`.
        **options: Other mHC options.
    """
    explaining = _explaining_errors(
        f"The connection {name!r} does not run", "Its traceback is above", unchanged=ValueError
    )
    with explaining, torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
        plain = LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.3, eos_token_id=None, **sizes)).eval()
        model = retrofit(copy.deepcopy(plain), connection=name, **options)
        ids = torch.randint(32, (2, 8))
        chosen = registry.typed(model.config.mhc_options)
        if registry.CONNECTIONS[name].starts_exactly(chosen):
            problem = (
                "claims an exact start in starts_exactly, but at initialisation it changes the plain model's logits"
            )
            _require_close(name, _all_logits(model, ids), _all_logits(plain, ids), problem)
        with torch.no_grad():
            for parameter in roles_of(model):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        _check_no_parameter_escapes(name, model, ids)
        _check_gradients(name, model, ids)
        expected = _all_logits(model, ids)
        row_by_row = torch.cat([_all_logits(model, row) for row in ids.split(1)])
        problem = "must treat each row of a batch by itself, but the other rows change the logits"
        _require_close(name, row_by_row, expected, problem)
        problem = "must treat each token by itself, but decoding with the cache changes the logits"
        _require_close(name, expected, _all_logits(model, ids, use_cache=False), problem)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            problem = "depends on more than its parameters and options: saving and loading changes the logits"
            _require_close(name, _all_logits(model.public_class().from_pretrained(folder), ids), expected, problem)


def _check_no_parameter_escapes(name: str, model: PreTrainedModel, ids: Tensor) -> None:
    """Raise a ValueError if a connection's `read` returns a tensor that shares memory with one of its parameters."""

    def inspect_output(module: nn.Module, _: Any, output: Any) -> None:
        storages = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
        unvisited = [output]
        while unvisited:
            if isinstance(each := unvisited.pop(), tuple | list):
                unvisited += each
            elif isinstance(each, Tensor) and each.untyped_storage().data_ptr() in storages:
                raise ValueError(
                    f"The read method of {name!r} returns a parameter or a view of one, whose memory FSDP frees after "
                    "that call. Return a clone."
                )

    hooks = [module.register_forward_hook(inspect_output) for _, module in connection_modules(model)]
    model(ids)
    for hook in hooks:
        hook.remove()


def _check_gradients(name: str, model: PreTrainedModel, ids: Tensor) -> None:
    """Raise a ValueError unless each gradient agrees with a finite difference along a random direction."""

    def checked_parameters(each: PreTrainedModel) -> dict[str, Tensor]:
        # The embedding's gradient passes through every connection, and so tests the gradient of the state.
        roles = roles_of(each)
        return {key: p for key, p in each.named_parameters() if p in roles or p is each.get_input_embeddings().weight}

    def loss(each: PreTrainedModel) -> Tensor:
        return each(ids, use_cache=False).logits.sin().mean()

    in_fp64 = copy.deepcopy(model).double()
    remedy = (
        "Its parameters stay in fp32 whatever the state's dtype, so cast to theirs in read, and cast the results back"
    )
    with (
        _explaining_errors(f"The connection {name!r} does not run in a model of another dtype", remedy),
        torch.no_grad(),
    ):
        loss(in_fp64)
    gradients = torch.autograd.grad(loss(model), list(checked_parameters(model).values()), allow_unused=True)
    largest_norm = max((float(each.norm()) for each in gradients if each is not None), default=0.0)
    for (key, parameter), gradient in zip(checked_parameters(in_fp64).items(), gradients, strict=True):
        if gradient is None:
            raise ValueError(f"In {name!r}, {key} gets no gradient, which stops DDP. Use it in read, or remove it.")
        direction = nn.functional.normalize(torch.randn_like(gradient).flatten(), dim=0).view_as(gradient)
        original = parameter.data
        # A long step may cross a kink of the loss, and a short one may drown in fp32 rounding. One of the two must fit.
        slopes = []
        for step in (1e-2, 1e-3):
            with torch.no_grad():
                parameter.data = original + step * direction
                loss_ahead = loss(in_fp64)
                parameter.data = original - step * direction
                slopes.append(float(loss_ahead - loss(in_fp64)) / (2 * step))
        parameter.data = original
        claimed = float((gradient * direction).sum())
        # The condition is negated so that a NaN fails.
        if not min(abs(claimed - slope) for slope in slopes) <= 0.02 * abs(claimed) + _TOLERANCE * largest_norm:
            raise ValueError(
                f"In {name!r}, the gradient of {key} gives a slope of {claimed:.3g}, and finite differences give "
                f"{slopes[-1]:.3g}. Look for a detach, or a wrong backward method."
            )


@contextlib.contextmanager
def _explaining_errors(problem: str, remedy: str, unchanged: Any = ()) -> Iterator[None]:
    """Turn whatever a user's code raises into a ValueError with a remedy, except for the types in `unchanged`."""
    try:
        yield
    except unchanged:
        raise
    except Exception as error:
        raise ValueError(f"{problem}: it fails with {error!r}. {remedy}.") from error


def _require_close(name: str, actual: Tensor, expected: Tensor, problem: str) -> None:
    """Raise a ValueError that states `problem`, unless the tensors agree within the tolerance."""
    difference = (actual - expected).abs().max()
    if not difference <= _TOLERANCE * expected.abs().max():
        raise ValueError(f"The connection {name!r} {problem} by up to {difference:.3g}.")


@torch.no_grad()
def _all_logits(model: PreTrainedModel, ids: Tensor, use_cache: bool = True) -> Tensor:
    """Return the logits of a forward pass over `ids`, followed by those of two generated tokens."""
    steps = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=2,
        max_new_tokens=2,
        do_sample=False,
        use_cache=use_cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat([model(input_ids=ids).logits.float(), torch.stack(steps.logits, 1)], 1)
