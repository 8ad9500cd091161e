"""Early stopping in a package. Its score comes by a way that the source does not show, but all count their patience."""

import ast
from typing import TypeGuard

from oomless.child.script import flags, syntax
from oomless.child.script.selections import Position


def _runs_out(test: ast.AST) -> TypeGuard[ast.Compare]:
    """As in `self.wait >= self.patience`."""
    if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], (ast.Gt, ast.GtE, ast.Eq)):
        return False
    return "patience" in (flags.name_of(test.comparators[-1]) or "") and not isinstance(test.left, ast.Constant)


def tests_in(tree: ast.Module) -> set[Position]:
    return {(node.lineno, node.col_offset) for node in syntax.nodes_of(tree) if _runs_out(node)}
