"""Measure each trial once, and keep its figures."""

import contextlib
import functools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from transformers.utils import CONFIG_NAME

from hf_mhc.app import output
from hf_mhc.app.comparison import measure, worker
from hf_mhc.app.comparison.interleaving import Turn
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.trial import FINISHED, UNFINISHED, Settings, Trial, key_of
from hf_mhc.app.training import checkpoints

LOGS = "logs"
MODELS = "models"


def untrained(trial: Trial) -> Figures:
    """Return a trial's figures before training, measuring them only if they are not stored."""
    path = trial.folder / FINISHED / "untrained" / f"{key_of(trial.untrained_settings)}.json"
    if not path.is_file():
        _store(path, trial.untrained_settings, worker.run(functools.partial(measure.untrained, trial), trial))
    return _stored(path)


def trained(trial: Trial, tracks_loss: bool = False, keeps_model: bool = False) -> Figures:
    """Return the figures of a trial, and train it first if they, or a model that is to be kept, are missing."""
    key = key_of(trial.settings)
    path = trial.folder / FINISHED / f"{key}.json"
    folder = trial.folder / UNFINISHED / key
    model = _model_folder(trial, key)
    has_diverged = path.is_file() and _stored(path)["eval_loss"] is None
    if not path.is_file() or (keeps_model and not has_diverged and not (model / CONFIG_NAME).is_file()):
        task = functools.partial(measure.training, trial, folder, tracks_loss, model if keeps_model else None)
        _store(path, trial.settings, worker.run(task, trial))
    if folder.is_dir():
        _keep_only_logs(folder, trial.folder / LOGS / trial.name)
    kept = {"model": f"{MODELS}/{model.name}"} if (model / CONFIG_NAME).is_file() else {}
    return {"method": trial.method, "seed": trial.seed} | _stored(path) | kept


def seconds_per_step(trials: Sequence[Trial], steps: int) -> list[float]:
    """Return each trial's seconds per step under interleaved timing, measuring them only if they are not stored."""
    settings = {"runs": [key_of(trial.settings) for trial in trials], "steps": steps}
    path = trials[0].folder / FINISHED / "paces" / f"{key_of(settings)}.json"
    if not path.is_file():
        tasks = [
            functools.partial(measure.seconds_per_step, trial, steps, Turn(index)) for index, trial in enumerate(trials)
        ]
        _store(path, settings, {"seconds_a_step": [each["seconds_a_step"] for each in worker.run_interleaved(tasks)]})
    return list(_stored(path)["seconds_a_step"])


def _model_folder(trial: Trial, key: str) -> Path:
    """Return where the trial's model is kept. Its method may have been renamed since it was saved."""
    saved = (trial.folder / MODELS).glob(f"*-{key[:8]}/{CONFIG_NAME}")
    return next((config.parent for config in saved), trial.folder / MODELS / trial.name)


def _store(path: Path, settings: Settings, figures: Figures) -> None:
    # JSON has no NaN or infinity, so the loss of a run that diverged is stored as null.
    figures = json.loads(json.dumps(figures), parse_constant=lambda _: None)
    output.write_file(path, json.dumps({"settings": settings, "figures": figures}, indent=2) + "\n")


def _stored(path: Path) -> Figures:
    return dict(json.loads(path.read_bytes())["figures"])


def _keep_only_logs(folder: Path, logs: Path) -> None:
    """Delete a finished run's working folder, after copying what its tracker wrote to `logs`."""
    for checkpoint in checkpoints.recorded(folder):
        shutil.rmtree(checkpoint)
    if output.files_below(folder):
        shutil.copytree(folder, logs, dirs_exist_ok=True)
    shutil.rmtree(folder)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
