"""Measure one trial: its losses before training, its training run, and its seconds per step."""

import math
import tempfile
from pathlib import Path
from typing import Any

from hf_mhc.app import output
from hf_mhc.app.comparison.interleaving import Turn
from hf_mhc.app.comparison.progress import InterleavedSteps, Progress, Stopwatch
from hf_mhc.app.comparison.trial import Trial
from hf_mhc.app.data import corpus, encoding
from hf_mhc.app.data.sequences import Sequences
from hf_mhc.app.training import checkpoints, evaluation
from hf_mhc.app.training.run import DivergedError, Run, arguments
from hf_mhc.connections import is_connection_key

Figures = dict[str, Any]

# Counting tokens and resuming rely on these arguments, so a recipe cannot change them.
_FIXED_ARGUMENTS = {"include_num_input_tokens_seen": "non_padding", "save_only_model": False, "ignore_data_skip": False}


def untrained(trial: Trial) -> Figures:
    """Return each loss before training, its factor from nats per token to bits per byte, and the plain model's size."""
    with tempfile.TemporaryDirectory() as unused:
        run, texts = _prepare(trial, Path(unused), report_to="none")
        figures: Figures = {f"{name}_before": run.loss(tokens) for name, tokens in texts.items()}
    for name, tokens in texts.items():
        figures[f"{name}_in_bits"] = evaluation.figures(1.0, tokens, run.tokenizer)["bits_per_byte"]
    plain = (each for name, each in run.model.named_parameters() if not is_connection_key(name) and "lora_" not in name)
    return figures | {"parameters": sum(each.numel() for each in plain)}


def training(trial: Trial, folder: Path, tracks_loss: bool, model_folder: Path | None = None) -> Figures:
    """Train the trial and return its figures. Resume from the last complete checkpoint in `folder`, if there is one.

    With `model_folder`, the trained model is saved there, unless the run diverged.
    """
    name = "-".join(filter(None, (trial.recipe.training.get("run_name"), trial.name)))
    run, texts = _prepare(trial, folder, run_name=name)
    trainer = run.trainer
    device = trainer.args.device
    checkpoint = checkpoints.last_complete(checkpoints.recorded(folder))
    progress = Progress.load(checkpoint)
    trainer.add_callback(checkpoints.CheckpointPruner(folder, trial.settings, limit=1))
    trainer.add_callback(Stopwatch(progress, device, (lambda: run.loss(texts["eval_loss"])) if tracks_loss else None))
    try:
        run.train(checkpoint)
        seconds = progress.seconds(trainer.state.global_step)
        losses = evaluation.mean_losses(run.model, texts["eval_loss"], trainer.args.per_device_eval_batch_size)
        if "second_loss" in texts:
            losses["second_loss"] = run.loss(texts["second_loss"])
    except DivergedError:
        seconds = math.nan
        losses = dict.fromkeys(texts, math.nan)
    progress.note_memory(device)
    if model_folder and math.isfinite(losses["eval_loss"]):
        run.export(model_folder, losses)
    trainer.accelerator.wait_for_everyone()
    return losses | {
        "trained_parameters": run.trained_parameters,
        "seconds": seconds,
        "peak_mib": progress.peak_bytes / 2**20,
        "curve": [_point(entry) for entry in trainer.state.log_history if "loss" in entry],
        "steps": trainer.state.max_steps,
        "tokens": trainer.state.num_input_tokens_seen,
        "held_out": [point | {"seconds": progress.seconds(int(point["step"]))} for point in progress.held_out],
        **_use_of_data(run),
        **run.held_out_facts(),
    }


def seconds_per_step(trial: Trial, steps: int, turn: Turn) -> Figures:
    """Return the mean time of the run's first `steps`, which are interleaved with those of other processes."""
    progress = Progress()
    try:
        turn.begin()
        with tempfile.TemporaryDirectory() as unused:
            run, _ = _prepare(trial, Path(unused), report_to="none")
            run.trainer.add_callback(InterleavedSteps(progress, run.trainer.args.device, turn, steps))
            run.train()
    finally:
        turn.end()
    return {"seconds_a_step": progress.seconds(steps) / len(progress.durations)}


def _prepare(trial: Trial, folder: Path, **changes: str) -> tuple[Run, dict[str, Sequences]]:
    """Return the trial's run, and the sequences on which each loss is measured."""
    recipe = trial.recipe.model_copy(deep=True)
    second = trial.second_text
    corpora = [corpus.Corpus(second.as_source())] if second else []
    recipe.training |= _FIXED_ARGUMENTS | changes | {"output_dir": str(folder)}
    run = Run(recipe, arguments(recipe), trial.tokenizer, trial.reserved)
    texts = {"eval_loss": _half(run.held_out, trial.half) if trial.half else run.held_out}
    if recipe.model.config is not None and recipe.model.tokenizer is None:
        run.trainer.accelerator.wait_for_everyone()
        if run.trainer.is_world_process_zero():
            with output.staged(trial.tokenizer) as scratch:
                run.tokenizer.save_pretrained(scratch)
    if second:
        documents = corpus.tokenized(corpora, encoding.Encoder(run.tokenizer), second.max_rows)
        texts["second_loss"] = Sequences(documents, run.data.format)
    return run, texts


def _half(held_out: Sequences, which: str) -> Sequences:
    """Return every second held-out row, so that the validation half and the reported half are disjoint."""
    if len(held_out.order) < 2:
        raise ValueError(
            "A single row is held out, and it cannot serve both to tune the rates and to report. "
            "Set data.eval or compare.validation."
        )
    first = 1 if which == "validation" else 0
    return Sequences(held_out.documents, held_out.format, held_out.order[first::2])


def _use_of_data(run: Run) -> Figures:
    """Return whether the run repeated data, and the steps in one pass over it, which are unknown when streaming."""
    train = run.data.train
    if not isinstance(train, Sequences):
        return {"repeats": any(source.counts["passes"] > 1 for source in train.sources), "steps_a_pass": None}
    steps = math.ceil(len(run.trainer.get_train_dataloader()) / run.trainer.args.gradient_accumulation_steps)
    return {"repeats": run.trainer.state.max_steps > steps, "steps_a_pass": steps}


def _point(entry: dict[str, float]) -> Figures:
    """Return a point of the training curves from one of Trainer's logs. Its "gain" is the composite gain."""
    point = {name: entry.get(name) for name in ("step", "loss", "grad_norm")}
    if "mhc/forward_gain" in entry:
        point["gain"] = max(entry["mhc/forward_gain"], entry["mhc/backward_gain"])
    return point
