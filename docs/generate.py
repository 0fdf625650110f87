"""Write the parts of the manual that have their source elsewhere: the tables, and the notebook."""

import csv
import json
import re
from collections.abc import Callable, Mapping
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


Row = dict[str, str]

# Each of these maps a value in a CSV file of `make figures` to its heading in the table.
CONTENDERS = {
    "four streams": "hf-mhc, four Sinkhorn streams (the default)",
    "grouped": "hf-mhc, two grouped streams",
    "hyper-connections": "`hyper-connections`",
    "hyper-connections, compiled": "`hyper-connections`, compiled",
    "DeepSeek-V4": "DeepSeek-V4's connection in Transformers",
    "DeepSeek-V4, compiled": "DeepSeek-V4's connection, compiled",
}
OTHER_MODELS = {"gpt": "a GPT of width 384", "vit": "ViT-B/16", "whisper": "Whisper-tiny"}
NATIVE_MODELS = {"deepseek_v4": "DeepSeek-V4", "glm5_next": "GLM-5.3", "hy_v4": "Hunyuan V4", "qwen4": "Qwen4"}
NATIVE_MEASURES = {
    "two connections, forward and backward": "time, forward and backward",
    "two connections, 16 steps": "time, decoding",
    "two connections, kept": "memory saved for the backward pass",
}
RECOMMENDED_STUDIES = {
    "code/comparison": "code, 1.2M tokens",
    "code/twice": "code, 2.5M tokens",
    "prose/comparison": "prose, 1.2M tokens",
    "prose/twice": "prose, 2.5M tokens",
}
DEFAULT_STUDIES = {
    "code/default": "code, 1.2M tokens",
    "code/default-twice": "code, 2.5M tokens",
    "prose/default": "prose, 1.2M tokens",
}
SIZES = {"llama-320": "Llama, width 320", "qwen3-1024": "Qwen3, width 1,024"}


def read_figures(name: str) -> list[Row]:
    with (DOCS / f"figures/{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def pivot(
    corner: str,
    lines: Mapping[str, str],
    columns: Mapping[str, str],
    figures: Mapping[tuple[str, str], Row],
    cell: Callable[[Row], str],
) -> str:
    """Return a Markdown table of `figures`, whose keys are a key of `lines` and a key of `columns`."""
    table = [[corner, *columns.values()], ["---"] * (len(columns) + 1)]
    for line, heading in lines.items():
        table.append(
            [heading, *(cell(figures[line, column]) if (line, column) in figures else "" for column in columns)]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def ratio(row: Row) -> str:
    return f"{float(row['ratio']):.2f}"


def ratio_and_quartiles(row: Row) -> str:
    if row["ratio_low"] == row["ratio_high"]:
        return ratio(row)
    return f"{ratio(row)} ({float(row['ratio_low']):.2f} to {float(row['ratio_high']):.2f})"


def machine(rows: list[Row]) -> str:
    threads = "one thread" if rows[0]["threads"] == "1" else f"{rows[0]['threads']} threads"
    return f"in fp32 on {threads} of one CPU ({rows[0]['cpu']})"


def cost_table(cell: Callable[[Row], str]) -> str:
    rows = read_figures("cost")
    measures = {row["measure"]: row["measure"] for row in rows}
    figures = {(row["contender"], row["measure"]): row for row in rows}
    table = pivot("against the plain model", CONTENDERS, measures, figures, cell)
    model = rows[0]["model"].rpartition("/")[2]
    return (
        f"{table}\n\nThese are ratios of time and of peak memory for {model} with {rows[0]['tokens']} tokens,\n"
        f"{machine(rows)}. The other implementations have four Sinkhorn streams."
    )


def interfaces_table() -> str:
    def cell(row: Row) -> str:
        # Beside a compilation the plain model's time is next to nothing, so a ratio would say little.
        return f"{float(row['value']) / 1e3:.1f} s" if row["measure"].startswith("first") else ratio_and_quartiles(row)

    rows = read_figures("interfaces")
    figures = {(row["measure"], row["model"]): row for row in rows if row["contender"] == "mHC"}
    measures = {measure: measure for measure, _ in figures}
    return f"{pivot('against the plain model', measures, SIZES, figures, cell)}\n\nMeasured {machine(rows)}."


def other_models_table() -> str:
    rows = [row for row in read_figures("other-models") if row["contender"] != "plain"]
    figures = {(row["model"], f"{row['contender']}, {row['mode']}"): row for row in rows}
    models = {row["model"]: f"{OTHER_MODELS[row['model']]}, {row['batch']}" for row in rows}
    table = pivot("a training step", models, {column: column for _, column in figures}, figures, ratio_and_quartiles)
    return f"{table}\n\nMeasured {machine(rows)}."


def native_table() -> str:
    rows = read_figures("native")
    figures = {(row["model"], row["measure"]): row for row in rows if row["contender"] == "fused"}
    table = pivot("fused against eager", NATIVE_MODELS, NATIVE_MEASURES, figures, ratio_and_quartiles)
    return f"{table}\n\nMeasured {machine(rows)}."


def host_table() -> str:
    rows = [row for row in read_figures("host-time") if row["part"] == "stub"]
    figures = {(row["measure"], row["contender"]): row for row in rows}
    measures = {measure: measure for measure, _ in figures}
    contenders = {contender: contender for _, contender in figures}
    corner = "the host's microseconds for a layer"
    table = pivot(corner, measures, contenders, figures, lambda row: f"{float(row['microseconds_a_layer']):,.0f}")
    return f"{table}\n\nMeasured {machine(rows)}."


def study_loss(row: Row, part: str) -> str:
    """Return the plain model's loss on a part of the tokens, or another method's difference from it."""
    if row["verdict"] == "baseline":
        return f"{float(row[f'{part}_loss']):.3f}"
    return study_difference(row, part)


def study_difference(row: Row, part: str) -> str:
    difference = float(row[f"{part}_difference"])
    return f"{difference:+.3f} ± {float(row[f'{part}_high']) - difference:.3f}"


def study_table(studies: Mapping[str, str], probes: Mapping[str, str]) -> str:
    """Return a row for each method of these comparisons, with its losses, and these probes for each seed."""
    runs = read_figures("pretraining-runs")
    headings = ["run", "method", "all tokens", "copies", "other tokens", *probes.values()]
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    for study, heading in studies.items():
        for row in (row for row in read_figures("pretraining") if row["study"] == study):
            seeds = [run for run in runs if (run["study"], run["method"]) == (study, row["method"])]
            cells = [heading if row["verdict"] == "baseline" else "", row["method"]]
            cells += [study_loss(row, part) for part in ("eval", "copy", "other")]
            cells += [", ".join(f"{float(run[probe]):.2f}" for run in seeds if run[probe]) for probe in probes]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def equal_time_table() -> str:
    """Return each timed method's time against the plain model's, and the difference in loss after the same time."""
    headings = RECOMMENDED_STUDIES | DEFAULT_STUDIES
    lines = ["| run | method | time for a step, against plain | loss at equal time |", "|---" * 4 + "|"]
    for row in read_figures("pretraining-time"):
        cells = [
            headings[row["study"]],
            row["method"],
            f"{float(row['step_ratio']):.2f}",
            study_difference(row, "time"),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def results_page() -> str:
    copying = {"copying": "copying"}
    gates = copying | {"attn_write_gate": "attention's write gate"}
    blocks = {
        "recommended": study_table(RECOMMENDED_STUDIES, copying),
        "default": study_table(DEFAULT_STUDIES, copying),
        "equal-time": equal_time_table(),
        "write-gates": study_table({"code/write-gates": "code, 1.5M tokens"}, gates),
    }
    return filled(DOCS / "results.md", blocks)


def filled(page: Path, blocks: Mapping[str, str]) -> str:
    """Return the page with each block's text between the lines `<!-- name -->` and `<!-- /name -->`."""

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->\n\n{blocks[name]}\n\n<!-- /{name} -->" if name in blocks else match[0]

    return re.sub(r"(?s)<!-- ([\w-]+) -->\n.*?<!-- /\1 -->", fill, page.read_text(encoding="utf-8"))


def performance_page() -> str:
    blocks = {
        "cost": cost_table(ratio_and_quartiles),
        "interfaces": interfaces_table(),
        "other-models": other_models_table(),
        "native": native_table(),
        "host-time": host_table(),
    }
    return filled(DOCS / "performance.md", blocks)


def readme() -> str:
    return filled(DOCS.parent / "README.md", {"cost": cost_table(ratio)})


def notebook() -> str:
    content = jupytext.read(DOCS / "tutorial.md")
    content.metadata = {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}}
    for index, cell in enumerate(content.cells):
        cell.id, cell.metadata = f"cell-{index}", {}
    return json.dumps(content, indent=1, sort_keys=True) + "\n"


GENERATED = {
    "models.md": models_page,
    "families.md": families_page,
    "performance.md": performance_page,
    "results.md": results_page,
    "../README.md": readme,
    "tutorial.ipynb": notebook,
}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (DOCS / name).write_text(make(), encoding="utf-8")
