"""Round robins: lists whose first item each step puts last. A jump leaves them as they are."""

import collections
from collections.abc import Hashable

from oomless.child.fastforward import extents
from oomless.child.fastforward.containers import card_bytes
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind
from oomless.child.fastforward.tables import WatchedList

_KINDS = (list, WatchedList, collections.deque)


class Rings:
    def __init__(self) -> None:
        self._ends: dict[int, tuple[int, int, int]] = {}  # of each list: its length, and its first and last item's ids
        self._phases: dict[int, Hashable] = {}  # of each ring: the one in which its largest item was run

    def note(self, snapshot: Snapshot) -> None:
        for name, reading in snapshot.readings.items():
            if reading.kind is Kind.LENGTH and reading.value > 2 and type(items := reading.subject) in _KINDS:
                ends = reading.value, id(next(iter(items))), id(next(reversed(items)))
                before, self._ends[name] = self._ends.get(name, ends), ends
                if ends != before and (ends[0], ends[2]) == before[:2]:
                    self._phases.setdefault(name, None)

    def bring_the_largest(self, snapshot: Snapshot, steps: int, phase: Hashable) -> bool:
        """To the front, once in each phase, if so many steps would come to it. Return whether that was done."""
        for name in (name for name in self._phases.keys() & snapshot.readings.keys() if self._phases[name] != phase):
            items = list(ring := snapshot.readings[name].subject)
            # In a window of numbers or of outputs, a new item may only have got the address of the one that left.
            if not items or not extents.has_arrays(extents.of(items[0])) or card_bytes(items[0]):
                self._phases[name] = phase
                continue
            sizes = [extents.total(extents.of(item)) for item in items]
            if (ahead := sizes.index(max(sizes))) <= steps:
                self._phases[name] = phase
                ring.clear()
                ring.extend(items[ahead:] + items[:ahead])
                return True
        return False
