"""What programs may rely on. A release may add lines to public-surface.txt, or optional arguments to a line."""

import dataclasses
import inspect
from pathlib import Path

import hf_mhc
from hf_mhc import options
from hf_mhc.app import recipe
from hf_mhc.app.arguments import build_parser
from hf_mhc.app.comparison import plan
from hf_mhc.diagnostics.report import Report

SECTIONS = {
    "": recipe.Recipe,
    "model.": recipe.ModelSection,
    "data.": recipe.DataSection,
    "data.train[].": recipe.DataSource,
    "temperature_schedule.": recipe.ScheduleSection,
    "compare.": plan.CompareSection,
    "compare.second_text.": plan.SecondText,
}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return inspect.Signature([p for p in parameters if p.name != "self"])


def surface():
    for module in (hf_mhc, hf_mhc.manifolds):
        for name in module.__all__:
            member = getattr(module, name)
            if name in ("Connection", "ConnectionModule", "Manifold", "Options", "Role", "Site", "StreamConnection"):
                ours = [base for base in member.__mro__ if base.__module__.startswith("hf_mhc.")]
                own = sorted({*(each for base in ours for each in vars(base)), *getattr(member, "model_fields", ())})
                yield " ".join([f"hf_mhc.{name}:", *(each for each in own if not each.startswith(("_", "model_")))])
            elif callable(member):
                yield f"{module.__name__}.{name}{signature(member.__init__ if inspect.isclass(member) else member)}"
    yield f"from_pretrained{signature(hf_mhc.MHCForCausalLM.from_pretrained)}"
    yield from (f"Report.{field.name}" for field in dataclasses.fields(Report))
    yield from (f"Report.{name}" for name in vars(Report) if not name.startswith("_") and name != "text")
    yield from (f"option {name} = {value!r}" for name, value in options.defaults().items())
    yield from (f"recipe {prefix}{key}" for prefix, section in SECTIONS.items() for key in section.model_fields)
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(
            ["hf-mhc", command, *sorted(name for a in parser._actions for name in a.option_strings or [a.dest])]
        )


def test_it_is_as_published():
    assert sorted(surface()) == sorted(Path(__file__).with_name("public-surface.txt").read_text().splitlines())
