"""The manual's examples."""

import re
import shlex
import sys
import types

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for block in examples(page, "sh") for line in block.splitlines()]


def own_kinds():
    """Register the kinds of docs/extending.md. Returns its code as a module, which the compiler can import."""
    module = sys.modules["own_kinds"] = types.ModuleType("own_kinds")
    exec("".join(code for code in examples("docs/extending.md") if "register_connection" in code), vars(module))
    return module
