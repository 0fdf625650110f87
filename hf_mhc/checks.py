"""Tests for users' own kinds of connection."""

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
    """Raise a ValueError that says what is wrong, unless a registered kind of connection works in a tiny Llama.

    It tests the exact start if the kind claims one. Then, with the connections moved from their start, it tests the
    gradients, a row alone against that row in a batch, cached against uncached decoding, and a save and reload.

    Args:
        name: That of `register_connection`. For a manifold of your own, give "streams" and `manifold=`.
        **options: Other mHC options.
    """
    explained = _explained(f"The connection {name!r} does not run", "Its traceback is above", passing=ValueError)
    with explained, torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
        plain = LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.3, eos_token_id=None, **sizes)).eval()
        model, ids = retrofit(copy.deepcopy(plain), connection=name, **options), torch.randint(32, (2, 8))
        chosen = registry.typed(model.config.mhc_options)
        if registry.CONNECTIONS[name].starts_exactly(chosen):
            _compare(name, _logits(model, ids), _logits(plain, ids), "claims an exact start, but moves the logits")
        with torch.no_grad():
            for parameter in roles_of(model):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        _check_pending(name, model, ids)
        _check_gradients(name, model, ids)
        expected, alone = _logits(model, ids), torch.cat([_logits(model, row) for row in ids.split(1)])
        _compare(name, alone, expected, "must treat each row of a batch by itself, but the other rows move the logits")
        problem = "must treat each token by itself, but decoding with the cache moves the logits"
        _compare(name, expected, _logits(model, ids, use_cache=False), problem)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            problem = "depends on more than its parameters and options: saving and loading moves the logits"
            _compare(name, _logits(model.public_class().from_pretrained(folder), ids), expected, problem)


def _check_pending(name: str, model: PreTrainedModel, ids: Tensor) -> None:
    def look(module: nn.Module, _: Any, output: Any) -> None:
        own = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
        pending = [output]
        while pending:
            if isinstance(each := pending.pop(), tuple | list):
                pending += each
            elif isinstance(each, Tensor) and each.untyped_storage().data_ptr() in own:
                raise ValueError(
                    f"The read of {name!r} returns a parameter, which FSDP frees after it. Return a clone."
                )

    hooks = [module.register_forward_hook(look) for _, module in connection_modules(model)]
    model(ids)
    for hook in hooks:
        hook.remove()


def _check_gradients(name: str, model: PreTrainedModel, ids: Tensor) -> None:
    def named(each: PreTrainedModel) -> dict[str, Tensor]:
        own = roles_of(each)
        return {key: p for key, p in each.named_parameters() if p in own or p is each.get_input_embeddings().weight}

    def loss(each: PreTrainedModel) -> Tensor:
        return each(ids, use_cache=False).logits.sin().mean()

    parameters, wide = named(model), copy.deepcopy(model).double()
    remedy = (
        "Its parameters stay in fp32 whatever the state's dtype, so cast to theirs in read, and cast the results back"
    )
    with _explained(f"The connection {name!r} does not run in a model of another dtype", remedy), torch.no_grad():
        loss(wide)
    gradients = torch.autograd.grad(loss(model), list(parameters.values()), allow_unused=True)
    scale = max((float(each.norm()) for each in gradients if each is not None), default=0.0)
    for (key, parameter), gradient in zip(named(wide).items(), gradients, strict=True):
        if gradient is None:
            raise ValueError(f"In {name!r}, {key} gets no gradient, which stops DDP. Use it in read, or remove it.")
        direction, start = (
            nn.functional.normalize(torch.randn_like(gradient).flatten(), dim=0).view_as(gradient),
            parameter.data,
        )
        # One of the steps is short enough to miss any kink, and long enough for fp32.
        slopes = []
        for step in (1e-2, 1e-3):
            with torch.no_grad():
                parameter.data = start + step * direction
                higher = loss(wide)
                parameter.data = start - step * direction
                slopes.append(float(higher - loss(wide)) / (2 * step))
        parameter.data, claimed = start, float((gradient * direction).sum())
        if not min(abs(claimed - slope) for slope in slopes) <= 0.02 * abs(claimed) + _TOLERANCE * scale:
            raise ValueError(
                f"In {name!r}, the gradient of {key} gives a slope of {claimed:.3g}, and the loss has "
                f"{slopes[-1]:.3g}. Look for a detach, or a wrong backward method."
            )


@contextlib.contextmanager
def _explained(problem: str, remedy: str, passing: Any = ()) -> Iterator[None]:
    """Users' code may raise anything."""
    try:
        yield
    except passing:
        raise
    except Exception as error:
        raise ValueError(f"{problem}: it fails with {error!r}. {remedy}.") from error


def _compare(name: str, actual: Tensor, expected: Tensor, problem: str) -> None:
    difference = (actual - expected).abs().max()
    if not difference <= _TOLERANCE * expected.abs().max():
        raise ValueError(f"The connection {name!r} {problem} by up to {difference:.3g}.")


@torch.no_grad()
def _logits(model: PreTrainedModel, ids: Tensor, use_cache: bool = True) -> Tensor:
    """Of a whole pass, and of two generated tokens."""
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
