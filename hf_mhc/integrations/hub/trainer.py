"""A Trainer's pushes. The original methods send the whole output folder, with any data, logs and pickled arguments.

These functions handle monkeypatches of `Trainer` itself, so a subclass that calls `super()` reaches them too.
"""

import dataclasses
import logging
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitInfo
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress

from hf_mhc._upstream import patches
from hf_mhc._upstream.pushing import save_without_pushing
from hf_mhc.integrations.hub import cards, model_files, rules
from hf_mhc.integrations.hub.cards import CARD_FILE, Card
from hf_mhc.integrations.hub.repository import Destination, Repository

if TYPE_CHECKING:
    from transformers import Trainer

_LOGGER = logging.getLogger(__name__)
_QUEUE = ThreadPoolExecutor(1)  # With one thread, pushes go out in the order in which they were requested.


def on_init_repository(call: patches.PatchedCall) -> None:
    """Raise before training begins if the push at its end would be refused."""
    trainer = call.instance
    if trainer.is_world_process_zero():
        given = {name: call.arguments.get(name) for name in ("token", "private")}
        repository = Repository(_destination(trainer, **given))
        if any(getattr(module, "peft_config", None) for module in _saved_modules(trainer.model)):
            rules.refuse_adapter_over_model(repository)


def on_push(call: patches.PatchedCall) -> CommitInfo | Future[CommitInfo] | None:
    """Save and push the model in place of `Trainer.push_to_hub`, and return the commit, or a future of it."""
    call.bound.apply_defaults()
    trainer = call.instance
    arguments = call.arguments
    output = Path(trainer.args.output_dir)
    trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
    # Saving and `create_model_card` overwrite the card in the output folder, so one that the user wrote is put back.
    is_main = trainer.is_world_process_zero()
    users_card = (output / CARD_FILE).read_bytes() if is_main and Card.in_folder(output).is_by_user() else None
    try:
        save_without_pushing(trainer, output)
        scratch = _save_to_scratch(trainer)
        if not is_main:
            scratch.cleanup()
            return None
        given = {name: arguments.get(name) for name in ("commit_message", "token", "revision", "private")}
        destination = _destination(trainer, **given)
        # TRL's `create_model_card` needs the repository's full name.
        trainer.hub_model_id = trainer.hub_model_id or Repository(destination).name
        trainer.create_model_card(**{"model_name": destination.repo_id.rpartition("/")[2]} | arguments["kwargs"])
        cards.mark_as_generated(output)
    finally:
        if users_card is not None:
            (output / CARD_FILE).write_bytes(users_card)
    if (output / CARD_FILE).is_file():
        shutil.copy(output / CARD_FILE, scratch.name)
    chosen = {name: value for name in ("license", "language") if (value := arguments["kwargs"].get(name))}
    job = _QUEUE.submit(_send, scratch, destination, trainer.model, chosen)
    return job.result() if arguments["blocking"] else job


def on_checkpoint(call: patches.PatchedCall) -> None:
    """Push the model in the background after a checkpoint, and the checkpoint too if `hub_strategy` asks for it."""
    trainer = call.instance
    checkpoint = Path(call.arguments["checkpoint_folder"])
    args = trainer.args
    if args.hub_strategy == HubStrategy.END:
        return
    # The save comes before the check below: all processes must take part in saving a sharded model, and only rank 0
    # knows whether the previous push is still running.
    scratch = _save_to_scratch(trainer)
    running = getattr(trainer, "push_in_progress", None)
    if not trainer.is_world_process_zero() or (running and not running.is_done() and not args.hub_always_push):
        scratch.cleanup()
        return
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    subfolders = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
    if args.hub_strategy in subfolders:
        # A copy is sent, because `save_total_limit` may delete the checkpoint during the upload.
        copy = Path(scratch.name, subfolders[args.hub_strategy])
        shutil.copytree(checkpoint, copy, ignore=shutil.ignore_patterns(".*"))
    destination = _destination(trainer, commit_message=f"Training in progress, step {trainer.state.global_step}")

    def send_or_warn() -> None:
        try:
            _send(scratch, destination, trainer.model)
        except Exception as error:
            _LOGGER.warning("%s was not pushed, and training goes on: %s", checkpoint.name, error)

    trainer.push_in_progress = PushInProgress([_QUEUE.submit(send_or_warn)])


def _destination(trainer: "Trainer", **given: Any) -> Destination:
    """Return the destination in the trainer's arguments, overridden by the `given` values that are not None."""
    args = trainer.args
    name = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).resolve().name
    usual = Destination(name, args.hub_private_repo, args.hub_token, args.hub_revision)
    return dataclasses.replace(usual, **{key: value for key, value in given.items() if value is not None})


def _saved_modules(model: Any) -> list[Any]:
    """List the modules that may save themselves. Without `save_pretrained`, Trainer saves all weights in one file."""
    return list(model.modules()) if hasattr(model, "save_pretrained") else []


def _save_to_scratch(trainer: "Trainer") -> tempfile.TemporaryDirectory[str]:
    """Save the model into an empty folder, which then holds what this save wrote and nothing else."""
    Path(trainer.args.output_dir).mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(prefix=rules.SCRATCH_PREFIX, dir=trainer.args.output_dir)
    save_without_pushing(trainer, Path(scratch.name))
    cards.mark_as_generated(Path(scratch.name))
    return scratch


def _send(
    scratch: tempfile.TemporaryDirectory[str],
    destination: Destination,
    model: Any,
    metadata: dict[str, Any] | None = None,
) -> CommitInfo:
    """Push everything in `scratch`, and then delete that folder."""
    with scratch as name:
        return rules.upload(Path(name), model_files.all_below(Path(name)), destination, model, metadata=metadata)
