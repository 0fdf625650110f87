"""Run code as a user would, in a process of its own."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**variables):
    quiet = {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return os.environ | quiet | {name: str(value) for name, value in variables.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run(*command, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)),
        env=environment(**variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(count, *script, **variables):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count, *address]
    return run(*launch, *script, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, **variables)


def python(code, *arguments, **settings):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
