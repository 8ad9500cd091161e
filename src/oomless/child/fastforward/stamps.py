"""Counters that a bank's items carry, as their keys or in records such as `(step, features)`.

The script may drop or pick items by them. The oldest and the newest are variables, and a jump spreads the rest between.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from oomless.child.fastforward import containers, records
from oomless.child.fastforward.paths import Values
from oomless.child.fastforward.state import Kind, Names, Reading, length_of
from oomless.child.fastforward.traced import NUMBERS, Traced, TracedFloat, TracedInt, plain, tape, text
from oomless.child.script import syntax

KEYS = ("keys",)  # in place of a field
_SORTERS = ("heapq", "bisect")
_LOOKED_AT = 4  # at each end
_MOST_TRACED, _MOST_REWRITTEN = 10_000, 200_000


@dataclasses.dataclass
class Stamps:
    bank: Any
    field: Hashable
    length: int  # each of these three is a variable
    oldest: int
    newest: int
    size: int
    is_in_order: bool = True  # if not, they may be serial numbers that break ties, as in a heap

    def _all(self, order: Callable[[Any], Iterator[Any]] = iter) -> Iterator[Any]:
        if self.field is KEYS:
            return order(dict.keys(self.bank))
        return (records.fields(item).get(self.field) for item in order(containers.items_in(self.bank)))

    @property
    def ends(self) -> list[Any]:
        count = min(_LOOKED_AT, self.size // 2)
        return [*itertools.islice(self._all(), count), *reversed([*itertools.islice(self._all(reversed), count)])]

    def add_to(self, readings: dict[int, Reading]) -> None:
        if not self.is_in_order:
            readings[self.newest] = Reading(Kind.STAMP, 0, subject=self)
            return
        first, *_, last = self.ends
        readings[self.newest] = Reading(Kind.STAMP, last, subject=self)
        if type(first) in NUMBERS:
            readings[self.oldest] = Reading(Kind.STAMP, plain(first))

    def unused(self) -> Iterator[int]:
        """Return serial numbers that no item has, the least first."""
        taken = {plain(each) for each in self._all() if type(each) in NUMBERS}
        return itertools.filterfalse(taken.__contains__, itertools.count())

    def trace(self, values: Values) -> None:
        """For one turn. The nearer end stands for each, since a test of them all changes first at an end."""
        if not self.is_in_order or values.keys().isdisjoint((self.oldest, self.newest)):
            return
        first, *_, last = self.ends
        if type(first) not in NUMBERS:
            return
        older = f"v[{self.oldest}]" if self.oldest in values else text(plain(first))
        newer = f"v[{self.newest}]" if self.newest in values else text(plain(last))
        stamps = list(self._all()) if self.size <= _MOST_TRACED else [first, last]
        for at, stamp in enumerate(stamps):
            if isinstance(stamp, Traced):
                stamp.formula, stamp.turn = older if 2 * at < len(stamps) else newer, tape.turn


class Move(NamedTuple):
    """Of one field's stamps, in a jump."""

    stamps: Stamps
    shift: Any  # of those that were there
    before: Any  # the newest
    after: Any
    is_resized: bool

    def at(self, place: int, stamp: Any, size: int) -> Any:
        kept = self.stamps.size
        if place < kept:
            return _marked(plain(stamp) + self.shift, self.before) if self.shift and type(stamp) in NUMBERS else stamp
        start = self.before + self.shift
        return _marked(start + (self.after - start) * (place - kept + 1) / (size - kept), self.before)


class Numbering(NamedTuple):
    """Of the items that a jump adds to a heap. Two with one score and one number would compare their tensors."""

    stamps: Stamps
    numbers: Iterator[int]
    shift: int = 0

    def at(self, place: int, stamp: Any, size: int) -> Any:
        return stamp if place < self.stamps.size else next(self.numbers)


def _marked(number: Any, like: Any) -> Any:
    """Only such an object can be traced where it stands."""
    return TracedInt(round(number)) if isinstance(like, int) else TracedFloat(number)


def _are_stamps(numbers: list[Any]) -> bool:
    """Those of a counter may repeat, as an epoch's do. Plain ones may be ages, which each step adds to."""
    if not all(type(each) in NUMBERS and not getattr(each, "is_drawn", False) for each in numbers):
        return False
    values = list(map(plain, numbers))
    if isinstance(numbers[-1], Traced) and values == sorted(values):
        return True
    are_distinct = type(values[0]) is int and len(set(values)) == len(values) > 2
    return are_distinct and values in (sorted(values), sorted(values, reverse=True))


def _are_serials(numbers: list[Any]) -> bool:
    are_whole = all(isinstance(each, int) for each in numbers)
    return are_whole and len(set(map(plain, numbers))) == len(numbers) > 2 and syntax.is_imported(_SORTERS)


def of(bank: Any, field: Hashable, name: int, names: Names) -> Stamps:
    """`name` is that of the bank's length."""
    oldest, newest = (names.of(name, (field, end)) for end in ("oldest", "newest"))
    return Stamps(bank, field, name, oldest, newest, length_of(bank))


def in_records(bank: Any, name: int, names: Names) -> list[Stamps]:
    """Of a bank that holds memory on the card. `series` sees to other logs."""
    if type(bank) not in (list, collections.deque, dict, collections.OrderedDict) or len(bank) < 2:
        return []
    item = next(reversed(containers.items_in(bank)))  # type: ignore[call-overload]
    fields = [key for key, value in records.fields(item).items() if type(value) in NUMBERS]
    found = []
    for field in fields if fields and containers.card_bytes(item) else ():
        if _are_stamps((stamps := of(bank, field, name, names)).ends):
            found.append(stamps)
        elif type(bank) is list and _are_serials(stamps.ends):
            found.append(dataclasses.replace(stamps, newest=names.of(name, (field, "serial")), is_in_order=False))
    return found


def moves(readings: dict[int, Reading], before: Values, after: Values) -> dict[int, list[Move | Numbering]]:
    """Return them by the id of their bank."""
    found: dict[int, list[Move | Numbering]] = collections.defaultdict(list)
    for reading in readings.values():
        if type(stamps := reading.subject) is Stamps and not stamps.is_in_order:
            found[id(stamps.bank)].append(Numbering(stamps, stamps.unused()))
        elif type(stamps) is Stamps:
            shift = after[stamps.oldest] - before[stamps.oldest] if stamps.oldest in before else 0
            newest = plain(reading.value)
            is_resized = stamps.length in before and after[stamps.length] != before[stamps.length]
            move = Move(stamps, shift, newest, after[stamps.newest] if stamps.newest in before else newest, is_resized)
            is_followed = stamps.field is KEYS or isinstance(reading.value, Traced) or move.after == newest
            if is_followed and (shift or move.after != newest):  # a row's number would be counted past its range
                found[id(stamps.bank)].append(move)
    return found


def _move_keys(move: Move) -> None:
    """Those of new items go on from the old ones already."""
    bank = move.stamps.bank
    if type(newest := plain(next(reversed(dict.keys(bank)), None))) is not int:
        return
    shift = round(move.after) - newest if move.shift or not move.is_resized else 0
    is_traced = length_of(bank) <= _MOST_TRACED and containers.card_bytes(next(reversed(dict.values(bank))))
    kind = TracedInt if is_traced else int
    if shift or is_traced:
        entries = list(dict.items(bank))
        bank.clear()
        for key, item in entries:
            bank[kind(plain(key) + shift) if isinstance(key, int) else key] = item


def _own_field(items: list[Any]) -> Hashable:
    """Return the largest in which these two records hold other memory."""
    first, last = records.fields(items[0]), records.fields(items[-1])
    return max(last, key=lambda key: (last[key] is not first.get(key)) * containers.card_bytes(last[key]), default=None)


@functools.cache
def _core(field: Hashable) -> Callable[[Any], Any]:
    return lambda item: records.fields(item).get(field, item)


def make(moves: list[Move | Numbering]) -> Callable[[Any], Any] | None:
    """In one bank, once it has its size. If its records were made anew, return what those of one item share."""
    for move in (each for each in moves if type(each) is Move and each.stamps.field is KEYS):
        _move_keys(move)
    moves = [each for each in moves if each.stamps.field is not KEYS]
    if not moves or not 0 < (size := len(bank := moves[0].stamps.bank)) <= _MOST_REWRITTEN:
        return None
    items = list(containers.items_in(bank))
    own = _own_field(items[: moves[0].stamps.size][-2:])
    for place in range(0 if any(move.shift for move in moves) else moves[0].stamps.size, size):
        fields = records.fields(items[place])
        with contextlib.suppress(KeyError):  # it is of another form
            stamps = {move.stamps.field: move.at(place, fields[move.stamps.field], size) for move in moves}
            items[place] = records.replaced(items[place], stamps)
    if isinstance(bank, dict):
        bank.update(zip(list(bank), items, strict=True))
    else:
        bank.clear()
        bank.extend(items)
    return _core(own)
