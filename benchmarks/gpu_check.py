"""Test the Triton kernels on a GPU and measure them, offline and with random weights, within nine minutes.

Each step has a process of its own, because a process cannot recover from a fault on a GPU. Each has a deadline, and
any time that it leaves goes to the next. Rows are written as they end, a failure gets a row that says why, and each
step has a log.

The comparisons with other implementations take a second run, with `--only compiled liger peers`.
"""

import argparse
import contextlib
import csv
import dataclasses
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

HERE = Path(__file__).parent
# These are the steps in order, with the seconds that each may take. `benchmarks.gpu_steps` has a function for each.
STEPS = {
    "check": 70,
    "kernels": 50,
    "train": 45,
    "autocast": 45,
    "small": 25,
    "checkpointed": 30,
    "decode": 25,
    "graphed": 60,
    "fuse": 45,
    "tests": 140,
    "compiled": 300,
    "liger": 100,
    "peers": 130,
}
OWN_STEPS = [step for step in STEPS if step not in ("compiled", "liger", "peers")]
COLUMNS = (
    "device",
    "step",
    "measure",
    "contender",
    "backend",
    "value",
    "unit",
    "ratio",
    "ratio_low",
    "ratio_high",
    "error",
)


@dataclasses.dataclass
class Table:
    """The CSV file, to which one step's process after another adds rows."""

    path: Path

    def start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(",".join(COLUMNS) + "\n")

    def add(self, **row: object) -> None:
        with self.path.open("a", newline="") as file:
            csv.DictWriter(file, COLUMNS).writerow(row)

    def rows(self, step: str) -> list[dict[str, str]]:
        with self.path.open(newline="") as file:
            return [row for row in csv.DictReader(file) if row["step"] == step]

    def log(self, step: str) -> Path:
        return self.path.with_suffix(f".{step}.log")


def run_steps(commands: Mapping[str, Sequence[str]], seconds: Mapping[str, float], table: Table) -> bool:
    """Run each step's command until its deadline, and return whether all succeeded."""
    deadline = time.monotonic()
    has_succeeded = True
    for step, command in commands.items():
        deadline += seconds[step]
        if error := _run(command, deadline - time.monotonic(), table.log(step)):
            table.add(step=step, error=f"{error}; see {table.log(step).name}")
            has_succeeded = False
        print(step)
        for row in table.rows(step):
            print(" ", *filter(None, (row[name] for name in COLUMNS[2:])), sep="  ", flush=True)
    return has_succeeded


def _run(command: Sequence[str], seconds: float, log: Path) -> str | None:
    """Run a command with its output in `log`, and return why it failed, or None."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        # The step gets a process group of its own, so that its workers and compilers can be ended with it.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, process_group=0
        )
    try:
        return f"ended with status {status}" if (status := process.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        return f"stopped at its deadline, after {seconds:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def parser() -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=__doc__)
    add = found.add_argument
    add("out", type=Path, help="a CSV file; the logs go beside it")
    add("--only", nargs="+", choices=STEPS, default=OWN_STEPS)
    add("--minutes", type=float, default=sum(map(STEPS.get, OWN_STEPS)) / 60, help="for all the steps that run")
    add("--device", default="cuda")
    add("--model", type=Path, default=HERE / "llama-1b.json", help="a config, for the whole model")
    add("--wide-model", type=Path, default=HERE / "llama-7b.json", help="a config, for one layer and for decoding")
    add("--native-model", type=Path, default=HERE / "deepseek-v4.json", help="a config, for fuse")
    add("--tokens", type=int, default=2048, help="in each of four rows")
    add("--rounds", type=int, default=9)
    add("--tests", type=Path, default=HERE.parent / "tests/gpu")
    add("--peers", nargs="+", metavar="NAME", help="default: all")
    return found


def main(argv: Sequence[str]) -> int:
    args = parser().parse_args(argv)
    table = Table(args.out)
    steps = [step for step in STEPS if step in args.only]
    # The device is tried first, so that a run without a GPU does not overwrite the figures of an earlier run.
    probe = [sys.executable, "-c", "import sys, torch; torch.empty(1, device=sys.argv[1])", args.device]
    began = time.monotonic()
    if subprocess.run(probe, stderr=subprocess.DEVNULL).returncode:
        sys.exit(f"PyTorch cannot use the device {args.device!r}. To rehearse without a GPU, pass --device cpu.")
    table.start()
    scale = (60 * args.minutes - (time.monotonic() - began)) / sum(STEPS[step] for step in steps)
    commands = {step: [sys.executable, "-m", "benchmarks.gpu_steps", step, *argv] for step in steps}
    return 0 if run_steps(commands, {step: scale * STEPS[step] for step in steps}, table) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
