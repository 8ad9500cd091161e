"""A stream or a sampler that runs ahead of the script. What it sets, such as its epoch, comes with its items."""

import bisect
import collections
import contextlib
import operator
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.paths import OPAQUE, Values
from oomless.child.fastforward.sources import Data
from oomless.child.fastforward.state import Place
from oomless.child.fastforward.traced import NUMBERS, Test, plain, tape, unboxed
from oomless.runtime.hooks.patching import relay

EVENT = Test("event", OPAQUE, True)  # gives a step a path of its own, which no forecast takes
_FIRST = operator.itemgetter(0)
_LAST_ITEMS = 3
_MOST_EVENTS, _FEWEST_ITEMS_APART = 16, 64  # of one variable that no step tests


class _Move(NamedTuple):
    value: Any
    is_a_stride: bool

    @classmethod
    def between(cls, before: Any, after: Any) -> "_Move":
        if type(unboxed(before)) in NUMBERS and type(unboxed(after)) in NUMBERS:
            return cls(plain(unboxed(after)) - plain(unboxed(before)), True)
        return cls(after, False)

    def make(self, place: Place) -> None:
        """A number keeps its formula."""
        if not self.is_a_stride:
            place.write(self.value)
        elif type(unboxed(now := place.read())) in NUMBERS:
            place.write(now + self.value)


class Producer:
    def __init__(self, items: Iterator[Any], data: Data, total: int) -> None:
        self.items, self._counts, self._state = items, data.events, data.state
        self._end = total - _LAST_ITEMS  # a pass's last steps have paths of their own anyway
        self._state.begin_pass()
        self.events: set[int] = set()  # the positions of items that set something which steps do not usually change
        self._own: dict[int, Place] = {}  # by variable: all that it has set
        self._latest: Values = {}  # of those, if the latest item was made ahead
        self._unmoved: Values = {}  # the same, as the script has them while items are made ahead
        self._moves: dict[int, dict[int, _Move]] = {}  # by position, unless they are the usual ones
        self._usual: dict[int, _Move] = {}
        self._history: dict[int, list[tuple[int, Any]]] = collections.defaultdict(list)  # of each, by position
        self._ways: dict[int, set[bool]] = collections.defaultdict(set)  # whether each has risen or fallen
        self._tested: Set[int] = frozenset()  # by the steps
        self._has_run_out = False  # ahead of the script

    @property
    def is_restless(self) -> bool:
        """It keeps changing what the steps test."""
        return max(self._counts.values(), default=0) > _MOST_EVENTS

    def _matters(self, name: int) -> bool:
        return name in self._tested or self._counts[name] < _MOST_EVENTS

    @relay
    def make(self) -> Any:
        """Return the next item, in the step that takes it."""
        self.resume()
        self._history.clear()
        if self._has_run_out:  # to ask again may wait for ever, as on a queue
            self._has_run_out = False
            raise StopIteration
        before = {name: place.read() for name, place in self._own.items() if self._counts[name] and self._matters(name)}
        with self._state.changing(is_ahead=False):
            item = next(self.items)
        if changed := [name for name, value in before.items() if self._own[name].read() is not value]:
            self._counts.update(changed)
            tape.tests.append(EVENT)
        return item

    def resume(self) -> None:
        for name, value in self._latest.items():
            _Move.between(self._own[name].read(), value).make(self._own[name])
        self._latest = {}

    def hand_out(self, position: int) -> None:
        """The script takes an item that was made ahead, or one that stands for it."""
        for name, move in self._moves.get(position, self._usual).items():
            move.make(self._own[name])
        for name, value in self._values_at(position).items():
            if len(self._ways[name]) != 1:  # it is no counter, so a jump has not moved it
                self._own[name].write(value)
        if position in self.events:
            tape.tests.append(EVENT)

    def _values_at(self, position: int) -> Values:
        found = ((name, each, bisect.bisect(each, position, key=_FIRST)) for name, each in self._history.items())
        return {name: each[count - 1][1] for name, each, count in found if count}

    @contextlib.contextmanager
    def as_at(self, position: int) -> Iterator[None]:
        """What it sets is meanwhile as this item has left it."""
        values = self._values_at(position)
        before = {name: self._own[name].read() for name in values}
        self._write(values)
        try:
            yield
        finally:
            self._write(before)

    def _write(self, values: Values) -> None:
        for name, value in values.items():
            self._own[name].write(value)

    @contextlib.contextmanager
    def ahead(self) -> Iterator[None]:
        self._unmoved = {name: place.read() for name, place in self._own.items()}
        self.resume()
        try:
            with self._state.changing(is_ahead=True):
                yield
        finally:
            self._latest = {name: place.read() for name, place in self._own.items()}
            self._write(self._unmoved)

    def make_ahead(self, position: int, counters: Counters) -> Any:
        """Between two looks at all that it may set, only what it has set before is watched."""
        is_due = counters.are_due_at(position)
        if is_due:
            counters.set_for(position, but=self._own)
        places = counters.places if is_due else self._own
        before = list(map(Place.read, places.values()))
        try:
            return next(self.items)
        except StopIteration:
            self._has_run_out = True
            raise
        finally:
            after = list(map(Place.read, places.values()))
            if self._usual or not all(map(operator.is_, before, after)):
                changes = zip(list(places.items()), before, after, strict=True)
                self._note(position, [each for each in changes if each[1] is not each[2]], counters)

    def _note(self, position: int, changes: list[tuple[tuple[int, Place], Any, Any]], counters: Counters) -> None:
        moves, self._tested = {}, counters.tested
        for (name, place), before, after in changes:
            self._own[name], moves[name] = place, _Move.between(before, after)
            self._unmoved.setdefault(name, before)
            is_rare = not (history := self._history[name]) or position - history[-1][0] >= _FEWEST_ITEMS_APART
            history.append((position, plain(after)))
            self._ways[name].update([moves[name].value > 0] if moves[name].is_a_stride and moves[name].value else ())
            is_an_event = name in self._tested or (is_rare and self._matters(name))
            if is_an_event and name not in counters.usual and position < self._end:
                self._counts[name] += 1
                self.events.add(position)
        are_strides = all(move.is_a_stride for move in moves.values())
        if are_strides and not self._moves and moves.keys() <= counters.usual:
            self._usual = self._usual or moves
        if not are_strides or moves != self._usual:
            self._moves[position] = moves
