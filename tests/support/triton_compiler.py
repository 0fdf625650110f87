"""Compile the Triton kernels for a GPU that is not there, with the arguments and options of real launches."""

import contextlib
import inspect
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import networkx
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import hf_mhc.kernels.triton
from hf_mhc.kernels import dispatch
from hf_mhc.kernels.triton import launcher, tiles

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 89, 90, 100)}
TARGETS |= {"gfx942": GPUTarget("hip", "gfx942", 64), "gfx1100": GPUTarget("hip", "gfx1100", 32)}


class MachineCode(NamedTuple):
    registers: int
    spilled: int  # bytes a thread
    stream_bits: set  # the widths of the loads and stores of streams
    barriers_in_loops: int


@contextlib.contextmanager
def instead_of_launching(act):
    with (
        mock.patch.object(launcher, "launch", act),
        mock.patch.object(dispatch, "_triton_objection", lambda *_: None),
        mock.patch.object(hf_mhc.kernels.triton, "DEVICES", ("cpu",)),
    ):
        yield


def build(target, kernel, threads, *arguments):
    compiler, given = make_backend(TARGETS[target]), launcher.options(threads, TARGETS[target].warp_size)
    bound = create_function_from_signature(kernel.signature, kernel.params, compiler)(
        *launcher.bound(arguments), **given
    )
    options, *source = kernel._pack_args(compiler, given, *bound)
    return triton.compile(ASTSource(kernel, *source), TARGETS[target], vars(options))


@contextlib.contextmanager
def compiling(target):
    """Yields the compiled kernels, by their hash."""
    found = {}

    def note(kernel, grid, threads, on, *arguments):
        built = build(target, kernel, threads, *arguments)
        found[built.hash] = built

    with instead_of_launching(note):
        yield found


def machine_code(built):
    """Read from the cubin of an NVIDIA target."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
        listing = subprocess.check_output(
            [tools.nvdisasm.path, "--print-code", "--print-line-info", file.name], text=True
        )
    registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", usage).groups())
    return MachineCode(registers, stack + local, _stream_bits(listing), _barriers_in_loops(listing))


def _stream_bits(listing):
    """Every load and store of streams comes from one of two functions, and the listing names each one's line."""
    places, widths, is_of_streams = set(), set(), False
    for function in (tiles.load_hidden, tiles.store_hidden):
        lines, first = inspect.getsourcelines(function.fn)
        places |= {("tiles.py", str(number)) for number in range(first, first + len(lines))}
    for line in listing.splitlines():
        if place := re.search(r'//## File ".*?(\w+\.py)", line (\d+)', line):
            is_of_streams = place.groups() in places
        elif is_of_streams and (access := re.search(r"\b(?:LDG|STG)\S*", line)):
            widths.add(int(bits[1]) if (bits := re.search(r"\.[US]?(8|16|64|128|256)\b", access[0])) else 32)
    return widths


def _barriers_in_loops(listing):
    """Those from which some path leads back to themselves."""
    code = re.findall(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]+\*/\s+(.*);)", listing, re.MULTILINE)
    labels, paths = {label: number for number, (label, _) in enumerate(code)}, networkx.DiGraph()
    for number, (_, text) in enumerate(code):
        if branch := re.search(r"\bBRA\b.*\((\.L_\w+)\)", text):
            paths.add_edge(number, labels[branch[1]])
        if not re.match(r"BRA `|EXIT|RET", text):
            paths.add_edge(number, number + 1)
    in_loops = {each for part in networkx.strongly_connected_components(paths) if len(part) > 1 for each in part}
    return sum("BAR." in code[number][1] for number in in_loops)
