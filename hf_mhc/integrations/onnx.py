"""A causal model as one ONNX graph with its cache, and generation from that graph with ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from hf_mhc._upstream.transformers import cache_argument
from hf_mhc.integrations.logprob_error import TOLERANCE, max_logprob_error

GRAPH = "model.onnx"

_TOKENS = ("input_ids", "attention_mask", "position_ids")
_NEW_TOKENS = 8
_ROPE_BY_LENGTH = {"dynamic", "longrope"}


class _WithCache(nn.Module):
    """A model that takes and returns each layer's cached keys and values as plain tensors."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.cache_name = cache_argument(model)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, ...]:
        # Without a config, the cache keeps every token, and a sliding window is left to the mask.
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True)) if past else DynamicCache()
        tokens = dict(zip(_TOKENS, (input_ids, attention_mask, position_ids), strict=True))
        logits = self.model(**tokens, use_cache=True, **{self.cache_name: cache}).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


@torch.no_grad()
def export(model: PreTrainedModel, folder: Path) -> None:
    """Write the graph of a model that is in fp32. It takes any batch size, number of tokens and cache length."""
    layers = DynamicCache(config=model.config).layers
    if unsupported := {type(layer).__name__ for layer in layers} - {"DynamicLayer", "DynamicSlidingWindowLayer"}:
        raise ValueError(
            f"This model's cache has a {min(unsupported)}, and this export takes only caches of keys and values. "
            "Use Transformers' OnnxExporter, or serve the model with Transformers."
        )
    if changing := _rope_types(model) & _ROPE_BY_LENGTH:
        raise ValueError(
            f"This model's rotary positions, of the rope_type {min(changing)!r}, change with the length of the text, "
            "and a graph cannot follow that. Serve the model with Transformers or vLLM."
        )
    # The default implementation of experts has shapes that depend on the routing, which a graph cannot express.
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")
    graph = _WithCache(model).eval()
    positions = torch.arange(8).repeat(2, 1)
    ids, mask = torch.ones_like(positions), torch.ones_like(positions)
    _, *past = graph(ids[:, :5], mask[:, :5], positions[:, :5], [])
    names = [f"{index // 2}.{'value' if index % 2 else 'key'}" for index in range(len(past))]
    new = {0: "batch", 1: "tokens"}
    try:
        program = torch.onnx.export(
            graph,
            (ids[:, 5:].clone(), mask, positions[:, 5:].clone(), past),
            input_names=[*_TOKENS, *(f"past_key_values.{name}" for name in names)],
            output_names=["logits", *(f"present.{name}" for name in names)],
            dynamic_shapes=(new, {0: "batch", 1: "all_tokens"}, new, [{0: "batch", 2: "past_tokens"}] * len(past)),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"PyTorch cannot write this model as one graph ({cause}). Serve it with Transformers or vLLM."
        ) from error
    assert program is not None
    # The exporter notes in each node the source lines that made it, which would publish this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(folder / GRAPH, external_data=True)


def _rope_types(model: PreTrainedModel) -> set[str]:
    """Return the model's types of rotary positions. Each kind of layer may have its own."""
    found = (getattr(module, "rope_type", None) for module in model.modules())
    return {name for each in found if each for name in (each.values() if isinstance(each, dict) else [each])}


class Session:
    """An exported graph in ONNX Runtime, which generates for a batch one step at a time."""

    def __init__(self, folder: Path, threads: int = 0) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        # By default, idle threads keep spinning after a step, and take the cores from whatever runs next.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(folder / GRAPH, settings, ["CPUExecutionProvider"])
        self.past_inputs = [each for each in self.session.get_inputs() if each.name not in _TOKENS]

    def empty_cache(self, batch: int) -> list[np.ndarray]:
        """Return the keys and values of no tokens, for the first step."""
        return [np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32) for each in self.past_inputs]

    def step(self, ids: np.ndarray, mask: np.ndarray, cache: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the logits of each row's last token, and the new cache. `mask` covers the cached tokens too."""
        positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        feed = dict(
            zip((*_TOKENS, *(each.name for each in self.past_inputs)), (ids, mask, positions, *cache), strict=True)
        )
        logits, *cache = self.session.run(None, feed)
        return logits[:, -1], cache


@torch.no_grad()
def check(model: PreTrainedModel, folder: Path) -> float:
    """Generate greedily from padded prompts, and return the largest error of a log-probability against PyTorch.

    Raises:
        ValueError: If that error exceeds the tolerance.
    """
    session = Session(folder)
    generator = np.random.default_rng(0)
    ids = generator.integers(model.config.get_text_config().vocab_size, size=(3, 11))
    mask = (np.arange(11) >= np.array([[0], [4], [10]])).astype(np.int64)
    new = ids
    cache = session.empty_cache(3)
    scores = []
    for _ in range(_NEW_TOKENS):
        logits, cache = session.step(new, mask, cache)
        new = logits.argmax(-1)[:, None]
        ids, mask = np.hstack([ids, new]), np.hstack([mask, np.ones_like(new)])
        scores.append(torch.from_numpy(logits).log_softmax(-1))
    # PyTorch runs each row alone, without padding and without a cache, so that a fault in either shows.
    rows = (torch.from_numpy(row[is_token == 1])[None, :-1] for row, is_token in zip(ids, mask, strict=True))
    expected = torch.cat([model(input_ids=row, use_cache=False).logits[:, -_NEW_TOKENS:] for row in rows])
    error = max_logprob_error(torch.stack(scores, 1), expected.log_softmax(-1))
    if not error <= TOLERANCE:
        raise ValueError(
            f"In ONNX Runtime, the log-probabilities are up to {error:.2g} from PyTorch's, so nothing was saved. "
            "Serve this model with Transformers or vLLM."
        )
    return error
