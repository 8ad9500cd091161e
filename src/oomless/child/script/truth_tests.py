"""What the statement that tests an unknown tensor is for, and with which truth value the script goes on working."""

import ast
import builtins
import enum
import functools
import re
from dataclasses import dataclass

from oomless.child.script import reading, syntax

_REDUCTIONS = ("all", "any", "allclose", "equal", "isfinite")
_ZERO = re.compile(r"(new_)?(tensor\(\[?0(\.0)?]?|zeros\((1|\(\)|\[]))\)")  # a call, without its keywords
_SPEAKING = re.compile(r"print|warn\w*|info|debug|error")
_Tester = ast.If | ast.IfExp | ast.Assert | ast.While


class Purpose(enum.Enum):
    COMPLAINS = enum.auto()  # it only guards an error or a warning, and steers no allocation
    LEAVES = enum.auto()  # one branch leaves the loop, the step or the function, or only gives a zero
    ADDS = enum.auto()  # an `if` without an `else`
    CHOOSES = enum.auto()  # between two branches
    REPEATS = enum.auto()  # a `while` that only this value ends
    REPEATS_TO_A_LIMIT = enum.auto()  # one with another condition too


@dataclass(frozen=True)
class Test:
    purpose: Purpose
    going_on: bool  # the tensor's value with which the check passes, nothing is left, or the body runs
    may_resize: bool  # its branches may hand on a tensor of another size
    zeros: frozenset[ast.AST]  # that one of them gives in place of any work


@functools.cache
def _tests_in(tree: ast.Module) -> list[_Tester]:
    found: list[_Tester] = []
    for node in ast.walk(tree):
        is_guard = isinstance(node, ast.IfExp) and _is_zero(node.body) != _is_zero(node.orelse)
        if isinstance(node, _Tester) and (is_guard or isinstance(node, ast.stmt)):
            found.append(node)
    return found


def _is_zero(value: ast.expr | None) -> bool:
    """As a loss is that has no rows: `0`, `torch.tensor(0.0)` or `logits.sum() * 0`."""
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
        return _is_zero(value.left) or _is_zero(value.right)
    if isinstance(value, ast.Call):
        if (name := syntax.called_name(value)) in ("to", "cuda"):
            return _is_zero(getattr(value.func, "value", None))
        return bool(_ZERO.fullmatch(f"{name}({', '.join(map(ast.unparse, value.args))})"))
    return isinstance(value, ast.Constant) and type(value.value) in (int, float) and not value.value


def _is_idle(body: list[ast.stmt]) -> bool:
    return bool(body) and all(isinstance(each, (ast.Assign, ast.Return)) and _is_zero(each.value) for each in body)


def _zeros(statement: _Tester) -> frozenset[ast.AST]:
    idle: list[ast.AST] = []
    if isinstance(statement, ast.IfExp):
        idle += (each for each in (statement.body, statement.orelse) if _is_zero(each))
    elif isinstance(statement, ast.If):
        idle += (each for body in filter(_is_idle, (statement.body, statement.orelse)) for each in body)
    return frozenset(
        node for each in idle for node in ast.walk(each) if isinstance(node, ast.Constant) and _is_zero(node)
    )


def _may_be_a_layer(function: ast.expr) -> bool:
    if isinstance(function, ast.Attribute):
        return getattr(function.value, "id", None) in ("self", "F")
    return not hasattr(builtins, getattr(function, "id", ""))


def runs_a_layer(node: ast.AST) -> bool:
    """Return whether it may, and uses the result."""
    dropped = {each.value for each in ast.walk(node) if isinstance(each, ast.Expr)}
    dropped |= {each.exc for each in ast.walk(node) if isinstance(each, ast.Raise) and each.exc}
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call) and each not in dropped)
    return any(_may_be_a_layer(call.func) for call in calls)


def are_ends_of_sequences(choices: set[ast.AST]) -> bool:
    """As in `if token == eos: break`."""
    exits = [each for each in choices if isinstance(each, ast.If) and syntax.leaves(each.body) and not each.orelse]
    tests = [each.test for each in exits if isinstance(getattr(each.test, "ops", [None])[0], (ast.Eq, ast.In))]
    return len(exits) == len(tests) > 0 and choices <= {*exits, *tests} and not any(map(runs_a_layer, exits))


def _may_resize(statement: _Tester) -> bool:
    values = (value for node in ast.walk(statement) for _, value in syntax.flows(node))
    return runs_a_layer(statement) or any(isinstance(value, ast.Subscript) for value in values)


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


def _judged(statement: _Tester) -> tuple[Purpose, bool]:
    """Return its purpose, and the outcome of its whole test with which the script goes on."""
    if isinstance(statement, ast.Assert):
        return Purpose.COMPLAINS, True
    if isinstance(statement, ast.While):
        has_limit = isinstance(statement.test, ast.BoolOp) and isinstance(statement.test.op, ast.And)
        return Purpose.REPEATS_TO_A_LIMIT if has_limit else Purpose.REPEATS, True
    if isinstance(statement, ast.IfExp):
        return Purpose.LEAVES, _is_zero(statement.orelse)
    if _only_complains(statement):
        return Purpose.COMPLAINS, False
    if _is_idle(statement.orelse) or (_is_idle(statement.body) and (statement.orelse or syntax.leaves(statement.body))):
        return Purpose.LEAVES, _is_idle(statement.orelse)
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
            return Test(purpose, outcome != _is_negated(statement.test), _may_resize(statement), _zeros(statement))
    return None
