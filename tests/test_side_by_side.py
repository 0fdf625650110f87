"""The study's own loop must take the steps that a user's Trainer takes."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

import hf_mhc
from benchmarks import side_by_side
from benchmarks.side_by_side import Run


def loss_after_trainer(run, rows, folder):
    model, batches = side_by_side.build(run), side_by_side.batches(run, rows)
    args = TrainingArguments(
        folder,
        max_steps=run.steps,
        learning_rate=run.rate,
        warmup_steps=run.warm_up,
        weight_decay=0.1,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
    )
    data = [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)]
    if run.optimizer == "muon":
        muon = hf_mhc.muon(model, run.rate, connection_lr="pretraining")
        Trainer(model, args, train_dataset=data, optimizers=(muon, None)).train()
    else:
        hf_mhc.prepare_trainer(Trainer(model, args, train_dataset=data), connection_lr="pretraining").train()
    return model(input_ids=rows, labels=rows).loss.item()


def test_runs_side_by_side_end_where_trainer_does(tmp_path):
    rows = torch.randint(16, (48, 12))
    small = Run(width=16, layers=2, options="{}", steps=6, warm_up=2, rate=0.03)
    runs = [small, small._replace(family="llama", optimizer="adamw", seed=1)]
    found = dict(side_by_side.train_all(runs, dict.fromkeys(("train", "tuning", "test"), rows), "cpu"))
    expected = [loss_after_trainer(run, rows, tmp_path) for run in runs]
    assert max(expected) < 6  # They began at 6.9.
    assert [found[run].test_loss for run in runs] == pytest.approx(expected, abs=1e-3)
