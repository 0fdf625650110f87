"""`transformers serve` looks a checkpoint's architecture up in the transformers package, and nowhere else."""

import sys


def expose(architecture: type) -> None:
    # Transformers replaces its own module object while importing, so the server may hold an earlier one.
    current = sys.modules["transformers"]
    loader = sys.modules.get("transformers.cli.serving.model_manager")
    for package in (current, getattr(loader, "transformers", current)):
        setattr(package, architecture.__name__, architecture)
