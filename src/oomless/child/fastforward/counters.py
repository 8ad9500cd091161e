"""The script's counters while data is read ahead. A dataset may read them, as in a curriculum, and gets its step's."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any

from oomless.child.fastforward.forecast import Forecast
from oomless.child.fastforward.moving import move
from oomless.child.fastforward.paths import Values
from oomless.child.fastforward.state import Place, Reading
from oomless.child.fastforward.traced import plain

_MOST_TURNS = 1 << 15  # that are foreseen one by one. From there, counters go evenly to where the jump may end.
_LOOKS = 256  # of items that are made in order, so many get their own values, and then each such share of the way


class Counters:
    def __init__(
        self,
        *,
        readings: Mapping[int, Reading] = {},
        places: Mapping[int, Place] = {},
        usual: Set[int] = frozenset(),
        tested: Set[int] = frozenset(),
    ) -> None:
        """`places` are all that making a batch may set, and `usual` those that the latest step has changed."""
        self._readings, self.places, self.usual, self.tested = readings, places, usual, tested
        self.looks_always = False
        self._given: list[int] = []  # those that data may depend on
        self.are_used = False  # for certain, so that no batch can stand for another
        self.are_means = False  # some of those, which hold only for a while
        self._heads: Iterator[tuple[int, Values]] = iter(())  # each with the position of the next batch
        self._end: tuple[int, Values] = 0, {}
        self._positions: list[int] = []
        self._values: list[list[Any]] = []
        self._first: int | None = None  # the position of the first item that was made in order
        self._next_look = 0

    def foresee(
        self, given: set[int], forecast: Forecast, start: Values, end: Values, position: Callable[[Values], int]
    ) -> None:
        self._given = list(given)
        forecast.follow(given)
        self._heads = ((position(each), each) for each in itertools.chain([start], forecast.turns(start)))
        self._end = position(end), {name: end[name] for name in self._given if end[name] != start[name]}

    def are_due_at(self, position: int) -> bool:
        self._first = position if self._first is None else self._first
        if is_due := self.looks_always or self.are_used or position >= self._next_look:
            self._next_look = position + 1 + (position - self._first) // _LOOKS
        return is_due

    def set_for(self, position: int, but: Collection[int] = ()) -> None:
        """Give them the values that they have when the batch at this position is made."""
        for name, value in zip(self._given, self._at(position) if self._given else (), strict=True):
            if name not in but:
                move(self._readings[name], value)

    def _at(self, position: int) -> list[Any]:
        positions, (last, ends) = self._positions, self._end
        while len(positions) < _MOST_TURNS and (not positions or positions[-1] <= position):
            if (head := next(self._heads, None)) is None:
                break
            positions.append(head[0])
            self._values.append([head[1][name] for name in self._given])
        values = self._values[max(bisect.bisect_right(positions, position) - 1, 0)]
        if not positions[-1] < min(position, last):
            return values
        share = (min(position, last) - positions[-1]) / (last - positions[-1])
        pairs = ((now, ends.get(name, now)) for name, now in zip(self._given, values, strict=True))
        return [type(now)(now + (end - now) * share) for now, end in pairs]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Afterwards they are as the script has left them."""
        try:
            yield
        finally:
            for name in self._given if self._values else ():
                move(self._readings[name], plain(self._readings[name].value))
