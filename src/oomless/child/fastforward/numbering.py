"""A number in a loop's items, as a function of their position: a line, which may break at even distances.

The two of `product(range(epochs), range(steps))` are such lines: one steps up where the other falls back.
"""

import operator
import sys
from typing import Any

from oomless.child.fastforward.traced import conclude, is_live, unboxed

_MOST_MISSES, _MOST_BREAKS, _MOST_IDLE_BREAKS = 1, 64, 16
_FEWEST_HITS = 2  # in a row, after which a miss is a break


class Line:
    def __init__(self, position: int, number: Any, stride: Any) -> None:
        self.stride, self._offset = stride, unboxed(number) - stride * position
        self._jump, self._period, self._latest_break = 0, 1, 1  # the first item's position is 1
        self._latest = position, number
        self._hits = self._misses = self._breaks = 0
        self._handed_out: Any = None
        self._was_used = False
        self.is_off = False  # items that were read ahead have left it, so it does not stand in for them

    @property
    def holds(self) -> bool:
        return self._misses <= _MOST_MISSES and self._breaks <= (_MOST_BREAKS if self.is_used else _MOST_IDLE_BREAKS)

    @property
    def is_a_counter(self) -> bool:
        return self.holds and bool(self.stride) and not self._breaks

    @property
    def is_used(self) -> bool:
        """By the script, in a test or a sum."""
        latest = self._handed_out
        return self._was_used or (latest is not None and (latest.is_used or latest.is_ranked))

    def at(self, position: Any) -> Any:
        straight = position * self.stride + self._offset
        return straight + (position - self._latest_break) // self._period * self._jump if self._jump else straight

    def foresees(self, position: int, number: Any) -> bool:
        return bool(abs(number - self.at(position)) <= (0 if type(number) is int else abs(number) * 1e-6))

    def follow(self, position: int, number: Any, may_break: bool) -> None:
        if self.foresees(position, number):
            self._hits += position - self._latest[0]
        elif may_break and type(number) is int and self._hits >= _FEWEST_HITS:
            before = position - 1 - (position - 1 - self._latest_break) % self._period if self._jump else None
            self._jump, before = number - self.at(position - 1) - self.stride, before or self._latest_break
            self._period, self._latest_break = max(position - before, 1), position if self._jump else before
            self._offset, self._hits, self._breaks = number - self.stride * position, 0, self._breaks + 1
        else:
            divide = operator.floordiv if type(number) is int else operator.truediv
            self.stride = unboxed(divide(number - self._latest[1], position - self._latest[0] or 1))
            self._offset, self._jump = unboxed(number) - self.stride * position, 0
            self._hits, self._misses = 0, self._misses + 1
        self._latest = position, number

    def traced(self, position: Any, number: Any) -> Any:
        if not is_live(line := self.at(position)):
            return number
        self._was_used = self.is_used
        number = conclude(sys._getframe(), number, line.formula, [], is_stepping=False)
        self._handed_out = number if is_live(number) else None
        return number
