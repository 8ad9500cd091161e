"""Sample a stream that is too long to read all along its way, by moving the counters of what produces it."""

import collections
from typing import Any

from oomless.child.fastforward.moving import move
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind, Names
from oomless.child.fastforward.traced import plain

_EVEN_MOVES = 2


class Survey:
    def __init__(self, items: Any) -> None:
        self._items, self._names = items, Names()
        self.has_moved = False
        self._counts: collections.deque[dict[int, int]] = collections.deque(maxlen=_EVEN_MOVES + 1)

    def pass_over(self, most: int) -> int:
        """Call this after each item. Once counters have moved evenly, pass over some items and return how many."""
        snapshot = Snapshot(self._names, set(), {})
        snapshot.add("items", self._items)
        readings = {n: r for n, r in snapshot.readings.items() if r.kind in (Kind.NUMBER, Kind.LEFT, Kind.COUNT)}
        self._counts.append({n: plain(r.value) for n, r in readings.items() if isinstance(r.value, int)})
        if len(self._counts) <= _EVEN_MOVES:
            return 0
        first, second, third = self._counts
        strides = {n: third[n] - second[n] for n in first.keys() & second.keys() & third.keys()}
        strides = {n: stride for n, stride in strides.items() if stride and stride == second[n] - first[n]}
        left = [-third[n] // stride - 1 for n, stride in strides.items() if readings[n].kind is Kind.LEFT]
        count = max(min([most, *left]), 0) if strides else 0
        if count:
            for name, stride in strides.items():
                move(readings[name], third[name] + stride * count)
            self._counts.clear()
            self.has_moved = True
        return count
