"""Compile the Triton kernels for a GPU that is not there, with the arguments and options of real launches."""

import contextlib
import functools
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
from hf_mhc.kernels import dispatch, ops
from hf_mhc.kernels.triton import launcher, tiles

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 89, 90, 100)}
TARGETS |= {"gfx942": GPUTarget("hip", "gfx942", 64), "gfx1100": GPUTarget("hip", "gfx1100", 32)}


class MachineCode(NamedTuple):
    registers: int
    spilled: int  # bytes a thread
    stream_bits: set  # the widths of the loads and stores of streams
    barriers_in_loops: int  # that load or store streams, whether they go along tokens or along columns


@contextlib.contextmanager
def instead_of_launching(act):
    with (
        mock.patch.object(launcher, "launch", act),
        # A kernel that has run on a GPU would not come here again.
        mock.patch.object(ops, "_plan_once", functools.cache(ops._plan)),
        mock.patch.object(dispatch, "_chosen", {}),
        mock.patch.object(dispatch, "_triton_objection", lambda *_: None),
        mock.patch.object(hf_mhc.kernels.triton, "DEVICES", ("cpu",)),
    ):
        yield


def build(target, kernel, threads, *arguments, registers=None):
    registers = registers if TARGETS[target].backend == "cuda" else None
    compiler, given = make_backend(TARGETS[target]), launcher.options(threads, TARGETS[target].warp_size, registers)
    bound = create_function_from_signature(kernel.signature, kernel.params, compiler)(
        *launcher.bound(arguments), **given
    )
    options, *source = kernel._pack_args(compiler, given, *bound)
    return triton.compile(ASTSource(kernel, *source), TARGETS[target], vars(options))


@contextlib.contextmanager
def compiling(target):
    """Yields the compiled kernels, by their hash."""
    found = {}

    def note(kernel, grid, threads, registers, *arguments):
        built = build(target, kernel, threads, *arguments, registers=registers)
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
            [tools.nvdisasm.path, "--print-code", "--print-line-info", file.name], text=True, stderr=subprocess.DEVNULL
        )
    registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", usage).groups())
    code = _instructions(listing)
    widths = {int(re.search(r"\.[US]?(\d+)\b|$", each.access)[1] or 32) for each in code if each.access}
    loops = [[code[number] for number in loop] for loop in _loops(code)]
    barriers = sum("BAR." in each.text for loop in loops if any(each.access for each in loop) for each in loop)
    return MachineCode(registers, stack + local, widths, barriers)


class _Instruction(NamedTuple):
    text: str  # or a label
    access: str | None = None  # such as LDG.E.128, if it loads or stores streams


def _instructions(listing):
    """Every load and store of streams comes from one of two functions, and the listing names each one's line."""
    places, code, is_of_streams = set(), [], False
    for function in (tiles.load_hidden, tiles.store_hidden):
        lines, first = inspect.getsourcelines(function.fn)
        places |= {("tiles.py", str(number)) for number in range(first, first + len(lines))}
    for line in listing.splitlines():
        if place := re.search(r'//## File ".*?(\w+\.py)", line (\d+)', line):
            is_of_streams = place.groups() in places
        elif text := re.match(r"(\.L_\w+):|\s+/\*[0-9a-f]+\*/\s+(.*);", line):
            access = re.search(r"\b(?:LDG|STG)\S*", line) if is_of_streams else None
            code.append(_Instruction(text[1] or text[2], access and access[0]))
    return code


def _loops(code):
    """Each is the numbers of instructions that lead to one another."""
    numbers, paths = {each.text: number for number, each in enumerate(code)}, networkx.DiGraph()
    for number, (text, _) in enumerate(code):
        if branch := re.search(r"\bBRA\b.*\((\.L_\w+)\)", text):
            paths.add_edge(number, numbers[branch[1]])
        if not re.match(r"BRA `|EXIT|RET", text):
            paths.add_edge(number, number + 1)
    return [part for part in networkx.strongly_connected_components(paths) if len(part) > 1]
