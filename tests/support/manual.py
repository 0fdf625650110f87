"""Read the examples and commands out of the manual."""

import re
import shlex
import sys
import types

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    """Return the code of each of a page's fences in this language."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """Return each shell command of a page, as a list of words."""
    lines = "".join(examples(page, "sh") + examples(page, "console")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def own_kinds():
    """Register the kinds of docs/extending.md, and return their code as a module that the compiler can import."""
    module = sys.modules["own_kinds"] = types.ModuleType("own_kinds")
    exec("".join(code for code in examples("docs/extending.md") if "register_connection" in code), vars(module))
    return module
