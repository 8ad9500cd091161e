"""Counters that the snapshot cannot reach, as in a NumPy array or in native code, seen where the script tests them.

A whole number that moves evenly from test to test gets a twin among the loop's variables. A jump moves the twin, and
the test is given that.
"""

import numbers
from dataclasses import dataclass
from typing import Any

from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.traced import is_live, plain, tape

_EVEN_MOVES = 2
_MOST_UNCLEAR_MOVES = 6


@dataclass
class _History:
    latest: int
    stride: int = 0
    moves: int = 0
    even_moves: int = 0
    was_even: bool = True
    reset_from: int | None = None
    turn: int = 0  # of the tape, at its latest test
    moves_within_a_turn: bool = False
    is_of_one_turn: bool = False  # it also begins anew, as the count of a loop within the step does


class HiddenCounters(Followed):
    def __init__(self) -> None:
        self.twins: dict[str, Any] = {}
        self._histories: dict[str, _History] = {}
        self._unclear_turn = 0

    def is_unclear_in(self, turn: int) -> bool:
        """Return whether a number moved in this turn of the tape that may yet prove to be a counter."""
        return turn == self._unclear_turn

    def read(self, value: Any, site: str) -> Any:
        kind = type(value)
        if not tape.turn or kind is bool or not issubclass(kind, numbers.Integral) or is_live(value):
            return value
        number = int(plain(value))
        history = self._histories.setdefault(site, _History(number))
        move, history.latest = number - history.latest, number
        if site in self.twins and number - plain(self.twins[site]) in (0, history.stride):
            move = number - plain(self.twins[site])  # a jump has moved the counter itself too
        is_even, was_even = move in (0, history.stride), history.was_even
        history.was_even, history.moves = is_even, history.moves + bool(move)
        history.is_of_one_turn |= history.moves_within_a_turn and move * history.stride < 0
        history.moves_within_a_turn |= bool(move) and history.turn == tape.turn
        history.turn = tape.turn
        if history.is_of_one_turn:
            self.twins.pop(site, None)
            return value
        if move and history.moves <= _MOST_UNCLEAR_MOVES and not is_live(self.twins.get(site)):
            self._unclear_turn = tape.turn
        if site not in self.twins:
            history.even_moves = history.even_moves + bool(move) if is_even else 0
            history.stride = move or history.stride
            if history.even_moves >= _EVEN_MOVES:
                self.twins[site] = number
            return value
        if not (is_even or was_even):  # it is no counter after all
            del self.twins[site]
            history.even_moves = 0
            return value
        history.reset_from = history.reset_from if is_even else plain(self.twins[site])
        if history.reset_from is not None:  # the test gives the turn of a reset a path of its own
            bool(self.twins[site] == history.reset_from)
        self.twins[site] += move if is_even else number - plain(self.twins[site])
        return self.twins[site]


hidden_counters = HiddenCounters()
