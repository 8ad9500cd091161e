"""Round robins: lists whose first item each step puts last. A jump leaves them as they are."""

from collections.abc import Hashable

from oomless.child.fastforward import extents
from oomless.child.fastforward.containers import card_bytes
from oomless.child.fastforward.ends import Ends
from oomless.child.fastforward.snapshot import Snapshot


class Rings:
    def __init__(self) -> None:
        self._phases: dict[int, Hashable] = {}  # of each ring: the one in which its largest item was run

    def note(self, before: dict[int, Ends], now: dict[int, Ends]) -> None:
        for name in before.keys() & now.keys():
            if before[name].has_turned_to(now[name]):
                self._phases.setdefault(name, None)

    def bring_the_largest(self, snapshot: Snapshot, steps: int, phase: Hashable) -> bool:
        """To the front, once in each phase, if so many steps would come to it. Return whether that was done."""
        for name in (name for name in self._phases.keys() & snapshot.readings.keys() if self._phases[name] != phase):
            items = list(ring := snapshot.readings[name].subject)
            # In a window of numbers or of outputs, a new item may only have got the address of the one that left.
            if not items or type(ring) is tuple or not extents.has_arrays(extents.of(items[0])) or card_bytes(items[0]):
                self._phases[name] = phase
                continue
            sizes = [extents.total(extents.of(item)) for item in items]
            if (ahead := sizes.index(max(sizes))) <= steps:
                self._phases[name] = phase
                ring.clear()
                ring.extend(items[ahead:] + items[:ahead])
                return True
        return False
