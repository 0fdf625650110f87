"""Go on with a comparison that was stored before runs recorded the contents of their inputs.

Such a run knows its model only by name. The loss before training, which was stored too, shows whether it is the same.
"""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hf_mhc import migrations
from hf_mhc.app import output
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.plan import Plan
from hf_mhc.app.comparison.trial import FINISHED, UNFINISHED, Trial, key_of, processes


def continued(plan: Plan, untrained: Callable[[Trial], Figures]) -> Plan:
    """If any of its stored runs still count, the whole plan reads its data as they did, so that all get the same."""
    stored = (json.loads(path.read_bytes()) for path in plan.trials[0].folder.glob(f"{FINISHED}/untrained/*.json"))
    if processes() > 1 or all("contents" in record.get("settings", ()) for record in stored):
        return plan
    trials = [trial.changed({"data.version": 1}) for trial in plan.trials]
    methods: set[str] = set()
    for trial in trials:
        if trial.method not in methods and _starts_as_stored(trial, untrained):
            methods.add(trial.method)
    if not methods:
        return plan
    return replace(plan, trials=[replace(trial, has_earlier_runs=trial.method in methods) for trial in trials])


def take_over(trial: Trial, unfinished: Path) -> Figures | None:
    """The figures of the trial's earlier run. If that was stopped, its checkpoints move to `unfinished`."""
    for key in map(key_of, migrations.comparison_settings(trial.earlier_settings)):
        if (path := trial.folder / FINISHED / f"{key}.json").is_file():
            record = json.loads(path.read_bytes())
            # From here on it counts only for today's contents.
            if record.setdefault("counts_as", unfinished.name) != unfinished.name:
                return None
            output.write_file(path, json.dumps(record, indent=2) + "\n")
            return migrations.comparison_figures(record["figures"])
        if (stopped := trial.folder / UNFINISHED / key).is_dir() and not unfinished.exists():
            stopped.rename(unfinished)
    return None


def _starts_as_stored(trial: Trial, untrained: Callable[[Trial], Figures]) -> bool:
    path = trial.folder / FINISHED / "untrained" / f"{key_of(trial.start_of(trial.earlier_settings))}.json"
    if not path.is_file():
        return False
    then, now = json.loads(path.read_bytes())["figures"], untrained(trial)
    return all(loss and now[name] and math.isclose(loss, now[name], rel_tol=1e-5) for name, loss in then.items())
