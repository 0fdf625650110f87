"""`benchmarks.gpu_check`, rehearsed on a CPU."""

import pandas
import psutil
import pytest

from benchmarks import gpu_check
from tests.support import models, native, processes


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
    assert not gpu_check.run_in_turn(commands, {"hangs": 1, "crashes": 60, "works": 60}, table)
    rows = pandas.read_csv(table.path, keep_default_na=False)
    assert rows.step.tolist() == ["hangs", "hangs", "crashes", "works"]
    assert rows.measure.tolist() == ["first", "", "", "last"]
    assert (
        "deadline" in rows.error[1] and "status 3" in rows.error[2] and "the cause" in table.log("crashes").read_text()
    )
    worker = int(pid.read_text())
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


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
    given += ["--native-model", tmp_path / "native.json", "--peers", "hyper-connections", "DeepSeek-V4"]
    assert gpu_check.main(list(map(str, [tmp_path / "out.csv", *given]))) == 1
    rows = pandas.read_csv(tmp_path / "out.csv")
    assert rows.step.unique().tolist() == list(gpu_check.STEPS)
    # Liger-Kernel needs a GPU.
    failed = rows[rows.error.notna()].dropna(subset="measure").measure.str.rpartition(":")[2]
    assert failed.tolist() == ["test_bad", "against Liger-Kernel", "against hyper-connections"]
    assert set(rows[rows.error.notna()].step) == {"tests", "liger", "peers"}
    timed = rows[rows.unit == "ms"]
    assert set(timed.step) == {"kernels", "train", "autocast", "graphed", "fuse", "peers"} and (timed.value > 0).all()
    assert "agree with the reference" in (tmp_path / "out.check.log").read_text()
