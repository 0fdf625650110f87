"""The manual's examples run as they stand, but with a tiny model in place of the real one."""

import re
import runpy
import sys

import nbclient
import nbformat
import pytest
import torch

import hf_mhc
from tests.support import manual, models, processes

DOCS = processes.ROOT / "docs"
# On these pages, an example goes on from the one before. The tutorial runs as a notebook.
EXAMPLES = {"extending.md": "".join(manual.examples("docs/extending.md"))} | {
    f"{page.name}-{index}": code
    for page in manual.PAGES
    for index, code in enumerate(manual.examples(page))
    if page.name not in ("extending.md", "tutorial.md")
}


@pytest.mark.parametrize("name", EXAMPLES)
@torch.compiler.set_stance("force_eager")  # Compilation has tests of its own.
def test_an_example_runs(name, plain_folder, own_registries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    exec(EXAMPLES[name].replace(models.SMOLLM2, str(plain_folder)), names)
    assert models.connections(names["model"])


def test_the_notebook_trains_inspects_and_reloads(plain_folder, tmp_path):
    text = (DOCS / "tutorial.ipynb").read_text().replace(models.SMOLLM2, str(plain_folder))
    notebook = nbformat.reads(text, as_version=4)
    check = "assert after < before and report.verdict == 'well' and isinstance(generate.model, hf_mhc.MHCForCausalLM)"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=tmp_path)
    assert (tmp_path / "out/tutorial-model/model.safetensors").is_file()


def test_what_is_generated_is_up_to_date():
    for name, make in runpy.run_path(DOCS / "generate.py")["GENERATED"].items():
        assert (DOCS / name).read_text() == make(), "Run make docs."


def test_the_site_builds_with_every_public_name_and_no_broken_link(tmp_path):
    processes.run(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=processes.ROOT)
    shown = set(re.findall(r'<h3 id="hf_mhc[\w.]*\.(\w+)"', (tmp_path / "reference/index.html").read_text()))
    assert set(hf_mhc.__all__) - shown == {"manifolds", "nn"}


def test_the_readmes_links_lead_to_files():
    links = re.findall(r"\]\((?!https:|#)([^)#]+)", (processes.ROOT / "README.md").read_text())
    assert links and [link for link in links if not (processes.ROOT / link).exists()] == []
