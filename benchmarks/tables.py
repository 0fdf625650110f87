"""The CSV files of the CPU benchmarks: their rows, and the command line that all of them share."""

import argparse
import csv
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from hf_mhc.app.bench import Figure


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    """Return a parser for the file to write and the number of rounds."""
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("out", type=Path, help="the CSV file to write")
    found.add_argument("--rounds", type=_rounds, default=rounds, help=f"timed rounds; default: {rounds}")
    return found


def _rounds(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("Quartiles need 2 rounds or more.")
    return int(text)


def rows(figures: Iterable[Figure], **labels: object) -> list[dict[str, Any]]:
    """Return a row for each figure, with `labels` before it, and the threads and the CPU after it."""
    machine = {"threads": torch.get_num_threads(), "cpu": _cpu_name()}
    return [labels | figure._asdict() | machine for figure in figures]


def write_rows(table: Iterable[dict[str, Any]], path: Path) -> None:
    """Write and print each row as soon as it comes, so that an interruption loses none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, row in enumerate(table):
            if index == 0:
                writer.writerow(row.keys())
            cells = [f"{value:.3f}" if isinstance(value, float) else value for value in row.values()]
            writer.writerow(cells)
            print(*cells, sep="  ", flush=True)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{match[1] if match else platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
