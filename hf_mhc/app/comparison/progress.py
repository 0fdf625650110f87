"""Track a run's step times, peak memory and intermediate held-out losses, across resumes."""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Self

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_mhc.app.comparison.interleaving import Turn

_FILE = "progress.json"
_PARTS = 5  # The held-out loss is measured at the boundaries between this many equal parts of a run.
_STALL = 10  # A step that takes this many times the median has compiled a kernel for a new shape, or was suspended.


@dataclass
class Progress:
    durations: list[float] = field(default_factory=list)  # The seconds of each step.
    first_steps: list[int] = field(default_factory=list)  # The index of the first step after each launch or resume.
    held_out: list[dict[str, float]] = field(default_factory=list)
    peak_bytes: int = 0

    @classmethod
    def load(cls, checkpoint: Path | None) -> Self:
        return cls(**json.loads((checkpoint / _FILE).read_bytes())) if checkpoint else cls()

    def seconds(self, steps: int) -> float:
        """Return the time of the first `steps`. To omit compiling, a first or stalled step counts as the median."""
        warm = [each for index, each in enumerate(self.durations) if index not in self.first_steps]
        median = statistics.median(warm or self.durations)
        return sum(
            median if index in self.first_steps or each > _STALL * median else each
            for index, each in enumerate(self.durations[:steps])
        )

    def note_memory(self, device: torch.device) -> None:
        self.peak_bytes = max(self.peak_bytes, _peak_bytes(device))


class Stopwatch(TrainerCallback):
    """A callback that times each step, with the loading of its batches, and saves `progress` in checkpoints."""

    def __init__(self, progress: Progress, device: torch.device, loss: Callable[[], float] | None) -> None:
        self.progress, self.device, self.loss = progress, device, loss

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.progress.first_steps.append(state.global_step)
        self._restart()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Record the step's time, and request a save or measure the held-out loss if one is due."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.progress.durations.append(perf_counter() - self.began)
        step = state.global_step
        if step < state.max_steps:
            # Saves are requested here, because Trainer's own strategy would also save at the last step, needlessly.
            control.should_save = state.save_steps > 0 and step % state.save_steps == 0
            if self.loss and step * _PARTS % state.max_steps < _PARTS:
                # Even a loader that does not shuffle draws a random number, which would change the run's dropout.
                with torch.random.fork_rng(devices=[]):
                    point = {"step": step, "tokens": state.num_input_tokens_seen, "eval_loss": self.loss()}
                self.progress.held_out.append(point)
        self._restart()

    def before_save(self, checkpoint: Path) -> None:
        self.progress.note_memory(self.device)
        (checkpoint / _FILE).write_text(json.dumps(asdict(self.progress)), encoding="utf-8")

    def _restart(self, *_: object, **__: object) -> None:
        self.began = perf_counter()

    on_evaluate = on_save = _restart


class InterleavedSteps(Stopwatch):
    """A stopwatch for a run's first `steps`, which lets the other processes take a step after each."""

    def __init__(self, progress: Progress, device: torch.device, turn: Turn, steps: int) -> None:
        super().__init__(progress, device, None)
        self.turn, self.steps = turn, steps

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        super().on_step_end(args, state, control)
        control.should_save = False
        control.should_training_stop |= not self.turn.pass_on() or state.global_step >= self.steps
        self._restart()


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    import resource  # It is imported here because Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
