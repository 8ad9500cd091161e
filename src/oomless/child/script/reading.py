"""The code that is reading a tensor's value: its frame, its source and the expression that is being evaluated."""

import ast
import builtins
import dis
import functools
import itertools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType

from oomless.child.script import syntax, user_code
from oomless.common.user_code import LIBRARIES, is_ours

_RELAYS = ("torch._tensor", "torch.overrides", "torch.utils._device")
_GIVING_TRUTH = frozenset({"allclose", "equal", "index", "count", "sort", *dir(builtins)})


def frames() -> Iterator[FrameType]:
    """Yield the reader's frame and then its callers', without those that only pass the read on."""
    for frame in user_code.stack():
        if not is_ours(frame.f_code.co_filename) and not frame.f_globals.get("__name__", "").startswith(_RELAYS):
            yield frame


def is_core_library(frame: FrameType) -> bool:
    """Return whether it is of a library whose reads the integrations know. All other code is judged by its source."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES


def tree_of(filename: str) -> ast.Module:
    """Return the parsed file, which is empty if it has no source."""
    return user_code.trees.get(filename) or _parsed(filename)


@functools.cache
def _parsed(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return ast.parse("")


@functools.cache
def running_nodes(code: CodeType, instruction: int, line: int) -> frozenset[ast.AST]:
    """Return the call or subscript that an instruction carries out. Python 3.10 only tells its line, so all on that."""
    nodes = [node for node in ast.walk(tree_of(code.co_filename)) if isinstance(node, (ast.Call, ast.Subscript))]
    if not hasattr(code, "co_positions"):
        return frozenset(node for node in nodes if node.lineno <= line <= (node.end_lineno or 0))
    _, end_line, _, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return frozenset(node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end_column))


def is_within_a_call(frame: FrameType) -> bool:
    """Return whether a compiled function that this frame has called is reading the value for itself."""
    if "CALL" not in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
        return False
    called = map(syntax.called_name, running_nodes(frame.f_code, frame.f_lasti, frame.f_lineno))
    return {"item", "bool", "int", "float", "tolist", "cpu", "to", "is_nonzero"}.isdisjoint(called)


def is_a_check(frame: FrameType) -> bool:
    """Return whether such a function returns no truth value, as `cholesky` only makes sure that it has succeeded."""
    called = set(map(syntax.called_name, running_nodes(frame.f_code, frame.f_lasti, frame.f_lineno)))
    return called.isdisjoint(_GIVING_TRUTH) and is_within_a_call(frame)
