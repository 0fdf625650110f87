"""Train a GPT of your own from scratch, on bytes. One call gives it mHC, and its code stays as it is.

python examples/own_gpt.py out/gpt.pt                   # on Python's standard library
python examples/own_gpt.py out/gpt.pt --text book.txt
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import hf_mhc

WIDTH = 128
HEADS = 4
DEPTH = 4
LENGTH = 128  # bytes in a sequence
BATCH = 8


class Block(nn.Module):
    """An ordinary pre-norm block. It needs no change: `retrofit` finds its two residual additions."""

    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss_on(model, rows):
    """Return the cross-entropy of predicting each byte of the rows from those before it."""
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("weights", type=Path, help="where to save the state_dict")
parser.add_argument("--text", type=Path, nargs="+", default=sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

torch.manual_seed(0)
text = bytearray().join(path.read_bytes() for path in args.text)
if len(text) < (least := 8 * BATCH * (LENGTH + 1)):
    parser.error(f"The text has {len(text)} bytes. Give --text at least {least}.")
# Cut the text into rows, each with one byte more than the model reads, as the last target.
rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH + 1)
rows = rows[torch.randperm(len(rows))]
held_out = rows[: 4 * BATCH].long()
training = rows[4 * BATCH :]

# `retrofit` runs the model on the example to find its residual blocks.
model = hf_mhc.retrofit(GPT(), example_inputs=(held_out[:1, :-1],))
# `param_groups` gives the connections their own learning rates.
optimizer = torch.optim.AdamW(hf_mhc.param_groups(model, weight_decay=0.1), lr=2e-3)

for step in range(args.steps + 1):
    if step > 0:  # Step 0 only reports the loss before training.
        batch = training[torch.randint(len(training), (BATCH,))].long()
        loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    if step % 50 == 0 or step == args.steps:
        with torch.no_grad():
            print(f"Step {step}: held-out loss {loss_on(model, held_out):.3f}")

print(hf_mhc.inspect(model, held_out[:, :-1]))
# To load these weights, retrofit a new GPT with the same options, and call its load_state_dict.
args.weights.parent.mkdir(parents=True, exist_ok=True)
torch.save(model.state_dict(), args.weights)
