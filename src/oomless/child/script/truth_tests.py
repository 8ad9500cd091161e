"""What the statement that tests an unknown tensor is for, and with which truth value the script goes on working."""

import ast
import enum
import functools
import re
from dataclasses import dataclass

from oomless.child.script import reading, syntax

_REDUCTIONS = ("all", "any", "allclose", "equal", "isfinite")
_SPEAKING = re.compile(r"print|warn\w*|info|debug|error")


class Purpose(enum.Enum):
    COMPLAINS = enum.auto()  # it only guards an error or a warning, and steers no allocation
    LEAVES = enum.auto()  # one branch leaves the loop, the step or the function
    ADDS = enum.auto()  # an `if` without an `else`
    CHOOSES = enum.auto()  # between two branches
    REPEATS = enum.auto()  # a `while` that only this value ends
    REPEATS_TO_A_LIMIT = enum.auto()  # one with another condition too


@dataclass(frozen=True)
class Test:
    purpose: Purpose
    going_on: bool  # the tensor's value with which the check passes, nothing is left, or the body runs


@functools.cache
def _tests_in(tree: ast.Module) -> list[ast.If | ast.Assert | ast.While]:
    return [node for node in ast.walk(tree) if isinstance(node, (ast.If, ast.Assert, ast.While))]


def _only_complains(statement: ast.If) -> bool:
    last = statement.body[-1]
    if statement.orelse or isinstance(last, ast.Raise):
        return not statement.orelse
    if not isinstance(last, ast.Expr) or not _SPEAKING.fullmatch(syntax.called_name(last.value) or ""):
        return False
    nodes = [node for part in statement.body[:-1] for node in ast.walk(part)]
    calls = {syntax.called_name(node) for node in nodes if isinstance(node, ast.Call)}
    # What comes before the warning may put its text together, and no more.
    values = (node.value for node in nodes if isinstance(node, (ast.Assign, ast.AugAssign)))
    is_text = all(isinstance(v, (ast.JoinedStr, ast.Call)) or type(getattr(v, "value", 0)) is str for v in values)
    leaves = any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for node in nodes)
    return is_text and calls <= {"getattr"} and not leaves


def _is_negated(test: ast.expr) -> bool:
    """Whether a `not` stands before the tensor, as opposed to a flag beside it."""
    operands = [n.operand for n in ast.walk(test) if isinstance(n, ast.UnaryOp) and isinstance(n.op, ast.Not)]
    parts = (part for operand in operands for part in ast.walk(operand))
    is_about_tensors = any(isinstance(part, ast.Compare) or syntax.called_name(part) in _REDUCTIONS for part in parts)
    return is_about_tensors or isinstance(test, ast.UnaryOp)


def _judged(statement: ast.If | ast.Assert | ast.While) -> tuple[Purpose, bool]:
    """Return its purpose, and the outcome of its whole test with which the script goes on."""
    if isinstance(statement, ast.Assert):
        return Purpose.COMPLAINS, True
    if isinstance(statement, ast.While):
        has_limit = isinstance(statement.test, ast.BoolOp) and isinstance(statement.test.op, ast.And)
        return Purpose.REPEATS_TO_A_LIMIT if has_limit else Purpose.REPEATS, True
    if _only_complains(statement):
        return Purpose.COMPLAINS, False
    if any(isinstance(part, ast.Return) and isinstance(part.value, (ast.Call, ast.BinOp)) for part in statement.body):
        return Purpose.CHOOSES, True  # what it returns may be the work
    if syntax.leaves(statement.body) != syntax.leaves(statement.orelse):
        return Purpose.LEAVES, syntax.leaves(statement.orelse)
    return Purpose.CHOOSES if statement.orelse else Purpose.ADDS, True


@functools.cache
def at(filename: str, line: int) -> Test | None:
    """Return the test that this line is part of, if it is."""
    for statement in _tests_in(reading.tree_of(filename)):
        if statement.test.lineno <= line <= (statement.test.end_lineno or 0):
            purpose, outcome = _judged(statement)
            return Test(purpose, going_on=outcome != _is_negated(statement.test))
    return None
