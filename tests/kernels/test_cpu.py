import ctypes
import json
import os
import platform
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import kernels, processes
from tests.support.kernel_checks import KernelChecks
from tests.support.models import assert_near, assert_same

WRITE = """
    import torch
    from hf_mhc.kernels import ops
    from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites
    source = StreamsAndWrites(torch.ones(1, 2, 3), torch.ones(1, 4), torch.ones(1, 3))
    assert ops.write("cpu", source, Formula(0.0, 0, True)).unique().tolist() == [2]
"""


class TestKernels(KernelChecks):
    backend = "cpu"


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 150))
@example(40, 1, 40)  # A bias whose gradient nearly cancels. In fp32, the reference itself is off by 4e-5 there.
def test_random_shapes(tokens, n, width):
    torch.manual_seed(0)
    kernels.assert_matches_reference("cpu", kernels.inputs((1, tokens), n, width), in_fp64=True)


def test_threaded_runs_are_bit_identical_and_match_one_thread(threads):
    leaves = kernels.inputs(tokens=(1, 301), width=400)
    threads(1)
    alone = kernels.results("cpu", leaves)
    threads(3)
    shared = kernels.results("cpu", leaves)
    assert_same(kernels.results("cpu", leaves), shared)
    assert_near(shared, alone)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
@pytest.mark.parametrize(("tokens", "n"), [(1, 4), (5, 3), (19, 4), (37, 2)])
def test_what_fresh_memory_holds_changes_nothing(tokens, n):
    leaves, mallopt, perturb = kernels.inputs((1, tokens), n, width=333), ctypes.CDLL(None).mallopt, -6
    expected = kernels.results("cpu", leaves)
    mallopt(perturb, 0x100)  # Each allocation is filled with the complement of the low byte, which reads as NaN.
    try:
        assert torch.empty(4096).isnan().all()
        assert_same(kernels.results("cpu", leaves), expected)
    finally:
        mallopt(perturb, 0)


def test_the_thread_count_is_pytorchs():
    code = """
        import os, torch
        from tests.support import kernels
        torch.set_num_threads(1)
        leaves = kernels.inputs(tokens=(1, 500), width=400)
        counts = []
        for threads in (1, 1, 3):
            torch.set_num_threads(threads)
            with torch.no_grad():
                kernels.read(leaves["streams"], kernels.weights(leaves, 0), kernels.formula(), kernels.SINKHORN)
            counts.append(len(os.listdir("/proc/self/task")))
        print([count - counts[0] for count in counts])
    """
    _, with_one, with_three = json.loads(processes.python(code).stdout)
    assert with_one == 0
    assert with_three >= 2


def test_forked_workers_run_the_kernels(threads):
    threads(2)
    leaves = kernels.inputs(tokens=(1, 301), width=400)
    expected = kernels.results("cpu", leaves)["output"]
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
        collate_fn=lambda _: kernels.layer(leaves).detach(),
    )
    assert_near(dict(enumerate(loader)), {0: expected, 1: expected})


def test_compiled_code_is_cached_on_disk_and_needs_no_compiler(tmp_path):
    settings = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_DEBUG_CACHE": 1, "PATH": ""}
    assert "data saved" in processes.python(WRITE, **settings).stdout
    second = processes.python(WRITE, **settings).stdout
    assert "data loaded" in second
    assert "data saved" not in second


def test_runs_where_no_cache_can_be_written(tmp_path):
    package = shutil.copytree(
        processes.ROOT / "hf_mhc", tmp_path / "hf_mhc", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in place of each folder stops even root.
    (package / "kernels/cpu/__pycache__").touch()
    done = processes.python(WRITE, cwd=tmp_path, HOME=os.devnull, XDG_CACHE_HOME=os.devnull, NUMBA_DEBUG_CACHE=1)
    assert "data" not in done.stdout


def test_a_changed_helper_and_a_damaged_cache_are_compiled_again(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(processes.ROOT / "hf_mhc", tmp_path / "hf_mhc", ignore=ignored)
    settings = {"cwd": tmp_path, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    processes.python(WRITE, **settings)
    [index] = (tmp_path / "cache").rglob("*.nbi")
    os.truncate(index, index.stat().st_size // 2)
    processes.python(WRITE, **settings)
    helper = package / "kernels/cpu/tiles.py"
    helper.write_text(helper.read_text().replace("1, i), update, load", "1, i), update + update, load"))
    processes.python(WRITE.replace("== [2]", "== [3]"), **settings)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_new_streams_and_their_gradient_ask_for_huge_pages():
    # A tensor this large usually gets a mapping of its own.
    leaves = kernels.inputs(tokens=(1, 1100), width=2048)
    found = kernels.results("cpu", leaves)

    def has_asked(tensor):
        middle = tensor.data_ptr() + tensor.nbytes // 2
        mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
        return next("hg" in flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))

    assert has_asked(found["output"]) and has_asked(found["streams"])
