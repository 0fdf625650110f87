"""The least time that four streams can add to a model, on this machine's CPU."""

import timeit

import torch
from transformers import AutoConfig

from hf_mhc.app.bench import Settings

_STREAMS, _LOGITS = 4, 24
# Hidden vectors moved for a token and a sublayer, less the 3 of the residual addition that a connection replaces.
_FORWARD, _BACKWARD = 10 - 3, 15 - 3


def ceilings() -> tuple[float, float]:
    """Bytes read and written in a large copy, and operations of a large product, each in a millisecond."""
    source, target, square = torch.ones(1 << 26), torch.ones(1 << 26), torch.randn(1536, 1536)
    copy, product = (
        1e3 * min(timeit.repeat(work, number=1, repeat=7))
        for work in (lambda: target.copy_(source), lambda: square @ square)
    )
    return 2 * source.nbytes / copy, 2 * len(square) ** 3 / product


def milliseconds(settings: Settings, benchmark: str, ceiling: tuple[float, float]) -> dict[str, float]:
    """By the bytes that must move, and by the products with `phi`. The larger one binds."""
    config = AutoConfig.from_pretrained(settings.model)
    passes, tokens = (settings.new_tokens, 1) if benchmark == "decode" else (1, settings.tokens)
    vectors, products = (_FORWARD + _BACKWARD, 3) if benchmark == "train" else (_FORWARD, 1)
    sublayers, phi = 2 * config.num_hidden_layers * passes, _LOGITS * _STREAMS * config.hidden_size
    tokens *= settings.batch_size
    moved = tokens * vectors * config.hidden_size * settings.dtype.itemsize + products * 4 * phi
    return {
        "memory_floor": sublayers * moved / ceiling[0],
        "arithmetic_floor": sublayers * tokens * products * 2 * phi / ceiling[1],
    }
