"""What mHC costs in MLX: `python -m benchmarks.mlx_decoding FILE.csv [ROUNDS]`. It needs the extra `mlx`."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import pandas
import torch
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_mhc
from hf_mhc.app.bench.measure import Work, race
from hf_mhc.integrations import mlx

MODEL = "HuggingFaceTB/SmolLM2-135M"
KINDS: dict[str, dict[str, Any]] = {"mHC": {}, "grouped": {"connection": "grouped"}}
TEXT = Path("recipes/data/harbour-log-train.txt")
STEPS, PROMPT, NEW_TOKENS = 4, 16, 16


def trained(ids: torch.Tensor, options: dict[str, Any]) -> Any:
    """A few steps of the connections alone."""
    model = hf_mhc.MHCForCausalLM.from_pretrained(MODEL, dtype="float32", **options)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("_hc." in name)
    optimizer = torch.optim.AdamW(hf_mhc.param_groups(model))
    for batch in ids[:, : 32 * STEPS].chunk(STEPS, 1):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def save_plain(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.save_pretrained(folder)
    # mlx-lm's Llama looks for the base of the rotary positions at the top.
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | model.config.rope_parameters))


def decoding(model: Any, prompt: list[int], expected: list[int] | None = None) -> Work:
    """The prompt stays in the cache, so that only new tokens are timed."""
    cache = make_prompt_cache(model)
    mx.eval(model(mx.array([prompt[:-1]]), cache))

    def decode() -> None:
        steps = generate_step(mx.array(prompt[-1:]), model, max_tokens=NEW_TOKENS, prompt_cache=cache)
        tokens = [token for token, _ in steps]
        mx.synchronize()
        trim_prompt_cache(cache, cache[0].offset - len(prompt) + 1)
        if expected not in (None, tokens):
            raise SystemExit(f"MLX gives the tokens {tokens}, and Transformers {expected}.")

    return decode


def prepare(scratch: Path) -> dict[str, Work]:
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    prompt = ids[:, -PROMPT:]
    save_plain(scratch / "plain")
    works = {"plain": decoding(mlx.load(scratch / "plain"), prompt[0].tolist())}
    for name, options in KINDS.items():
        model, folder = trained(ids, options), scratch / name
        folder.mkdir()
        mlx.export(model, folder)
        expected = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)[0, PROMPT:]
        works[name] = decoding(mlx.load(folder), prompt[0].tolist(), expected.tolist())
    return works


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rounds = int(sys.argv[2]) if sys.argv[2:] else 9
        figures = race(f"decoding {NEW_TOKENS} tokens", prepare(Path(scratch)), rounds, torch.device("cpu"))
    pandas.DataFrame(figures).to_csv(sys.argv[1], index=False, float_format="%.4g")
