"""Counters that the snapshot cannot reach, as in an array or in native code, seen where they are tested or divided.

A number that moves evenly from one time to the next gets a twin among the loop's variables. A jump moves the twin, and
the script is given that.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch

from oomless.child.device import shadows
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.traced import is_live, plain, tape, unboxed

_EVEN_MOVES = 2
_MOST_UNCLEAR_MOVES = 6
_ROUNDING = 1e-3  # of a step that is added in float32


@dataclass
class _History:
    latest: float
    stride: float = 0
    moves: int = 0
    even_moves: int = 0
    was_even: bool = True
    reset_from: float | None = None
    turn: int = 0  # of the tape, at its latest test
    moves_within_a_turn: bool = False
    is_no_counter: bool = False  # it begins anew within turns, or is divided and has once stood still


def _number_in(value: Any, is_tested: bool) -> float | None:
    """None if it holds no number, or one that is followed already. Only a test can do without the tensor itself."""
    if is_tested and type(value) is torch.Tensor and value.numel() == 1 and scalars.number(value, None) is None:
        if value.layout is not torch.strided or shadows.unwrapped(value) is not value:
            return None
        if value.is_cpu or (value.is_cuda and shadows.is_known(value)):
            value = (shadows.read(value) if value.is_cuda else value).item()
    number = plain(unboxed(value))
    is_number = type(number) is int or (type(number) is float and math.isfinite(number))
    return number if is_number and not is_live(value) else None


def _is_even(move: float, stride: float) -> bool:
    return not move or move == stride or (type(move) is float and math.isclose(move, stride, rel_tol=_ROUNDING))


class HiddenCounters(Followed):
    def __init__(self) -> None:
        self.twins: dict[str, Any] = {}
        self._histories: dict[str, _History] = {}
        self._unclear_turn = 0

    def is_unclear_in(self, turn: int) -> bool:
        """Return whether a number moved in this turn of the tape that may yet prove to be a counter."""
        return turn == self._unclear_turn

    def read(self, value: Any, site: str, is_tested: bool) -> Any:
        if not tape.turn or draws.are_left_alone or (number := _number_in(value, is_tested)) is None:
            return value
        history = self._histories.setdefault(site, _History(number))
        move, history.latest = number - history.latest, number
        if site in self.twins and _is_even(number - plain(self.twins[site]), history.stride):
            move = number - plain(self.twins[site])  # a jump has moved the counter itself too
        is_even, was_even = _is_even(move, history.stride), history.was_even
        history.was_even, history.moves = is_even, history.moves + bool(move)
        history.is_no_counter |= history.moves_within_a_turn and move * history.stride < 0
        # A size may rise now and then, and its twin would no longer match its tensor.
        history.is_no_counter |= not (is_tested or move) and 0 < history.turn != tape.turn
        history.moves_within_a_turn |= bool(move) and history.turn == tape.turn
        history.turn = tape.turn
        if history.is_no_counter:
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
        self.twins[site] += history.stride * bool(move) if is_even else number - plain(self.twins[site])
        twin = self.twins[site] + 0
        if unboxed(value) is value:
            return twin
        box = sys.modules["numpy"].asarray(plain(twin))[()]  # the script may use it as NumPy's
        if not is_live(twin):
            return box
        twin.box = box
        return twin


hidden_counters = HiddenCounters()
