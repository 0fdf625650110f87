"""Decoding in a CUDA graph, for the GPU check."""

import functools

import torch
from transformers import PreTrainedModel, StaticCache

from hf_mhc._upstream import transformers as upstream
from hf_mhc.app.bench.measure import Figure, Work
from hf_mhc.app.bench.model import PROMPT_TOKENS, random_ids, time_models
from hf_mhc.app.bench.settings import Settings


def graphed_decoding(settings: Settings) -> list[Figure]:
    """Time decoding with each step one replay of a CUDA graph, so that Python's time is out of it."""
    measure = f"decoding {settings.new_tokens} tokens in a CUDA graph"
    return time_models(measure, settings, graphed_work)


@torch.no_grad()
def graphed_work(settings: Settings, model: PreTrainedModel) -> Work:
    """Return a function that decodes by replaying a CUDA graph. On a CPU, it takes the same steps without one."""
    cache = StaticCache(config=model.config, max_cache_len=PROMPT_TOKENS + settings.new_tokens)
    arguments = {"input_ids": random_ids(settings, model, 1), upstream.cache_argument(model.get_decoder()): cache}
    step = torch.no_grad()(functools.partial(model.eval(), use_cache=True, **arguments))
    step()  # It allocates the cache and checks the kernels, which cannot happen in a capture.
    replay = _Graph(step) if settings.device.type == "cuda" else step

    def decode() -> None:
        cache.reset()
        for _ in range(settings.new_tokens):
            replay()

    return decode


class _Graph:
    """A captured CUDA graph, together with the function that owns its inputs.

    The graph holds only addresses. If the inputs were freed, a replay would take other data for token ids.
    """

    def __init__(self, work: Work) -> None:
        self.work = work
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            work()

    def __call__(self) -> None:
        self.graph.replay()
