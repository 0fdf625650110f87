"""Which process of a distributed run writes files."""

from typing import Any

import torch.distributed


def is_writer(kwargs: dict[str, Any]) -> bool:
    """Tell whether this process writes the files of a `save_pretrained` call that has these arguments."""
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    return is_first and bool(kwargs.get("is_main_process", True))
