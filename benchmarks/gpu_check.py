"""Test the Triton kernels on a GPU and measure them, offline, with random weights in bf16.

Each step has a process of its own, because a fault on a GPU spoils the process. Its rows are written as it ends, and
a step that fails gets a row that says why.
"""

import argparse
import csv
import dataclasses
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch

from hf_mhc.app.bench import BENCHMARKS, Figure, Settings
from hf_mhc.app.bench.model import graphed_decoding
from hf_mhc.app.bench.sublayer import sublayer

HERE = Path(__file__).parent
STEPS = ("tests", "train", "prefill", "decode", "graphed", "memory", "sublayer", "liger", "peers")


def run(step: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    if step == "tests":
        if status := pytest.main(["-q", "-n", "8", str(HERE.parent / "tests/gpu")]):
            raise RuntimeError(f"pytest ended with {status!r}")
        return [{}]
    sizes = {"tokens": args.tokens, "batch_size": 4, "memory_tokens": args.tokens, "rounds": 9}
    whole = Settings(str(args.model), args.device, torch.bfloat16, **sizes)
    wide = dataclasses.replace(whole, model=str(args.wide_model))
    if step in ("liger", "peers"):
        from benchmarks import peers

        others = {"Liger-Kernel": peers.liger} if step == "liger" else peers.peers()
        figures = sublayer(dataclasses.replace(wide, with_reference=step == "peers"), others)
    elif step == "graphed":
        figures = [
            figure._replace(measure=f"{figure.measure}, {Path(settings.model).stem}")
            for settings in (whole, wide)
            for figure in graphed_decoding(settings)
        ]
    else:
        figures = BENCHMARKS[step](wide if step == "sublayer" else whole)
    return [figure._asdict() for figure in figures]


def main(args: argparse.Namespace) -> int:
    if args.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("This check needs a GPU, and PyTorch finds none.")
    os.environ["HF_HUB_OFFLINE"], failures = "1", 0
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else str(args.device)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", buffering=1, newline="") as file:
        table = csv.DictWriter(file, ["device", "step", *Figure._fields, "error"])
        table.writeheader()
        for step in args.only:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    rows = process.submit(run, step, args).result()
                except Exception as error:
                    rows, failures = [{"error": repr(error)}], failures + 1
            table.writerows({"device": device, "step": step} | row for row in rows)
            print(step, *rows, sep="\n  ", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a CSV file")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--model", type=Path, default=HERE / "llama-1b.json", help="a config, for the whole model")
    parser.add_argument("--wide-model", type=Path, default=HERE / "llama-7b.json", help="a config, for one sublayer")
    parser.add_argument("--tokens", type=int, default=2048, help="in each of four rows")
    sys.exit(main(parser.parse_args()))
