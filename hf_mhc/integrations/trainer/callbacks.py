"""Trainer callbacks: a temperature schedule, and diagnostics."""

import contextlib
import functools
import math
import warnings
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainerState

from hf_mhc import options
from hf_mhc.config import has_mhc
from hf_mhc.connections import ConnectionModule, registry
from hf_mhc.core.mhc_connection import connection_modules
from hf_mhc.core.mhc_kinds import changed_options
from hf_mhc.diagnostics import Recorder, Report, verdicts
from hf_mhc.models.stacks import set_temperature

if TYPE_CHECKING:
    from transformers import Trainer

# The connections are judged once they have had this many steps after the warm-up.
_STEPS_TO_MOVE = 20
# The logged figures show the other problems plainly, but these two look like a healthy run.
_WARNED_VERDICTS = ("not_moved", "writes_collapsed")


class TemperatureSchedule(TrainerCallback):
    """Changes `mixing_temperature` linearly from `start` to `end`, over `steps` steps or else the whole run.

    It depends only on the step, so a resumed run continues it. A Transformers model saves the temperature reached
    in its config. For any other module, pass it as `mixing_temperature` when you build the module again.
    """

    def __init__(self, start: float = 2.0, end: float = 1.0, steps: int | None = None) -> None:
        for temperature in (start, end):
            options.validate({"mixing_temperature": temperature})
        if steps is not None and (type(steps) is not int or steps < 1):
            raise ValueError(f"steps must be a whole number, 1 or more, not {steps!r}. Leave it out for the whole run.")
        self.start = start
        self.end = end
        self.steps = steps

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, model: Any, **_: Any) -> None:
        all_options = [vars(connection.site.options) for _, connection in connection_modules(model)]
        if not all_options:
            raise ValueError("TemperatureSchedule needs an mHC model. Retrofit this one, or remove the callback.")
        if not any("mixing_temperature" in registry.in_effect(each) for each in all_options):
            name = "manifold" if all_options[0]["connection"] == "streams" else "connection"
            raise ValueError(f"{name}={all_options[0][name]!r} has no temperature. Remove the TemperatureSchedule.")
        if any(len(getattr(module, "peft_config", ())) > 1 for module in model.modules()):
            raise ValueError(
                "This model has several adapters, which share one temperature, so a TemperatureSchedule would change "
                "them all. Train this adapter on a model of its own."
            )
        self._set(model, state, state.global_step)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, model: Any, **_: Any) -> None:
        self._set(model, state, state.global_step)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, model: Any, **_: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            # Trainer has loaded the weights from the folder checkpoint-STEP, and they need that step's temperature.
            best_step = int(state.best_model_checkpoint.rpartition("-")[2])
            self._set(model, state, best_step)

    def _set(self, model: Any, state: TrainerState, step: int) -> None:
        progress = min(1.0, step / (self.steps or state.max_steps))
        _set_temperature(model, (1 - progress) * self.start + progress * self.end)


class DiagnosticsCallback(TrainerCallback):
    """Adds the summary of `hf_mhc.inspect` to each of the trainer's logs.

    The figures come from the first batch of each logged step, and need no pass of their own. The callback warns once if
    the connections do not move, and once if their write gates collapse.
    """

    def __init__(self, trainer: "Trainer") -> None:
        # This refuses a model without connections now, and not only when training starts.
        Recorder(trainer.model)
        self._recorder: Recorder | None = None
        self._figures: dict[str, float] = {}
        self._warned_of: set[str] = set()
        log = trainer.log
        training_step = trainer.training_step

        # Reporters such as TensorBoard run before any other callback, so `on_log` would add the figures too late.
        @functools.wraps(log)
        def log_with_figures(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            figures = self._figures
            self._figures = {}
            log(logs | figures, *args, **kwargs)

        @functools.wraps(training_step)
        def recorded_step(*args: Any, **kwargs: Any) -> Any:
            with self._recorder or contextlib.nullcontext():
                return training_step(*args, **kwargs)

        trainer.log = log_with_figures
        trainer.training_step = recorded_step

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, model: Any, **_: Any) -> None:
        step = state.global_step + 1
        interval = state.logging_steps
        if args.logging_strategy == "epoch":
            interval = math.ceil(state.max_steps / state.num_train_epochs)
        is_logged = step == state.max_steps or (args.logging_strategy != "no" and step % interval == 0)
        self._recorder = Recorder(model, once=True) if is_logged else None

    def on_step_end(self, args: Any, state: TrainerState, control: Any, model: Any, **_: Any) -> None:
        if self._recorder is None or not self._recorder.tokens:
            return
        report = self._recorder.report()
        self._recorder = None
        self._figures = {f"mhc/{name}": value for name, value in report.summary.items()}
        if "mixing_temperature" in report.options:
            self._figures["mhc/temperature"] = report.options["mixing_temperature"]
        first_judged_step = min(state.max_steps, args.get_warmup_steps(state.max_steps) + _STEPS_TO_MOVE)
        # The first step's figures are taken before any update, so they are never judged.
        if state.global_step >= max(2, first_judged_step) and state.is_world_process_zero:
            self._warn_of_problems(report, state.global_step)

    def _warn_of_problems(self, report: Report, step: int) -> None:
        for verdict in verdicts.judge(report.summary, report.sublayers, report.options):
            if verdict.name in _WARNED_VERDICTS and verdict.name not in self._warned_of:
                self._warned_of.add(verdict.name)
                warnings.warn(f"At step {step}: {verdict}", stacklevel=1)


def _set_temperature(module: Any, temperature: float) -> None:
    """Change the temperature of every connection in `module`, through the config where there is one."""
    if has_mhc(module):
        set_temperature(module, temperature)
    elif not isinstance(module, ConnectionModule):
        for child in module.children():
            _set_temperature(child, temperature)
    elif module.follows_config:
        changed = changed_options(module.site.options, {"mixing_temperature": temperature})
        module.move_to(module.site._replace(options=changed))
