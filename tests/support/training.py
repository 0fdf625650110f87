"""A real Trainer on a few random rows."""

import datasets
import torch
from transformers import Trainer, TrainingArguments

from hf_mhc.app.data.sequences import collate
from tests.support import models


def rows(count=16):
    """Of unequal lengths, so that a loss normalised by the wrong count shows."""
    generator = torch.Generator().manual_seed(3)
    ids = [torch.randint(2, 20, (4 + 5 * (row % 4),), generator=generator).tolist() for row in range(count)]
    return datasets.Dataset.from_dict({"input_ids": ids})


def trainer(model, folder, callbacks=None, **arguments):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return Trainer(
        model=model,
        args=TrainingArguments(output_dir=str(folder), **defaults | arguments),
        train_dataset=rows(),
        eval_dataset=rows(),
        data_collator=collate,
        processing_class=models.tokenizer(),
        callbacks=callbacks,
    )
