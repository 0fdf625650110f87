"""The arithmetic of a comparison, on losses that follow known formulas."""

import math

import pandas
import pytest

from hf_mhc.app.comparison import equal_time, ladder, lengths, report, results, tuning
from hf_mhc.app.comparison.progress import Progress

SEEDS = (0, 1, 2)


def bowl(bottom, diverges_above=math.inf):
    return lambda rate: math.inf if rate > diverges_above else math.log(rate / bottom) ** 2


def search(**losses):
    return tuning.search(dict.fromkeys(losses, 1.0), lambda method, rate: losses[method](rate))


def test_a_search_stops_at_once_if_every_best_rate_is_inside():
    assert [sorted(losses) for losses in search(a=bowl(1), b=bowl(1.2)).values()] == [[0.5, 1, 2]] * 2


def test_a_grid_widens_and_the_other_methods_get_as_many_runs():
    tried = search(near=bowl(1.3), high=bowl(8), fragile=bowl(0.25, diverges_above=0.3))
    assert sorted(tried["high"]) == [0.5, 1, 2, 4, 8, 16] and len(tried["near"]) == len(tried["fragile"]) == 6
    assert [tuning.best(losses) for losses in tried.values()] == pytest.approx([1.3, 8, 0.25], rel=0.01)
    assert not list(report.tuning_notes(tried))


def test_a_search_that_ends_at_its_bound_says_so():
    tried = search(far=bowl(1e6), broken=bowl(1, diverges_above=0))
    far, broken = report.tuning_notes(tried)
    assert "the best rate, 64, is still at the edge of the 8" in far and "every rate down to 0.0156 diverged" in broken
    assert tuning.as_table(tried).query("method == 'broken'").validation_loss.isna().all()


def test_compiling_counts_as_a_usual_step():
    progress = Progress([9.0, 1.0, 2.0, 3.0, 8.0, 50.0, 2.0], first_steps=[0, 4])
    assert (progress.seconds(7), progress.seconds(2), Progress([5.0], [0]).seconds(1)) == (14, 3, 5)


def base_run(seed, steps, steps_a_pass=None, **changes):
    """It loses 0.1 for each factor of e, takes 10 tokens a step, and runs at a speed that depends on the seed."""
    loss = 4 + seed - 0.1 * math.log(steps / 120)
    run = {"method": "base", "seed": seed, "steps": steps, "tokens": 10 * steps, "seconds": steps * (1 + seed / 10)}
    run |= {"eval_loss": loss, "repeats": steps > (steps_a_pass or math.inf), "steps_a_pass": steps_a_pass}
    return run | {"peak_mib": 1, "trained_parameters": 1} | changes


def compared(worth, slowness, train=base_run, noise=0.0, seeds=SEEDS, name="new"):
    """A method that ends where the baseline does with `worth` times the tokens."""
    planned = [train(seed, 120) for seed in seeds]
    own = pandas.DataFrame(planned).assign(method=name)
    own["seconds"] *= slowness
    own["eval_loss"] += noise * (own.seed - 1) - 0.1 * math.log(worth)
    runs = pandas.concat([pandas.DataFrame(planned), own], ignore_index=True)
    found = lengths.extend(runs, "base", train)
    table = equal_time.added_to(results.summarise(runs, "base"), runs, "base", found.runs)
    words = [*report.length_notes(runs, "base", found), report.verdict(table, "base", {})]
    return table.iloc[1], sorted(set(found.runs.steps)), words


@pytest.mark.parametrize(
    ("worth", "slowness", "steps", "claim"),
    [
        (1.8, 1.2, [120, 180, 240], "new is worth its time"),
        (1.2, 1.4, [120, 180], "new is not worth its time"),
        (0.6, 1.1, [60, 80, 120, 180], "new is not worth its time"),
        (0.9, 0.7, [80, 120], "new is worth its time"),
    ],
)
def test_the_figures_at_equal_time_are_those_of_the_formula(worth, slowness, steps, claim):
    row, made, [verdict] = compared(worth, slowness, noise=0.001)
    difference, reach = -0.1 * math.log(worth / slowness), 4.302653 * 0.001 / math.sqrt(3)
    expected = [difference, difference - reach, difference + reach, 1200 * worth, 132 * worth, worth, worth / slowness]
    assert made == steps and row[list(equal_time.COLUMNS)].tolist() == pytest.approx(expected)
    assert claim in verdict and f"base needs {worth:.2f} times the tokens and {worth / slowness:.2f} times" in verdict


def test_an_interval_that_includes_zero_supports_no_claim():
    [verdict] = compared(1.8, 1.2, noise=0.05)[2]
    assert "is not shown to be worth" in verdict and verdict.count("includes zero") == 2 and "needs" not in verdict
    [verdict] = compared(1.8, 1.2, seeds=[0], name="a\x1b[2J\nb")[2]
    assert r"a\x1b[2J\nb is not shown to be worth" in verdict and "one seed" in verdict


@pytest.mark.parametrize(
    ("train", "steps", "why"),
    [
        (base_run, [120, 180, 240, 360, 480], "no run is more than 4 times longer"),
        (lambda seed, steps: base_run(seed, steps, steps_a_pass=200), [120, 180, 200], "would see tokens twice"),
        (lambda seed, steps: base_run(seed, steps, repeats=steps > 200), [120, 180], "would see tokens twice"),
        (
            lambda seed, steps: base_run(seed, steps, **{"eval_loss": None} if steps > 200 else {}),
            [120, 180],
            "diverged",
        ),
    ],
    ids=["bound", "data", "stream", "diverged"],
)
def test_a_loss_that_is_not_reached_is_not_extrapolated(train, steps, why):
    row, made, [note, verdict] = compared(5, 1.2, train)
    assert made == steps and math.isnan(row.baseline_tokens) and "needs" not in verdict
    assert f"In {10 * steps[-1]:,} tokens" in note and "base did not reach the loss of new" in note and why in note
    assert row.time_difference == pytest.approx(-0.1 * math.log(5 / 1.2))


def test_one_whole_epoch_leaves_no_longer_run_and_several_epochs_do():
    row, made, words = compared(1.2, 1.4, lambda seed, steps: base_run(seed, steps, steps_a_pass=120), noise=0.001)
    assert made == [120] and math.isnan(row.time_difference) and "needs a longer run of base, but" in words[0]
    assert "learns more from each token" in words[-1] and "equal time was not measured" in words[-1]
    _, made, words = compared(1.2, 1.4, lambda seed, steps: base_run(seed, steps, steps_a_pass=60))
    assert made == [120, 180] and "The planned runs see tokens twice" in words[0]


def test_a_baseline_that_overfits_is_not_made_to_use_up_the_time():
    row, _, _ = compared(1.2, 1.4, lambda seed, steps: base_run(seed, steps, eval_loss=steps / 100))
    assert row.time_difference == pytest.approx(row.eval_difference)


@pytest.mark.parametrize(("broken", "words"), [("base", "There is no verdict"), ("new", "Every method but")])
def test_a_method_that_diverged_asks_for_no_more_runs(broken, words):
    runs = pandas.DataFrame(
        base_run(seed, 120, method=name, eval_loss=math.nan if (name, seed) == (broken, 1) else 1.0, seconds=len(name))
        for name in ("base", "new")
        for seed in SEEDS
    )
    found = lengths.extend(runs, "base", lambda *_: pytest.fail("It trained."))
    table = equal_time.added_to(results.summarise(runs, "base"), runs, "base", found.runs)
    assert table.time_difference.isna().all() and report.verdict(table, "base", {}).startswith(words)


@pytest.mark.parametrize(
    ("seed", "steps", "seconds", "words"),
    [
        (1, 180, 125, "132.0 seconds for 120 steps with seed 1, but 125.0 seconds for 180 steps with seed 1"),
        (2, 120, 400, "400.0 seconds for 120 steps with seed 2, but 120.0 seconds for 120 steps with seed 0"),
    ],
    ids=["a shorter run took longer", "one seed was far slower"],
)
def test_times_that_contradict_each_other_give_no_figure(seed, steps, seconds, words):
    def train(*run):
        return base_run(*run, **{"seconds": seconds} if run == (seed, steps) else {})

    row, made, [note, *_, verdict] = compared(1.4, 1.2, train, noise=0.001)
    assert made == [120, 180] and note.startswith("The times of base contradict each other") and words in note
    assert row[["time_difference", "time_low", "time_high", "baseline_seconds", "time_ratio"]].isna().all()
    assert "1.40 times the tokens to reach it" in verdict and "worth" not in verdict


def on_ladder(improvements, noise, seeds=SEEDS, slowness=1.0):
    """Each size has ten times the compute of the last, and `improvements` are those at equal tokens."""
    outcomes = {}
    for power, improvement in enumerate(improvements):
        shared = {"parameters": 10**power, "eval_loss_in_bits": 1.0}
        ends = pandas.DataFrame(base_run(seed, steps) | shared for seed in seeds for steps in (120, 180))
        base = ends[ends.steps == 120]
        own = base.assign(method="new", seconds=base.seconds * slowness)
        own["eval_loss"] += noise * (own.seed - 1) - improvement
        outcomes[f"size {power}"] = results.Outcome(None, pandas.concat([base, own]), ends, [])
    found = ladder.improvements(outcomes, "base")
    return ladder.over_seeds(found), list(ladder.verdicts(found, "base"))


@pytest.mark.parametrize(
    ("improvements", "noise", "words"),
    [
        ((0.02, 0.03, 0.04), 0.001, "grows: it goes from +0.0200 at size 0 to +0.0400 at size 2, or +0.0100 for ten"),
        ((0.04, 0.03, 0.02), 0.001, "fades"),
        ((0.03, 0.03, 0.03), 0.001, "holds"),
        ((0.03, 0.03, 0.03), 0.03, "is not shown to grow, hold or fade"),
        ((-0.03, -0.03, -0.03), 0.001, "is not shown to grow, hold or fade"),
        ((-0.04, -0.03, -0.02), 0.001, "is still below zero, but rises"),
        ((0.02, math.nan), 0.001, "is known for too few sizes, because new diverged at size 1."),
        ((0.02, 0.03, math.nan), 0.001, "has no trend, because new diverged at size 2."),
        ((math.nan, 0.03, 0.04), 0.001, "has no trend, because new diverged at size 0."),
    ],
)
def test_a_ladder_says_how_the_improvement_changes(improvements, noise, words):
    assert f"At equal tokens, the improvement of new over base {words}" in on_ladder(improvements, noise)[1][0]


def test_a_ladder_at_equal_time_and_with_one_seed():
    means, [_, at_equal_time] = on_ladder((0.05, 0.06), 0, seeds=[1], slowness=1.2)
    timed = means[means.equal == "time"]
    assert timed.gain.tolist() == pytest.approx([each - 0.1 * math.log(1.2) for each in (0.05, 0.06)])
    assert timed.flops.tolist() == [7200, 72000] and at_equal_time.endswith("(one seed, so it may be chance).")


@pytest.mark.parametrize(
    ("single", "several", "ending"),
    [
        (0.03, 0.04, ", so 25% of its improvement over base at equal tokens is due to the streams."),
        (0.04, 0.03, ", so none of its improvement over base is shown to be due to the streams."),
        (0.01, -0.01, "(95% confidence interval +0.0257 to +0.0306)."),
    ],
)
def test_the_streams_get_credit_only_for_what_one_stream_does_not_achieve(single, several, ending):
    ends = pandas.DataFrame(base_run(seed, steps) for seed in SEEDS for steps in (120, 180))
    base = ends[ends.steps == 120]
    one = base.assign(method="one", eval_loss=base.eval_loss - single, seconds=1.2 * base.seconds)
    noise = 0.001 * (base.seed - 1)
    four = base.assign(method="four", eval_loss=base.eval_loss - several + noise, seconds=1.302 * base.seconds)
    counts = {"base": None, "one": 1, "four": 4}
    [note] = report.stream_notes(pandas.concat([base, one, four]), "base", counts, ends)
    at_equal_time = single - several + 0.1 * math.log(1.302 / 1.2)
    assert note.endswith(ending) and f"and {abs(at_equal_time):.4f} " in note
    assert not list(report.stream_notes(pandas.concat([base, one, four]), "base", counts, ends, {"four": "tables"}))


@pytest.mark.parametrize(("on_copies", "is_named"), [((0.7, 0.72, 0.74), True), ((0.7, -0.3, 0.2), False)])
def test_a_method_that_is_clearly_worse_on_copies_is_named_although_its_loss_is_lower(on_copies, is_named):
    runs = [base_run(seed, 120, copy_loss=1.0, other_loss=5.0) for seed in SEEDS]
    for seed, run in enumerate(runs[:]):
        runs.append(run | {"method": "new", "eval_loss": run["eval_loss"] - 0.1, "copy_loss": 1 + on_copies[seed]})
    runs = pandas.DataFrame(runs).assign(eval_loss_in_bits=0.5)
    table = results.with_copies(results.summarise(runs, "base"), runs, "base")
    verdict, notes = report.verdict(table, "base", {}), " ".join(report.copy_notes(table, "base"))
    assert "new learns more from each token" in verdict and table.other_difference.tolist() == [0, 0]
    assert ("clearly worse on copies" in verdict) == ("the loss of new is 0.7200 higher" in notes) == is_named
