"""A stream or a sampler that runs ahead of the script. The counters that it moves itself move as its items are used."""

from collections.abc import Iterator
from typing import Any

from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.paths import Values
from oomless.child.fastforward.state import Place
from oomless.child.fastforward.traced import NUMBERS, plain, unboxed
from oomless.runtime.hooks.patching import relay


def _numbers(places: dict[int, Place]) -> Values:
    found = ((name, unboxed(place.read())) for name, place in places.items())
    return {name: plain(value) for name, value in found if type(value) in NUMBERS}


class Producer:
    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items
        self._own: dict[int, Place] = {}  # by variable
        self._latest: Values = {}  # of those, if the latest item was made ahead
        self._usual: Values | None = None  # their strides for one item
        self._others: dict[int, Values] = {}  # the same, by the position of an item that had others

    @relay
    def make(self) -> Any:
        """Return the next item, in the step that takes it."""
        self.resume()
        return next(self.items)

    def resume(self) -> None:
        """Put its counters where it has left them."""
        now = _numbers(self._own)
        self._add({name: value - now[name] for name, value in self._latest.items() if name in now})
        self._latest = {}

    def make_ahead(self, position: int, counters: Counters) -> Any:
        places = self._own
        if counters.are_due_at(position):
            counters.set_for(position, but=self._own)
            places = places | counters.places
        before = _numbers(places)
        try:
            item = next(self.items)
        finally:
            after = _numbers(places)
            strides = {name: value - before[name] for name, value in after.items() if value != before.get(name, value)}
            self._own |= {name: places[name] for name in strides}
            self._latest = {name: after[name] for name in self._own.keys() & after.keys()}
        self._usual = strides if self._usual is None else self._usual
        if strides != self._usual:
            self._others[position] = strides
        return item

    def hand_out(self, position: int) -> None:
        """The script takes an item that was made ahead, or one that stands for it."""
        self._add(self._others.get(position, self._usual or {}))

    def _add(self, strides: Values) -> None:
        for name in _numbers({name: self._own[name] for name in strides}):
            self._own[name].write(self._own[name].read() + strides[name])
