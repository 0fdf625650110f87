"""The private names by which a Trainer pushes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer


def save_without_pushing(trainer: "Trainer") -> None:
    trainer.save_model(_internal_call=True)


def push_checkpoints_with(trainer: "Trainer", push: Callable[[str], None]) -> None:
    """`push` gets each checkpoint's folder, once that is saved."""
    trainer._push_from_checkpoint = push
