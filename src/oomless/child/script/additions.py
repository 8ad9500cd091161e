"""The arrays, lists and dicts whose entries the user's code only ever adds to, as in `counts[label] += 1`."""

import ast
from collections.abc import Iterator

from oomless.child.script import syntax

_ADDING = ("add_", "index_add_", "scatter_add_", "update")


def _name(node: ast.AST) -> str | None:
    """Of a variable or an attribute, or of the one that this is an entry of."""
    whole = node.value if isinstance(node, ast.Subscript) else node
    return getattr(whole, "id", getattr(whole, "attr", None))


def _added_to(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target if isinstance(node.op, ast.Add) else None
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add):
        return node.targets[0] if _name(node.targets[0]) in syntax.words(node.value) else None
    if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute) and node.args:
        is_numpys = (_name(method.value), method.attr) == ("add", "at")
        return node.args[0] if is_numpys else method.value if method.attr in _ADDING else None
    return None


def _tallies(tree: ast.Module) -> Iterator[object]:
    """One with a fixed index is a counter like any other."""
    for target in filter(None, map(_added_to, syntax.nodes_of(tree))):
        if not isinstance(getattr(target, "slice", None), ast.Constant):
            yield _name(target)


def _others(tree: ast.Module) -> Iterator[object]:
    """Yield those whose entries have names, are set, or serve as an index."""
    adding = set(map(_added_to, syntax.nodes_of(tree)))
    for node in syntax.nodes_of(tree):
        if isinstance(node, ast.Subscript):
            yield from map(_name, getattr(node.slice, "elts", [node.slice]))
            yield from [_name(node)] if type(getattr(node.slice, "value", None)) is str else ()
            is_all = isinstance(node.slice, ast.Slice)
            yield from [_name(node)] if syntax.is_stored(node) and not is_all and node not in adding else ()


def _guarded(tree: ast.Module) -> Iterator[object]:
    """Yield those that are added to under a test of an entry, as in `if counts[label] < quota`."""
    for node in (each for each in syntax.nodes_of(tree) if isinstance(each, (ast.If, ast.While))):
        lookups = (each for each in ast.walk(node.test) if isinstance(each, (ast.Subscript, ast.Attribute)))
        names = {_name(each.value) for each in lookups if getattr(each, "attr", "get") == "get"}
        targets = filter(None, map(_added_to, ast.walk(node)))
        yield from names if syntax.leaves(node.body) else names.intersection(map(_name, targets))


_is_added_to, _is_another = syntax.InAnyFile(_tallies), syntax.InAnyFile(_others)
is_guarded = syntax.InAnyFile(_guarded)


def is_a_tally(name: object) -> bool:
    return type(name) is str and _is_added_to([name]) and not _is_another([name])
