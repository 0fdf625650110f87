"""Fine-tune a pretrained ViT with mHC through Trainer, on the handwritten digits that scikit-learn ships.

pip install scikit-learn
python examples/vit_digits.py out/vit-digits
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import interpolate
from transformers import AutoModelForImageClassification, Trainer, TrainingArguments

import hf_mhc

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("output_dir")
parser.add_argument("--model", default="google/vit-base-patch16-224")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--held-out", type=int, default=100, help="the number of images held out to measure the accuracy")
args = parser.parse_args()

torch.manual_seed(0)
names = {digit: str(digit) for digit in range(10)}
model = AutoModelForImageClassification.from_pretrained(args.model, id2label=names, ignore_mismatched_sizes=True)
# This is the only step that mHC adds. Trainer gives the connections their own learning rates.
model = hf_mhc.retrofit(model)

digits = load_digits()
rows = [{"image": digits.images[index], "label": digits.target[index]} for index in torch.randperm(len(digits.images))]


def collate(batch):
    """Turn grey images of 8 x 8, with values from 0 to 16, into what the ViT takes: three channels from -1 to 1."""
    images = torch.stack([torch.tensor(row["image"], dtype=torch.float32) for row in batch])[:, None] / 8 - 1
    pixels = interpolate(images, model.config.image_size, mode="bilinear").expand(-1, 3, -1, -1)
    return {"pixel_values": pixels, "labels": torch.tensor([row["label"] for row in batch])}


settings = TrainingArguments(
    args.output_dir,
    max_steps=args.steps,
    learning_rate=1e-4,
    per_device_train_batch_size=8,
    logging_steps=10,
    save_strategy="no",
    remove_unused_columns=False,
)
trainer = Trainer(
    model,
    settings,
    data_collator=collate,
    train_dataset=rows[args.held_out :],
    eval_dataset=rows[: args.held_out],
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
)
trainer.train()
print(f"Held-out accuracy: {trainer.evaluate()['eval_accuracy']:.2f}")
print(hf_mhc.inspect(model, collate(rows[:4])))
# After `import hf_mhc`, AutoModelForImageClassification.from_pretrained loads this folder with its connections.
trainer.save_model()
