"""What mHC costs in ONNX: `python -m benchmarks.exported FILE.csv`. It needs the extra `onnx`."""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas
import torch
from transformers import AutoModelForCausalLM

import hf_mhc
from hf_mhc.app.bench.measure import Figure, Work, race
from hf_mhc.app.bench.settings import move
from hf_mhc.core.mhc_connection import connection_modules
from hf_mhc.integrations import onnx as exporting

MODEL = "HuggingFaceTB/SmolLM2-135M"
THREADS, ROUNDS = 2, 15
PREFILL, PROMPT, NEW_TOKENS = 512, 32, 16


def timed_export(folder: Path) -> tuple[float, float]:
    """The seconds, and the error of the log-probabilities."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    torch.manual_seed(0)
    for _, connection in connection_modules(hf_mhc.retrofit(model)) if folder.name == "mHC" else ():
        move(connection)
    folder.mkdir()
    start = time.perf_counter()
    exporting.export(model, folder)
    return time.perf_counter() - start, exporting.check(model, folder)


def count_nodes(graph: Any) -> int:
    return sum(1 + sum(count_nodes(each.g) for each in node.attribute if each.HasField("g")) for node in graph.node)


def prefill(session: exporting.Session) -> Work:
    ids = np.ones((1, PREFILL), np.int64)
    return lambda: session.step(ids, ids, session.empty_cache(1))


def decoding(session: exporting.Session) -> Work:
    ones = np.ones((1, PROMPT + NEW_TOKENS), np.int64)
    _, start = session.step(ones[:, :PROMPT], ones[:, :PROMPT], session.empty_cache(1))

    def decode() -> None:
        cache = start
        for length in range(PROMPT + 1, PROMPT + NEW_TOKENS + 1):
            _, cache = session.step(ones[:, :1], ones[:, :length], cache)

    return decode


def single(measure: str, unit: str, values: dict[str, float]) -> list[Figure]:
    return [Figure(measure, name, value, unit, *[value / values["plain"]] * 3) for name, value in values.items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in ("plain", "mHC")}
        # A fresh process for each, so that neither finds the exporter's caches warm.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            exports = dict(zip(folders, pool.map(timed_export, folders.values()), strict=True))
        graphs = {name: onnx.load(path / exporting.GRAPH, load_external_data=False) for name, path in folders.items()}
        figures = single("export", "s", {name: seconds for name, (seconds, _) in exports.items()})
        figures += single("error of a log-probability", "", {name: error for name, (_, error) in exports.items()})
        figures += single("graph", "nodes", {name: count_nodes(each.graph) for name, each in graphs.items()})
        sessions = {name: exporting.Session(path, THREADS) for name, path in folders.items()}
        for measure, prepare in (("prefill", prefill), (f"decoding {NEW_TOKENS} tokens", decoding)):
            figures += race(measure, {name: prepare(s) for name, s in sessions.items()}, ROUNDS, torch.device("cpu"))
    pandas.DataFrame(figures).to_csv(sys.argv[1], index=False, float_format="%.4g")
