"""Containers that only a stream or a sampler changes, as a packer does its tokens. No jump may resize those."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Set
from types import FrameType

from oomless.child.fastforward import containers, state
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind, Place

_TELLING_TURNS = 16


def _length(place: Place) -> int | None:
    return state.length_of(found) if issubclass(type(found := place.read()), state.CONTAINERS) else None


class Buffers:
    """Of one dataset or stream. Each is known by the variable that its length is."""

    def __init__(self) -> None:
        self._places: dict[int, Place] = {}
        self._turns = collections.Counter[int]()  # for which each has been watched
        self._left: dict[int, int | None] = {}  # their lengths when the latest item of this pass had been made
        self._changed: set[int] = set()  # by making an item
        self._shared: set[int] = set()  # that steps change too, or that hold memory on the card

    @property
    def unclear(self) -> set[int]:
        return {name for name, turns in self._turns.items() if turns < _TELLING_TURNS} - self._changed - self._shared

    def sift(self, snapshot: Snapshot, used: Set[int]) -> None:
        """At a head: watch those that items are made with, and take the stream's own out of the loop's state."""
        self._places = {}
        for name in used & snapshot.readings.keys() - self._shared:
            reading = snapshot.readings[name]
            if reading.kind is Kind.LENGTH and reading.place and type(reading.place.holder) is not FrameType:
                if any(map(containers.card_bytes, itertools.islice(containers.items_in(reading.subject), 1))):
                    self._shared.add(name)
                else:
                    self._places[name] = reading.place
        self._turns.update(self._places.keys())
        for name in self._changed & self._places.keys():
            del snapshot.readings[name]

    def begin_pass(self) -> None:
        self._left = {}

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """While items are made."""
        before = {name: _length(place) for name, place in self._places.items()}
        self._shared.update(name for name, length in before.items() if self._left.get(name, length) != length)
        try:
            yield
        finally:
            self._left = {name: _length(place) for name, place in self._places.items()}
            self._changed.update(name for name, length in before.items() if self._left[name] != length)
