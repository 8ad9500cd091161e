"""Where the run stands, and the peak of each phase so far."""

import copy
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oomless.child.tracking.allocator import Allocator
from oomless.child.tracking.breakdown import Breakdown
from oomless.protocol.channel import channel
from oomless.protocol.events.memory import MemoryBreakdown, Position, Progress

_PROGRESS_SECONDS = 0.2


@dataclass
class Tally:
    """What was really run, and what was passed over."""

    updates: int = 0
    backwards: int = 0
    skipped: dict[str, int] = field(default_factory=dict)


class PeakMeter:
    """The most bytes allocated, on all devices together, since it was last read."""

    peak_bytes = 0

    def take(self) -> int:
        peak_bytes, self.peak_bytes = self.peak_bytes, 0
        return peak_bytes


class Timeline:
    def __init__(self, allocator: Allocator, breakdown: Breakdown) -> None:
        self._allocator, self._breakdown = allocator, breakdown
        self.position = Position()
        self.tally = Tally()
        self.is_at_probe = False  # the batch was picked for its size, and is not a usual one
        self._is_fetching = False  # no phase has begun since the latest batch
        # By device: the allocated and reserved bytes in each phase, and who owned them at the highest point.
        self.peaks: defaultdict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
        self.owners_at_peak: dict[int, MemoryBreakdown] = {}
        self._meters: weakref.WeakSet[PeakMeter] = weakref.WeakSet()
        self.before_each_phase: list[Callable[[], None]] = []
        self.at_new_peak: list[Callable[[int], None]] = []  # given the device
        self._counted: dict[
            int, tuple[int, int]
        ] = {}  # by device: the bytes at its last breakdown, and how many it has had
        self._idle_bytes: dict[int, int] = {}
        self._progress_due = 0.0

    def settle(self) -> None:
        """Book the peak since the last call to the present phase."""
        peak_bytes = sum(map(self._settle_device, self._allocator.devices()))
        for meter in self._meters:
            meter.peak_bytes = max(meter.peak_bytes, peak_bytes)

    def _settle_device(self, device: int) -> int:
        allocated, reserved = self._allocator.take_peaks(device)
        if allocated > self._idle_bytes.get(device, -1):
            before = self.peaks[device].get(self.position.phase, (0, 0))
            self.peaks[device][self.position.phase] = max(before[0], allocated), max(before[1], reserved)
        # A breakdown takes as long as a step, so not for every byte of a leak.
        counted_bytes, taken = self._counted.get(device, (0, 0))
        if allocated > counted_bytes * (1.002 if taken < 20 else 1.04):
            self._counted[device] = allocated, taken + 1
            self.owners_at_peak[device] = self._breakdown.take(True, device)
            for hook in self.at_new_peak:
                hook(device)
        return allocated

    def announce_next_phase(self) -> None:
        self._progress_due = 0.0

    def enter(self, phase: str, is_return: bool = False) -> None:
        """On a return from another phase, what that one left behind is not this one's peak."""
        self.settle()
        for hook in self.before_each_phase:
            hook()
        self._idle_bytes = {
            device: self._allocator.level(device).allocated_bytes for device in self._allocator.devices() if is_return
        }
        is_news = not any(phase in phases for phases in self.peaks.values())
        self.position.phase, self._is_fetching = phase, False
        self._breakdown.mark(phase, None)
        if is_news or time.monotonic() > self._progress_due:
            self._progress_due = time.monotonic() + _PROGRESS_SECONDS
            highest = max((allocated for phases in self.peaks.values() for allocated, _ in phases.values()), default=0)
            channel.emit(Progress(position=self.position, peak_bytes=highest, has_skipped=bool(self.tally.skipped)))

    def note_skipped(self, what: str, count: int) -> None:
        if count > 0:
            self.tally.skipped[what] = self.tally.skipped.get(what, 0) + count

    def skip_updates(self, count: int) -> None:
        self.position.updates += count
        self.note_skipped("training steps", count)

    def new_meter(self) -> PeakMeter:
        self._meters.add(meter := PeakMeter())
        return meter

    def save_peaks(self) -> Callable[[], None]:
        """Return a function that puts the peaks back to what they are now."""
        records: tuple[dict[int, Any], ...] = self.peaks, self.owners_at_peak, self._counted
        saved: tuple[dict[int, Any], ...] = copy.deepcopy(self.peaks), dict(self.owners_at_peak), dict(self._counted)

        def restore() -> None:
            for record, before in zip(records, saved, strict=True):
                record.clear()
                record.update(before)

        return restore

    def count_backward(self) -> None:
        self.tally.backwards += 1

    def count_update(self) -> None:
        self.tally.updates += 1
        self.position.updates += 1

    def at_batch(self, batch: int | None, total: int | None) -> None:
        self.position.batch, self.position.total_batches = batch, total

    def at_probe(self, is_probe: bool) -> None:
        """Batches that are fetched together, as Trainer fetches those of an update, count alike."""
        self.is_at_probe = is_probe or (self.is_at_probe and self._is_fetching)
        self._is_fetching = True

    def at_epoch(self, epoch: int | None) -> None:
        self.position.epoch = epoch

    def at_update(self, finished: int, total: int | None) -> None:
        self.position.updates, self.position.total_updates = finished, total
