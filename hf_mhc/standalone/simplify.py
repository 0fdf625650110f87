"""Shorten a definition for a reader: no annotations, and no branch that a known value rules out."""

import ast
import itertools
import re
from collections.abc import Iterator, Mapping

_BLOCKS = ("body", "orelse")


def assigned_names(node: ast.Assign | ast.AnnAssign) -> Iterator[str]:
    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
        yield from (each.id for each in getattr(target, "elts", [target]) if isinstance(each, ast.Name))


class Simplifier(ast.NodeTransformer):
    """`known` maps an expression to its value. A statement that is known to be None is left out."""

    def __init__(self, known: Mapping[str, str]) -> None:
        self.known, self.unmet = known, set(known)
        self.originals: dict[ast.stmt, str] = {}

    def simplify(self, definition: ast.stmt) -> None:
        statements = (node for node in ast.walk(definition) if isinstance(node, ast.stmt))
        self.originals |= {node: ast.dump(node) for node in statements if not hasattr(node, "body")}
        self.visit(definition)

    def written(self, definition: ast.stmt, source: list[str]) -> str:
        """A statement keeps the comment above it, and its own lines if nothing in it has changed."""
        whole = ast.Module([definition], [])
        for node, field in itertools.product(list(ast.walk(whole)), _BLOCKS):
            if isinstance(block := getattr(node, field, None), list):
                setattr(node, field, [line for each in block for line in self._as_it_stood(each, source)])
        return re.sub(r":\n\n", ":\n", ast.unparse(ast.fix_missing_locations(whole)))

    def _as_it_stood(self, node: ast.stmt, source: list[str]) -> Iterator[ast.stmt]:
        if not hasattr(node, "lineno") or _is_docstring(node):
            yield node
            return
        above = itertools.takewhile(lambda line: line.lstrip().startswith("# "), reversed(source[: node.lineno - 1]))
        yield from (ast.Expr(ast.Name(line.strip())) for line in reversed(list(above)))
        if node in self.originals and self.originals[node] == ast.dump(node):
            lines = source[node.lineno - 1 : node.end_lineno]
            yield ast.Expr(
                ast.Name("\n".join(line.split("  # type:")[0].split("  # fmt:")[0] for line in lines).strip())
            )
        else:
            yield node

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt] | None:
        if isinstance(node, ast.Call | ast.Compare | ast.Attribute | ast.Name | ast.Assign | ast.Subscript):
            text = ast.unparse(node)
            if text in self.known and not isinstance(getattr(node, "ctx", None), ast.Store):
                self.unmet.discard(text)
                return None if isinstance(node, ast.Assign) else ast.parse(self.known[text], mode="eval").body
        result: ast.AST | list[ast.stmt] | None = super().visit(node)
        for field in _BLOCKS:
            if isinstance(block := getattr(node, field, None), list):
                last = next((index for index, each in enumerate(block) if isinstance(each, ast.Return)), len(block))
                setattr(node, field, block[: last + 1] or ([ast.Pass()] if field == "body" else []))
        return result

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        # A record's fields need their annotations.
        is_record = bool(node.decorator_list) or "NamedTuple" in map(ast.unparse, node.bases)
        fields = [each for each in node.body if is_record and isinstance(each, ast.AnnAssign)]
        members = (each if each in fields else self.visit(each) for each in _with_summary(node.body))
        node.body = [each for each in members if isinstance(each, ast.stmt)]
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST | None:
        node.returns, node.body = None, _with_summary(node.body)
        decorators = list(map(ast.unparse, node.decorator_list))
        if "abstractmethod" in decorators or ast.unparse(node.body[-1]) == "raise NotImplementedError":
            return None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | list[ast.stmt] | None:
        if node.value is None:
            return None
        # In place, because a definition is known by its node.
        node.__class__, vars(node)["targets"] = ast.Assign, [node.target]  # type: ignore[assignment]
        del node.annotation
        return self.visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        self.generic_visit(node)
        return None if _truth(node.value) is False else node

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        node.items = [item for item in node.items if _truth(item.context_expr) is None]
        return node if node.items else node.body

    def visit_For(self, node: ast.For) -> ast.AST | None:
        self.generic_visit(node)
        conditions = (test for each in getattr(node.iter, "generators", ()) for test in each.ifs)
        return None if False in map(_truth, conditions) else node

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        truth = _truth(node.test)
        return node if truth is None else node.body if truth else node.orelse

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        return {True: node.body, False: node.orelse, None: node}[_truth(node.test)]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        truth = _truth(node.operand)
        return ast.Constant(not truth) if isinstance(node.op, ast.Not) and truth is not None else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """Only for conditions, whose parts have no effects: a bool anywhere in one may decide it."""
        self.generic_visit(node)
        deciding, truths = isinstance(node.op, ast.Or), list(map(_bool, node.values))
        if deciding in truths:
            return ast.Constant(deciding)
        node.values = [value for value, truth in zip(node.values, truths, strict=True) if truth is None]
        return node if len(node.values) > 1 else next(iter(node.values), ast.Constant(not deciding))


def _bool(node: ast.AST) -> bool | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, bool) else None


def _truth(node: ast.AST) -> bool | None:
    return bool(node.value) if isinstance(node, ast.Constant) else None


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _with_summary(body: list[ast.stmt]) -> list[ast.stmt]:
    """The rest of a docstring is for those who use or extend the package."""
    if isinstance(first := body[0], ast.Expr) and isinstance(first.value, ast.Constant):
        first.value.value = str(first.value.value).partition("\n\n")[0]
    return body
