"""What programs may rely on. A release may add lines to public-surface.txt, or optional arguments to a line."""

import dataclasses
import inspect
from pathlib import Path

import hf_mhc
from hf_mhc import options
from hf_mhc.app.arguments import build_parser
from hf_mhc.app.comparison import plan
from hf_mhc.diagnostics.report import Report
from hf_mhc.app.training import recipe

SECTIONS = {
    "": recipe.Recipe,
    "model.": recipe.ModelSection,
    "data.": recipe.DataSection,
    "temperature_schedule.": recipe.ScheduleSection,
    "compare.": plan.CompareSection,
    "compare.second_text.": plan.SecondText,
}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return inspect.Signature(parameters[parameters[0].name == "self" :])


def surface():
    for module in (hf_mhc, hf_mhc.manifolds):
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                yield f"{module.__name__}.{name}{signature(member.__init__ if inspect.isclass(member) else member)}"
    yield f"from_pretrained{signature(hf_mhc.MHCForCausalLM.from_pretrained)}"
    yield from (f"Report.{field.name}" for field in dataclasses.fields(Report))
    yield from (f"Report.{name}" for name in vars(Report) if not name.startswith("_") and name != "text")
    yield from (f"option {name} = {value!r}" for name, value in options.DEFAULTS.items())
    yield from (f"recipe {prefix}{key}" for prefix, section in SECTIONS.items() for key in section.model_fields)
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(["hf-mhc", command, *(name for a in parser._actions for name in a.option_strings or [a.dest])])


def test_it_is_as_published():
    assert list(surface()) == Path(__file__).with_name("public-surface.txt").read_text().splitlines()
