"""Counts that steps add to here and there, as for each class. Their sum is a variable, which a jump shares out."""

import math
import sys
from dataclasses import dataclass
from typing import Any

from oomless.child.fastforward import blanks, containers, state
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.fastforward.thresholds import thresholds
from oomless.child.fastforward.traced import NUMBERS, plain
from oomless.child.script import additions

_LENGTHS = range(9, 1 << 16)  # of a list or a dict. Fewer entries have paths of their own.
_THIN_SHARE = 0.1  # of the entries that have risen, which did so only once
_CHANCE = 2  # times the variance that chance alone gives
_AGREEING = 0.25
_ROUNDING = 1e-9


def _counts(reading: Reading) -> Any:
    """Return them as one row of NumPy's, if it has any."""
    if reading.place is None or reading.axis or not additions.is_a_tally(reading.place.key):
        return None
    values, subject = None, reading.subject
    if reading.kind is Kind.AXIS and not getattr(subject, "requires_grad", False):
        values = blanks.known_values(subject)
    elif reading.kind is Kind.LENGTH and isinstance(subject, (list, dict)) and reading.value in _LENGTHS:
        items = containers.items_in(subject)
        if all(type(each) in NUMBERS for each in items):
            values = sys.modules["numpy"].array([*map(plain, items)])
    return values.flatten() if values is not None and values.size > 1 and values.dtype.kind in "iuf" else None


@dataclass
class _Tally:
    """What real steps have added."""

    latest: Any
    gains: Any  # by entry
    rises: Any  # the same: in how many turns
    unit: float = math.inf  # the least gain
    risen: bytes = b""  # the places of the latest gains
    turns: int = 0  # with a gain
    scattered_turns: int = 0  # of those
    is_by_batches: bool = False  # a turn has added to several entries
    quota: float = math.inf  # of each entry
    is_erratic: bool = False  # some entries have fallen while the sum rose

    def take(self, counts: Any) -> Any:
        """Return the gains since the latest. A dict may have got more entries."""
        room = 0, max(len(counts) - len(self.latest), 0)
        parts = (sys.modules["numpy"].pad(each[: len(counts)], room) for each in (self.latest, self.gains, self.rises))
        before, self.gains, self.rises = parts
        self.latest = counts
        return counts.astype(float) - before

    def note(self, counts: Any, is_an_array: bool) -> None:
        if (gains := self.take(counts)).sum() > 0:
            self.is_erratic |= bool(gains.min() < 0)
            self.gains, self.rises = self.gains + gains, self.rises + (gains > 0)
            self.unit, risen = min(self.unit, gains[gains > 0].min()), (gains > 0).nonzero()[0]
            self.turns += 1
            self.is_by_batches |= len(risen) > 1
            self.scattered_turns += (is_an_array and len(risen) > 1) or risen.tobytes() != self.risen
            self.risen = risen.tobytes()

    @property
    def is_scattered(self) -> bool:
        """Or else the entries that rise are counters, which are followed exactly."""
        return self.scattered_turns > max(self.turns / 2, 1) and not self.is_erratic

    @property
    def shares(self) -> Any:
        """Even ones, but for what chance cannot explain. Entries that never rose get none, if enough steps were run."""
        has_risen = self.rises > 0
        is_open = has_risen | ((self.rises == 1).sum() > _THIN_SHARE * has_risen.sum())
        gains = self.gains[is_open]
        trust = max(1 - _CHANCE * self.unit * gains.mean() / gains.var(), 0) if gains.var() else 0
        return is_open * (trust * self.gains + (1 - trust) * gains.mean()) / gains.sum()

    @property
    def most(self) -> int | None:
        """The sum at which all that rise have their quota."""
        if self.quota == math.inf or not (self.is_scattered and self.gains.any()):
            return None
        return int(sys.modules["numpy"].where(self.shares > 0, self.quota, self.latest).sum())

    def _gains(self, more: float) -> Any:
        """What an entry has no room for goes to the others."""
        gains, room, shares = self.latest * 0.0, self.quota - self.latest, self.shares
        while (left := more - gains.sum()) > more * _ROUNDING and (rising := shares * (gains < room)).any():
            gains = (gains + left * rising / rising.sum()).clip(max=room)
        return gains

    def at(self, total: float) -> Any:
        """Return the counts with this sum."""
        numpy, more = sys.modules["numpy"], total - self.latest.sum()
        gains = self._gains(more) if more > 0 else more * self.latest / (self.latest.sum() or 1)
        if self.latest.dtype.kind != "f" or self.unit % 1 == 0:
            gains = numpy.diff(gains.cumsum().round(), prepend=0)
        return (self.latest + gains).astype(self.latest.dtype)


def _write(reading: Reading, before: Any, after: Any) -> None:
    """The entries of a short list or dict are variables too, and may be right already."""
    if reading.kind is Kind.AXIS:
        blanks.write(reading.subject, after.reshape(reading.subject.shape))
        return
    if (now := _counts(reading)) is None or len(now) < len(after):
        return
    if (abs(now[: len(after)] - after) > _AGREEING * abs(after - before) + 1).any():
        for (key, _), count in zip(list(containers.entries(reading.subject)), after.tolist(), strict=False):
            state.Place(reading.subject, key).write(count)


def _leave_out_entries(snapshot: Snapshot, table: Any) -> None:
    """Each would have another formula in each step, and so would a test of it."""
    for name in [name for name, each in snapshot.readings.items() if each.place and each.place.holder is table]:
        del snapshot.readings[name]


class Tallies:
    def __init__(self, names: state.Names) -> None:
        self._names, self._all = names, dict[int, _Tally]()

    def add_to(self, snapshot: Snapshot) -> None:
        for name, reading in list(snapshot.readings.items()):
            if (counts := _counts(reading)) is not None and abs(counts.sum()) < math.inf:
                total = self._names.of(name, ("total",))
                tally = self._all.setdefault(total, _Tally(counts, counts * 0.0, counts * 0.0))
                tally.note(counts, reading.kind is Kind.AXIS)
                if reading.place and additions.is_guarded([reading.place.key]):
                    tally.quota = thresholds.limit_from(counts.max())
                    if tally.quota == math.inf:  # the test is not understood
                        continue
                if reading.kind is Kind.LENGTH and tally.is_scattered and tally.is_by_batches:
                    _leave_out_entries(snapshot, reading.subject)
                snapshot.readings[total] = Reading(Kind.TALLY, counts.sum().item(), subject=reading, most=tally.most)

    def move(self, name: int, reading: Reading, total: float) -> None:
        """After all other variables."""
        tally, whole = self._all[name], reading.subject
        if tally.is_scattered and tally.gains.any():
            _write(whole, tally.latest, tally.at(total))
        if (counts := _counts(whole)) is not None:
            tally.take(counts)
