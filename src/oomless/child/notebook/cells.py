"""A cell as the user's code: its name in tracebacks and reports, and its loops."""

import ast
import copy
import linecache

from oomless.child.fastforward import rewrite
from oomless.child.script import user_code


def register(path: str, number: int, source: str) -> str:
    """Return the file name under which this cell is compiled."""
    filename = f"{path}, cell {number}"
    user_code.cells[filename] = path, number
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    return filename


def prepared(tree: ast.Module, filename: str) -> ast.Module:
    """Return the tree to compile, whose loops are fast-forwarded."""
    user_code.trees[filename] = copy.deepcopy(tree)
    return rewrite.rewritten(tree, filename)
