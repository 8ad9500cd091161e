"""The expressions that a test stands for, where it reads a flag such as `is_best` or calls a function of its file."""

import ast
import collections
import functools
from collections.abc import Iterator

from oomless.child.script import syntax

_DEEPEST = 4  # of flags that are made from flags


def name_of(node: ast.AST) -> str | None:
    """Of a place or a call, whatever it belongs to: `self.is_ready` may be tested as `stage.is_ready`."""
    if isinstance(node, ast.Call):
        return f"{syntax.called_name(node)}()"
    if isinstance(node, ast.Subscript):
        return repr(node.slice.value) if isinstance(node.slice, ast.Constant) else None
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _results(function: ast.FunctionDef) -> list[ast.expr]:
    return [node.value for node in syntax.nodes_of(function) if isinstance(node, ast.Return) and node.value]


def _given(node: ast.AST, functions: dict[str, list[ast.FunctionDef]]) -> Iterator[tuple[str | None, ast.expr]]:
    """Yield each name that this node gives a value, with that value."""
    if isinstance(node, ast.FunctionDef):
        yield from ((f"{node.name}()", result) for result in _results(node))
    elif isinstance(node, ast.Call):
        for function in functions.get(syntax.called_name(node) or "", ()):
            parameters = (each.arg for each in function.args.args if each.arg not in ("self", "cls"))
            yield from zip(parameters, node.args, strict=False)
            yield from ((each.arg, each.value) for each in node.keywords)
    elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
        for target, value in syntax.flows(node):
            yield name_of(target), value
            called = functions.get(syntax.called_name(value) or "", ()) if isinstance(target, ast.Tuple) else ()
            for result in (result for function in called for result in _results(function)):
                yield from zip(map(name_of, getattr(target, "elts", ())), getattr(result, "elts", ()), strict=False)


@functools.cache
def _values(tree: ast.Module) -> dict[str | None, list[ast.expr]]:
    found: dict[str | None, list[ast.expr]] = collections.defaultdict(list)
    for node in syntax.nodes_of(tree):
        for name, value in _given(node, syntax.functions(tree)):
            found[name] += [value] if name else []
    return dict(found)


@functools.cache
def _meanings(name: str | None, tree: ast.Module, depth: int) -> list[ast.expr]:
    found = (spelt_out(value, tree, depth - 1) for value in _values(tree).get(name, ()) if depth)
    return [each for each in found if isinstance(each, (ast.Compare, ast.BoolOp, ast.UnaryOp))]


def spelt_out(test: ast.expr, tree: ast.Module, depth: int = _DEEPEST) -> ast.expr:
    """Return the test with each flag joined by `or` to what it may have been given. Comparisons are the tree's own."""
    if isinstance(test, ast.BoolOp):
        return ast.BoolOp(test.op, [spelt_out(each, tree, depth) for each in test.values])
    if isinstance(test, ast.UnaryOp):
        return ast.UnaryOp(test.op, spelt_out(test.operand, tree, depth))
    if isinstance(test, ast.NamedExpr):
        return spelt_out(test.value, tree, depth)
    if isinstance(test, ast.Call) and syntax.called_name(test) == "bool" and test.args:
        return spelt_out(test.args[0], tree, depth)
    meanings = _meanings(name_of(test), tree, depth)
    return ast.BoolOp(ast.Or(), [test, *meanings]) if meanings else test
