"""The private argument by which a Trainer saves without a push."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer


def save_without_pushing(trainer: "Trainer", folder: Path) -> None:
    """Save the trainer's model in `folder`, without the push that `push_to_hub=True` would add."""
    trainer.save_model(str(folder), _internal_call=True)
