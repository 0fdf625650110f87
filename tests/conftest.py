"""Fixtures for all tests: seeds, tiny saved models, and the command line."""

import contextlib
import gc
import json
import os
from unittest import mock

import pytest
import torch
from hypothesis import settings

from hf_mhc.app import plugins
from hf_mhc.cli import main
from tests.support import models, processes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fast_garbage_collection():
    """Hide existing objects from the garbage collector. Each Trainer run collects, which would take up to a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def plain_folder(tmp_path_factory):
    """Return the folder of a tiny plain Llama with a tokenizer. Tests must not write to it."""
    return models.save(models.plain(), tmp_path_factory.mktemp("models") / "plain")


@pytest.fixture(scope="session")
def moved_folder(tmp_path_factory):
    """Return the folder of `models.moved()` with a tokenizer. Tests must not write to it."""
    return models.save(models.moved(), tmp_path_factory.mktemp("models") / "moved")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Return a function that runs `hf-mhc` in the checkout, and asserts its exit status.

    The function returns the command's stdout, or its stderr if the expected `status` is not 0.
    """
    monkeypatch.chdir(processes.ROOT)

    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return output.err if status else output.out

    return call


@pytest.fixture
def train(cli, plain_folder, tmp_path):
    """Return a function that trains a shipped recipe at a tiny size, and returns its metrics, or else its stderr."""

    def call(recipe, *overrides, status=0):
        source = "tokenizer" if "scratch" in recipe else "name_or_path"
        small = ["training.max_steps=12", "data.max_length=48", "training.use_cpu=true"]
        paths = [f"model.{source}={plain_folder}", f"training.output_dir={tmp_path / 'out'}"]
        output = cli("train", f"recipes/{recipe}.yaml", *small, *paths, "--json", *overrides, status=status)
        return output if status else json.loads(output)

    return call


@pytest.fixture
def own_registries():
    """Remove, after the test, any kinds of connection and manifolds that it has registered."""
    with contextlib.ExitStack() as stack:
        for table in plugins._registries():
            stack.enter_context(mock.patch.dict(table))
        yield
