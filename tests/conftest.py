import os

import pytest
import torch
from hypothesis import settings

from tests.support import models

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def plain_folder(tmp_path_factory):
    """A tiny Llama with a tokenizer. Tests only read it."""
    return models.save(models.plain(), tmp_path_factory.mktemp("models") / "plain")


@pytest.fixture(scope="session")
def moved_folder(tmp_path_factory):
    """`models.moved()`, saved with a tokenizer. Tests only read it."""
    return models.save(models.moved(), tmp_path_factory.mktemp("models") / "moved")
