"""`benchmarks.gpu_check`, rehearsed on a CPU."""

from unittest import mock

import pandas
import psutil
import pytest

from benchmarks import gpu_check, gpu_steps, peers
from tests.support import kernels, models, native, processes


def test_the_whole_fits_into_nine_minutes_and_begins_with_the_check():
    args = gpu_check.parser().parse_args(["out.csv"])
    assert args.minutes < 9 and next(iter(args.only)) == "check"


def test_a_step_that_hangs_or_crashes_loses_no_row(tmp_path):
    table, pid = gpu_check.Table(tmp_path / "out.csv"), tmp_path / "pid"
    table.start()
    scripts = {
        "hangs": f"echo ,hangs,first >> {table.path}; sleep 600 & echo $! > {pid}; wait",
        "crashes": "echo the cause; exit 3",
        "works": f"echo ,works,last >> {table.path}",
    }
    commands = {step: ["sh", "-c", script] for step, script in scripts.items()}
    assert not gpu_check.run_steps(commands, {"hangs": 1, "crashes": 60, "works": 60}, table)
    rows = pandas.read_csv(table.path, keep_default_na=False)
    assert rows.step.tolist() == ["hangs", "hangs", "crashes", "works"]
    assert rows.measure.tolist() == ["first", "", "", "last"]
    assert (
        "deadline" in rows.error[1] and "status 3" in rows.error[2] and "the cause" in table.log("crashes").read_text()
    )
    worker = int(pid.read_text())
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def rehearse(tmp_path):
    """Return a function that runs a step in this process, and returns whether it failed and its rows."""

    def run(step):
        models.config().to_json_file(tiny := tmp_path / "tiny.json")
        given = [tmp_path / "out.csv", "--device", "cpu", "--tokens", 4, "--rounds", 2]
        args = gpu_check.parser().parse_args(list(map(str, [*given, "--model", tiny, "--wide-model", tiny])))
        table, steps = gpu_check.Table(args.out), gpu_steps.Steps(step, args)
        table.start()
        getattr(steps, step)()
        return steps.has_failed, table.rows(step)

    return run


@pytest.mark.parametrize("step", ["small", "checkpointed", "decode"])
@pytest.mark.parametrize(("wanted", "backend"), [("auto", "cpu"), ("reference", "reference")])
def test_each_row_says_which_backend_ran(step, wanted, backend, rehearse):
    with kernels.backend(wanted):
        has_failed, rows = rehearse(step)
    assert not has_failed
    assert {row["contender"]: row["backend"] for row in rows} == {"plain": "", "mHC": backend, "grouped": backend}


@pytest.mark.parametrize(("error", "fails"), [(ModuleNotFoundError("no liger"), False), (RuntimeError("broken"), True)])
def test_a_missing_peer_is_no_failure_and_a_broken_one_is(error, fails, rehearse, monkeypatch):
    monkeypatch.setattr(peers, "liger", mock.Mock(side_effect=error))
    has_failed, [row] = rehearse("liger")
    assert has_failed == fails and str(error) in row["error"] and row["error"].startswith("skipped") != fails


@pytest.mark.slow
def test_every_step_runs_on_a_cpu(tmp_path, monkeypatch):
    models.config().to_json_file(tmp_path / "tiny.json")
    native.config("deepseek_v4").to_json_file(tmp_path / "native.json")
    (tmp_path / "test_two.py").write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2\n")
    (tmp_path / "hyper_connections.py").write_text("raise ModuleNotFoundError('No module named hyper_connections')")
    monkeypatch.chdir(processes.ROOT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    given = ["--device", "cpu", "--tokens", 4, "--rounds", 2, "--minutes", 30, "--tests", tmp_path / "test_two.py"]
    given += ["--model", tmp_path / "tiny.json", "--wide-model", tmp_path / "tiny.json"]
    given += ["--only", *gpu_check.STEPS]
    given += ["--native-model", tmp_path / "native.json", "--peers", "hyper-connections", "DeepSeek-V4"]
    assert gpu_check.main(list(map(str, [tmp_path / "out.csv", *given]))) == 1
    rows = pandas.read_csv(tmp_path / "out.csv")
    assert rows.step.unique().tolist() == list(gpu_check.STEPS)
    # Liger-Kernel needs a GPU.
    failed = rows[rows.error.notna()].dropna(subset="measure").measure.str.rpartition(":")[2]
    assert failed.tolist() == ["test_bad", "against Liger-Kernel", "against hyper-connections"]
    assert set(rows[rows.error.notna()].step) == {"tests", "liger", "peers"}
    timed = rows[rows.unit == "ms"]
    assert set(timed.step) == set(gpu_check.STEPS) - {"check", "tests", "liger"} and (timed.value > 0).all()
    assert set(timed[timed.contender.isin(["mHC", "grouped", "fused"])].backend) == {"cpu"}
    assert timed[timed.contender == "reference, compiled"].backend.tolist() == ["reference"]
    assert "agree with the reference" in (tmp_path / "out.check.log").read_text()
