import json
import math
import os
import signal
import subprocess
import sys
import time

import pandas
import pytest

from hf_mhc.app.comparison import results
from hf_mhc.app.comparison.plan import key_of, load_plan
from hf_mhc.cli import main
from tests.support import processes

DATA = processes.ROOT / "recipes/data"


@pytest.fixture
def recipe(plain_folder, tmp_path):
    def write(compare=None, **sections):
        training = {"output_dir": str(tmp_path / "out"), "max_steps": 6, "per_device_train_batch_size": 2}
        values = {
            "model": {"name_or_path": str(plain_folder), "use_mhc": True},
            "data": {"train": str(DATA / "harbour-log-train.txt"), "max_length": 32},
            "tune": "lora",
            "training": training | {"learning_rate": 1e-2, "use_cpu": True, "logging_steps": 3},
            "compare": compare,
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(values | sections))
        return tmp_path / "recipe.yaml"

    return write


def test_a_killed_comparison_resumes_and_pairs_its_runs(recipe, tmp_path, capsys):
    # With its connections held still, the mHC model can differ from the plain one only by its batches or LoRA's start.
    still = {"connection_lr": {"phi": 0, "bias": 0, "alpha": 0}, "diagnostics": True}
    methods = {"plain": {"model.mhc.enabled": False}, "$\\still$": still}
    path = recipe({"methods": methods, "seeds": [3, 4], "second_text": {"source": str(DATA / "harbour-log-test.txt")}})
    out, command = tmp_path / "out", [sys.executable, "-m", "hf_mhc", "compare", path]

    def finished():
        return {file: file.stat().st_mtime_ns for file in out.glob("finished-runs/*.json")}

    with subprocess.Popen(command, env=processes.environment(), start_new_session=True) as first:
        while not finished():
            assert first.poll() is None
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    early = finished()
    assert main(["compare", str(path), "--json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert len(early) < len(finished()) == 4 and early.items() <= finished().items()

    runs = pandas.read_csv(out / "runs.csv")
    assert (runs.eval_loss < runs.eval_loss_before).all() and (runs.second_loss != runs.second_loss_before).all()
    losses = runs.pivot(index="seed", columns="method", values="eval_loss")
    assert losses["$\\still$"].tolist() == pytest.approx(losses.plain.tolist(), abs=1e-4)
    assert abs(losses.plain[3] - losses.plain[4]) > 1e-3
    assert [row["eval_loss"] for row in table] == pytest.approx([losses[name].mean() for name in methods])
    assert table[0]["trained_parameters"] < table[1]["trained_parameters"] and 100 < table[0]["peak_mib"] < 100_000
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in ("plot.png", "curves.png"))
    assert len(list(out.glob("finished-runs/untrained/*.json"))) == 1
    curves = pandas.read_csv(out / "curves.csv").set_index(["method", "seed", "step"]).sort_index()
    assert curves.loss["$\\still$"].tolist() == pytest.approx(curves.loss["plain"].tolist(), abs=1e-3)
    assert curves.gain["$\\still$"].tolist() == pytest.approx([1] * 4, abs=1e-4) and curves.gain["plain"].isna().all()

    whole = finished()
    assert main(["compare", str(path), "compare.baseline=$\\still$", "compare.seeds=[4]"]) == 0
    assert finished() == whole
    assert pandas.read_csv(out / "table.csv").verdict.tolist() == ["no difference shown", "baseline"]


def test_a_name_stays_text_in_a_spreadsheet(recipe, cli, tmp_path, monkeypatch):
    figures = {
        "eval_loss": 1.0,
        "seconds": 1,
        "peak_mib": 1,
        "trained_parameters": 1,
        "curve": [{"step": 1, "loss": 1}],
    }
    monkeypatch.setattr("hf_mhc.app.comparison.trials._once", lambda *_: figures)
    cli("compare", recipe({"methods": dict.fromkeys(["a-b", "=1+1", "@x", " -2"]), "seeds": [0]}))
    for name in ("table", "runs", "curves"):
        assert pandas.read_csv(tmp_path / f"out/{name}.csv").method.tolist() == ["a-b", "'=1+1", "'@x", "' -2"]


def test_verdicts_follow_the_paired_interval():
    losses = {
        "base": [1.0, 2.0, 3.0],
        "better": [0.9, 1.89, 2.91],
        "worse": [1.1, 2.11, 3.09],
        "unsure": [0.9, 1.99, 2.8],
        "broken": [0.1, None, 0.1],
    }
    costs = {"seconds": 1, "peak_mib": 1, "trained_parameters": 1}
    runs = [{"method": m, "seed": s, "eval_loss": x, **costs} for m, row in losses.items() for s, x in enumerate(row)]
    table = results.summarise(pandas.DataFrame(runs), "base").set_index("method")
    assert table.verdict.tolist() == ["baseline", "lower loss", "higher loss", "no difference shown", "diverged"]
    expected = (-0.339435344218797, 0.13276867755213023)  # From SciPy's ttest_rel.
    assert (table.eval_low.unsure, table.eval_high.unsure) == pytest.approx(expected)
    assert math.isnan(table.eval_difference.broken)


def test_connections_alone_are_compared_with_lora_at_its_own_rate(recipe):
    baseline, mhc = (trial.recipe for trial in load_plan(recipe(tune="connections")).trials[:2])
    assert (baseline.tune, baseline.model.mhc_enabled, baseline.training["learning_rate"]) == ("lora", False, 3e-3)
    assert (mhc.tune, mhc.model.mhc_enabled, mhc.training["learning_rate"]) == ("connections", True, 1e-2)


def test_a_run_is_known_by_its_settings_and_its_datas_contents(recipe, tmp_path):
    def keys(name, text, *overrides):
        (tmp_path / name).write_text(text)
        return {key_of(t.settings) for t in load_plan(recipe(), [f"data.train={tmp_path / name}", *overrides]).trials}

    first = keys("a.txt", "one\ntwo")
    assert len(first) == 6 and keys("b.txt", "one\ntwo", "training.output_dir=elsewhere") == first
    assert not first & (keys("a.txt", "one\nthree") | keys("a.txt", "one\ntwo", "lora.r=1"))


def test_models_from_scratch_have_a_start_for_each_seed(recipe, plain_folder):
    model = {"config": {"model_type": "llama"}, "tokenizer": str(plain_folder), "use_mhc": True}
    starts = {(t.seed, key_of(t.start_settings)) for t in load_plan(recipe(model=model, tune="full")).trials}
    assert len(starts) == len({key for _, key in starts}) == 3


def test_train_does_not_ignore_a_comparison(recipe, capsys):
    assert main(["train", str(recipe({"seeds": [1]}))]) == 1
    assert "Run hf-mhc compare" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        ({"seed": [1]}, "seeds"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"baseline": "LoRA"}, "Choose from plain, mHC"),
        ({"methods": {"a": None}}, "two methods or more"),
        ({"methods": {"a": None, "b": {"lora": {"rank": 1}}}}, "method 'b'.*rank"),
        ({"methods": {"a": None, "b": {"data.pack": True}}}, "changes data"),
        ({"methods": {"a": None, "b": {"training": {"max_steps": 9}}}}, "changes training.max_steps"),
        ({"methods": {"a": None, "b": {"training.seed": 9}}}, "compare.seeds"),
    ],
)
def test_mistakes_are_named_before_any_run(recipe, compare, message):
    with pytest.raises(ValueError, match=message):
        load_plan(recipe(compare))


def test_a_folder_with_a_model_is_left_alone(recipe, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_text("weights")
    assert main(["compare", str(recipe())]) == 1
    assert "other than a comparison" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def test_only_methods_that_start_exactly_share_their_loss_before_training():
    history = "model.mhc.connection: history"
    others = f"exact: {{{history}}}, soft: {{{history}, model.mhc.manifold: softmax}}"
    methods = f"{{plain: {{model.mhc.enabled: false}}, {others}}}"
    overrides = [f"compare.methods={methods}", "compare.seeds=[0]", "model.mhc.expansion_rate=null"]
    plain, exact, soft = load_plan(processes.ROOT / "recipes/smollm2-135m/full.yaml", overrides).trials
    assert plain.start_settings == exact.start_settings != soft.start_settings
