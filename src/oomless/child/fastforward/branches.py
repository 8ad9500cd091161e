"""Where a tainted value decides a test, take the way that needs more memory."""

import ast
import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oomless.child.script import rankings, syntax, unknown_flow, user_code
from oomless.child.script.rankings import Purpose
from oomless.child.script.selections import Position
from oomless.child.script.unknown_flow import tainted
from oomless.common.source_line import SourceLine
from oomless.protocol.channel import channel

_TOLD_RISES = 5
_OPEN_TURNS = 3  # of a `while` that only an unknown value ends
_WENT_ON = "It was made to go on."
_TAKEN = {
    Purpose.SELECTS: "It was taken to keep every item, so the real run may need less.",
    Purpose.TRAINS: "Its branch that trains was taken each time.",
    Purpose.IMPROVES: "The score was taken to improve each time, so the real run may stop sooner.",
    Purpose.GOES_ON: _WENT_ON,
}


def _is_a_float(value: Any) -> bool:
    return isinstance(value, float) or "float" in str(getattr(type(value), "dtype", None) and value.dtype)


def _is_one_truth_value(value: Any) -> bool:
    """One on the card is steered where it is read."""
    is_on_host = getattr(value, "ndim", None) == 0 and getattr(value, "is_cpu", True)
    return type(value) is bool or (is_on_host and "bool" in str(value.dtype))


def _caveat(filename: str, line: int, taken: str) -> None:
    channel.caveat(
        f"The test at {user_code.site(filename, line)} reads values that a rehearsal does not compute. {taken}"
    )


@dataclass
class _Visits:
    """To one comparison."""

    line_count: int = 0  # of the lines that had read an unknown value, when `is_unknown` was worked out
    is_unknown: bool = False
    count: int = 0  # since then
    # Of the whole run, each time that an outcome was tried.
    peaks: dict[bool, list[int]] = field(default_factory=lambda: collections.defaultdict(list))


class Branches:
    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, int], collections.Counter[bool]] = {}  # of each test, by its file and line
        self._visits: dict[tuple[str, Position], _Visits] = collections.defaultdict(_Visits)
        self._has_seen_a_float = False
        self.peak_bytes: Callable[[], int] = lambda: 0

    def decide(self, filename: str, line: int, outcome: bool) -> bool:
        """Of an `if` in a training loop."""
        if (way := _way_on(filename, line, unknown_flow.flow(filename))) not in (None, outcome):
            _caveat(filename, line, _WENT_ON)
            outcome = bool(way)
        self._outcomes.setdefault((filename, line), collections.Counter())[outcome] += 1
        return outcome

    def decide_term(self, filename: str, line: int, at: int, outcome: bool) -> bool:
        if outcome or not _is_spare_term(filename, line, at, unknown_flow.flow(filename)):
            return outcome
        _caveat(filename, line, _WENT_ON)
        return True

    def note_side(self, value: Any) -> None:
        self._has_seen_a_float = self._has_seen_a_float or _is_a_float(value)

    def rank(self, filename: str, at: Position, value: Any, is_in_training: bool) -> Any:
        """Whole numbers are steered less, since the source may only seem to taint an index or a length."""
        ranking = rankings.of(user_code.trees[filename])[at]
        is_of_floats, self._has_seen_a_float = self._has_seen_a_float or ranking.has_a_float, False
        if not (is_of_floats or ranking.purpose is Purpose.LAGS or (is_in_training and ranking.may_rank_a_count)):
            return value
        if not ranking.is_kept:
            return self._steered(filename, at, bool(value), is_of_floats)
        if _is_one_truth_value(value) and self._steered(filename, at, bool(value), is_of_floats) != bool(value):
            return value ^ True  # which keeps its type
        return value

    def _steered(self, filename: str, at: Position, outcome: bool, is_of_floats: bool) -> bool:
        ranking, visits = rankings.of(user_code.trees[filename])[at], self._visits[filename, at]
        if not visits.is_unknown and visits.line_count != tainted.line_count:
            visits.line_count, visits.is_unknown = (
                tainted.line_count,
                rankings.is_unknown(filename, ranking, is_of_floats),
            )
        if not visits.is_unknown:
            return outcome
        first, purpose = ranking.outcomes[0], ranking.purpose if is_of_floats else Purpose.CHOOSES
        if purpose in _TAKEN and outcome != first:
            tainted.has_shape |= purpose is Purpose.SELECTS
            _caveat(filename, at[0], _TAKEN[purpose])
        if purpose in (Purpose.CHOOSES, Purpose.LAGS):
            tried = ranking.outcomes if is_of_floats else [first]
            return next((each for each in tried if self._may_need_more(filename, ranking, each)), outcome)
        visits.count += 1
        if purpose is Purpose.IMPROVES and visits.count == 2:
            return first != rankings.leads_to_a_plateau(user_code.trees[filename], ranking)
        is_over = purpose is Purpose.REPEATS and visits.count > _OPEN_TURNS
        return outcome if is_over and not rankings.has_a_limit(filename, ranking) else first

    def _may_need_more(self, filename: str, ranking: rankings.Ranking, outcome: bool) -> bool:
        """Once is enough for "if this is the best so far". A curriculum goes on for as long as the peak rises."""
        line, column = ranking.comparison.lineno, ranking.comparison.col_offset
        peaks = self._visits[filename, (line, column)].peaks[outcome]
        if len(peaks) > 1 and peaks[-1] <= peaks[-2]:
            return False
        taken = self._outcomes.get((filename, getattr(ranking.test[-1], "lineno", 0)))
        if taken and taken[outcome == ranking.helps] < len(peaks):  # as in `score > best and epoch > 10`
            return True
        peaks.append(self.peak_bytes())
        if len(peaks) == _TOLD_RISES and peaks[-1] > peaks[-2]:
            _caveat(filename, line, "It was taken to hold for as long as the peak rose, so the real run may need less.")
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
            if body and not syntax.leaves(body):
                found.append(user_code.site(filename, body[0].lineno))
        return found


branches = Branches()


def _statement(filename: str, line: int) -> ast.If | None:
    tests = (node for node in syntax.statements_around(filename, line) if isinstance(node, ast.If))
    return next((node for node in tests if node.lineno == line), None)


@functools.cache
def _way_on(filename: str, line: int, flow: unknown_flow.Flow) -> bool | None:
    """Return the outcome that does not leave the loop. None if the test can be trusted, or neither does."""
    statement = _statement(filename, line)
    if statement is None or not flow.steers(statement.test):
        return None
    body_leaves, rest_leaves = syntax.leaves(statement.body), syntax.leaves(statement.orelse)
    return (
        rest_leaves if body_leaves != rest_leaves and _has_a_limit(syntax.loops_around(filename, line), flow) else None
    )


@functools.cache
def _is_spare_term(filename: str, line: int, at: int, flow: unknown_flow.Flow) -> bool:
    loops = syntax.loops_around(filename, line)
    return isinstance(loops[0], ast.While) and flow.steers(_terms(loops[0])[at]) and _has_a_limit(loops, flow)


def _terms(loop: ast.While) -> list[ast.expr]:
    return test.values if isinstance(test := loop.test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def _has_a_limit(loops: list[syntax.Loop], flow: unknown_flow.Flow) -> bool:
    """Return whether each pass of the innermost ends although no unknown value says so."""
    loop, *outer = loops
    if isinstance(loop, ast.For) and syntax.called_name(loop.iter) != "count":
        return True
    tests = [each.test for each in loop.body if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Break)]
    tests += _terms(loop) if isinstance(loop, ast.While) else []
    limits = [each for each in tests if isinstance(each, ast.Compare) and not flow.steers(each)]
    if not outer or isinstance(loop, ast.For):
        return bool(limits)
    # A count of all steps is no limit to one episode.
    assignments = (each for each in outer[0].body if isinstance(each, ast.Assign))
    own = set[object]().union(*(syntax.words(each.targets[0]) for each in assignments)) - {None, "self"}
    return any(not own.isdisjoint(syntax.words(each)) for each in limits)
