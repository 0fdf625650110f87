"""Small models that are not Transformers models, and the connections' formula written out by hand."""

import copy

import torch
from torch import nn
from torch.nn import functional

import hf_mhc
from hf_mhc import nn as mhc
from tests.support import models

WIDTH, VOCABULARY = 16, 40
IDS = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def mlp(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.ln_1, self.attn, self.ln_2, self.mlp = (
            nn.LayerNorm(width),
            Attention(width),
            nn.LayerNorm(width),
            mlp(width),
        )

    def forward(self, x):
        x = x + self.attn(self.ln_1(x)).view(x.shape)
        return x + self.mlp(self.ln_2(x))

    def branches(self):
        return [nn.Sequential(self.ln_1, self.attn), nn.Sequential(self.ln_2, self.mlp)]


class MLPBlock(nn.Module):
    """A block with one residual addition, which takes any number of leading axes."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), mlp(width)

    def forward(self, x):
        return x + self.mlp(self.norm(x))

    def branches(self):
        return [nn.Sequential(self.norm, self.mlp)]


class GPT(nn.Module):
    """A GPT laid out as nanoGPT is: the blocks are in a list within a dictionary, and the head is tied."""

    def __init__(self, depth=3, block=Block):
        super().__init__()
        parts = {"wte": nn.Embedding(VOCABULARY, WIDTH), "wpe": nn.Embedding(32, WIDTH)}
        parts |= {"h": nn.ModuleList(block() for _ in range(depth)), "ln_f": nn.LayerNorm(WIDTH)}
        self.transformer = nn.ModuleDict(parts)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def embed(self, ids):
        return self.transformer.wte(ids) + self.transformer.wpe.weight[: ids.shape[1]]

    def head(self, x):
        return self.lm_head(self.transformer.ln_f(x))

    def run_blocks(self, x):
        for block in self.transformer.h:
            x = block(x)
        return x

    def forward(self, input_ids, labels=None):
        logits = self.head(self.run_blocks(self.embed(input_ids)))
        if labels is None:
            return logits
        return {"loss": functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class BuiltGPT(GPT):
    """The same GPT, built from `hf_mhc.nn.HyperConnection`."""

    def __init__(self, depth=3, **options):
        super().__init__(depth)
        branches = [branch for block in self.transformer.h for branch in block.branches()]
        blocks = (mhc.HyperConnection(WIDTH, each, index=index, **options) for index, each in enumerate(branches))
        self.transformer.h = nn.ModuleList(blocks)

    def run_blocks(self, x):
        return mhc.reduce(super().run_blocks(mhc.expand(x, 4)))


class Staged(nn.Module):
    """A model with two stages of blocks. The second has half the length and twice the width."""

    def __init__(self):
        super().__init__()
        self.early, self.late = nn.ModuleList([Block(), Block()]), nn.ModuleList([Block(2 * WIDTH), Block(2 * WIDTH)])

    def forward(self, x):
        for block in self.early:
            x = block(x)
        x = x.reshape(len(x), -1, 2 * WIDTH)
        for block in self.late:
            x = block(x)
        return x


def plain(kind=GPT, *args, **kwargs):
    return models.randomise_base(kind(*args, **kwargs))


def moved_gpt(depth=3, **options):
    return models.move_connections(hf_mhc.retrofit(plain(GPT, depth), (IDS,), **options))


def built_gpt(depth=3, **options):
    model = BuiltGPT(depth, **options)
    return models.move_connections(model)


def exact_then_moved(plain_model, inputs, **options):
    """Retrofit a copy, check that it computes what the plain model does, and return it with its connections moved."""
    model = hf_mhc.retrofit(copy.deepcopy(plain_model), inputs, **options)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    actual, expected = model(*args, **kwargs), plain_model(*args, **kwargs)
    models.assert_near(*(each if isinstance(each, torch.Tensor) else each[0] for each in (actual, expected)), 1e-5)
    return models.move_connections(model)


def mappings_by_hand(connection, streams):
    """Compute the mHC paper's three mappings from a connection's parameters, without any code of the package."""
    n, flat = streams.shape[-2], streams.flatten(-2)
    normed = flat * (flat.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    gates = connection.rmsnorm_alpha.repeat_interleave(n) * (normed @ connection.phi.T) + connection.bias
    logits = connection.rmsnorm_alpha_res * (normed @ connection.phi_res.T) + connection.bias_res
    matrix = logits.unflatten(-1, (n, n)).exp()
    for _ in range(20):
        matrix = matrix / matrix.sum(-1, keepdim=True)
        matrix = matrix / matrix.sum(-2, keepdim=True)
    return gates[..., :n].sigmoid(), 2 * gates[..., n:].sigmoid(), matrix.mT


def by_hand(x, sublayers):
    """Return the result of passing `x`, as four streams, through each pair of a connection and its branch."""
    streams = torch.stack([x] * 4, -2)
    for connection, branch in sublayers:
        pre, post, res = mappings_by_hand(connection, streams)
        streams = res @ streams + post[..., None] * branch((pre[..., None] * streams).sum(-2))[..., None, :]
    return streams.mean(-2)


def sublayers_of(blocks, branches_of=lambda block: block.branches()):
    """Pair each connection of these retrofitted blocks with its branch."""
    pairs = []
    for block in blocks:
        connections = [child for name, child in block.named_children() if name.endswith("_hc")]
        pairs += zip(connections, branches_of(block), strict=True)
    return pairs


def assert_same_function(model, actual, expected):
    """Compare two results of `model`, and the gradient that each gives to all of its parameters together."""
    models.assert_near(actual, expected)
    direction, parameters = noise(*expected.shape), dict(model.named_parameters())
    found = [torch.autograd.grad(each, list(parameters.values()), direction) for each in (actual, expected)]
    # Gradients are compared in two large groups, as some are zero except for rounding, such as the first mixing's.
    for is_connection in (True, False):
        kept = [
            [g.flatten() for name, g in zip(parameters, each, strict=True) if ("_hc." in name) == is_connection]
            for each in found
        ]
        models.assert_near(*map(torch.cat, kept))
