"""Pass over steps whose data only their own code can tell: run each up to its call of the model, and cut it off there.

The forecast stands in for the rest of each step. One whose inputs are larger than any before is run to its end.
"""

import inspect
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from types import FrameType

from torch import Tensor

from oomless.child.fastforward import extents, stack, state
from oomless.child.fastforward.cursors import items_left
from oomless.child.fastforward.extents import Extent
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.loops import Head, Loop, frames_from
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.paths import Values
from oomless.child.fastforward.proportions import are_alike
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.shelves import Shelves
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.sources import Source
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.fastforward.totals import Terms
from oomless.child.fastforward.traced import plain
from oomless.child.script import syntax

_LARGER = 1.01


def call_from(loop: Loop, frame: FrameType | None) -> list[int]:
    """Return the lines that lead from the loop to this frame. None if a cut would end a generator on the way."""
    lines = []
    while frame is not None:
        lines.append(frame.f_lineno)
        if id(frame) == loop.frame_id:
            return lines
        frame = None if frame.f_code.co_flags & inspect.CO_GENERATOR else frame.f_back
    return []


def turns_within(loop: Loop, frame: FrameType) -> int:
    """Return how often its parts will come to this use from now on. 0 if that is not known."""
    if not loop.has_parts:
        return 1
    frames = itertools.dropwhile(lambda each: id(each) != loop.frame_id, frames_from(frame))
    around = ((each, statement) for each in frames for statement in stack.loops_around(each))
    turns = 1
    for each, statement in list(itertools.dropwhile(lambda pair: pair[1] != loop.statement, around))[1:]:
        items = None if statement.slot is None else stack.read(each, statement.slot)
        left = items.loop.cursor.left if isinstance(items, Head) and items.loop.cursor else items_left(items)
        turns *= 0 if left is None else left + 1
    return turns


class Skim:
    def __init__(
        self, recorder: Recorder, running: list[Loop], place: Place, turns: Iterator[Values], most: int, largest: Extent
    ) -> None:
        """At a head. That of a `while` lies within a step, which is run to its end first."""
        self._recorder, self._running, self._turns, self._largest = recorder, running, turns, largest
        self._place = replace(place, snapshot=Snapshot(recorder.names, set(), {}))
        self.loop, is_within = place.loop, place.loop.cursor is None
        self.most, self.begun, self.cuts = most - is_within, 0, 0  # steps
        self.has_micro_batches = place.notes.turn_heads > 1 or place.loop.has_parts  # each a turn of an inner loop
        self.input_shapes: set[Hashable] = set()
        self._micro_cuts = 0
        self._values = next(turns, place.values) if is_within else place.values  # after the steps that were cut off
        self._following: Values | None = None  # after the one that is under way
        self._start: Values = {}  # as the script had them
        self._counters: dict[int, tuple[state.Place, int]] = {}  # that the script names, each with its value
        self._lengths: dict[int, Reading] = {}
        self._sources: list[Source] = []
        self._known: set[Hashable] = set()  # the sizes of inputs and batches that need not be run
        self._elements, self._usual_elements = 0, place.notes.proportion.usual_elements  # of inputs
        self._light_elements = place.notes.proportion.light_elements
        self._is_covered: dict[int, bool] = {}  # by those: whether it is known what a step keeps

    @property
    def has_begun(self) -> bool:
        return bool(self._start)

    @property
    def is_cutting(self) -> bool:
        return self._following is not None

    def is_at(self, frame: FrameType) -> bool:
        return id(frame) == self.loop.frame_id and stack.loops_around(frame)[-1:] == [self.loop.statement]

    def begin(self, frame: FrameType) -> None:
        recorder = self._recorder
        recorder.rest()
        snapshot = recorder.snapshot(self._running, frames_from(frame))
        self._start = recorder.values(snapshot)
        self._sources = [each for each in snapshot.followed.values() if isinstance(each, Source)]
        for name, reading in snapshot.readings.items():
            value, is_named = self._start.get(name), syntax.is_named(recorder.names.keys(name)[-1:])
            if is_named and reading.kind is Kind.NUMBER and type(value) is int and reading.place:
                self._counters[name] = reading.place, value
            elif (
                is_named and reading.kind is Kind.LENGTH and type(reading.subject) not in (state.Slots, Shelves, Terms)
            ):
                self._lengths[name] = reading

    def cuts_off(self, frame: FrameType, inputs: Sequence[Tensor]) -> bool:
        """At a use of the card. Return whether the rest of the step can be left out, and if so stand in for it."""
        if call_from(self.loop, frame) != self.loop.call or not (turns := turns_within(self.loop, frame)):
            return False
        elements = sum(each.numel() for each in inputs) * turns
        if self._is_largest(inputs, turns) or self._may_keep_more(elements):
            return False
        if (following := self._following or next(self._turns, None)) is None or self._would_clear_up(following):
            return False
        self._elements += 0 if self.loop.has_parts and self._micro_cuts else elements
        self._following, self._micro_cuts = following, self._micro_cuts + 1
        self._move_counters(following)
        return True

    def end_step(self) -> None:
        self._values, self._following = self._following or self._values, None
        self.cuts, self._micro_cuts = self.cuts + 1, 0

    def _is_largest(self, inputs: Sequence[Tensor], turns: int) -> bool:
        batches = [source.data.latest for source in self._sources]
        shapes = turns, *(each.shape for each in inputs if not each.is_nested)
        if (sizes := (shapes, *(tuple(each.values()) for each in batches))) in self._known:
            return False
        self._known.add(sizes)
        self.input_shapes.add(shapes)
        own = extents.of((turns, inputs))
        parts = enumerate([own, *(each if extents.has_arrays(each) else {} for each in batches)])
        extent = {((at, key[0]), key[1]): size for at, each in parts for key, size in each.items()}
        if is_largest := any(size > self._largest.get(key, -1) * _LARGER for key, size in extent.items()):
            self._largest.update({key: size for key, size in extent.items() if size > self._largest.get(key, -1)})
        return is_largest

    def _may_keep_more(self, elements: int) -> bool:
        """What a step keeps may go with its inputs. The skim was planned for ones like the latest."""
        held, notes = self._place.held, self._place.notes
        if held and (elements - self._light_elements) * held.batches > held.risky_elements:
            return True
        if notes.leak is None or notes.turn_heads > 1 or self._micro_cuts:
            return False
        if elements not in self._is_covered:
            self._is_covered[elements] = notes.proportion.covers(elements)
        if self._is_covered[elements]:
            return self._elements >= self.most * self._usual_elements
        return not are_alike(elements, self.loop.input_elements)

    def _would_clear_up(self, following: Values) -> bool:
        """Return whether the rest of the step undoes what its first part has done to the length of a container."""
        for name, reading in self._lengths.items():
            size, start = state.length_of(reading.subject), reading.value
            if size != start and (size > (end := following.get(name, start)) or size < min(start, end)):
                return True
        return False

    def _move_counters(self, following: Values) -> None:
        """The next step may look its data up by one. Those that the first parts move are left to them."""
        passes = self._recorder.meters["passes"]
        parts = max(following[passes] - self._values[passes], self._micro_cuts) if self.has_micro_batches else 1
        for name, (place, value) in list(self._counters.items()):
            before, after = self._values.get(name, value), following.get(name, value)
            if not math.isfinite(after) or plain(place.read()) != value:
                del self._counters[name]
            elif after != before:
                place.write(value := round(before + (after - before) * self._micro_cuts // parts))
                self._counters[name] = place, value

    def jump_left(self, frame: FrameType) -> tuple[Place, Landing]:
        """Return the jump that does the rest of what the steps would have. What their first parts changed stays."""
        recorder, self._lengths = self._recorder, {}
        snapshot = recorder.snapshot(self._running, frames_from(frame))
        now, blocks = recorder.values(snapshot), recorder.meters["blocks"]
        untouched = (name for name in now if now[name] == self._start.get(name) or name in recorder.meters.values())
        moved = dict(self._values.items() - self._place.values.items())  # and not the size of the head's last batch
        values = now | {name: moved[name] for name in untouched if name in moved}
        kept = self._values[blocks] - self._place.values[blocks] - max(now[blocks] - self._start[blocks], 0)
        values[blocks] = now[blocks] + max(kept, 0)
        landing = Landing(self.cuts, values, self._elements / self.cuts)
        return replace(self._place, snapshot=snapshot, values=now), landing
