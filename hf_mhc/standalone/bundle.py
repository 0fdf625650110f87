"""Join one module of this package with the definitions that it reaches, as a single file that imports none of it."""

import ast
import collections
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from hf_mhc.standalone.simplify import Simplifier, assigned_names

_PACKAGE = "hf_mhc"


class Name(NamedTuple):
    """A definition in a module, or without a `name` the module itself."""

    module: str
    name: str = ""


@dataclass(frozen=True)
class Choices:
    """What a bundle does other than copy.

    Attributes:
        root: The module whose public classes are wanted. It comes last.
        appended: More source for some modules. A definition there replaces the module's own.
        stand_ins: For a definition's full name, the one in the root that takes its place.
        known: For an expression, as `ast.unparse` writes it, a simpler one with the value that it has in the bundle.
        members: Methods to keep although nothing names them, as True, or to leave out, as False.
    """

    root: str
    appended: Mapping[str, str]
    stand_ins: Mapping[str, str]
    known: Mapping[str, str]
    members: Mapping[str, bool]


def source_of(module: str) -> str | None:
    *folders, last = module.split(".")
    if not module.startswith(f"{_PACKAGE}."):
        return None
    paths = (resources.files(_PACKAGE).joinpath(*folders[1:], *end) for end in ([f"{last}.py"], [last, "__init__.py"]))
    return next((path.read_text(encoding="utf-8") for path in paths if path.is_file()), None)


class _Module:
    def __init__(self, source: str) -> None:
        self.lines, self.tree = source.splitlines(), ast.parse(source)
        self.definitions = {name: node for node in self.tree.body for name in _defined(node)}
        self.imports: dict[str, Name] = {}
        for node in self.tree.body:
            if isinstance(node, ast.ImportFrom):
                self.imports |= {each.asname or each.name: Name(node.module or "", each.name) for each in node.names}
            elif isinstance(node, ast.Import):
                self.imports |= {each.name: Name(each.name) for each in node.names}


class Bundle:
    """A class keeps only those members that some kept code names."""

    def __init__(self, choices: Choices) -> None:
        self.choices, self.simplifier = choices, Simplifier(choices.known)
        self.modules: dict[str, _Module] = {}
        self.kept: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        self.needs: dict[str, set[str]] = collections.defaultdict(set)
        self.uses: dict[Name, list[tuple[ast.Name, Collection[str]]]] = collections.defaultdict(list)
        self.foreign: dict[str, Name] = {}
        self.attributes = {"forward"}
        self.unnamed: list[tuple[str, ast.ClassDef, ast.stmt]] = []
        for name, node in self._module(choices.root).definitions.items():
            if isinstance(node, ast.ClassDef):
                self._keep(Name(choices.root, name))
        while named := [each for each in self.unnamed if self._is_wanted(*each)]:
            self.unnamed = [each for each in self.unnamed if each not in named]
            for module, _, member in named:
                self._follow(module, member)
        for _, owner, member in self.unnamed:
            owner.body = [each for each in owner.body if each is not member] or [ast.Pass()]
        self._rename()

    def text(self) -> str:
        parts = [f'"""{ast.get_docstring(self._module(self.choices.root).tree)}\n"""', self._imports()]
        for module in self._in_order(self.choices.root, set()):
            nodes, lines = sorted(self.kept[module], key=lambda node: node.lineno), self.modules[module].lines
            for are_constants, group in itertools.groupby(nodes, lambda node: isinstance(node, ast.Assign)):
                gap = "\n" if are_constants else "\n\n"
                parts.append(gap.join(self.simplifier.written(node, lines) for node in group))
        return "\n\n".join(parts) + "\n"

    def _module(self, name: str) -> _Module:
        if name not in self.modules:
            self.modules[name] = _Module(f"{source_of(name)}\n{self.choices.appended.get(name, '')}")
        return self.modules[name]

    def _resolve(self, module: str, name: str) -> Name | None:
        """What a global name means in `module`. None for a builtin."""
        if stand_in := self.choices.stand_ins.get(f"{module}.{name}"):
            return Name(self.choices.root, stand_in)
        own = self._module(module)
        if name in own.definitions:
            return Name(module, name)
        found = own.imports.get(name)
        if found is None or not found.module.startswith(_PACKAGE):
            return found
        inner = f"{found.module}.{found.name}"
        return Name(inner) if source_of(inner) is not None else self._resolve(*found)

    def _keep(self, name: Name) -> None:
        node = self._module(name.module).definitions[name.name]
        self.uses.setdefault(name, [])
        if node in self.kept[name.module]:
            return
        self.kept[name.module].append(node)
        self.simplifier.simplify(node)
        if isinstance(node, ast.ClassDef):
            self.unnamed += [(name.module, node, member) for member in node.body]
        for part in [*node.bases, *node.decorator_list] if isinstance(node, ast.ClassDef) else [node]:
            self._follow(name.module, part)

    def _is_wanted(self, module: str, owner: ast.ClassDef, member: ast.stmt) -> bool:
        names = list(_defined(member))
        if not names or isinstance(member, ast.AnnAssign):
            return True
        is_named = module == self.choices.root or any(name in self.attributes or name[:2] == "__" for name in names)
        return self.choices.members.get(f"{owner.name}.{names[0]}", is_named)

    def _follow(self, module: str, part: ast.AST) -> None:
        """Keep what `part` names, and turn each `module.name` into a plain name."""
        local = _locals(part)
        pending = [part]
        while pending:
            node = pending.pop()
            head = node.value if isinstance(node, ast.Attribute) else node
            is_global = isinstance(head, ast.Name) and head.id not in local and isinstance(head.ctx, ast.Load)
            target = self._resolve(module, head.id) if is_global and isinstance(head, ast.Name) else None
            if isinstance(node, ast.Attribute) and target and not target.name and target.module.startswith(_PACKAGE):
                target = self._resolve(target.module, node.attr)
                node.__class__, vars(node)["id"] = ast.Name, node.attr  # type: ignore[assignment]
            if isinstance(node, ast.Name) and target and target.module.startswith(_PACKAGE):
                self.uses[target].append((node, local))
                self.needs[module].add(target.module)
                self._keep(target)
            elif isinstance(node, ast.Name) and target:
                self.foreign[node.id] = target
            elif isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.attributes.add(node.value)
            annotation = getattr(node, "annotation", None)
            pending += [child for child in ast.iter_child_nodes(node) if child is not annotation]

    def _rename(self) -> None:
        """A name that would mean two things in one file gets its module's in front."""
        counts = collections.Counter([*(name.name for name in self.uses), *self.foreign])
        for (module, name), uses in self.uses.items():
            clashes = counts[name] > 1 or any(name in local for _, local in uses)
            if clashes and module != self.choices.root:
                node, name = self.modules[module].definitions[name], f"{module.rpartition('.')[2]}_{name.lstrip('_')}"
                if isinstance(node, ast.Assign):
                    node.targets = [ast.Name(name)]
                else:
                    vars(node)["name"] = name
            for use, _ in uses:
                use.id = name

    def _imports(self) -> str:
        names = collections.defaultdict(list)
        for alias, (module, name) in sorted(self.foreign.items()):
            names[f"from {module} import" if name else "import"].append(
                alias if alias == (name or module) else f"{name} as {alias}"
            )
        lines = [f"{start} {', '.join(each)}" for start, each in names.items()]
        return "\n".join(
            ["from __future__ import annotations", *sorted(lines, key=lambda line: (line[0] == "f", line))]
        )

    def _in_order(self, module: str, seen: set[str]) -> Iterator[str]:
        seen.add(module)
        for needed in sorted(self.needs[module]):
            if needed not in seen:
                yield from self._in_order(needed, seen)
        yield module


def _defined(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        yield from assigned_names(node)


def _locals(node: ast.AST) -> set[str]:
    """Every name that is bound anywhere within `node`."""
    inner = [each for each in ast.walk(node) if each is not node]
    found = {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    found |= {each.arg for each in inner if isinstance(each, ast.arg)}
    return found | {each.name for each in inner if isinstance(each, ast.FunctionDef)}
