"""A Trainer's pushes. Its own send the whole output folder, with any data, logs and pickled arguments in it."""

import functools
import logging
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitInfo
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress

from hf_mhc._upstream import pushing as upstream
from hf_mhc.integrations import cards, hub

if TYPE_CHECKING:
    from transformers import Trainer

_LOGGER = logging.getLogger(__name__)
_QUEUE = ThreadPoolExecutor(1)  # Pushes go out in the order in which they were asked for.
_PICKLED_ARGUMENTS = "training_args.bin"  # With local paths, and any hub_token.


def take_over(trainer: "Trainer") -> None:
    """Give `trainer`'s card its mHC section, and send its pushes the way of `hf-mhc push`. It acts only once."""
    from transformers import Trainer

    if "create_model_card" in vars(trainer):
        return
    create_model_card = trainer.create_model_card

    @functools.wraps(create_model_card)
    def create_with_section(*args: Any, **kwargs: Any) -> None:
        create_model_card(*args, **kwargs)
        if trainer.is_world_process_zero():
            model = trainer.model
            adapted_class = model.public_class().__name__ if hasattr(model, "peft_config") else None
            cards.update_card_file(trainer.args.output_dir, model.config, _destination(trainer).repo_id, adapted_class)

    pushes, trainer.create_model_card = _Pushes(trainer), create_with_section
    if type(trainer).push_to_hub is Trainer.push_to_hub:
        trainer.push_to_hub = pushes.push_to_hub
    upstream.push_checkpoints_with(trainer, pushes.push_checkpoint)
    if trainer.args.push_to_hub and trainer.is_world_process_zero():
        hub.Repository(_destination(trainer))  # A public repository is refused before the training, not after it.


def _destination(trainer: "Trainer", **given: Any) -> hub.Destination:
    args = trainer.args
    name = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).resolve().name
    usual = hub.Destination(name, args.hub_private_repo, args.hub_token, args.hub_revision)
    return replace(usual, **{key: value for key, value in given.items() if value is not None})


class _Pushes:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        trainer = self.trainer
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        upstream.save_without_pushing(trainer)
        if not trainer.is_world_process_zero():
            return None
        where = _destination(trainer, commit_message=commit_message, token=token, revision=revision, private=private)
        trainer.create_model_card(**{"model_name": where.repo_id.rpartition("/")[2]} | kwargs)
        job = _QUEUE.submit(self._push, Path(trainer.args.output_dir), where)
        return job.result() if blocking else job

    def push_checkpoint(self, checkpoint: str) -> None:
        trainer, args = self.trainer, self.trainer.args
        if not trainer.is_world_process_zero() or args.hub_strategy == HubStrategy.END:
            return
        if not args.hub_always_push and trainer.push_in_progress and not trainer.push_in_progress.is_done():
            return
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        whole = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: Path(checkpoint).name}
        subfolder = whole.get(args.hub_strategy)
        # The checkpoint may be pruned while it is being sent.
        scratch = tempfile.TemporaryDirectory(prefix="_push-", dir=args.output_dir)
        left_out = shutil.ignore_patterns(_PICKLED_ARGUMENTS, ".*", *([] if subfolder else ["*.pt", "*.pth"]))
        copy = shutil.copytree(checkpoint, Path(scratch.name, "checkpoint"), ignore=left_out)
        if (card := Path(args.output_dir, cards.CARD_FILE)).is_file():
            shutil.copy(card, copy)
        where = _destination(trainer, commit_message=f"Training in progress, step {trainer.state.global_step}")

        def send() -> None:
            with scratch:
                try:
                    self._push(copy, where)
                    if subfolder:
                        _push_whole(copy, where, subfolder)
                except Exception as error:
                    _LOGGER.warning("%s was not pushed, and training goes on: %s", Path(checkpoint).name, error)

        trainer.push_in_progress = PushInProgress([_QUEUE.submit(send)])

    def _push(self, folder: Path, where: hub.Destination) -> CommitInfo:
        return hub.push_model(self.trainer.model, folder, where, tags=self.trainer.model.model_tags or ())


def _push_whole(checkpoint: Path, where: hub.Destination, subfolder: str) -> None:
    """With the optimizer's state, for a resume elsewhere."""
    repository = hub.Repository(where)
    paths = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != cards.CARD_FILE)
    files = repository.without_paths(checkpoint, (p.relative_to(checkpoint).as_posix() for p in paths), f"{subfolder}/")
    repository.commit(
        files, [name for name in repository.files if name.startswith(f"{subfolder}/") and name not in files]
    )
