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

WIDTH, HEADS, DEPTH, LENGTH, BATCH = 128, 4, 4, 128, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss_on(model, rows):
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
rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH + 1)
rows = rows[torch.randperm(len(rows))]
held_out, training = rows[: 4 * BATCH].long(), rows[4 * BATCH :]

model = hf_mhc.retrofit(GPT(), example_inputs=(held_out[:1, :-1],))
# The groups give the connections their own learning rates.
optimizer = torch.optim.AdamW(hf_mhc.param_groups(model, weight_decay=0.1), lr=2e-3)

for step in range(args.steps + 1):
    if step:
        loss_on(model, training[torch.randint(len(training), (BATCH,))].long()).backward()
        optimizer.step()
        optimizer.zero_grad()
    if step % 50 == 0 or step == args.steps:
        with torch.no_grad():
            print(f"Step {step}: held-out loss {loss_on(model, held_out):.3f}")

print(hf_mhc.inspect(model, held_out[:, :-1]))
# To load these weights, retrofit a new GPT with the same options, and call its load_state_dict.
args.weights.parent.mkdir(parents=True, exist_ok=True)
torch.save(model.state_dict(), args.weights)
