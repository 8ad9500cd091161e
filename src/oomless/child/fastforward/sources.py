"""Data that a loop takes in order, and the batches in it that must not be skipped: the largest in each respect."""

import collections
import contextlib
import copy
import math
import queue
import random
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from oomless.child.fastforward import containers, extents
from oomless.child.fastforward.contents import contents
from oomless.child.fastforward.extents import Extent, Maxima
from oomless.child.fastforward.holding import Held, heaviest_run
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.survey import Survey
from oomless.child.fastforward.traced import Test, plain, tape
from oomless.child.tracking.tracker import allocator
from oomless.runtime.hooks.patching import relay

UNKNOWN_TOTAL = 1 << 60
READING_SECONDS = 8.0  # for each dataset, over the whole run
LEAST_READING_SECONDS = 0.05
_MIXED_BATCHES = 12  # of unequal size are run in their own order, which is what fragments the allocator's cache
_SURVEY_SECONDS, _SURVEY_SAMPLES = 1.0, 200
_RECENT_BATCHES = 64
_LAST_ITEMS = 4  # of those that are read ahead, which are kept
_BY_ROWS = (0, "full", "padded", "square", "text", "together", extents.WITHIN)  # sizes that go with the number of rows
_LONGEST_STREAM = 2_000_000  # batches, after which one whose end was not found is taken to end


def effort_seconds() -> float:
    """Return a clock for reading that a busy machine does not hurry much, and that waiting for a disk still moves."""
    return time.process_time() * 0.8 + time.monotonic() * 0.2


class Data:
    """What is known of one dataset or stream, over all passes."""

    def __init__(self, name: str) -> None:
        all_data.append(self)
        self.name = name
        self.taken = 0  # batches, skipped ones too
        self.batches_run = 0
        self.rows_read = 0
        self.rows: int | None = None
        self.total = UNKNOWN_TOTAL  # batches, in the latest pass that ended
        self.is_varied = self.is_sampled = False
        self.is_at_outlier = False  # the largest batch is never skipped, so it is no sample of those that are
        self.is_summed = False  # steps keep memory, so all batches count and not only the largest
        self.held: Held | None = None
        self.heaviest_runs: dict[Hashable, int] = {}  # the elements that were held together, in each phase
        self.recent_elements: collections.deque[int] = collections.deque(maxlen=_RECENT_BATCHES)
        self.is_of_settings = False  # each item has a loop of its own
        self.seconds_left = READING_SECONDS
        self.latest: Extent = {}
        self.largest: Extent = {}
        self.largest_items: set[int] = set()  # the ids of stored ones
        self._run: dict[Hashable, Extent] = {}  # the largest that were run, in each phase of the run

    def note(self, extent: Extent) -> None:
        """Take in a batch that was run or only measured. One with fewer rows, as the last may be, is no variation."""
        self.is_varied |= any(
            size > self.largest.get(key, size) or (key[1] not in _BY_ROWS and size != self.latest.get(key, size))
            for key, size in extent.items()
            if key[1] != extents.CONTENTS
        )

    def note_run(self, extent: Extent, phase: Hashable) -> None:
        self.note(extent)
        size, before, most = map(extents.elements, (extent, self.latest, self.largest))
        self.recent_elements.append(size)
        self.is_at_outlier = size >= most and 0 < 2 * before < size
        self.latest, self.batches_run = extent, self.batches_run + 1
        for sizes in (self._run.setdefault(phase, {}), self.largest):
            sizes.update({key: size for key, size in extent.items() if size > sizes.get(key, 0)})

    def maxima(self, phase: Hashable) -> Maxima:
        return Maxima(self._run.setdefault(phase, dict(self.latest)), contents.matter)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Read ahead of the script, which sees neither its random numbers drawn nor its counters tested."""
        numpy = sys.modules.get("numpy")
        started, states = effort_seconds(), (random.getstate(), numpy and numpy.random.get_state())
        try:
            with torch.random.fork_rng(devices=[]), allocator.probing(), tape.paused():
                yield
        finally:
            random.setstate(states[0])
            if numpy is not None:
                numpy.random.set_state(states[1])
            self.seconds_left -= effort_seconds() - started

    @property
    def budget_seconds(self) -> float:
        return max(self.seconds_left * 0.7, LEAST_READING_SECONDS)


all_data: list[Data] = []  # in the order in which the script came to them


class Source(Followed):
    """One pass over some data. A jump moves `position` and `taken` like any other counters."""

    def __init__(self, data: Data, total: int | None) -> None:
        self.position = 0
        self.total = UNKNOWN_TOTAL if total is None else total
        self.taken = data.taken
        self._data = data
        self._phase: Hashable = None
        self._stops: set[int] = set()
        self._runs_until = 0
        self._run = range(0), 0  # of batches that are held together, and its elements
        self._elements: dict[int, int] = {}  # by position, of batches that were read ahead with no eye to their size

    @property
    def data(self) -> Data:
        return self._data

    @property
    def is_probing(self) -> bool:
        """Whether the batch in use was picked for its size. The script may have fetched one more since."""
        return bool(plain(self.position) < self._runs_until)

    def is_held(self, trains: bool) -> bool:
        return self.is_probing or (trains and self._data.is_varied and self._data.batches_run < _MIXED_BATCHES)

    def skippable(self, count: int, phase: Hashable) -> int:
        """Return how many of the next `count` batches can be skipped."""
        position = plain(self.position)
        if self.is_probing:
            return 0
        self._phase = phase
        self._stops = self._find_stops(position, end := min(position + count, plain(self.total)))
        self._run = self._heavier_run(range(position, end))
        self._stops.update(self._run[0][:1])
        return int(min(self._stops, default=position + count) - position)

    def _heavier_run(self, ahead: range) -> tuple[range, int]:
        data = self._data
        if data.held and data.is_varied and (sizes := {a: s for a, s in self._sizes().items() if a in ahead}):
            run, elements = heaviest_run(sizes, batches := data.held.batches)
            now = statistics.fmean(list(data.recent_elements)[-batches:] or [0]) * batches
            if elements > max(now, data.heaviest_runs.get(self._phase, 0)) + data.held.notable_elements:
                return run, elements
        return range(0), 0

    def _sizes(self) -> dict[int, int]:
        """Return the elements of the batches that were read ahead, by position."""
        return self._elements

    def elements_ahead(self, count: int) -> dict[int, int]:
        """Return a fair sample of the next `count` batches, by how far ahead each is."""
        position = plain(self.position)
        return {at - position: size for at, size in self._elements.items() if 0 <= at - position < count}

    def _note_elements(self, position: int, extent: Extent) -> None:
        if self._data.is_summed or self._data.held:
            self._elements[position] = extents.elements(extent)

    def _find_stops(self, first: int, end: int) -> set[int]:
        raise NotImplementedError

    def _count(self, extent: Extent) -> None:
        if plain(self.position) in self._stops:  # the batch after a long one finds that one's outputs still alive
            self._runs_until = max(self._runs_until, plain(self.position) + 2)
        if plain(self.position) in self._run[0][:1]:
            self._runs_until, self._data.heaviest_runs[self._phase] = self._run[0].stop + 1, self._run[1]
        self._data.note_run(extent, self._phase)
        self.position += 1
        self.taken += 1
        self._data.taken = plain(self.taken)


class Stream(Source):
    """Data that can only be read in order. Of what is read ahead, the largest and the last are kept, and one more to
    stand for the rest."""

    def __init__(self, data: Data, items: Iterator[Any], total: int | None, keeps_all: bool = False) -> None:
        super().__init__(data, data.total if total is None else total)
        self.measure: Callable[[Any], Extent] = extents.of
        self.is_foreseen: Callable[[int, Any], bool] = lambda number, item: True  # counted from 1
        self.is_stand_in = False  # the latest item
        self._unforeseen = -1  # the position of one that is not. Reading goes on once that has been run.
        self._items, self._keeps_all = items, keeps_all
        self._has_come_before = keeps_all and 2 * data.taken > self.total
        self._read = 0
        self._kept: dict[int, tuple[Any, Extent]] = {}
        self._usual: tuple[Any, Extent] = None, {}
        self._of_each_size: dict[int, tuple[Any, Extent]] = {}  # to stand for the rest, where steps keep memory
        self._tests: list[Test] = []  # that making an item took, as of a step that the script has told its dataset
        self._error: Exception | None = None  # that reading ahead met, and that the script will

    def followed(self) -> list[tuple[str, Any]]:
        return [("position", self.position), ("total", self.total), ("taken", self.taken)]

    def begin_at(self, position: int) -> None:
        self.position = self._read = position

    @relay
    def __next__(self) -> Any:
        position, has_ended = plain(self.position), False
        self.is_stand_in = position < self._read and position not in self._kept
        if self._data.is_sampled and position >= plain(self.total):
            has_ended = True
        elif position < self._read:
            like, extent = self._of_each_size.get(_size_class(self._elements.get(position, 0)), self._usual)
            item, extent = (copy.copy(like), extent) if self.is_stand_in else self._kept.pop(position)
            tape.tests += self._tests
        elif self._error is not None:
            raise self._error
        else:
            noted = len(tape.tests)
            try:
                item = next(self._items)
            except StopIteration:
                has_ended = True
            else:
                self._tests = tape.tests[noted:]
                self._read, extent = position + 1, self.measure(item)
                self._data.rows_read += _rows_in(extent)
        if has_ended != (position >= plain(self.total)):  # the total was a guess
            self.total = self._data.total = position if has_ended else UNKNOWN_TOTAL
        if self.position >= self.total:
            raise StopIteration
        self._count(extent)
        return item

    def _find_stops(self, first: int, end: int) -> set[int]:
        maxima = self._data.maxima(self._phase)
        self._kept = {at: kept for at, kept in self._kept.items() if at >= first}
        for at, (_, extent) in sorted(self._kept.items()):
            if at < end:
                maxima.add(at, extent)
        self._read = max(self._read, first)
        if self._read < end and self._error is None and self._unforeseen < first:
            with self._data.reading():
                self._read_ahead(end, maxima)
        if self.total == UNKNOWN_TOTAL and self._data.is_sampled and first > _LONGEST_STREAM:
            self.total = self._data.total = first + 2
        self._data.largest_items.update(id(self._kept[at][0]) for at in maxima.positions if self._keeps_all)
        stops = maxima.positions | ({self._read} if self._error else set())
        return stops | ({self._unforeseen} if self._unforeseen >= first else set())

    def _read_ahead(self, end: int, maxima: Maxima) -> None:
        deadline, last = effort_seconds() + self._data.budget_seconds, collections.deque[Any](maxlen=_LAST_ITEMS)
        survey, first = Survey(self._items), self._read
        while self._read < end and self._unforeseen < first:
            if (late_seconds := effort_seconds() - deadline) > 0 and last and not self._keeps_all:
                self._data.is_sampled = True
                if late_seconds > _SURVEY_SECONDS:
                    break
                # The samples lie further apart if they take long, so as to reach the end.
                share = max(1 / _SURVEY_SAMPLES, late_seconds / _SURVEY_SECONDS - (self._read - first) / (end - first))
                self._read += survey.pass_over(min(int((end - first) * share), end - self._read - _LAST_ITEMS))
            try:
                item = next(self._items)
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
            # The contents of stored items take most of the time, and an earlier pass has found the largest.
            is_known = late_seconds > 0 and self._has_come_before and id(item) not in self._data.largest_items
            with contents.left_out() if is_known else contextlib.nullcontext():
                extent = self.measure(item)
            self._data.note(extent)
            self._note_elements(self._read, extent)
            self._data.rows_read += _rows_in(extent)
            size = _size_class(self._elements.get(self._read, 0))
            if size >= 0 and size not in self._of_each_size and not (self._keeps_all or containers.card_bytes(item)):
                self._of_each_size[size] = copy.copy(item), extent
            last.append((self._read, (item, extent)))
            if maxima.add(self._read, extent) or self._keeps_all:
                stops = set() if self._keeps_all else maxima.positions
                self._kept = self._kept if self._keeps_all else {at: k for at, k in self._kept.items() if at in stops}
                self._kept[self._read] = item, extent
            if not (survey.has_moved or self.is_foreseen(self._read + 1, item)):
                self._unforeseen = self._read
            self._read += 1
        if last and not self._keeps_all:
            self._usual = min((kept for _, kept in last), key=lambda kept: extents.total(kept[1]))
            self._usual = copy.copy(self._usual[0]), self._usual[1]
            self._kept.update(last)


def _size_class(elements: int) -> int:
    return round(math.log(elements, 1.1)) if elements > 0 else -1


def _rows_in(extent: Extent) -> int:
    return next((shape[0] for shape in extents.shapes(extent).values() if len(shape) > 1), 1)
