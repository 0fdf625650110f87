"""Time each way of using an mHC model against the plain model, on a CPU in fp32.

The models are small and have random weights, and no kernel was tuned on their sizes. The connections are four Sinkhorn
streams, moved from their initial values. The routes `onnx` and `mlx` need the extras of those names, and `compile`
needs a C++ compiler.
"""

import dataclasses
import functools
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from benchmarks import tables
from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.measure import Work, milliseconds, rotated, single_figures, time_figures, time_interleaved
from hf_mhc.app.bench.model import (
    PROMPT_TOKENS,
    Models,
    Prepare,
    build_models,
    checkpointed_work,
    decoding_work,
    memory,
    prefill_work,
    random_ids,
    time_models,
    training_work,
)

CONFIGS = [Path(__file__).with_name(name) for name in ("llama-320.json", "qwen3-1024.json")]
CPU = torch.device("cpu")
# A step of decoding is so short that a round takes the median of this many.
_DECODING_REPEATS = 9
# Each round of the first call compiles the kernels again.
_FIRST_CALL_ROUNDS = 2


def first_call(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time the first prefill of a new process and its first training step, with the kernel cache empty and filled."""
    # The server has imported the libraries, which saves each process that time. It has not imported the kernels.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hf_mhc.app.bench"])
    times: dict[str, dict[str, list[float]]] = {}
    for index in range(_FIRST_CALL_ROUNDS):
        for state in ("empty", "filled"):
            for name in rotated(["plain", "mHC"], index):
                with ProcessPoolExecutor(1, context) as process:
                    steps = process.submit(_first_steps, settings, name, scratch / f"cache-{index}").result()
                for step, elapsed in steps.items():
                    by_name = times.setdefault(f"first {step}, {state} kernel cache", {"plain": [], "mHC": []})
                    by_name[name].append(elapsed)
    for measure, by_name in times.items():
        yield from time_figures(measure, by_name)


def _first_steps(settings: Settings, name: str, cache: Path) -> dict[str, float]:
    if "numba" in sys.modules:
        raise RuntimeError("Numba was imported before the first call, so it would not use the benchmark's cache.")
    os.environ["NUMBA_CACHE_DIR"] = str(cache)
    model = build_models(settings)[name]
    prefill = milliseconds(prefill_work(settings, model), CPU)
    return {"prefill": prefill, "training step": milliseconds(training_work(settings, model), CPU)}


def files(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time `save_pretrained` and `from_pretrained`."""

    def save(model: PreTrainedModel, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)

    def load(folder: Path) -> None:
        # The weights are mapped from their file, and are read only when a pass uses them.
        with torch.no_grad():
            AutoModelForCausalLM.from_pretrained(folder)(input_ids=torch.ones(1, 1, dtype=torch.long))

    models = build_models(settings)
    saving = {name: functools.partial(save, model, scratch / name) for name, model in models.items()}
    yield from time_interleaved("saving", saving, settings.rounds, CPU)
    loading = {name: functools.partial(load, scratch / name) for name in models}
    yield from time_interleaved("loading", loading, settings.rounds, CPU)


def training(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time a training step with and without LoRA, and with and without activation checkpointing."""
    with_lora = dataclasses.replace(settings, lora=True)
    yield from time_models("training step", settings, training_work)
    yield from time_models("training step, activation checkpointing", settings, checkpointed_work)
    yield from time_models("training step, LoRA", with_lora, training_work)
    yield from time_models("training step, LoRA and activation checkpointing", with_lora, checkpointed_work)


def inference(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time a prefill, and decoding at batches of 1 and 32."""
    yield from time_models("prefill", settings, prefill_work)
    for batch_size in (1, 32):
        stepwise = dataclasses.replace(settings, batch_size=batch_size, repeats=_DECODING_REPEATS)
        yield from time_models(f"decoding, batch of {batch_size}", stepwise, decoding_work)


def peak_memory(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Measure the peak memory of training, with and without activation checkpointing."""
    yield from memory(settings)


def compiled(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time a training step with both models under `torch.compile`."""
    torch.compiler.reset()
    models = build_models(settings)
    for model in models.values():
        model.compile(fullgraph=True, dynamic=False)
    yield from time_models("torch.compile, training step", settings, training_work, models)


def without_package(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time the code that a checkpoint carries, which runs where hf-mhc is not installed."""
    for name, model in build_models(settings).items():
        model.save_pretrained(scratch / name)
    # The checkpoint's code defines its own classes only if it fails to import the package.
    package, sys.modules["hf_mhc"] = sys.modules["hf_mhc"], None
    try:
        carried = get_class_from_dynamic_module("modeling_mhc.MHCForCausalLM", scratch / "mHC")
        models: Models = {
            "plain": AutoModelForCausalLM.from_pretrained(scratch / "plain"),
            "mHC": carried.from_pretrained(scratch / "mHC"),
        }
    finally:
        sys.modules["hf_mhc"] = package
    if any(type(module).__module__.startswith("hf_mhc") for module in models["mHC"].modules()):
        raise RuntimeError("The checkpoint was loaded with the package's classes, and not with its own code.")
    steps: dict[str, tuple[Prepare, int]] = {
        "training step": (training_work, 1),
        "prefill": (prefill_work, 1),
        "decoding": (decoding_work, _DECODING_REPEATS),
    }
    for step, (prepare, repeats) in steps.items():
        repeated = dataclasses.replace(settings, repeats=repeats)
        yield from time_models(f"without the package, {step}", repeated, prepare, models)


def onnx_runtime(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time one export to ONNX, and a prefill and decoding in ONNX Runtime."""
    from hf_mhc.integrations import onnx

    models = build_models(settings)
    ids = random_ids(settings, models["plain"], max(settings.tokens, PROMPT_TOKENS + 1)).numpy()
    # The exporter's first use in a process fills its tables, which would count against the first model.
    torch.onnx.export(torch.nn.Linear(1, 1).eval(), (torch.ones(1, 1),), verbose=False)
    exports, prefills, decodings = {}, {}, {}
    for name, model in models.items():
        (scratch / name).mkdir()
        exports[name] = milliseconds(functools.partial(onnx.export, model, scratch / name), CPU)
        onnx.check(model, scratch / name)
        session = onnx.Session(scratch / name, torch.get_num_threads())
        mask = np.ones_like(ids)
        empty = session.empty_cache(1)
        prefills[name] = functools.partial(session.step, ids, mask, empty)
        _, cache = session.step(ids[:, :PROMPT_TOKENS], mask[:, :PROMPT_TOKENS], empty)
        decodings[name] = functools.partial(session.step, ids[:, -1:], mask[:, : PROMPT_TOKENS + 1], cache)
    yield from single_figures("ONNX, export", "ms", exports)
    yield from time_interleaved("ONNX Runtime, prefill", prefills, settings.rounds, CPU)
    yield from time_interleaved("ONNX Runtime, decoding", decodings, settings.rounds, CPU, _DECODING_REPEATS)


def mlx_lm(settings: Settings, scratch: Path) -> Iterator[Figure]:
    """Time decoding in mlx-lm. A prefill would say little, since MLX's large products are slow on a CPU."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

    from hf_mhc.integrations import mlx

    plain, mhc = build_models(settings).values()
    plain.save_pretrained(scratch / "plain")
    # mlx-lm looks for the base of the rotary positions at the top level of the config.
    (scratch / "plain/config.json").write_text(json.dumps(plain.config.to_dict() | plain.config.rope_parameters))
    (scratch / "mHC").mkdir()
    mlx.export(mhc, scratch / "mHC")
    mlx.check(mhc, scratch / "mHC")
    ids = mx.array(random_ids(settings, plain, PROMPT_TOKENS + 1).tolist())

    def decoding(model: Any) -> Work:
        cache = make_prompt_cache(model)
        mx.eval(model(ids[:, :PROMPT_TOKENS], cache))

        def step() -> None:
            mx.eval(model(ids[:, -1:], cache))
            trim_prompt_cache(cache, 1)

        return step

    contenders = {name: decoding(mlx.load(scratch / name)) for name in ("plain", "mHC")}
    yield from time_interleaved("MLX, decoding", contenders, settings.rounds, CPU, _DECODING_REPEATS)


# Each route gets the settings, and an empty folder for its files.
ROUTES: dict[str, Callable[[Settings, Path], Iterator[Figure]]] = {
    "first-call": first_call,
    "files": files,
    "training": training,
    "inference": inference,
    "memory": peak_memory,
    "compile": compiled,
    "without-package": without_package,
    "onnx": onnx_runtime,
    "mlx": mlx_lm,
}


def measure(routes: Sequence[str], configs: Sequence[Path], tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """Yield the rows of each route for each model."""
    for route in routes:
        # The kernels are compiled for any width, so the first call is timed with one model only.
        for config in configs[:1] if route == "first-call" else configs:
            settings = Settings(str(config), CPU, tokens=tokens, memory_tokens=4 * tokens, new_tokens=1, rounds=rounds)
            with tempfile.TemporaryDirectory() as scratch:
                for figure in ROUTES[route](settings, Path(scratch)):
                    yield from tables.rows([figure], model=config.stem)


def main(argv: Sequence[str] | None = None) -> None:
    parser = tables.parser(__doc__, rounds=9)
    parser.add_argument("--only", nargs="+", choices=ROUTES, default=list(ROUTES), help="default: all")
    parser.add_argument("--configs", nargs="+", type=Path, default=CONFIGS, help="the models, as configs' JSON files")
    parser.add_argument("--tokens", type=int, default=256, help="of a step; memory is measured with four times as many")
    args = parser.parse_args(argv)
    tables.write_rows(measure(args.only, args.configs, args.tokens, args.rounds), args.out)


if __name__ == "__main__":
    main()
