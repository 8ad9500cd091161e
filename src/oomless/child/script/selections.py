"""Masks that the script makes on the host, as in `rows[scores > 0.9]`. One from unknown values selects all it can."""

import ast
import functools
from collections.abc import Iterable

from oomless.child.script import syntax, unknown_flow, user_code

Position = tuple[int, int]  # a line and a column
_SELECTING = {"where", "nonzero", "flatnonzero", "argwhere", "compress", "extract", "masked_select"}
_COUNTING = {"sum", "count_nonzero"}  # a count may become a size, but that of matches is an accuracy


def _indices(node: ast.AST) -> list[ast.expr]:
    """Return the parts of a subscript or a call that pick rows. With more arguments, `where` picks values."""
    if isinstance(node, ast.Subscript) and not syntax.is_stored(node):
        return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if isinstance(node, ast.Call) and syntax.called_name(node) in _SELECTING | _COUNTING and len(node.args) < 3:
        return [*node.args, getattr(node.func, "value", node.func)]
    return []


def _terms(mask: ast.expr) -> list[ast.expr]:
    is_joined = isinstance(mask, ast.BinOp) and isinstance(mask.op, (ast.BitAnd, ast.BitOr))
    return [*_terms(mask.left), *_terms(mask.right)] if is_joined else [mask]  # type: ignore[attr-defined]


def _used_by(nodes: Iterable[ast.AST], tree: ast.Module) -> list[ast.expr]:
    used = [term for node in nodes for index in _indices(node) for term in _terms(index)]
    names = {term.id for term in used if isinstance(term, ast.Name)}
    flows = (flow for node in syntax.nodes_of(tree) for flow in syntax.flows(node)) if names else ()
    return used + [term for target, value in flows if getattr(target, "id", "") in names for term in _terms(value)]


def _is_a_match(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and [*map(type, node.ops)] in ([ast.Eq], [ast.NotEq])


@functools.cache
def masks(tree: ast.Module) -> dict[Position, ast.expr]:
    """Return the comparisons that are used as an index, at once or through a name."""
    nodes = [node for node in syntax.nodes_of(tree) if isinstance(node, (ast.Subscript, ast.Call))]
    found: list[ast.expr] = [term for term in _used_by(nodes, tree) if syntax.is_ranking(term)]
    found += filter(_is_a_match, _used_by((each for each in nodes if syntax.called_name(each) not in _COUNTING), tree))
    return {(term.lineno, term.col_offset): term for term in found}


def is_unknown(filename: str, at: Position) -> bool:
    comparison = masks(user_code.trees[filename]).get(at)
    return comparison is not None and unknown_flow.flow(filename).reaches(comparison)
