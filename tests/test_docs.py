"""The manual's Python examples run, with a tiny model in place of the real one."""

import re

import datasets
import pytest
import torch
from transformers import TrainingArguments

from hf_mhc.models.families import FAMILIES
from tests.support import models, processes

PAGES = [processes.ROOT / "README.md", *sorted(processes.ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
@torch.compiler.set_stance("force_eager")  # Compilation has tests of its own.
def test_an_example_runs(name, plain_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FAMILIES, "my_model", None)  # So that the example's entry is removed again.
    rows = models.IDS.tolist()
    given = {
        "args": TrainingArguments("run", max_steps=2, use_cpu=True),
        "data": datasets.Dataset.from_dict({"input_ids": rows, "labels": rows}),
        "model": models.plain(),
    }
    exec(EXAMPLES[name].replace(models.SMOLLM2, str(plain_folder)), given)
    assert any("_hc." in key for key in given["model"].state_dict())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
