"""Write the parts of the manual that have their source elsewhere: two tables, and the notebook."""

import csv
import json
import re
from pathlib import Path

import jupytext

from hf_mhc import options
from hf_mhc.models.families import FAMILIES, WRAPPERS

DOCS = Path(__file__).parent


def models_page() -> str:
    rows = ["| option | default | values | meaning |", "|---|---|---|---|"]
    for name, field in options.BUILT_IN.items():
        rows.append(f"| `{name}` | `{json.dumps(field.default)}` | {options.allowed(field)} | {field.description} |")
    page = (DOCS / "models.md").read_text(encoding="utf-8")
    return re.sub(r"(?m)^\| option \|.*\n(\|.*\n)+", lambda _: "\n".join(rows) + "\n", page)


def families_page() -> str:
    by_outcome: dict[str, list[str]] = {}
    with (DOCS / "figures/model-types.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["model_type"] not in FAMILIES | WRAPPERS:
                by_outcome.setdefault(row["outcome"], []).append(row["model_type"])
    rows = ["| outcome | count | types |", "|---|---|---|"]
    for outcome, names in sorted(by_outcome.items(), key=lambda item: (item[0] != "supported", -len(item[1]))):
        rows.append(f"| {outcome} | {len(names)} | {' '.join(f'`{name}`' for name in names)} |")
    page = (DOCS / "families.md").read_text(encoding="utf-8")
    return re.sub(r"(?m)^\| outcome \|.*\n(\|.*\n)+", lambda _: "\n".join(rows) + "\n", page)


def notebook() -> str:
    content = jupytext.read(DOCS / "tutorial.md")
    content.metadata = {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}}
    for index, cell in enumerate(content.cells):
        cell.id, cell.metadata = f"cell-{index}", {}
    return json.dumps(content, indent=1, sort_keys=True) + "\n"


GENERATED = {"models.md": models_page, "families.md": families_page, "tutorial.ipynb": notebook}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (DOCS / name).write_text(make(), encoding="utf-8")
