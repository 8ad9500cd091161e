"""Rows and schedules that the user's code looks up by number itself, in a list, a DataFrame or a dataset."""

import contextlib
import ctypes
import functools
import math
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils import data

from oomless.child.fastforward import lengths, state
from oomless.child.fastforward.draws import caller, draws
from oomless.child.fastforward.entries import entries
from oomless.child.fastforward.loaders import loaders
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.traced import NUMBERS, is_live, plain, tape, unboxed
from oomless.child.script import syntax, user_code
from oomless.runtime.hooks.patching import around, relay

_MOST_STAGES = 64  # of a schedule, each of which is visited
_MOST_TURNS_OF_A_PART = 32
_MOST_OPTIONS = 8  # a table of no more is not watched
_MOST_NUMBERS, _MOST_REMEASURED = 5_000_000, 100_000


class WatchedList(list[Any]):
    __slots__ = ()

    @relay
    def __getitem__(self, index: Any) -> Any:
        return list.__getitem__(self, tables.look_up(self, index))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)


def is_array_of_numbers(value: Any) -> bool:
    """It may hold sizes, offsets, flags or draws."""
    if not state.is_array(value) or getattr(value, "is_cuda", False) or getattr(value, "is_nested", False):
        return False
    is_narrow = value.ndim == 1 or (value.ndim == 2 and value.shape[1] <= 8)
    return bool(is_narrow and re.search("int|bool|float", str(value.dtype)) and len(value) <= _MOST_NUMBERS)


def _is_of_numbers(table: Any) -> bool:
    if isinstance(table, list):
        return type(list.__getitem__(table, 0)) in (bool, *NUMBERS)
    return state.is_array(table) or type(table) is dict


def _makes_its_rows(table: Any) -> bool:
    is_indexed = isinstance(table, data.Dataset) and not isinstance(table, data.IterableDataset)
    return is_indexed and not lengths.is_exact(table)


def _rows(table: Any) -> Any:
    if type(table) is dict:
        return [table.get(key) for key in range(len(table))]
    if state.is_array(table):
        return table.tolist() if table.ndim == 1 else list(map(tuple, table.tolist()))
    return list.copy(table) if isinstance(table, list) else table


def _key(table: Any, size: int) -> tuple[int, int]:
    is_list = isinstance(table, list) or _is_of_numbers(table)
    return id(table) if is_list else hash((type(table), str(state.attributes(table).get("_name")))), size


def _numbers(table: Any) -> Any:
    """Return a copy as an array. None if it holds other things too."""
    rows = list(table) if type(table) is tuple else _rows(table)
    if len(rows) > _MOST_NUMBERS or not {*map(type, map(unboxed, rows))} <= {bool, int, float}:
        return None
    return array if not (array := sys.modules["numpy"].array(rows)).dtype.hasobject else None


def _is_quickly_measured(row: Any) -> bool:
    """A batch or a shape, and no loader or model."""
    parts = row if type(row) in (tuple, list) and len(row) <= _MOST_OPTIONS else [row]
    return all(type(part) is int or state.is_array(part) for part in parts)


def _extremes(rows: list[Any]) -> list[int]:
    """Return where the least and the largest number are, and the widest gap, as between offsets."""
    places = range(len(rows) - 1)
    widest = max(places, key=lambda at: rows[at + 1] - rows[at])
    return [min(places, key=rows.__getitem__), max(places, key=rows.__getitem__), widest]


def longest_rows_in_reach(count: int) -> list[int]:
    snapshot = Snapshot(state.Names(), set(), {})
    for depth, frame in enumerate(user_code.frames()):
        snapshot.add_frame(depth, frame)
    measured = (lengths.stored(table, count) for table in snapshot.tables.values())
    return sorted({row for sizes in measured for row in lengths.longest_rows(sizes)})


@dataclass
class Lookups:
    """Of one loop, by the length of the table: the first row that it took in each of its latest turns."""

    position: int = 0
    rows: dict[tuple[int, bool], dict[int, int]] = field(default_factory=dict)
    laps: dict[tuple[int, bool], int] = field(default_factory=dict)  # in turns, of those that it has gone round
    phase: tuple[Hashable, int] = None, 0  # of the run, and the position at which that began. Laps count from there.


def _common_size(lookups: Lookups, size: int, is_numbers: bool) -> int:
    """After so many rows, all tables of one kind that a step takes from have brought the same rows together again."""
    turn = next(reversed(lookups.rows[size, is_numbers]))
    return math.lcm(*(key[0] for key, rows in lookups.rows.items() if key[1] == is_numbers and turn in rows))


class Tables:
    """Tables of one length are taken for columns of the same rows."""

    def __init__(self) -> None:
        self.running: list[Lookups] = []
        self.growing: set[int] = set()  # the ids of containers that the steps add to
        self._candidates: set[int] = set()
        self._patched: set[type] = set()
        self._measured: dict[tuple[int, int], list[int]] = {}  # by id and length: the rows that must be run
        self._sizes: dict[tuple[int, int], Any] = {}  # the same: of all rows, if they vary
        self._wanted: dict[tuple[int, bool], dict[Any, list[int]]] = defaultdict(dict)  # the same, by length
        self._longest: dict[int, list[int]] = {}  # by length: rows that have yet to be handed out
        self._phases: dict[int, Hashable] = {}  # by length: of the run, in which those were last put there
        self._passes: dict[Hashable, Lookups] = {}  # the latest, by the loop's site
        self._largest: dict[int, tuple[int, set[int]]] = {}  # by a list's id: its length, and the ids of those rows
        self._earlier: dict[int, list[Any]] = {}  # by id: the numbers that it held when it was last measured
        self._swaps: dict[int, tuple[int | None, int]] = {}  # by length: the row asked for, and the one handed out
        self._handed_out: set[tuple[int, int]] = set()  # lengths and rows

    def watch(self, snapshot: Snapshot, names: state.Names, growing: set[int]) -> None:
        found, self.growing = (
            snapshot.tables,
            {id(snapshot.readings[n].subject) for n in growing & snapshot.readings.keys()},
        )
        self._swaps = {size: swap for size, swap in self._swaps.items() if swap[0] is None}
        candidates, self._candidates = self._candidates, set(map(id, found.values()))
        for name, table in found.items():
            kind = type(table)
            if id(table) not in candidates or kind in self._patched or kind in (WatchedList, tuple):
                continue
            keys = names.keys(name)
            if "_modules" in keys or not syntax.is_named(keys[-1:]):
                continue
            if kind is list:
                # In place, since other names may refer to it. Python allows that only among its users' classes.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(WatchedList))
                ctypes.c_void_p.from_address(id(table) + ctypes.sizeof(ctypes.c_void_p)).value = id(WatchedList)
            elif not state.is_array(table) and hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
                self._patch(kind, lambda own: own)
                if kind.__module__.startswith("pandas"):
                    self._patch(sys.modules["pandas.core.indexing"]._LocationIndexer, lambda own: own.obj)

    def _patch(self, kind: type, table_of: Any) -> None:
        if kind not in self._patched:
            self._patched.add(kind)
            around(kind, "__getitem__")(lambda original, own, at: original(own, self.look_up(table_of(own), at)))

    def follows(self, table: Any) -> bool:
        return type(table) in self._patched

    def note_index(self, table: Any, index: Any) -> None:
        """For the tables that take no patch."""
        is_schedule = type(table) is dict and isinstance(index, int) and type(table.get(0)) in (bool, int, float)
        may_move = is_live(index) or (
            id(table) in self._candidates and type(row := plain(unboxed(index))) is int and row > 0
        )
        if may_move and (is_schedule or is_array_of_numbers(table)):
            self.look_up(table, index)

    def entry(self, frame: FrameType, table: Any, index: Any, value: Any) -> Any:
        """Return `table[index]`, which is this value. A number gets its formula."""
        if not entries.counts(index) or id(table) in self.growing or not draws.is_wanted:
            return value
        is_scalar = type(value) is torch.Tensor and not value.ndim and value.is_cpu and not value.requires_grad
        number = value.item() if is_scalar else value
        if type(unboxed(number)) in (bool, int, float):
            if issubclass(type(table), (list, tuple)) or type(table) is dict or is_array_of_numbers(table):
                number = entries.number(frame, number, index, id(table), functools.partial(_numbers, table))
            if not is_scalar:
                return number
            scalars.follow_tensor(value, number) if is_live(number) else None
        is_short = type(table) in (list, tuple) and len(table) <= _MOST_OPTIONS
        is_of_rows = is_short and not is_scalar and all(map(_is_quickly_measured, table))
        if is_of_rows and (sizes := lengths.stored(table)) is not None:
            entries.note_rows(frame, index, 1, sizes.sum(dim=1).numpy())
        return value

    def look_up(self, table: Any, index: Any) -> Any:
        """Note an index, and return the one to use."""
        if torch.compiler.is_compiling() or not draws.is_wanted or id(table) in self.growing:
            return index
        if type(index) is tuple and index:  # a row and a column
            return self.look_up(table, index[0]), *index[1:]
        first = index.start if type(index) is slice else index
        if ((state.is_array(first) and first.ndim == 1) or type(first) is list) and len(first):
            first = first[0]
        if not hasattr(type(first), "__index__") or getattr(first, "ndim", None) or getattr(first, "is_cuda", False):
            return index
        if entries.counts(first) and (first is index or type(index) is slice):
            self._note_size(table, first, index)
        with tape.paused():
            size, row = len(table), int(first)
            if size <= 8 or row < 0 or not self._study(table, size):
                return index
            is_numbers = _is_of_numbers(table)  # such as the order in which the rows of another table are taken
            for lookups in self.running:
                lookups.rows.setdefault((size, is_numbers), {}).setdefault(lookups.position, row)
            asked, given = self._swaps.get(size, (-1, 0))
            if is_numbers or (asked is not None and asked != row):
                return index
            self._swaps[size] = row, given
            if type(index) is slice:
                start = min(given, size - len(range(size)[index]))
                return slice(start, start + len(range(size)[index]))
            return given if first is index else [given, *map(int, index[1:])]

    def _note_size(self, table: Any, first: Any, index: Any) -> None:
        with tape.paused():
            size = len(table)
        if size and (sizes := self._sizes.get(_key(table, size))) is not None:
            entries.note_rows(caller(), first, len(range(size)[index]) if type(index) is slice else 1, sizes)

    def _study(self, table: Any, size: int) -> bool:
        is_list = isinstance(table, list) or _is_of_numbers(table)
        if (key := _key(table, size)) not in self._measured:
            rows = _rows(table)
            made = loaders.longest_rows_made(table) if _makes_its_rows(table) else []
            stored = None if made else lengths.stored(rows)
            wanted = made or lengths.longest_rows(stored)
            self._sizes[key] = None if stored is None or _is_of_numbers(table) else stored.sum(dim=1).numpy()
            first = rows[0] if is_list else None
            if type(first) in (bool, int, float) or (type(first) is tuple and not any(map(state.is_array, first[:1]))):
                with contextlib.suppress(Exception):  # rows that cannot be compared
                    stages = [at for at in range(1, size) if rows[at] != rows[at - 1]]
                    wanted += stages if len(stages) <= _MOST_STAGES else _extremes(rows)
                    wanted = [] if self._is_a_log(table, rows) else wanted
            self._measured[key] = self._wanted[size, _is_of_numbers(table)][key] = wanted
            if wanted and not _is_of_numbers(table):
                self._await_the_longest(size, wanted)
        return bool(self._measured[key])

    def _is_a_log(self, table: Any, rows: list[Any]) -> bool:
        """One row has changed since it was last measured, as when each epoch writes its loss."""
        if not _is_of_numbers(table) or len(rows) > _MOST_REMEASURED:
            return False
        earlier, self._earlier[id(table)] = self._earlier.get(id(table), []), rows
        return len(earlier) == len(rows) and sum(map(operator.ne, earlier, rows)) == 1

    def items_before_the_largest(self, table: Any, ahead: slice) -> float:
        """Of a list that the loop empties, or takes from through an iterator."""
        rows = list(table)[ahead]
        keys = [len(rows) - at if type(row) is int else id(row) for at, row in enumerate(rows)]  # equal ones share ids
        if len(rows) > self._largest.get(id(table), (0,))[0]:
            places = lengths.longest_rows(lengths.stored(rows))
            self._largest[id(table)] = len(rows), {keys[at] for at in places}
        return next((at for at, key in enumerate(keys) if key in self._largest[id(table)][1]), math.inf)

    def begin_pass(self, site: Hashable, lookups: Lookups) -> None:
        """A list may have been shuffled since the last one, unless that was only a short part of a step."""
        if site not in self._passes or self._passes[site].position > _MOST_TURNS_OF_A_PART:
            self._measured = {k: rows for k, rows in self._measured.items() if not rows or k[1] > _MOST_REMEASURED}
        self._passes[site] = lookups

    def _await_the_longest(self, size: int, wanted: list[int]) -> None:
        self._longest[size] = sorted({*self._longest.get(size, ()), *wanted[:8]})

    def stops(self, lookups: Lookups, is_innermost: bool, phase: Hashable) -> Iterable[int]:
        """Yield in how many turns the loop comes to each row that must be run."""
        for size, is_numbers in lookups.rows:
            if not is_numbers and self._phases.setdefault(size, phase) != phase:
                self._phases[size] = phase
                for wanted in self._wanted[size, False].values():
                    self._await_the_longest(size, wanted)
        if phase != lookups.phase[0]:
            lookups.phase, lookups.laps = (phase, lookups.position), {}
        turns_in_phase = lookups.position - lookups.phase[1]
        for (size, is_numbers), rows in lookups.rows.items():
            if (size, is_numbers) in lookups.laps:
                continue
            turns = list(rows.items())[-3:]
            if len(turns) < 3:
                ahead = 2 * turns[-1][0] - turns[0][0] - lookups.position  # the next lookups show the order
                yield from [max(ahead, 0)] if ahead >= -1 else []
                continue
            (a, first), (b, second), (c, third) = turns
            stride = (third - second) % size / (c - b)
            if stride and abs((second - first) % size / (b - a) - stride) < 1e-9:
                if (lap := math.ceil(_common_size(lookups, size, is_numbers) / stride)) < turns_in_phase:
                    lookups.laps[size, is_numbers] = lap
                    continue
                for row in (row for wanted in self._wanted[size, is_numbers].values() for row in wanted):
                    ahead = c + int((row - third) % size // stride) - lookups.position
                    yield from [max(ahead, 0)] if ahead >= -1 else []
            elif not is_numbers and len({first, second, third}) > 1:  # rows are picked in no order
                yield from [0] if self._hands_out_the_longest(size, is_innermost) else []

    def _hands_out_the_longest(self, size: int, is_innermost: bool) -> bool:
        """In place of the next row that is asked for. An outer loop does that only for rows that no inner one has."""
        waiting = [row for row in self._longest.get(size, ()) if is_innermost or (size, row) not in self._handed_out]
        if waiting and size not in self._swaps:
            self._longest[size].remove(row := waiting[-1])
            self._swaps[size] = None, plain(row)
            self._handed_out.add((size, row))
        return bool(waiting) or (is_innermost and size in self._swaps)


tables = Tables()
