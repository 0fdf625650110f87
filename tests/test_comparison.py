import functools
import gc
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pandas
import pytest

from hf_mhc import MHCForCausalLM, get_peft_model
from hf_mhc.app import plugins
from hf_mhc.app.comparison import inputs, lengths, measure, plots, progress, results, store, tuning, worker
from hf_mhc.app.comparison.interleaving import Turn
from hf_mhc.app.comparison.plan import load_plan
from hf_mhc.app.comparison.trial import key_of
from hf_mhc.app.training.trainer import RecipeTrainer
from hf_mhc.cli import main
from tests.support import hub, models, processes

DATA = processes.ROOT / "recipes/data"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The reference needs no compiling. Trainer collects garbage in each run, which would walk every library."""
    monkeypatch.setenv("HF_MHC_BACKEND", "reference")
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def recipe(plain_folder, tmp_path):
    """Each of its 48 rows has 32 tokens."""
    rows = (DATA / "harbour-log-train.txt").read_text().splitlines()
    (tmp_path / "rows.txt").write_text("\n".join(f"{row[13:41]} {number:02}" for number, row in enumerate(rows)))

    def write(compare=None, **sections):
        training = {"output_dir": str(tmp_path / "out"), "max_steps": 6, "per_device_train_batch_size": 2}
        values = {
            "model": {"name_or_path": str(plain_folder), "use_mhc": True},
            "data": {"train": str(tmp_path / "rows.txt"), "max_length": 32, "max_eval_rows": 4},
            "tune": "lora",
            "training": training | {"learning_rate": 1e-2, "use_cpu": True, "logging_steps": 3},
            "compare": compare,
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(values | sections))
        return tmp_path / "recipe.yaml"

    return write


@pytest.fixture
def in_this_process(monkeypatch):
    """A new process would take longer to start than these runs take. The clock ticks once at each look."""
    monkeypatch.setattr(worker, "run", lambda task, trial: task())
    monkeypatch.setattr(progress, "perf_counter", itertools.count().__next__)


@pytest.fixture
def no_pictures(monkeypatch):
    """They take longer than these runs too."""
    for name in ("differences", "curves", "held_out"):
        monkeypatch.setattr(plots, name, lambda *_: None)


@pytest.fixture
def made(monkeypatch, no_pictures):
    """The trials that were trained, in this process."""
    found = []

    def run(task, trial):
        found.extend([trial] * (task.func is measure.training))
        return task()

    monkeypatch.setattr(worker, "run", run)
    return found


def from_scratch(tokenizer, **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return {"config": {"model_type": "llama"} | sizes | fields, "tokenizer": str(tokenizer)}


def stored(folder):
    return [json.loads(path.read_bytes()) for path in folder.glob("finished-runs/*.json")]


def test_rates_are_tuned_on_other_data_and_the_baseline_gets_equal_time(
    recipe, in_this_process, cli, plain_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("hf_mhc.app.comparison.tuning.MOST_RATES", 4)
    (tmp_path / "validation.txt").write_text("Wind from the north, and rain by noon.")
    deep = "=$\\deep$"
    methods = {"plain": None, deep: {"model.config.num_hidden_layers": 2, "training.warmup_steps": 2}}
    compare = {"methods": methods, "seeds": [1, 2], "validation": str(tmp_path / "validation.txt"), "equal_time": True}
    path, out = recipe(compare, model=from_scratch(plain_folder), tune="full"), tmp_path / "out"
    printed = cli("compare", path, f"data.eval={DATA / 'harbour-log-test.txt'}", "training.learning_rate=1e-3")

    tuned, table, points = (pandas.read_csv(out / f"{name}.csv") for name in ("tuning", "table", "held-out"))
    assert tuned.learning_rate.tolist() == [5e-4, 1e-3, 2e-3, 4e-3] * 2 and table.learning_rate.tolist() == [4e-3] * 2
    assert tuned.method.unique().tolist() == points.method.unique().tolist() == ["plain", f"'{deep}"]
    settings = pandas.json_normalize([run["settings"] for run in stored(out)])
    is_reported = settings["training.seed"].isin([1, 2])
    assert (~is_reported).sum() == 8 and set(settings["training.learning_rate"][is_reported]) == {4e-3}
    assert settings["data.eval"].astype(str).groupby(is_reported).unique().explode().nunique() == 2

    # The warm-up leaves the deeper model behind, where a shorter run of the plain one ends.
    ends = points.query("method == 'plain' and step == steps").groupby("steps").mean(numeric_only=True)
    assert ends.tokens.tolist() == [64 * steps for steps in ends.index] and ends.seconds.tolist() == list(ends.index)
    row = table.iloc[1]
    assert row.trained_parameters > table.trained_parameters[0] and row.time_difference == pytest.approx(
        row.eval_difference
    )
    above, below = ends[ends.eval_loss > row.eval_loss], ends[ends.eval_loss < row.eval_loss]
    assert above.tokens.max() < row.baseline_tokens < below.tokens.min()
    assert points.query("method == 'plain' and seed == 1 and steps == 6").step.tolist() == [2, 3, 4, 5, 6]
    assert (out / "held-out.png").read_bytes().startswith(b"\x89PNG")
    assert printed.endswith((out / "verdict.txt").read_text()) and "still at the edge" in printed
    assert printed.splitlines()[-1].startswith(f"Against plain, {deep} is not")


def test_runs_that_diverge_do_not_stop_a_comparison(
    recipe, in_this_process, no_pictures, cli, plain_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("hf_mhc.app.comparison.tuning.MOST_RATES", 3)
    methods = {"plain": None, "wild": {"training.learning_rate": 1e30}}
    compare = {"methods": methods, "seeds": [0], "tune_rates": True, "equal_time": True}
    printed = cli("compare", recipe(compare, model=from_scratch(plain_folder), tune="full"))
    assert "every rate down to 5e+29 diverged" in printed
    assert printed.endswith("Every method but the baseline, plain, diverged.\n")
    assert pandas.read_csv(tmp_path / "out/tuning.csv").validation_loss.isna().tolist() == [False] * 3 + [True] * 3


def test_without_other_data_the_held_out_rows_are_halved(recipe, in_this_process, tmp_path):
    [trial, *_] = load_plan(recipe({"tune_rates": True})).trials
    rows = {
        half: set(measure._prepare(replace(trial, half=half), tmp_path)[1]["eval_loss"].order)
        for half in ("reported", "validation", None)
    }
    assert (
        trial.half == "reported"
        and rows["reported"]
        and rows["reported"] == rows[None] - rows["validation"] != rows[None]
    )
    screening = tuning._tuning_trial(trial, 1.0, 9, None)
    assert screening.half == "validation" and key_of(replace(trial, half=None).settings) != key_of(trial.settings)


@pytest.mark.parametrize(("given", "expected"), [("pretraining", 0.075), ({"bias": 0.5}, 0.5)])
def test_the_rates_of_pretraining_follow_a_tuned_rate_and_given_ones_stay(given, expected, recipe):
    trial = load_plan(recipe(connection_lr=given)).trials[1]
    assert tuning._tuning_trial(trial, 2e-2, 9, None).recipe.connection_lr["bias"] == pytest.approx(expected)


@pytest.fixture
def part(recipe, tmp_path):
    """Writes some of the training rows into a file of their own."""

    def write(name, first, last):
        (tmp_path / name).write_text("\n".join((tmp_path / "rows.txt").read_text().splitlines()[first:last]))
        return tmp_path / name

    return write


def test_no_run_trains_on_validation_rows_or_reported_ones(recipe, part, made, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "search", lambda rates, loss: {name: {0.01: loss(name, 0.01)} for name in rates})
    keys = [f"data.eval={part('test.txt', 0, 5)}", f"compare.validation={part('tuning.txt', 5, 8)}"]
    printed = cli("compare", recipe({"seeds": [0]}), *keys, "training.max_steps=1")
    assert [(run["figures"]["dropped_rows"], run["figures"]["steps_a_pass"]) for run in stored(tmp_path / "out")] == [
        (8, 20)
    ] * 4
    assert "8 rows of data.train were dropped" in printed


def test_validation_rows_that_are_also_reported_are_refused(recipe, part, made, cli):
    keys = [f"data.eval={part('test.txt', 0, 5)}", f"compare.validation={part('tuning.txt', 4, 8)}"]
    assert "shares rows with data.eval (1 of them)" in cli("compare", recipe(), *keys, status=1) and not made


def test_a_verdict_on_the_training_file_says_so(recipe, made, cli, tmp_path):
    printed = cli("compare", recipe({"seeds": [0]}), f"data.eval={tmp_path / 'rows.txt'}", "training.max_steps=1")
    assert "on rows of data.train" in printed and "its loss on training data is" in printed


def test_a_longer_run_stretches_its_whole_schedule(recipe):
    keys = [
        "max_steps=null",
        "max_tokens=640",
        "warmup_steps=2",
        "lr_scheduler_kwargs={num_decay_steps: 4, min_lr_ratio: 0.1}",
    ]
    trial = load_plan(recipe(temperature_schedule={"steps": 6}), [f"training.{key}" for key in keys]).trials[1]
    longer = lengths.stretched(trial, 10, 15).recipe
    expected = {"max_steps": 15, "warmup_steps": 3, "lr_scheduler_kwargs": {"num_decay_steps": 6, "min_lr_ratio": 0.1}}
    assert expected.items() <= longer.training.items() and "max_tokens" not in longer.training
    assert longer.temperature_schedule.steps == 9 and trial.recipe.temperature_schedule.steps == 6


@pytest.mark.parametrize("streaming", [False, True])
def test_an_interrupted_run_ends_with_the_same_figures(
    streaming, recipe, in_this_process, plain_folder, tmp_path, monkeypatch
):
    model = from_scratch(plain_folder, attention_dropout=0.2) | {"use_mhc": True}
    keys = ["training.max_steps=24", f"data.streaming={streaming}", "training.save_steps=9"]
    trial = load_plan(recipe(model=model, tune="full"), keys).trials[1]
    whole, steps, step = store.trained(replace(trial, folder=tmp_path / "whole")), [], RecipeTrainer.training_step

    def interrupted_once(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 21:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    monkeypatch.setattr(RecipeTrainer, "training_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        store.trained(trial, tracks_loss=True)
    assert [path.name for path in trial.folder.glob("unfinished-runs/*/checkpoint-*")] == ["checkpoint-18"]
    resumed = store.trained(trial, tracks_loss=True)
    assert steps == [*range(21), *range(18, 24)] and not (trial.folder / "unfinished-runs").exists()
    assert [(point["step"], point["seconds"]) for point in resumed["held_out"]] == [(n, n) for n in (5, 10, 15, 20)]
    assert all(resumed[name] == whole[name] for name in ("eval_loss", "curve", "tokens", "seconds"))
    # Of the 48 rows, some are held out.
    assert (whole["seconds"], whole["repeats"], whole["steps_a_pass"]) == (24, True, None if streaming else 22)


@pytest.mark.slow
def test_a_killed_command_takes_its_run_along_and_resumes_it(recipe, cli, tmp_path):
    path, out = recipe({"seeds": [0]}), tmp_path / "out"
    keys = ["training.max_steps=300", "training.save_steps=30"]
    command = [sys.executable, "-m", "hf_mhc", "compare", path, *keys]
    with subprocess.Popen(command, env=processes.environment(), stdout=subprocess.PIPE) as first:
        while not list(out.glob("unfinished-runs/*/checkpoint-60/trainer_state.json")):
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()
        first.communicate()  # It returns once no process holds the pipe.
    assert not stored(out) and not list(out.glob("unfinished-runs/*/checkpoint-270"))
    again = processes.run(*command, "--json")
    assert again.stderr.count("'num_input_tokens_seen': 192,") == 1  # Only the second method writes a first log.
    whole = cli("compare", path, *keys, f"training.output_dir={tmp_path / 'whole'}", "--json")
    assert [row["eval_loss"] for row in json.loads(again.stdout)] == [row["eval_loss"] for row in json.loads(whole)]


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """A comparison of an earlier release, stopped in its last run."""
    stored = processes.ROOT / "tests/stored"
    for name in ("format-1/base", "format-1/runs/tokenizer"):
        shutil.copytree(stored / name, tmp_path / Path(name).name)
    shutil.copy(stored / "format-1/runs/text.txt", tmp_path)
    shutil.copytree(stored / "comparison", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_the_runs_of_an_earlier_comparison_are_made_again_and_its_files_stay(earlier, made):
    before = processes.contents(Path("stopped"))
    assert main(["compare", "recipe.yaml", "compare.seeds=[0]"]) == 0
    assert len(made) == 2 and before.items() <= processes.contents(Path("stopped")).items()


def test_methods_with_other_tokenizers_are_ranked_by_bits_per_byte(recipe, made, cli, tmp_path):
    model = from_scratch(None, vocab_size=400) | {"tokenizer": None}
    methods = {"words": None, "bytes": {"model.config.vocab_size": 257}}
    path = recipe({"methods": methods, "seeds": [0, 1]}, model=model, tune="full")
    words, by_bytes = json.loads(cli("compare", path, "training.max_steps=1", "training.learning_rate=1e-4", "--json"))
    # Neither has learned anything yet, so each spreads its guess over its vocabulary.
    assert (words["eval_loss"], by_bytes["eval_loss"]) == pytest.approx((math.log(400), math.log(257)), rel=0.01)
    # A row's 31 predictions are of 30 bytes and the end token.
    assert by_bytes["bits_per_byte"] == pytest.approx(by_bytes["eval_loss"] / math.log(2) * 31 / 30)
    assert by_bytes["eval_difference"] == pytest.approx(by_bytes["bits_per_byte"] - words["bits_per_byte"])
    assert (by_bytes["verdict"], by_bytes["unit"]) == ("higher loss", "bits per byte")
    assert "its held-out loss, in bits per byte, is" in (tmp_path / "out/verdict.txt").read_text()


def test_a_ladder_compares_at_each_size_and_trackers_keep_their_logs(
    recipe, in_this_process, no_pictures, cli, plain_folder, tmp_path
):
    sizes = {
        "=large/wide": {"model.config.hidden_size": 32, "training.max_steps": 3, "compare.seeds": [1]},
        "small": {"training.max_steps": 2, "compare.methods.deep.training.report_to": "tensorboard"},
    }
    methods = {"plain": None, "deep": {"model.config.num_hidden_layers": 2}}
    compare, out = {"methods": methods, "seeds": [0, 1], "sizes": sizes}, tmp_path / "out"
    printed = cli("compare", recipe(compare, model=from_scratch(plain_folder), tune="full"))
    table, gains = (pandas.read_csv(out / f"{name}.csv") for name in ("table", "ladder"))
    assert table["size"].tolist() == ["'=large/wide"] * 2 + ["small"] * 2 and len(stored(out)) == 6
    assert gains.gain.tolist() == pytest.approx([-table.eval_difference[3], -table.eval_difference[1]])
    small = pandas.read_csv(out / "sizes/2-small/runs.csv").query("method == 'plain'")
    assert gains.flops[0] == 6 * (small.trained_parameters * small.tokens).mean() < gains.flops[1]
    assert printed.splitlines()[-1].startswith("At equal tokens, the improvement of deep over plain ")
    assert (out / "ladder.png").read_bytes().startswith(b"\x89PNG") and not (out / "unfinished-runs").exists()
    logs = sorted(path.relative_to(out / "logs").parts[0] for path in out.rglob("events.out.tfevents.*"))
    assert [name[:12] for name in logs] == ["deep-seed-0-", "deep-seed-1-"]


def test_a_size_may_drop_a_method_and_go_without_tuning(recipe):
    methods = {"plain": {"model.mhc.enabled": False}, "mHC": None, "grouped": {"model.mhc.connection": "grouped"}}
    sizes = {"small": None, "large": {"compare.methods.mHC": None, "compare.tune_rates": False}}
    small, large = load_plan(recipe({"methods": methods, "tune_rates": True, "sizes": sizes})).sizes.values()
    assert [trial.method for trial in small.first_trials] == list(methods) and small.tune_rates
    assert [trial.method for trial in large.first_trials] == ["plain", "grouped"] and not large.tune_rates


def note_turns(log, turn, steps):
    try:
        turn.begin()
        for _ in range(steps):
            for event in ("in", "out"):
                with log.open("a") as file:
                    print(turn.position, event, file=file)
                time.sleep(0.01)
            if not turn.pass_on():
                return {}
        if steps < 3:
            raise ValueError("broken")
        return {"place": turn.position}
    finally:
        turn.end()


def test_processes_take_turns_and_one_that_fails_releases_the_others(tmp_path):
    def run(log, *steps):
        tasks = [functools.partial(note_turns, log, Turn(place), count) for place, count in enumerate(steps)]
        return worker._in_forks(tasks)

    run(log := tmp_path / "log", 3, 3, 3)
    assert log.read_text() == "0 in\n0 out\n1 in\n1 out\n2 in\n2 out\n" * 3
    with pytest.raises(ValueError, match="broken"):
        run(tmp_path / "other", 10**6, 1)


def test_with_timed_steps_every_run_takes_its_time_from_the_turns(
    recipe, in_this_process, no_pictures, cli, plain_folder, tmp_path, monkeypatch
):
    methods = {"plain": None, "deep": {"model.config.num_hidden_layers": 2}}
    compare, out = {"methods": methods, "seeds": [0], "equal_time": True, "timed_steps": 3}, tmp_path / "out"
    path = recipe(compare, model=from_scratch(plain_folder), tune="full")
    cli("compare", path)
    [record] = (json.loads(each.read_bytes()) for each in out.glob("finished-runs/paces/*"))
    paces, points = (
        dict(zip(methods, record["figures"]["seconds_a_step"], strict=True)),
        pandas.read_csv(out / "held-out.csv"),
    )
    assert min(paces.values()) > 0 and points.steps.nunique() > 1
    assert points.seconds.tolist() == pytest.approx((points.method.map(paces) * points.step).tolist())
    table = (out / "table.csv").read_text()
    monkeypatch.setattr(worker, "run_interleaved", None)
    cli("compare", path)
    assert (out / "table.csv").read_text() == table


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["compare.validation=nowhere.txt"], "no file or folder 'nowhere.txt'"),
        (
            ["compare.validation=recipes/data/harbour-log-train.txt", "data.train=recipes/data"],
            "shares data with data.train",
        ),
        (["compare.validation=recipes/data/harbour-log-test.txt", "data.eval=recipes/data"], "with data.eval"),
        (["compare.validation={source: a/b, split: test}", "data.eval=a/b"], "with data.eval"),
        (["compare.validation={source: a/b, spilt: test}"], "Did you mean 'split'"),
        (["compare.tune_rates=true", "training.learning_rate=0"], "first guess"),
        (["data.train=recipes/data/*", f"compare.second_text.source={DATA}/harbour-log-test.txt"], "lies within"),
        (["tune=full", "lora.r=2"], "lora would be ignored. Set tune"),
        (["compare.methods={a: {lora.r: 2}, b: {lora.r: 2, tune: full}}"], "ignored in the method 'b'"),
        (["compare.tune_rates=true", "data.max_eval_rows=1"], "A single row is held out"),
        (["compare.methods={a: null, b: {model.name_or_path: ./nowhere}}"], "nowhere"),
    ],
)
def test_mistakes_in_a_search_or_a_later_method_are_named_before_training(
    keys, message, recipe, in_this_process, cli, tmp_path
):
    assert message in cli("compare", recipe(), *keys, status=1).splitlines()[-1] and not stored(tmp_path / "out")


@pytest.mark.slow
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


def test_a_name_stays_text_in_a_spreadsheet(recipe, no_pictures, cli, tmp_path, monkeypatch):
    figures = {
        "eval_loss": 1.0,
        "eval_loss_in_bits": 1.0,
        "tokens": None,
        "steps": None,
        "seconds": 1,
        "peak_mib": 1,
        "trained_parameters": 1,
        "curve": [{"step": 1, "loss": 1}],
    }
    monkeypatch.setattr(worker, "run", lambda *_: figures)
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
    assert load_plan(recipe(tune="connections"), ["training.learning_rate=null"]).trials[0].rate == 3e-3


@pytest.mark.parametrize(
    ("own", "name"),
    [
        ({"expansion_rate": 3, "sinkhorn_iters": 5}, "mHC"),
        ({"connection": "grouped", "expansion_rate": 3}, "grouped"),
        ({"connection": "history", "history_size": 3}, "history"),
    ],
)
def test_a_comparison_from_scratch_has_fair_controls(own, name, recipe, plain_folder):
    model = from_scratch(plain_folder) | {"mhc": {"enabled": True, "checkpoint": True} | own}
    trials = load_plan(recipe(model=model, tune="full")).first_trials
    controls = {
        "mHC": {"connection": "streams"},
        "one stream": {"connection": "grouped", "expansion_rate": 1},
        "grouped": {"connection": "grouped"},
    }
    expected = {method: chosen | {"checkpoint": True} for method, chosen in (controls | {name: own}).items()}
    assert [trial.method for trial in trials[:2]] == ["plain", name] and not trials[0].recipe.model.mhc_enabled
    assert {trial.method: trial.recipe.model.mhc_options for trial in trials[1:]} == expected


def test_the_controls_keep_the_recipes_tables_and_start(recipe, plain_folder):
    shared = {"boundary": "tables", "stream_start": "blocks"}
    model = from_scratch(plain_folder) | {"mhc": {"enabled": True, "connection": "grouped"} | shared}
    _, *trials = load_plan(recipe(model=model, tune="full")).first_trials
    assert {each.method for each in trials if shared.items() <= each.recipe.model.mhc.items()} == {
        "mHC",
        "grouped",
        "one stream",
    }


def test_the_controls_train_and_the_verdict_weighs_them(recipe, made, cli, plain_folder):
    path = recipe({"seeds": [0]}, model=from_scratch(plain_folder) | {"use_mhc": True}, tune="full")
    *_, paper, grouped, _ = cli("compare", path, "training.max_steps=2").splitlines()
    assert paper.startswith("Against one stream, the loss of mHC is") and "the loss of grouped is" in grouped


@pytest.mark.slow
def test_two_launched_processes_give_the_figures_of_one_with_their_batch(recipe, in_this_process, cli, tmp_path):
    model = from_scratch(None, vocab_size=257) | {"tokenizer": None, "use_mhc": True}
    path = recipe(
        {"seeds": [0], "methods": {"plain": {"model.mhc.enabled": False}, "mHC": None}}, model=model, tune="full"
    )
    keys = ["training.save_steps=4", "training.adam_epsilon=1e-4", "--json"]
    launched = json.loads(processes.torchrun(2, "-m", "hf_mhc", "compare", path, *keys).stdout)
    assert pandas.read_csv(tmp_path / "out/runs.csv").tokens.tolist() == [6 * 4 * 32] * 2
    alone = json.loads(cli("compare", path, *keys, "training.per_device_train_batch_size=4"))
    assert [row["eval_loss"] for row in launched] == pytest.approx([row["eval_loss"] for row in alone], rel=1e-5)
    assert [run["settings"].get("processes") for run in stored(tmp_path / "out")].count(2) == 2


def test_a_run_is_known_by_its_settings_and_its_datas_contents(recipe, tmp_path):
    def keys(name, text, *overrides):
        (tmp_path / name).write_text(text)
        inputs.clear_caches()
        return {key_of(t.settings) for t in load_plan(recipe(), [f"data.train={tmp_path / name}", *overrides]).trials}

    first = keys("a.txt", "one\ntwo")
    assert len(first) == 6 and keys("b.txt", "one\ntwo", "training.output_dir=elsewhere") == first
    assert not first & (keys("a.txt", "one\nthree") | keys("a.txt", "one\ntwo", "lora.r=1"))


def append(path, text="\n"):
    path.write_text(path.read_text() + text)


def test_a_run_counts_only_for_the_same_contents_of_every_input(recipe, plain_folder, tmp_path, own_registries):
    base, tokenizer = (shutil.copytree(plain_folder, tmp_path / name) for name in ("base", "tokenizer"))
    adapter, template, rows, plugin = (tmp_path / name for name in ("adapter", "chat.jinja", "rows.txt", "own_kind.py"))
    get_peft_model(MHCForCausalLM.from_pretrained(base, expansion_rate=2)).save_pretrained(adapter)
    template.write_text("{{ messages }}")
    rows.write_text("The tide came in.\n" * 1000)
    plugin.write_text(
        "import hf_mhc.manifolds as m\nclass Own(m.MANIFOLDS['identity']): pass\nm.register_manifold('own', Own)"
    )
    plugins.load(str(plugin))
    model = {"name_or_path": str(adapter), "tokenizer": str(tokenizer), "mhc": {"enabled": True, "manifold": "own"}}
    path = recipe(model=model, data={"train": str(rows), "streaming": True, "chat_template": str(template)})
    changes = [
        lambda: models.plain(hidden_size=16).save_pretrained(base),
        lambda: append(adapter / "adapter_config.json"),
        lambda: append(tokenizer / "tokenizer.json"),
        lambda: append(template),
        lambda: append(plugin, "  # Another formula.\n"),
        lambda: rows.write_text("The tide came in.\n" * 999 + "The tide goes in.\n"),
    ]

    def keys():
        inputs.clear_caches()
        trial = load_plan(path).trials[1]
        return {key_of(trial.settings), key_of(trial.untrained_settings)}

    seen = keys()
    (base / "notes.txt").write_text("This is no part of the model.")
    assert keys() == seen
    for number, change in enumerate(changes):
        change()
        assert not seen & keys(), number
        seen |= keys()


def test_a_model_on_the_hub_counts_by_its_commit(recipe, plain_folder, tmp_path):
    with hub.in_this_process(tmp_path / "cache") as server:
        server.repos["maker/base"] = {path.name: path.read_bytes() for path in plain_folder.iterdir()}
        for weights in (b"first", b"second"):
            server.repos["maker/base"]["model.safetensors"] = weights
            inputs.clear_caches()
            [trial, *_] = load_plan(recipe(), ["model.name_or_path=maker/base"]).trials
            assert trial.settings["contents"] == {"model": server.revision("maker/base")}


@pytest.mark.parametrize(("start", "count"), [("null", 3), ("small_ffn", 6), ("blocks", 6)])
def test_models_from_scratch_have_a_start_for_each_seed_which_only_equal_streams_share(
    start, count, recipe, plain_folder
):
    model = {"config": {"model_type": "llama"}, "tokenizer": str(plain_folder), "use_mhc": True}
    methods = {"plain": {"model.mhc.enabled": False}, "mHC": None}
    plan = load_plan(recipe({"methods": methods}, model=model, tune="full"), [f"model.mhc.stream_start={start}"])
    starts = {(t.seed, key_of(t.untrained_settings)) for t in plan.trials}
    assert len(starts) == len({key for _, key in starts}) == count


def test_train_does_not_ignore_a_comparison(recipe, capsys):
    assert main(["train", str(recipe({"seeds": [1]}))]) == 1
    assert "Run hf-mhc compare" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        ({"seed": [1]}, "seeds"),
        ({"timed_steps": 1}, "timed_steps"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"baseline": "LoRA"}, "Choose from plain, mHC"),
        ({"methods": {"a": None}}, "two methods or more"),
        ({"methods": {"a": None, "b": {"lora": {"rank": 1}}}}, "method 'b'.*rank"),
        ({"methods": {"a": None, "b": {"data.pack": True}}}, "changes data"),
        ({"methods": {"a": None, "b": {"training": {"max_steps": 9}}}}, "changes training.max_steps"),
        ({"methods": {"a": None, "b": {"training.seed": 9}}}, "compare.seeds"),
        ({"seeds": list(range(501))}, "plans 1,002 runs.*at most 1,000"),
        ({"sizes": {"a": None, "b": {"compare.seeds": list(range(498))}}}, "plans 1,002 runs"),
        ({"sizes": {"a": None}}, "two sizes or more"),
        ({"sizes": {"a": None, "b": {"compare.equal_time": True}}}, "size 'b' changes compare.equal_time"),
        ({"sizes": {"a": None, "b": {"training.max_tokens": 9}}}, "size 'b'.*max_tokens and max_steps both set"),
        ({"sizes": {"a": None, "b": {"compare.methods": {"c.tune": "full", "d.tune": "lora"}}}}, "same baseline"),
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


def test_only_methods_that_start_exactly_share_their_loss_before_training(plain_folder):
    history = "model.mhc.connection: history"
    others = f"exact: {{{history}}}, soft: {{{history}, model.mhc.manifold: softmax}}"
    methods = f"{{plain: {{model.mhc.enabled: false}}, {others}}}"
    overrides = [f"compare.methods={methods}", "compare.seeds=[0]", "model.mhc.expansion_rate=null"]
    overrides.append(f"model.name_or_path={plain_folder}")
    plain, exact, soft = load_plan(processes.ROOT / "recipes/smollm2-135m/full.yaml", overrides).trials
    assert plain.untrained_settings == exact.untrained_settings != soft.untrained_settings


def test_kept_models_evaluate_to_their_runs_losses_and_are_trained_only_where_missing(
    recipe, made, cli, plain_folder, tmp_path
):
    (tmp_path / "test.txt").write_text("The tide is in. The tide is out.\nNo wind, no rain, no wind.\n")
    data = {"train": str(tmp_path / "rows.txt"), "eval": str(tmp_path / "test.txt"), "max_length": 32}
    path, out = recipe({"seeds": [1]}, data=data), tmp_path / "out"
    cli("compare", path)
    assert len(made) == 2 and not (out / "models").exists()
    cli("compare", path, "compare.keep_models=true")
    assert len(made) == 4
    cli("compare", path, "compare.keep_models=true", "compare.methods={base: {model.mhc.enabled: false}, ours: {}}")
    assert len(made) == 4 and len(list((out / "models").iterdir())) == 2

    table, names = pandas.read_csv(out / "table.csv"), ("eval_loss", "copy_loss", "other_loss", "copy_share")
    runs = pandas.read_csv(out / "runs.csv")
    for run in runs.to_dict("records"):
        found = json.loads(cli("evaluate", out / run["model"], "--data", data["eval"], "--max-length", 32, "--json"))
        assert [found[name] for name in names] == pytest.approx([run[name] for name in names], rel=1e-5)
        share = run["copy_share"]
        assert 0 < share < 1
        assert share * run["copy_loss"] + (1 - share) * run["other_loss"] == pytest.approx(run["eval_loss"])
    assert table.copy_difference[1] == pytest.approx(runs.copy_loss[1] - runs.copy_loss[0])
