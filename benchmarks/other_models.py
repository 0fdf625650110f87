"""Time a training step of a GPT, ViT-B/16 and Whisper-tiny on a CPU: plain, with hf-mhc, and with hyper-connections.

Both libraries have four Sinkhorn streams. A step is the forward pass, the backward pass and AdamW, in fp32, on random
weights and inputs. Each ratio is to the plain model in the same mode, eager or compiled, in interleaved runs.
Each block is compiled by itself, and the blocks of a stack share that code. It needs the extra `bench`.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import hyper_connections
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import hf_mhc
from benchmarks import tables
from hf_mhc.app.bench.measure import Work, time_interleaved

STREAMS = 4
MODES = ("eager", "compiled")


class Case(NamedTuple):
    """A plain model with one batch, and what the peer needs in order to rewrite its blocks."""

    model: nn.Module
    inputs: dict[str, Any]
    batch: str
    width: int
    stacks: tuple[str, ...]


class GPTBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(GPTBlock(width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids: Tensor) -> dict[str, Tensor]:
        x = self.tokens(ids) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return {"loss": functional.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())}


def gpt(is_tiny: bool) -> Case:
    width, depth, rows, length = (64, 4, 2, 8) if is_tiny else (384, 6, 4, 256)
    inputs = {"ids": torch.randint(256, (rows, length))}
    return Case(GPT(width, depth, length), inputs, f"{rows} x {length} tokens", width, ("blocks",))


def vit(is_tiny: bool) -> Case:
    tiny = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32, "image_size": 32}
    config = transformers.ViTConfig(num_labels=1000, **tiny if is_tiny else {})
    inputs = {"pixel_values": torch.randn(2, 3, config.image_size, config.image_size), "labels": torch.tensor([1, 2])}
    model = transformers.ViTForImageClassification(config)
    return Case(model, inputs, "2 images", config.hidden_size, ("vit.layers",))


def whisper(is_tiny: bool) -> Case:
    # The config's defaults are the sizes of Whisper-tiny.
    tiny = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 8}
    config = transformers.WhisperConfig(use_cache=False, **tiny if is_tiny else {})
    sound = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    inputs = {"input_features": sound, "labels": torch.randint(config.vocab_size, (1, 64))}
    model = transformers.WhisperForConditionalGeneration(config)
    stacks = ("model.encoder.layers", "model.decoder.layers")
    return Case(model, inputs, "30 s of sound and 64 tokens", config.d_model, stacks)


CASES = {"gpt": gpt, "vit": vit, "whisper": whisper}


def branches_of(block: Any, memory: Tensor | None) -> list[Callable[[Tensor], Tensor]]:
    """Return a block's sublayers, for a batch without padding or dropout. A decoder attends to `memory`."""
    if isinstance(block, GPTBlock):
        return [block.attend, block.mlp]
    if hasattr(block, "layernorm_before"):
        return [lambda x: block.attention(block.layernorm_before(x))[0], lambda x: block.mlp(block.layernorm_after(x))]
    branches = [lambda x: block.self_attn(block.self_attn_layer_norm(x), attention_mask=None)[0]]
    if hasattr(block, "encoder_attn"):
        branches.append(lambda x: block.encoder_attn(block.encoder_attn_layer_norm(x), key_value_states=memory)[0])
    return [*branches, lambda x: block.fc2(block.activation_fn(block.fc1(block.final_layer_norm(x))))]


class PeerBlock(nn.Module):
    """A block whose `forward` is rewritten for hyper-connections, as that package's users do."""

    def __init__(self, block: nn.Module, connect: Callable[[int], nn.Module], index: int) -> None:
        super().__init__()
        count = len(branches_of(block, None))
        self.block = block
        self.connections = nn.ModuleList(connect(index * count + each) for each in range(count))

    def forward(self, x: Tensor, mask: Any = None, encoder_hidden_states: Tensor | None = None, **_: Any) -> Tensor:
        for connection, branch in zip(self.connections, branches_of(self.block, encoder_hidden_states), strict=True):
            branch_input, add = connection(x)
            x = add(branch(branch_input))
        return x


def with_peer(case: Case, streams: int = STREAMS) -> nn.Module:
    """Return a copy of the model with hyper-connections. With one stream, that package gives plain residuals."""
    model = copy.deepcopy(case.model)
    build, expand, reduce = hyper_connections.mc_get_init_and_expand_reduce_stream_functions(streams, dim=case.width)

    def enter(x: Tensor) -> Tensor:
        # With one row, the peer's blocks return these strides. With others, the first block would be compiled again.
        return expand(x) if len(x) > 1 else expand(x).transpose(0, 1).contiguous().transpose(0, 1)

    for blocks in map(model.get_submodule, case.stacks):
        for index, block in enumerate(blocks):
            blocks[index] = PeerBlock(block, lambda position: build(layer_index=position), index)
        blocks[0].register_forward_pre_hook(lambda _, args: (enter(args[0]), *args[1:]))
        blocks[-1].register_forward_hook(lambda _, __, output: reduce(output))
    return model


def with_ours(case: Case) -> nn.Module:
    is_transformers = isinstance(case.model, transformers.PreTrainedModel)
    return hf_mhc.retrofit(copy.deepcopy(case.model), None if is_transformers else case.inputs, expansion_rate=STREAMS)


@torch.no_grad()
def check_the_rewrite(case: Case) -> None:
    """Raise an error unless the blocks that were rewritten for the peer still do the plain model's work."""
    torch.testing.assert_close(with_peer(case, 1)(**case.inputs)["loss"], case.model(**case.inputs)["loss"])


def training_step(model: nn.Module, case: Case) -> Work:
    optimizer = torch.optim.AdamW(hf_mhc.param_groups(model.train()), lr=1e-4, fused=True)

    def step() -> None:
        model(**case.inputs)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compile_blocks(model: nn.Module, case: Case) -> None:
    for blocks in map(model.get_submodule, case.stacks):
        for block in blocks:
            block.compile(dynamic=False)


def measure(name: str, modes: Sequence[str], rounds: int, is_tiny: bool) -> Iterator[dict[str, Any]]:
    """Yield one model's rows in each mode."""
    torch.manual_seed(0)
    torch.compiler.reset()
    case = CASES[name](is_tiny)
    check_the_rewrite(case)
    models = {"plain": case.model, "hf-mhc": with_ours(case), "hyper-connections": with_peer(case)}
    steps = {contender: training_step(model, case) for contender, model in models.items()}
    # A model cannot return to eager mode once it is compiled, so the modes always run in this order.
    for mode in sorted(modes, key=MODES.index):
        if mode == "compiled":
            for model in models.values():
                compile_blocks(model, case)
        figures = time_interleaved("training step", steps, rounds, torch.device("cpu"))
        yield from tables.rows(figures, model=name, batch=case.batch, mode=mode)


def main() -> None:
    parser = tables.parser(__doc__, rounds=7)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to see that the script runs")
    args = parser.parse_args()
    # Past the limit, a block would run eagerly and still be reported as compiled.
    with torch.compiler.config.patch(recompile_limit=32, fail_on_recompile_limit_hit=True):
        rows = (row for name in args.models for row in measure(name, args.modes, args.rounds, args.tiny))
        tables.write_rows(rows, args.out)


if __name__ == "__main__":
    main()
