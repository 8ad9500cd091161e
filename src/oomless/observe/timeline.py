"""Where the run stands, and the peak of each phase so far."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from oomless.child import events
from oomless.observe import allocator, census

_PROGRESS_SECONDS = 0.2


@dataclass
class Position:
    """In the real run, that is with all that was skipped counted in."""

    phase: str = "load"
    updates: int = 0  # optimizer steps finished
    total_updates: int | None = None
    epoch: int | None = None  # from 1
    batch: int | None = None  # from 1, in the loop that is running
    total_batches: int | None = None
    stands_for_update: int | None = None  # a batch run ahead of its turn belongs to this step


@dataclass
class Tally:
    """What was really run, and what was passed over."""

    updates: int = 0
    backwards: int = 0
    skipped: dict[str, int] = field(default_factory=dict)


position = Position()
tally = Tally()
peaks: dict[str, tuple[int, int]] = {}  # allocated and reserved bytes, by phase
owners_at_peak: dict[str, Any] | None = None
recent_peak_bytes = 0  # since the fast-forward last cleared it
input_shapes: list[tuple[int, ...]] = []  # of the latest call of a model
longest_input = 0  # along any axis but the batch's
_counted_bytes = _censuses = 0
_idle_bytes: int | None = None
_progress_due = 0.0


def settle() -> None:
    """Book the peak since the last call to the present phase."""
    global owners_at_peak, recent_peak_bytes, _counted_bytes, _censuses
    if not torch.cuda.is_initialized():
        return
    allocated, reserved = allocator.take_peaks()
    if _idle_bytes is None or allocated > _idle_bytes:
        before = peaks.get(position.phase, (0, 0))
        peaks[position.phase] = max(before[0], allocated), max(before[1], reserved)
    recent_peak_bytes = max(recent_peak_bytes, allocated)
    # A census takes as long as a step, so not for every byte of a leak.
    if allocated > _counted_bytes * (1.002 if _censuses < 20 else 1.04):
        _counted_bytes, _censuses = allocated, _censuses + 1
        owners_at_peak = census.take(at_peak=True) | {"phase": position.phase}


def enter(phase: str, is_return: bool = False) -> None:
    """On a return from another phase, what that one left behind is not this one's peak."""
    global _progress_due, _idle_bytes
    settle()
    _idle_bytes = allocator.level().allocated_bytes if is_return else None
    is_news = phase not in peaks
    position.phase = phase
    census.mark(phase, None)
    if is_news or time.monotonic() > _progress_due:
        _progress_due = time.monotonic() + _PROGRESS_SECONDS
        highest = max((allocated for allocated, _ in peaks.values()), default=0)
        events.emit("progress", **asdict(position), peak_bytes=highest)


def note_skipped(what: str, count: int) -> None:
    if count > 0:
        tally.skipped[what] = tally.skipped.get(what, 0) + count


def skip_updates(count: int) -> None:
    position.updates += count
    note_skipped("training steps", count)
