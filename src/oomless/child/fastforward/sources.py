"""Data that a loop takes in order, and the batches in it that must not be skipped: the largest in each respect."""

import collections
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Hashable, Iterator

import torch

from oomless.child.fastforward import extents
from oomless.child.fastforward.beats import Beats, Best, MaximaOnBeats, Scores
from oomless.child.fastforward.contents import contents
from oomless.child.fastforward.costs import Costs
from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.extents import Extent, Maxima
from oomless.child.fastforward.holding import Held, heaviest_run
from oomless.child.fastforward.paths import names_in
from oomless.child.fastforward.replays import Replay
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.stream_state import StreamState
from oomless.child.fastforward.traced import Test, plain, tape
from oomless.child.tracking.tracker import allocator

UNKNOWN_TOTAL = 1 << 60
READING_SECONDS = 8.0  # for each dataset, over the whole run
LEAST_READING_SECONDS = 0.05
_MIXED_BATCHES = 12  # of unequal size are run in their own order, which is what fragments the allocator's cache
RECORD_BATCHES = 8  # that are larger than all before them are run too: each leaves segments of its own behind
_RECENT_BATCHES = 64
_RESTLESS_FORMULAS = 3
_BY_ROWS = (0, "full", "padded", "square", "text", "together", extents.WITHIN)  # sizes that go with the number of rows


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
        self.is_varied = self.is_sampled = self.has_stand_ins = False
        self.is_at_outlier = False  # the largest batch is never skipped, so it is no sample of those that are
        self.is_summed = False  # steps keep memory, so all batches count and not only the largest
        self.held: Held | None = None
        self.heaviest_runs: dict[Hashable, int] = {}  # the elements that were held together, in each phase
        self.recent_elements: collections.deque[int] = collections.deque(maxlen=_RECENT_BATCHES)
        self.most_elements = 0  # in one batch that was run
        self.scores: dict[Hashable, Scores] = collections.defaultdict(dict)  # the highest that were run, by phase
        self.replay, self.costs = Replay(), Costs()
        self.records_left = RECORD_BATCHES
        self.is_of_settings = False  # each item has a loop of its own
        self.seconds_left = READING_SECONDS
        self.variables: set[int] = set()  # that the user's code has used to make a batch
        self.is_unforeseeable = False  # one of those goes by chance, or is a container that grows
        self.events = collections.Counter[int]()  # how often making an item has set each variable
        self.state = StreamState()
        self.latest: Extent = {}
        self.largest: Extent = {}
        self.holders: set[int] = set()  # the ids of the lists that stored it in the latest pass
        self.largest_items: set[int] = set()  # the ids of those that they hold
        self._formulas: dict[Hashable, set[str]] = collections.defaultdict(set)  # of tests in making a batch, by site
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
        self.most_elements = max(self.most_elements, size)
        self.is_at_outlier = size >= most and 0 < 2 * before < size
        self.latest, self.batches_run = extent, self.batches_run + 1
        for sizes in (self._run.setdefault(phase, {}), self.largest):
            sizes.update({key: size for key, size in extent.items() if size > sizes.get(key, 0)})

    @property
    def wants_records(self) -> bool:
        return self.is_varied and self.records_left > 0

    def maxima(self, phase: Hashable, beats: Beats) -> Maxima:
        floor = self._run.setdefault(phase, dict(self.latest))
        return MaximaOnBeats(floor, contents.matter, Best(beats))

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        """A batch, in the step that takes it."""
        outer, tape.operands, noted = tape.operands, (operands := list[str]()), len(tape.tests)
        try:
            yield
        finally:
            tape.operands = outer
            self.variables.update(*map(names_in, operands))
            tape.tests[noted:] = [test for test in tape.tests[noted:] if not self._goes_by_the_row(test)]

    def _goes_by_the_row(self, test: Test) -> bool:
        """As in `min(len(row), self.length)`. No forecast knows its answer, and reading ahead sees what comes of it."""
        formulas = self._formulas[test.site]
        formulas.update([test.formula] if len(formulas) < _RESTLESS_FORMULAS else ())
        return len(formulas) == _RESTLESS_FORMULAS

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
        self._beats = Beats()
        self._stops: set[int] = set()
        self._record: int | None = None  # the position of the next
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

    @property
    def _pass(self) -> int:
        """The batches that were taken before it. A jump may move this object on to a later pass."""
        return int(plain(self.taken) - plain(self.position))

    def note_work(self, path: Hashable, work_bytes: int, lag: int) -> None:
        if self._data.is_varied and len(self._data.recent_elements) > lag:
            self._data.costs.note(path, self._pass, self._data.recent_elements[-1 - lag], work_bytes)

    def is_held(self, trains: bool) -> bool:
        is_early = trains and self._data.is_varied and self._data.batches_run < _MIXED_BATCHES
        return self.is_probing or is_early or self._data.costs.is_unsure_of(self._pass)

    def skippable(self, count: int, phase: Hashable, trains: bool, beats: Beats, counters: Counters) -> int:
        """Return how many of the next `count` batches can be skipped."""
        position = plain(self.position)
        if self.is_probing:
            return 0
        self._phase, self._beats = (phase, self._data.costs.rises), beats
        with counters.kept():
            self._stops = self._find_stops(position, position + count, counters)
        end = min(position + count, plain(self.total))
        self._run = self._heavier_run(range(position, end))
        self._record = self._next_record(range(position, end)) if trains and self._data.wants_records else None
        self._stops.update(self._run[0][:1], () if self._record is None else [self._record])
        return int(min(self._stops, default=position + count) - position)

    def _next_record(self, ahead: range) -> int | None:
        """Where there are too many, as in sorted data, they are taken at even distances."""
        most, records = self._data.most_elements, []
        for at, size in sorted(each for each in self._possible_records().items() if each[1] > most):
            if size > most and at in ahead:
                records.append(at)
                most = size
        return records[(len(records) - 1) // self._data.records_left] if records else None

    def _possible_records(self) -> dict[int, int]:
        """Return the elements of batches that were read ahead and can still be served, by position."""
        return self._sizes()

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
        is_sample = self._data.is_summed or self._data.held
        elements = extents.elements(extent) if is_sample or self._data.is_varied else 0
        if self._data.is_varied:
            self._data.replay.note(self._pass, position, elements)
        if is_sample:
            self._elements[position] = elements

    def _find_stops(self, first: int, end: int, counters: Counters) -> set[int]:
        raise NotImplementedError

    def _count(self, extent: Extent) -> None:
        if plain(self.position) in self._stops:  # the batch after a long one finds that one's outputs still alive
            self._runs_until = max(self._runs_until, plain(self.position) + 2)
            draws.force(draws.for_large_batches, 2)
        if plain(self.position) in self._run[0][:1]:
            self._runs_until, self._data.heaviest_runs[self._phase] = self._run[0].stop + 1, self._run[1]
        self._data.records_left -= plain(self.position) == self._record
        self._data.note_run(extent, self._phase)
        self._beats.note_run(plain(self.position), self._data.recent_elements[-1])
        self.position += 1
        self.taken += 1
        self._data.taken = plain(self.taken)
