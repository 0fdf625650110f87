"""Time a training step of a GPT, ViT-B/16 and Whisper-tiny on a CPU: plain, with hf-mhc, and with hyper-connections.

    python benchmarks/other_models.py out/other-models.csv

Both libraries have four Sinkhorn streams. A step is the forward pass, the backward pass and AdamW, in fp32, on random
weights and inputs. Each ratio is to the plain model in the same mode, eager or compiled, within the same turn.
Compilation is of each block, which all blocks of a stack then share. It needs the `bench` extra.
"""

import argparse
import copy
import csv
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import hyper_connections
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import hf_mhc
from hf_mhc.app.bench.measure import Work, race

STREAMS = 4
COLUMNS = ("model", "batch", "mode", "contender", "ms", "ratio", "ratio_low", "ratio_high", "threads")


class Case(NamedTuple):
    """A plain model with one batch, and what the peer needs in order to rewrite its blocks."""

    model: nn.Module
    inputs: dict[str, Any]
    batch: str
    width: int
    stacks: tuple[str, ...]
    rounds: int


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
    return Case(GPT(width, depth, length), inputs, f"{rows} x {length} tokens", width, ("blocks",), 9)


def vit(is_tiny: bool) -> Case:
    tiny = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32, "image_size": 32}
    config = transformers.ViTConfig(num_labels=1000, **tiny if is_tiny else {})
    inputs = {"pixel_values": torch.randn(2, 3, config.image_size, config.image_size), "labels": torch.tensor([1, 2])}
    model = transformers.ViTForImageClassification(config)
    return Case(model, inputs, "2 images", config.hidden_size, ("vit.layers",), 5)


def whisper(is_tiny: bool) -> Case:
    # The config's defaults are the sizes of Whisper-tiny.
    tiny = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 8}
    config = transformers.WhisperConfig(use_cache=False, **tiny if is_tiny else {})
    sound = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    inputs = {"input_features": sound, "labels": torch.randint(config.vocab_size, (1, 64))}
    model, stacks = (
        transformers.WhisperForConditionalGeneration(config),
        ("model.encoder.layers", "model.decoder.layers"),
    )
    return Case(model, inputs, "30 s of sound and 64 tokens", config.d_model, stacks, 5)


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
        self.block, self.connections = block, nn.ModuleList(connect(index * count + each) for each in range(count))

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
        # For one row, the peer's blocks return this layout. In another, the first block would be compiled apart.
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
    """Stop unless the blocks that were rewritten for the peer still do the plain model's work."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, help="the file to write, row by row")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=("eager", "compiled"), default=["eager", "compiled"])
    parser.add_argument("--rounds", type=int, help="timed steps of each contender; by default 9 for the GPT, else 5")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to see that the script runs")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be 2 or more, for the quartiles.")
    # Past the limit, a block would run eagerly and still be reported as compiled.
    torch._dynamo.config.recompile_limit, torch._dynamo.config.fail_on_recompile_limit_hit = 32, True

    args.csv.parent.mkdir(parents=True, exist_ok=True)
    with args.csv.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for name in args.models:
            torch.manual_seed(0)
            torch.compiler.reset()
            case = CASES[name](args.tiny)
            check_the_rewrite(case)
            models = {"plain": case.model, "hf-mhc": with_ours(case), "hyper-connections": with_peer(case)}
            steps = {contender: training_step(model, case) for contender, model in models.items()}
            for mode in [each for each in ("eager", "compiled") if each in args.modes]:
                if mode == "compiled":
                    for model in models.values():
                        compile_blocks(model, case)
                for figure in race(f"{name}, {mode}", steps, args.rounds or case.rounds, torch.device("cpu")):
                    ratios = (f"{each:.3f}" for each in (figure.ratio, figure.ratio_low, figure.ratio_high))
                    row = [name, case.batch, mode, figure.contender, f"{figure.value:.1f}", *ratios]
                    writer.writerow([*row, torch.get_num_threads()])
                    print(*row, sep="  ", flush=True)
            del case, models, steps
            gc.collect()


if __name__ == "__main__":
    main()
