"""Data that can only be read in order, which is done ahead of the script."""

import collections
import copy
import math
import queue
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from oomless.child.fastforward import containers, extents, growth
from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.extents import Extent, Maxima
from oomless.child.fastforward.producers import EVENT, Producer
from oomless.child.fastforward.sources import RECORD_BATCHES, UNKNOWN_TOTAL, Data, Source, effort_seconds
from oomless.child.fastforward.survey import Survey
from oomless.child.fastforward.traced import Test, plain, tape
from oomless.child.tracking.tracker import allocator
from oomless.runtime.hooks.patching import relay

_SURVEY_SECONDS, _SURVEY_SAMPLES = 1.0, 200
_LAST_ITEMS = 4  # of those that are read ahead, which are kept
_LEAST_REACH = 32  # items
_SAMPLED_OF_KNOWN = 64  # one in so many
_MOST_KEPT_ELEMENTS, _LEAST_ELEMENTS = (
    1 << 24,
    512,
)  # of items that counters have shaped, and for which no other can stand
_LONGEST_STREAM = 2_000_000  # batches, after which one whose end was not found is taken to end


class Stream(Source):
    """Of what is read ahead, the largest and the last are kept, and one more to stand for the rest."""

    def __init__(self, data: Data, items: Iterator[Any], total: int | None) -> None:
        super().__init__(data, data.total if total is None else total)
        self.measure: Callable[[Any], Extent] = extents.of
        self.is_foreseen: Callable[[int, Any], bool] = lambda number, item: True  # counted from 1
        self.is_stand_in = False  # the latest item
        self.can_be_left = False  # to the steps, whose state it then is a part of
        self._unforeseen = -1  # the position of one that is not. Reading goes on once that has been run.
        self._producer = Producer(items, data, self.total)
        self._last: collections.deque[tuple[int, tuple[Any, Extent]]] = collections.deque(maxlen=_LAST_ITEMS)
        self._read = 0
        self._room = 0  # for the elements of items that are all kept
        self._kept: dict[int, tuple[Any, Extent]] = {}
        self._records: dict[int, int] = {}  # the elements of those that are larger than all before, by position
        self._usual: tuple[Any, Extent] = None, {}
        self._of_each_size: dict[int, tuple[Any, Extent]] = {}  # to stand for the rest, where steps keep memory
        self._tests: list[Test] = []  # that making an item took, as of a step that the script has told its dataset
        self._error: Exception | None = None  # that reading ahead met, and that the script will

    def followed(self) -> list[tuple[str, Any]]:
        return [("position", self.position), ("total", self.total), ("taken", self.taken)]

    @property
    def is_ahead(self) -> bool:
        return bool(plain(self.position) < self._read)

    def begin_at(self, position: int) -> None:
        self.position = self._read = position

    @relay
    def __next__(self) -> Any:
        position, has_ended = plain(self.position), False
        if position < self._read and position not in self._kept and self._usual[0] is None:
            self._read = position  # a jump over its end has landed in the next pass, for which this one goes on
        self.is_stand_in = position < self._read and position not in self._kept
        if self._data.is_sampled and position >= plain(self.total):
            has_ended = True
        elif position < self._read:
            like, extent = self._of_each_size.get(_size_class(self._elements.get(position, 0)), self._usual)
            item, extent = (copy.copy(like), extent) if self.is_stand_in else self._kept.pop(position)
            tape.tests += self._tests
            self._data.has_stand_ins |= self.is_stand_in
            self._producer.hand_out(position)
        elif self._error is not None:
            raise self._error
        else:
            noted = len(tape.tests)
            try:
                with self._data.making():
                    item = self._producer.make()
            except StopIteration:
                has_ended = True
            else:
                self._tests = [test for test in tape.tests[noted:] if test is not EVENT]
                self._read, extent = position + 1, self.measure(item)
                self._data.rows_read += _rows_in(extent)
        if has_ended != (position >= plain(self.total)):  # the total was a guess
            self.total = self._data.total = position if has_ended else UNKNOWN_TOTAL
        if self.position >= self.total:
            raise StopIteration
        self._count(extent or self.measure(item))
        return item

    def _find_stops(self, first: int, end: int, counters: Counters) -> set[int]:
        maxima, end = self._data.maxima(self._phase, self._beats), min(end, plain(self.total))
        self._kept = {at: kept for at, kept in self._kept.items() if at >= first}
        for at, (_, extent) in sorted(self._kept.items()):
            if at < end:
                maxima.add(at, extent)
        self._read = max(self._read, first)
        self._data.is_unforeseeable |= self.can_be_left and self._producer.is_restless
        if self._data.is_unforeseeable and self.can_be_left and not self.is_ahead:
            return {first}
        if self._read < end and self._error is None and self._unforeseen < first:
            is_unsure = self._data.is_unforeseeable or counters.are_means  # so steps make their own now and then
            reach = min(end, first + max(first // 8, _LEAST_REACH)) if is_unsure else end
            with self._data.reading(), self._producer.ahead():
                self._read_ahead(reach, maxima, counters)
            self._unforeseen = self._read - 1 if self._read == reach < end else self._unforeseen
        if self.total == UNKNOWN_TOTAL and self._data.is_sampled and first > _LONGEST_STREAM:
            self.total = self._data.total = first + 2
        stops = maxima.positions | ({self._read} if self._error else set())
        return stops | ({self._unforeseen} if self._unforeseen >= first else set())

    def _read_ahead(self, end: int, maxima: Maxima, counters: Counters) -> None:
        deadline, survey, first = effort_seconds() + self._data.budget_seconds, Survey(self._producer.items), self._read
        self._room, counters.looks_always = _MOST_KEPT_ELEMENTS * counters.are_used, True
        level_bytes = allocator.level().allocated_bytes
        while self._read < end and self._unforeseen < first:
            if (late_seconds := effort_seconds() - deadline) > 0 and self._last:
                self._data.is_sampled = True
                if late_seconds > _SURVEY_SECONDS:
                    break
                # The samples lie further apart if they take long, so as to reach the end.
                share = max(1 / _SURVEY_SAMPLES, late_seconds / _SURVEY_SECONDS - (self._read - first) / (end - first))
                self._read += survey.pass_over(min(int((end - first) * share), end - self._read - _LAST_ITEMS))
            try:
                item = self._producer.make_ahead(self._read, counters)
            except StopIteration:
                self.total = self._data.total = self._read
                break
            except queue.Empty:  # its producer waits for the steps
                self._data.is_sampled = True
                break
            except Exception as error:
                if survey.has_moved:  # perhaps past the end of an index. What was read stands for all the rest.
                    self._read = UNKNOWN_TOTAL
                else:
                    self._error = error
                break
            self._take_in(item, maxima, is_late=late_seconds > 0)
            has_loaded = self._read % _LEAST_REACH == 0 and self._has_loaded(level_bytes)
            is_an_event = has_loaded or self._read in self._producer.events
            if is_an_event or not (survey.has_moved or self.is_foreseen(self._read + 1, item)):
                self._unforeseen = self._read
            self._read += 1
        if self._last:
            item, extent = min((kept for _, kept in self._last), key=lambda kept: extents.total(kept[1]))
            self._usual = copy.copy(item), extent
            self._kept.update(self._last)
            self._last.clear()

    def _has_loaded(self, level_bytes: int) -> bool:
        """Return whether more has come onto the card than the items that are kept, as a larger shard does."""
        if not growth.is_material(more_bytes := allocator.level().allocated_bytes - level_bytes):
            return False
        kept = (*self._kept.values(), *(kept for _, kept in self._last))
        return growth.is_material(more_bytes - sum(containers.card_bytes(each) for each, _ in kept))

    def _measure_ahead(self, item: Any) -> Extent:
        self._data.note(extent := self.measure(item))
        self._note_elements(self._read, extent)
        self._data.rows_read += _rows_in(extent)
        if self._data.wants_records:
            self._note_record(item, extents.elements(extent))
        return extent

    def _note_record(self, item: Any, elements: int) -> None:
        most = next(reversed(self._records.values()), self._data.most_elements)
        if elements > most and not containers.card_bytes(item):
            if len(self._records) > 2 * RECORD_BATCHES:
                self._records = dict(list(self._records.items())[::2])
            self._records[self._read] = elements

    def _possible_records(self) -> dict[int, int]:
        return self._records

    def _take_in(self, item: Any, maxima: Maxima, is_late: bool) -> None:
        extent = self._measure_ahead(item)
        size = _size_class(self._elements.get(self._read, 0))
        if size >= 0 and size not in self._of_each_size and not containers.card_bytes(item):
            self._of_each_size[size] = copy.copy(item), extent
        self._last.append((self._read, (item, extent)))
        is_a_stop = maxima.add(self._read, extent) or self._read in self._records
        if self._room > 0 and not is_late and not containers.card_bytes(item):
            self._kept[self._read] = item, extent
            self._room -= max(extents.elements(extent), _LEAST_ELEMENTS)
            self._unforeseen = self._unforeseen if self._room > 0 else self._read
        elif is_a_stop:
            stops = maxima.positions | self._records.keys()
            self._kept = {at: kept for at, kept in self._kept.items() if at in stops} | {self._read: (item, extent)}


class Stored(Stream):
    """Items that a list or a dict holds anyway. All are kept, and the first pass reads all."""

    def __init__(self, data: Data, items: Iterator[Any], total: int | None, holders: set[int]) -> None:
        super().__init__(data, items, total)
        self._are_known = bool(holders) and holders == data.holders and 2 * data.taken > self.total
        data.holders = holders

    def _find_stops(self, first: int, end: int, counters: Counters) -> set[int]:
        stops = super()._find_stops(first, end, Counters())
        self._data.largest_items.update(*(_ids(self._kept[at][0]) for at in stops & self._kept.keys()))
        return stops

    def _take_in(self, item: Any, maxima: Maxima, is_late: bool) -> None:
        """When time is up, a later pass measures the largest so far, and a sample to see that none has grown."""
        is_passed = is_late and self._are_known and self._read % _SAMPLED_OF_KNOWN
        extent = {} if is_passed and self._data.largest_items.isdisjoint(_ids(item)) else self._measure_ahead(item)
        if extent and self._are_known:
            self._are_known = not Maxima(self._data.largest).add(self._read, extent)
        self._kept[self._read] = item, extent
        maxima.add(self._read, extent)


def _ids(item: Any) -> Iterable[int]:
    """`zip` and `items` make their tuples anew."""
    return map(id, item if type(item) is tuple else [item])


def _size_class(elements: int) -> int:
    return round(math.log(elements, 1.1)) if elements > 0 else -1


def _rows_in(extent: Extent) -> int:
    return next((shape[0] for shape in extents.shapes(extent).values() if len(shape) > 1), 1)
