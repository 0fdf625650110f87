"""The push at the end of a recipe's run."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_mhc.integrations import hub


def push_run(folder: Path, training: Mapping[str, Any]) -> None:
    """Push a finished run to where the recipe's `training` section says. An error gives the command to try again."""
    repo = training.get("hub_model_id") or folder.resolve().name
    private, revision = training.get("hub_private_repo"), training.get("hub_revision")
    try:
        hub.push(folder, hub.Destination(repo, private, training.get("hub_token"), revision))
    except Exception as error:
        retry = ["hf-mhc", "push", str(folder), repo]
        if private:
            retry.append("--private")
        if revision:
            retry += ["--revision", str(revision)]
        raise OSError(
            f"The model is saved, but the push failed: {error}\nTo try again, run: {shlex.join(retry)}"
        ) from error
