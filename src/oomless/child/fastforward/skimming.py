"""Which loops are skimmed, for how long, and what their rewritten code tells of each turn."""

import collections
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor

from oomless.child.fastforward import lockstep, stack
from oomless.child.fastforward.extents import Extent
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.planning import Planner
from oomless.child.fastforward.pulls import pulls
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.skim import Skim, call_from, turns_within
from oomless.child.fastforward.sources import LEAST_READING_SECONDS, READING_SECONDS, effort_seconds
from oomless.child.fastforward.stores import stores
from oomless.child.fastforward.traced import Cut
from oomless.child.tracking.tracker import timeline
from oomless.protocol.channel import channel

_MOST_STEPS, _MOST_LATE_STEPS = 100_000, 5000  # of one skim, within the time for reading and after it
_ENDLESS_STEPS = 2_000_000
_WHOLE_SHARE = 0.99
_MOST_MICRO_BATCHES = 128
_TELLING_STEPS = 64  # within which steps that differ in size must show it in their inputs


@dataclass
class _Inputs:
    """What is known of them for one loop, over all passes."""

    seconds_left: float = READING_SECONDS
    largest: dict[int, Extent] = field(default_factory=dict)  # that were run, in each era
    steps_read: int = 0
    are_telling: bool = True


def _has_unread_data(place: Place) -> bool:
    """Return whether the steps fetch their data from a store, or their inputs vary for no reason that is known."""
    is_looked_up = any(not is_numbers for _, is_numbers in place.notes.lookups.rows)  # which finds only single rows
    is_erratic = len(place.loop.input_rises) == 2 and not place.arrival.has_a_reason_to_vary
    return place.loop.reads_a_store or (is_erratic and not is_looked_up) or bool(is_looked_up and place.held)


def _can_be_cut(place: Place) -> bool:
    loop, notes = place.loop, place.notes
    has_micro_batches = 1 < notes.turn_backwards <= _MOST_MICRO_BATCHES and not loop.is_over_epochs
    return bool(loop.call) and (notes.turn_heads == 1 or has_micro_batches) and not lockstep.peers.vote


class Skimmer:
    def __init__(self, recorder: Recorder, planner: Planner, jump: Callable[[Place, Landing], None]) -> None:
        self._recorder, self._planner, self._jump = recorder, planner, jump
        self._inputs: dict[Hashable, _Inputs] = collections.defaultdict(_Inputs)  # by the loop's site
        self._reads: dict[Hashable, int] = {}  # of stores, when a turn of each loop began
        self._skim: Skim | None = None
        self._since_seconds = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._skim is not None and self._skim.has_begun

    def note_real_use(self, running: list[Loop], frame: FrameType, inputs: Sequence[Tensor]) -> None:
        for at, loop in enumerate(running, 1):
            if (reads := self._reads.pop((loop.frame_id, loop.statement.offset), None)) is not None:
                loop.has_parts = any(inner.turns_as_a_part for inner in running[at:])
                turns = turns_within(loop, frame)  # a cut hides the length of a part that does not tell it
                loop.reads_a_store = stores.reads > reads or self._has_an_unread_stream(loop)
                loop.call = call_from(loop, frame) if turns else []
                elements = sum(each.numel() for each in inputs) * (turns or 1)
                if loop.input_elements not in (0, elements):
                    loop.input_rises.add(elements > loop.input_elements)
                loop.input_elements = elements

    def _has_an_unread_stream(self, loop: Loop) -> bool:
        """A container does not grow in a skim, so what is made from one would not show its size."""
        unread = (each.unread for each in (loop.cursor, *pulls.cursors.values()) if each)
        return any(data and data.variables.isdisjoint(self._recorder.growing) for data in unread)

    def plan(self, running: list[Loop], place: Place) -> Landing | None:
        """Return where to jump. None if the next steps are run, or skimmed."""
        inputs, planner = self._inputs[place.loop.site], self._planner
        is_wanted = inputs.are_telling and _has_unread_data(place) and _can_be_cut(place)
        has_time = inputs.seconds_left > 0
        if not is_wanted and has_time and inputs.steps_read and place.notes.turn_heads > 1:  # one with an evaluation
            inputs.seconds_left -= LEAST_READING_SECONDS
            return None
        landing = None if is_wanted and has_time else planner.plan(place)
        total = (place.loop.cursor and place.loop.cursor.total) or math.inf
        # A jump takes nothing from a file, so it would never come to that end.
        if landing and not (is_wanted and total == math.inf and landing.iterations > _ENDLESS_STEPS):
            if place.loop.reads_a_store and inputs.steps_read < _WHOLE_SHARE * total:
                channel.caveat(
                    f"The steps at {place.loop.place} fetch their own data. What was not read may be larger."
                )
            return landing
        if is_wanted and (landing := planner.plan(place, _MOST_STEPS if has_time else _MOST_LATE_STEPS)):
            largest = inputs.largest.setdefault(self._recorder.repertoire.era, {})
            turns, self._since_seconds = planner.forecast(place).turns(place.values), effort_seconds()
            self._skim = Skim(self._recorder, running, place, turns, landing.iterations, largest)
        return None

    def at_head(self) -> None:
        """Of any loop, while no skim is under way. One that was planned has not come about."""
        self._skim = None

    def at_top(self, frame: FrameType) -> None:
        """Of a loop's body, or before the test of a `while`."""
        if (skim := self._skim) is not None and skim.is_at(frame):
            if not skim.has_begun:
                skim.begin(frame)
            if skim.begun >= skim.most or (skim.begun % 8 == 7 and self._is_over(skim)):
                self._end(skim, frame)
            skim.begun += 1
        if not self.is_under_way:
            self._reads.update({(id(frame), loop.offset): stores.reads for loop in stack.loops_around(frame)[-1:]})

    def _is_over(self, skim: Skim) -> bool:
        inputs = self._inputs[skim.loop.site]
        if skim.cuts >= _TELLING_STEPS and len(skim.input_shapes) == 1 and not inputs.steps_read:
            inputs.are_telling = skim.loop.reads_a_store or bool(skim.loop.notes.lookups.rows)
        return not inputs.are_telling or 0 < inputs.seconds_left < effort_seconds() - self._since_seconds

    def at_use(self, frame: FrameType, inputs: Sequence[Tensor]) -> None:
        if (skim := self._skim) is not None and skim.has_begun:
            if skim.cuts_off(frame, inputs):
                raise Cut
            self._end(skim, frame)

    def catches(self, frame: FrameType) -> bool:
        """Return whether the loop that this frame is in goes on after a cut."""
        if (skim := self._skim) is None or not skim.is_cutting:
            return False
        if not skim.is_at(frame):
            return skim.has_micro_batches
        skim.end_step()
        return True

    def at_exit(self, frame: FrameType) -> None:
        """Of a loop, whichever way it is left."""
        if (skim := self._skim) is None:
            return
        if id(frame) == skim.loop.frame_id and skim.loop.statement not in stack.loops_around(frame):
            self._end(skim, frame)
        elif skim.is_cutting and sys.exc_info()[1] is None:  # its micro-batches are through
            raise Cut

    def _end(self, skim: Skim, frame: FrameType) -> None:
        self._skim, loop, inputs = None, skim.loop, self._inputs[skim.loop.site]
        inputs.seconds_left -= max(effort_seconds() - self._since_seconds, LEAST_READING_SECONDS)
        loop.inside = sys.maxsize, None  # so that the next use begins a turn of a `while`
        if skim.cuts:
            inputs.steps_read += skim.begun if inputs.are_telling else 0
            loop.notes.lookups.position += max(skim.begun - skim.cuts - 1, 0) if loop.cursor else 0
            self._jump(*skim.jump_left(frame))
            loop.updates = timeline.position.updates
