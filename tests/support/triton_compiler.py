"""Compile the Triton kernels for a GPU that is not there, with the arguments and options of real launches."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import hf_mhc.kernels.triton
from hf_mhc.kernels import dispatch
from hf_mhc.kernels.triton import launcher

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 90, 100)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


class Built(NamedTuple):
    kernel: str
    settings: dict
    registers: int
    spilled: int
    shared: int


@contextlib.contextmanager
def instead_of_launching(act, is_nvidia=True):
    with (
        mock.patch.object(launcher, "launch", act),
        mock.patch.object(launcher, "is_nvidia", lambda: is_nvidia),
        mock.patch.object(dispatch, "_triton_objection", lambda *_: None),
        mock.patch.object(hf_mhc.kernels.triton, "DEVICES", ("cpu",)),
    ):
        yield


def with_last_choices():
    """Untuned, only the first would run."""

    def launch_last(kernel, grid, streams, choices, *arguments, launch=launcher.launch, **constants):
        launch(kernel, grid, streams, choices[-1:], *arguments, **constants)

    return mock.patch.object(launcher, "launch", launch_last)


@contextlib.contextmanager
def compiling(name, every_choice=False):
    """Yields the list of what has been built."""
    target, found = TARGETS[name], []
    compiler = make_backend(target)

    def build(kernel, grid, streams, choices, *arguments, **constants):
        for settings in choices if every_choice else choices[:1]:
            given, arguments = constants | settings, launcher.bound(arguments)
            bound = create_function_from_signature(kernel.signature, kernel.params, compiler)(*arguments, **given)
            options, *source = kernel._pack_args(compiler, given, *bound)
            built = triton.compile(ASTSource(kernel, *source), target, vars(options))
            found.append(Built(kernel.__name__, settings, *_usage(built), built.metadata.shared))

    with instead_of_launching(build, target.backend == "cuda"):
        yield found


def _usage(built):
    if "cubin" not in built.asm:
        return [int(re.search(rf"\.vgpr_{name}:\s+(\d+)", built.asm["amdgcn"])[1]) for name in ("count", "spill_count")]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", report).groups())
    return registers, stack + local
