"""Rewrite an expression so that, while a loop is followed, each operation hands its result to `expressions`."""

import ast
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from oomless.child.script import syntax

_OPERATIONS = (ast.Attribute, ast.BinOp, ast.Call, ast.Compare, ast.JoinedStr, ast.Subscript, ast.UnaryOp)
SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)  # they are rewritten by themselves
_CONVERSIONS = {ord("r"): "repr", ord("s"): "str", ord("a"): "ascii"}
_keys = itertools.count()


def through(name: str, *arguments: Any, at: ast.AST) -> ast.expr:
    """Return a call of that function of `steering`."""
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(ast.Name(f"__oomless_{name}__", ast.Load()), nodes, []), at)


class _Operands:
    """Takes an operation apart: `form` has a field for each operand, and `found` reads those once it has run."""

    def __init__(self) -> None:
        self.found: list[ast.expr] = []

    def form(self, node: ast.AST) -> str:
        if isinstance(node, ast.JoinedStr):
            return f"''.join([{', '.join(map(self._piece, node.values))}])"
        shape = copy.copy(node)
        for name, child in ast.iter_fields(node):
            if isinstance(child, list):
                pairs = [self._split(each, name == "comparators" and at > 0) for at, each in enumerate(child)]
                child[:] = [real for real, _ in pairs]
                setattr(shape, name, [field for _, field in pairs])
            elif name == "func" and isinstance(child, ast.Attribute):  # a method is part of the operation
                setattr(shape, name, ast.Name(self.form(child)))
            else:
                for holder, part in zip((node, shape), self._split(child), strict=True):
                    setattr(holder, name, part)
        return ast.unparse(shape)

    def _piece(self, node: ast.expr) -> str:
        if not isinstance(node, ast.FormattedValue):
            return ast.unparse(self._split(node)[1])
        node.value, field = self._split(node.value)
        spec = self.form(node.format_spec) if node.format_spec else "''"
        return f"format({_CONVERSIONS.get(node.conversion, '')}({ast.unparse(field)}), {spec})"

    def _split(self, node: Any, may_be_left_out: bool = False) -> tuple[Any, Any]:
        """Return the node to run, and the one that stands for it in the form."""
        if isinstance(node, (ast.Tuple, ast.List, ast.Slice, ast.Starred, ast.keyword)):
            return node, ast.Name(self.form(node))
        if not isinstance(node, ast.expr):
            return node, node
        if isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not may_be_left_out):
            self.found.append(copy.copy(node))
            return node, ast.Name("{}")
        self.found.append(through("part", key := next(_keys), at=node))
        return _Reporter().report(node, key), ast.Name("{}")


class _Reporter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _OPERATIONS):
            return self.report(node, None)
        return node if isinstance(node, SCOPES) else self.generic_visit(node)

    def report(self, node: ast.expr, key: int | None) -> ast.expr:
        operands = _Operands()
        form = operands.form(node) if isinstance(node, _OPERATIONS) else ""
        return through("result", node if form else self.visit(node), form, key, *operands.found, at=node)


def outside_scopes(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, SCOPES):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from outside_scopes(child)


def reported(node: ast.expr, prepare: Callable[[ast.expr], ast.expr] = lambda twin: twin) -> ast.expr:
    """Outside a followed loop, and for torch.compile, it runs as it was written."""
    if not any(isinstance(each, _OPERATIONS) for each in ast.walk(node)):
        return node
    both = ast.IfExp(through("is_tracing", at=node), _Reporter().visit(prepare(syntax.copied(node))), node)
    return ast.copy_location(both, node)
