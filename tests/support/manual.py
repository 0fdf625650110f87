"""The manual's examples."""

import re
import shlex

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for block in examples(page, "sh") for line in block.splitlines()]
