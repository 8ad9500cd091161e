"""What a counter looks up in a table that stays as it is. A forecast is given the table, and looks it up too."""

import collections
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from oomless.child.fastforward import paths
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.traced import Site, TracedInt, conclude, is_live, plain, site_of, tape, traced, unboxed

_MOST_TRACED = 4  # in one turn; each can double the number of paths
_MOST_ERRATIC = 4  # turns
_FEWEST_HITS = 4  # between two changes of a table, as when each epoch shuffles it
_MOST_ROWS = 256
_NUMBER = re.compile(r"entry\((\d+), ")


@dataclass
class _Lookup:
    """At one place in the source."""

    number: int  # of its table among `paths.TABLES`
    turn: int = 0  # the latest
    source: object = None  # what tells the table of that turn from others
    hits: int = _FEWEST_HITS  # since the table was copied
    erratic_turns: int = 0
    rows: int = 0  # the most that it has taken at once


class Entries:
    def __init__(self) -> None:
        self._lookups: dict[tuple[Site, bool], _Lookup] = {}
        self._traced = collections.Counter[int]()  # in the latest turn

    def counts(self, index: Any) -> bool:
        """Return whether a forecast knows this index."""
        return type(index) is TracedInt and is_live(index) and paths.names_in(index.formula).isdisjoint(draws.values)

    def _first_in_its_turn(self, frame: FrameType, is_of_rows: bool) -> _Lookup | None:
        lookup = self._lookups.setdefault((site_of(frame), is_of_rows), _Lookup(len(self._lookups)))
        turn, lookup.turn = lookup.turn, tape.turn
        return lookup if turn != tape.turn and lookup.erratic_turns < _MOST_ERRATIC else None

    def number(self, frame: FrameType, value: Any, index: Any, source: object, read: Callable[[], Any]) -> Any:
        """Return the value with its formula. `read` gives all numbers of its table, or None."""
        if (lookup := self._first_in_its_turn(frame, False)) is None or self._traced[tape.turn] >= _MOST_TRACED:
            return value
        was_the_same, lookup.source = lookup.source == source, source
        if not was_the_same or not self._holds(lookup, index, value):
            paths.TABLES.pop(lookup.number, None)
            lookup.erratic_turns += 0 < lookup.hits < _FEWEST_HITS
            if not was_the_same and lookup.hits < _FEWEST_HITS:  # as with an entry of each batch
                return value
            paths.TABLES[lookup.number], lookup.hits = read(), 0
            if not self._holds(lookup, index, value):
                lookup.erratic_turns = _MOST_ERRATIC
                return value
        lookup.hits += 1
        index.is_an_index = True
        self._traced = collections.Counter({tape.turn: self._traced[tape.turn] + 1})
        return conclude(frame, value, f"entry({lookup.number}, {index.formula})", [], type(unboxed(value)) is int)

    def _holds(self, lookup: _Lookup, index: Any, value: Any) -> bool:
        return paths.TABLES.get(lookup.number) is not None and paths.entry(lookup.number, plain(index)) == value

    def note_rows(self, frame: FrameType, index: Any, count: int, sizes: Any) -> None:
        """So many rows from this index on were taken, of a table with these sizes. The largest is a quantity."""
        if not 0 < count <= _MOST_ROWS or (lookup := self._first_in_its_turn(frame, True)) is None:
            return
        if lookup.source is not sizes or count > lookup.rows:
            numpy, lookup.source, lookup.rows = sys.modules["numpy"], sizes, count
            windows = numpy.lib.stride_tricks.sliding_window_view(numpy.pad(sizes, (0, count - 1)), count)
            paths.TABLES[lookup.number] = windows.max(axis=1)
        index.is_an_index = True
        size = traced(paths.entry(lookup.number, plain(index)), f"row_entry({lookup.number}, {index.formula})")
        if is_live(size):
            size.is_handed_on = True
            tape.steps.append((site_of(frame), size))

    def count_erratic(self, conditions: Iterable[str]) -> bool:
        """Of tests with other numbers each time. Return whether a lookup is no longer traced from now on."""
        numbers = {int(number) for each in conditions for number in _NUMBER.findall(each)}
        erratic = [each for each in self._lookups.values() if each.number in numbers]
        for lookup in erratic:
            lookup.erratic_turns += 1
        return any(lookup.erratic_turns == _MOST_ERRATIC for lookup in erratic)


entries = Entries()
