"""What programs may rely on, which is what the manual shows.

A release may add lines to public-surface.txt, or optional arguments to a line. To write the file again, run
`python -m tests.stored.test_public_surface`.
"""

import dataclasses
import inspect
from pathlib import Path

import hf_mhc
from hf_mhc import options
from hf_mhc.app import recipe
from hf_mhc.app.arguments import build_parser
from hf_mhc.app.comparison import plan
from hf_mhc.connections.base import Mappings
from hf_mhc.diagnostics.mappings import Recording
from hf_mhc.diagnostics.report import Report

PUBLISHED = Path(__file__).with_name("public-surface.txt")

# Users subclass these classes. Only the members that the manual describes are public, each where it is introduced.
MEMBERS = {
    "ConnectionModule": ["needs_token_ids", "resized", "roles", "start"],
    "Connection": [
        *["Options", "enter", "read", "write", "exit"],
        *["add", "boundaries", "mappings", "measure", "settle", "starts_exactly", "unused", "write_in_turn"],
    ],
    "StreamConnection": ["weights"],
    "Manifold": ["backward", "forward", "has_temperature", "most_streams", "rate_factor", "start", "unit_sums"],
    "Options": [],  # Its fields are listed as options.
}
METHODS = {
    "from_pretrained": hf_mhc.MHCForCausalLM.from_pretrained,
    "Recording.passes": Recording.passes,
    "hf_mhc.nn.HyperConnection.forward": hf_mhc.nn.HyperConnection.forward,
    "hf_mhc.nn.HyperConnection.mappings": hf_mhc.nn.HyperConnection.mappings,
}
SECTIONS = {
    "": recipe.Recipe,
    "model.": recipe.ModelSection,
    "data.": recipe.DataSection,
    "data.train[].": recipe.DataSource,
    "temperature_schedule.": recipe.ScheduleSection,
    "training.parallelism_config.": recipe.Parallelism,
    "compare.": plan.CompareSection,
    "compare.second_text.": plan.SecondText,
}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return inspect.Signature([p for p in parameters if p.name != "self"])


def python_names():
    for module in (hf_mhc, hf_mhc.manifolds, hf_mhc.nn):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if name in MEMBERS:
                yield path
                for member in MEMBERS[name]:
                    found = getattr(value, member)
                    yield f"{path}.{member}{signature(found) if inspect.isroutine(found) else ''}"
            elif hasattr(value, "_fields"):
                yield f"{path}: {' '.join(value._fields)}"
            elif callable(value):
                yield f"{path}{signature(value.__init__ if inspect.isclass(value) else value)}"
    yield from (f"{name}{signature(method)}" for name, method in METHODS.items())
    yield f"Mappings: {' '.join(Mappings._fields)}"
    report = {*(field.name for field in dataclasses.fields(Report)), *vars(Report)}
    yield from (f"Report.{name}" for name in report if not name.startswith("_"))


def surface():
    yield from python_names()
    yield from (f"option {name} = {value!r}" for name, value in options.defaults().items())
    yield from (f"recipe {prefix}{key}" for prefix, section in SECTIONS.items() for key in section.model_fields)
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(
            ["hf-mhc", command, *sorted(name for a in parser._actions for name in a.option_strings or [a.dest])]
        )


def test_it_is_as_published():
    assert sorted(surface()) == sorted(PUBLISHED.read_text().splitlines())


if __name__ == "__main__":
    PUBLISHED.write_text("".join(f"{line}\n" for line in sorted(surface())))
