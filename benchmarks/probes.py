"""Probe the models that a comparison has kept: how well they copy, their write gates, and which parts they rely on."""

import json
from pathlib import Path
from typing import Any

import pandas
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_mhc

ROWS, LENGTH, SHUFFLED_TOKENS = 64, 128, 48


def of_runs(folder: Path) -> pandas.DataFrame:
    """Return a comparison's `runs.csv`, with the probes of each run's model as further columns."""
    runs = pandas.read_csv(folder / "runs.csv")
    return runs.join(pandas.DataFrame([probe(folder / model, folder.parent / "test.jsonl") for model in runs.model]))


@torch.no_grad()
def probe(model_folder: Path, text: Path) -> dict[str, float]:
    """Return one model's figures, on rows that are spread evenly over the held-out text."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder)
    documents = [json.loads(line)["text"] for line in text.read_bytes().splitlines()]
    tokens = torch.tensor([token for document in tokenizer(documents).input_ids for token in document])
    rows = tokens.unfold(0, LENGTH, (len(tokens) - LENGTH) // ROWS)[:ROWS]
    figures = {"copying": copying(model, tokens)}
    if not isinstance(model.config, hf_mhc.MHCConfig):
        return figures
    with hf_mhc.record_mappings(model) as found:
        loss = _losses(model, rows).mean()
    for sublayer in ("attn", "ffn"):
        gates = [mappings.post.mean() for name, mappings in found.items() if name.endswith(f"{sublayer}_hc")]
        figures[f"{sublayer}_write_gate"] = torch.stack(gates).mean().item()
    for part in ("mixing", "dynamic", "connections"):
        with hf_mhc.ablate(model, **{part: False}):
            figures[f"rise_without_{part}"] = (_losses(model, rows).mean() - loss).item()
    return figures


def copying(model: Any, tokens: Tensor) -> float:
    """Return how much lower the loss is on the second showing of shuffled tokens than on the first.

    Only copying from the context can predict such tokens, so a model that has not learned it scores about 0.
    """
    generator = torch.Generator().manual_seed(0)
    distinct = [passage.unique() for passage in tokens.tensor_split(ROWS)]
    shuffled = [each[torch.randperm(len(each), generator=generator)[:SHUFFLED_TOKENS]] for each in distinct]
    losses = _losses(model, torch.stack([each for each in shuffled if len(each) == SHUFFLED_TOKENS]).repeat(1, 2))
    # Nothing predicts the first token of the second showing, so it is left out like that of the first.
    return (losses[:, : SHUFFLED_TOKENS - 1].mean() - losses[:, SHUFFLED_TOKENS:].mean()).item()


def _losses(model: Any, rows: Tensor) -> Tensor:
    logits = model(rows, use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:], reduction="none")
