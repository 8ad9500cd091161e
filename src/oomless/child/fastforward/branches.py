"""Where a tainted value decides an `if` in a training loop, take the way that needs more memory."""

import ast
import functools
from collections.abc import Callable

from oomless.child.script import syntax, unknown_flow, user_code
from oomless.common.source_line import SourceLine
from oomless.protocol.channel import channel

_TOLD_RISES = 5


class Branches:
    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, int], set[bool]] = {}  # of each test, by its file and line
        self._peaks: dict[tuple[str, int], list[int]] = {}  # of the whole run, when it was decided
        self.peak_bytes: Callable[[], int] = lambda: 0

    def decide(self, filename: str, line: int, outcome: bool) -> bool:
        outcomes = self._outcomes.setdefault((filename, line), set())
        choice = _choice(filename, line, unknown_flow.flow(filename))
        leaves, way = choice or (None, outcome)
        if leaves and outcome != way:
            place = str(user_code.site(filename, line))
            channel.caveat(f"The test at {place} reads values that a rehearsal does not compute. It was made to go on.")
        if choice is not None and (leaves or self._may_need_more(filename, line)):
            outcome = way
        outcomes.add(outcome)
        return outcome

    def _may_need_more(self, filename: str, line: int) -> bool:
        """Once is enough for "if this is the best so far". A curriculum goes on for as long as the peak rises."""
        peaks = self._peaks.setdefault((filename, line), [])
        if len(peaks) > 1 and peaks[-1] <= peaks[-2]:
            return False
        peaks.append(self.peak_bytes())
        if len(peaks) == _TOLD_RISES and peaks[-1] > peaks[-2]:
            channel.caveat(
                f"The test at {user_code.site(filename, line)} reads values that a rehearsal does not compute. "
                "It was taken to hold for as long as the peak rose, so the real run may need less."
            )
        return len(peaks) == 1 or peaks[-1] > peaks[-2]

    def never_taken(self) -> list[SourceLine]:
        """Return the first line of each branch that never ran, and that does more than leave."""
        found = []
        for (filename, line), outcomes in self._outcomes.items():
            statement = _statement(filename, line)
            body = (
                []
                if statement is None or len(outcomes) > 1
                else statement.orelse
                if True in outcomes
                else statement.body
            )
            if body and not _leaves(body):
                found.append(user_code.site(filename, body[0].lineno))
        return found


branches = Branches()


def _statement(filename: str, line: int) -> ast.If | None:
    tests = (node for node in syntax.statements_around(filename, line) if isinstance(node, ast.If))
    return next((node for node in tests if node.lineno == line), None)


def _is_ranking(test: ast.expr) -> bool:
    if not syntax.is_ranking(test):
        return False
    # An object that was handed a loss still knows its settings, as in `accelerator.num_processes > 1`.
    limit = getattr(test.comparators[0], "value", None)
    return not (isinstance(test.left, ast.Attribute) and type(limit) is int)


@functools.cache
def _choice(filename: str, line: int, flow: unknown_flow.Flow) -> tuple[bool, bool] | None:
    """Whether one of the branches leaves the loop, and the outcome to prefer. None if the test can be trusted."""
    statement = _statement(filename, line)
    if statement is None or not flow.steers(statement.test):
        return None
    body_leaves, rest_leaves = _leaves(statement.body), _leaves(statement.orelse)
    if body_leaves != rest_leaves:
        # A `while` loop may have no other way to end.
        return (True, rest_leaves) if isinstance(syntax.loops_around(filename, line)[0], ast.For) else None
    test = statement.test
    return (False, True) if _is_ranking(test) and not body_leaves and flow.reaches(test) else None


def _leaves(body: list[ast.stmt]) -> bool:
    return any(
        isinstance(statement, (ast.Break, ast.Continue, ast.Return, ast.Raise))
        or (isinstance(statement, ast.Expr) and syntax.called_name(statement.value) in ("exit", "quit"))
        for statement in body
    )
