"""Pretrain on Python's standard library, and follow how well each model copies from its context.

It keeps each finished run, and makes only those that are missing. A run takes a few minutes on one core.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import pandas
import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from transformers import Qwen3Config, Qwen3ForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

import hf_mhc
from benchmarks.texts import library_files

LENGTH, ROWS_A_STEP, STEPS, VOCABULARY = 128, 8, 1200, 1024
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 10, "head_dim": 32}
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 3}
PLAIN = "plain"
# The published figures are for this start and these rates, which are not the defaults.
STUDIED_START, STUDIED_RATES = {"stream_start": "blocks"}, "pretraining"


def rows() -> tuple[Tensor, Tensor]:
    """To train on, and held out: every 25th file."""
    texts = library_files()
    train = [text for index, text in enumerate(texts) if index % 25]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(train, VOCABULARY, show_progress=False)

    def packed(part: list[str]) -> Tensor:
        return torch.tensor([token for each in tokenizer.encode_batch(part) for token in each.ids]).unfold(
            0, LENGTH, LENGTH
        )

    return packed(train), packed(texts[::25])


def is_copy(ids: Tensor) -> Tensor:
    """For each token after the first: whether it has already followed the token before it, in this row."""
    pairs = ids[:, :-1] * VOCABULARY + ids[:, 1:]
    return (pairs[:, :, None] == pairs[:, None, :]).tril(-1).any(-1)


class Curve(TrainerCallback):
    def __init__(self, held_out: Tensor) -> None:
        self.held_out, self.points = held_out, []

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step % 200:
            return
        ids = self.held_out if state.global_step == STEPS else self.held_out[::6]
        logits = (model(batch, use_cache=False).logits[:, :-1].mT for batch in ids.split(16))
        pairs = zip(logits, ids[:, 1:].split(16), strict=True)
        losses = torch.cat([torch.nn.functional.cross_entropy(*pair, reduction="none") for pair in pairs])
        copies = is_copy(ids)
        found = {"loss": losses, "loss_on_copies": losses[copies], "loss_on_others": losses[~copies], "copies": copies}
        self.points.append(
            {"step": state.global_step} | {name: each.float().mean().item() for name, each in found.items()}
        )


def run(options: str, rate: float, seed: int, train: Tensor, held_out: Tensor) -> list[dict[str, Any]]:
    set_seed(seed)
    config = Qwen3Config(vocab_size=VOCABULARY, tie_word_embeddings=True, use_cache=False, **SIZES, **HEADS)
    if options == PLAIN:
        model = Qwen3ForCausalLM(config)
    else:
        model = hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(config, **STUDIED_START | json.loads(options)))
    data, curve = torch.utils.data.StackDataset(input_ids=train, labels=train), Curve(held_out)
    schedule = {"max_steps": STEPS, "warmup_steps": 50, "per_device_train_batch_size": ROWS_A_STEP, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, save_strategy="no", disable_tqdm=True, use_cpu=True, **schedule)
        optimizer = hf_mhc.muon(model, rate, connection_lr=STUDIED_RATES)
        Trainer(model, args, train_dataset=data, optimizers=(optimizer, None), callbacks=[curve]).train()
    return [{"model": options, "rate": rate, "seed": seed} | point for point in curve.points]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--models", nargs="+", default=[PLAIN, "{}"], help="plain, or mHC options as JSON")
    parser.add_argument("--rate", type=float, default=1.6e-2)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    train, held_out = rows()
    for seed in args.seeds:
        for options in args.models:
            stored = pandas.read_csv(args.table).to_dict("records") if args.table.exists() else []
            if not any((row["model"], row["rate"], row["seed"]) == (options, args.rate, seed) for row in stored):
                points = pandas.DataFrame(run(options, args.rate, seed, train, held_out))
                points.to_csv(args.table, mode="a", header=not args.table.exists(), index=False, float_format="%.4f")


if __name__ == "__main__":
    main()
