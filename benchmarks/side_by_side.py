"""Train many tiny models at once, with the steps that Trainer and `hf_mhc.muon` would take.

Under Trainer, such a model leaves a GPU idle. Here a run's step is one CUDA graph, on a stream of its own.
"""

import collections
import functools
import itertools
import json
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import hf_mhc
from benchmarks.books import VOCABULARY
from hf_mhc.app.bench.measure import Figure, race

ROWS_A_STEP, WEIGHT_DECAY, LAST_RATE = 8, 0.1, 0.1
_STEPS_BEFORE_CAPTURE, _AT_ONCE = 2, 8


class Run(NamedTuple):
    family: str = "qwen3"
    optimizer: str = "muon"
    width: int = 64
    layers: int = 12
    options: str = "plain"  # or those of mHC, as JSON
    plain_steps: int = 0  # before a retrofit, which begins a new optimizer
    steps: int = 1200
    warm_up: int = 50
    rate: float = 8e-3
    seed: int = 0


class Result(NamedTuple):
    parameters: int
    tuning_loss: float
    test_loss: float


def train_all(
    runs: list[Run], rows: dict[str, Tensor], device: str, compiled: bool = False
) -> Iterator[tuple[Run, Result]]:
    """Each run as it ends. `rows` has the token ids of `train`, `tuning` and `test`."""
    rows = {name: each.to(device).long() for name, each in rows.items()}
    backend = torch.get_device_module(device)
    backend.synchronize()
    later = ((run, _train(run, rows, compiled), backend.Stream()) for run in runs)
    running = collections.deque(itertools.islice(later, _AT_ONCE))
    while running:
        run, steps, stream = turn = running.popleft()
        try:
            with backend.stream(stream):
                next(steps)
            running.append(turn)
        except StopIteration as end:
            yield run, end.value
            running.extend(itertools.islice(later, 1))


def build(run: Run) -> Any:
    """On the CPU, so that a seed gives every model of one shape the same base weights."""
    sizes = {"hidden_size": run.width, "intermediate_size": 3 * run.width, "num_hidden_layers": run.layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": run.width // 4}
    config = AutoConfig.for_model(run.family, vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes, **heads)
    if run.options != "plain" and not run.plain_steps:
        config = hf_mhc.MHCConfig(config, **json.loads(run.options))
    torch.manual_seed(run.seed)
    return AutoModelForCausalLM.from_config(config)


def batches(run: Run, train: Tensor) -> Tensor:
    """No row comes twice."""
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(run.seed))
    return train[order[: run.steps * ROWS_A_STEP].view(run.steps, ROWS_A_STEP).to(train.device)]


def step_times(runs: list[Run], train: Tensor, rounds: int = 5, turns: int = 9) -> list[Figure]:
    """Of whole steps with the optimizer, on the CPU, eager and with the model's own norms, as Trainer has them."""
    steps = {
        run.options: _steps(build(run), run, batches(run, train).long(), torch.full((run.steps,), LAST_RATE))
        for run in runs
    }
    return race("step", {name: each.__next__ for name, each in steps.items()}, rounds, train.device, turns)


def _train(run: Run, rows: dict[str, Tensor], compiled: bool) -> Generator[None, None, Result]:
    device = rows["train"].device
    model, ids = build(run).to(device), batches(run, rows["train"])
    (_compile_sublayers if compiled else _fuse_norms)(model)
    step = torch.arange(run.steps, device=device)
    cosine = (1 + torch.cos(math.pi * (step - run.warm_up) / (run.steps - run.warm_up))) / 2
    schedule = torch.where(step < run.warm_up, step / run.warm_up, LAST_RATE + (1 - LAST_RATE) * cosine)
    if run.plain_steps:
        yield from _steps(model, run, ids[: run.plain_steps], schedule)
        model = hf_mhc.retrofit(model, **json.loads(run.options))
    yield from _steps(model, run, ids[run.plain_steps :], schedule[run.plain_steps :])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        totals = (sum(len(each) * _loss(model, each) for each in rows[name].split(256)) for name in ("tuning", "test"))
        tuning, test = (float(total) for total in totals)
    return Result(model.num_parameters(), tuning / len(rows["tuning"]), test / len(rows["test"]))


def _loss(model: Any, ids: Tensor) -> Tensor:
    # Making its own mask, the model would wait for the GPU.
    causal = (
        ids.new_full((1, 1, ids.shape[1], ids.shape[1]), -math.inf, dtype=torch.float).triu(1) if ids.is_cuda else None
    )
    return model(input_ids=ids, labels=ids, attention_mask=causal, use_cache=False).loss


def _compile_sublayers(model: Any) -> None:
    torch.compiler.reset()  # Earlier runs would use up the limit on recompilations.
    for layer in model.model.layers:
        for part in (layer.self_attn, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm):
            part.compile(dynamic=False)


def _fuse_norms(model: Any) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):  # One kernel in place of six.
            settings = {
                "normalized_shape": module.weight.shape,
                "weight": module.weight,
                "eps": module.variance_epsilon,
            }
            module.forward = functools.partial(nn.functional.rms_norm, **settings)


def _steps(model: Any, run: Run, ids: Tensor, schedule: Tensor) -> Iterator[None]:
    count, optimize = torch.zeros(1, dtype=torch.long, device=ids.device), _optimizer(model, run)

    def step() -> None:
        model.zero_grad()
        _loss(model, ids.index_select(0, count)[0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimize(schedule.index_select(0, count)[0])
        count.add_(1)

    take_step: Callable[[], None] = step
    for index in range(len(ids)):
        if index == _STEPS_BEFORE_CAPTURE and ids.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                step()
            take_step = graph.replay
        take_step()
        yield
    torch.get_device_module(ids.device).synchronize()  # The graph and its memory go with this frame.


def _optimizer(model: Any, run: Run) -> Callable[[Tensor], None]:
    """It takes the schedule's value. PyTorch's Muon cannot be captured, and takes each matrix by itself."""
    if run.optimizer == "muon":
        groups = hf_mhc.muon(model, run.rate, WEIGHT_DECAY, "pretraining").param_groups
    else:
        groups = hf_mhc.param_groups(model, WEIGHT_DECAY, "pretraining", run.rate)
    others, by_shape = [group for group in groups if "ns_steps" not in group], collections.defaultdict(list)
    for matrix in (each for group in groups if "ns_steps" in group for each in group["params"]):
        by_shape[matrix.shape].append(matrix)
    peaks = torch.tensor([group.get("lr", run.rate) for group in others], device=model.device)
    rates = peaks.clone()
    own = [
        {"params": group["params"], "weight_decay": group["weight_decay"], "lr": rate}
        for group, rate in zip(others, rates, strict=True)
    ]
    adamw = torch.optim.AdamW(own, fused=True, capturable=rates.is_cuda)
    stacks = [_MuonStack(matrices) for matrices in by_shape.values()]

    @torch.no_grad()
    def optimize(share: Tensor) -> None:
        torch.mul(peaks, share, out=rates)
        adamw.step()
        for stack in stacks:
            stack.step(run.rate * share)

    return optimize


class _MuonStack:
    """Matrices of one shape, which become views of one tensor."""

    def __init__(self, matrices: list[nn.Parameter]) -> None:
        self.matrices, self.values = matrices, torch.stack([each.detach() for each in matrices])
        self.momentum = torch.zeros_like(self.values)
        for matrix, view in zip(matrices, self.values, strict=True):
            matrix.data = view

    def step(self, rate: Tensor) -> None:
        grad = torch.stack([each.grad for each in self.matrices])
        is_tall = grad.shape[1] > grad.shape[2]
        x = grad.lerp(self.momentum.lerp_(grad, 0.05), 0.95)
        x = x.bfloat16() if x.is_cuda else x  # Many CPUs are slow in bf16.
        x = x.mT if is_tall else x
        x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        scale = 0.2 * math.sqrt(max(grad.shape[1:]))
        self.values.mul_(1 - rate * WEIGHT_DECAY).addcmul_(x.mT if is_tall else x, rate, value=-scale)
