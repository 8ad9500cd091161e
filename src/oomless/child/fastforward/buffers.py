"""Containers that a stream or a sampler changes, as a packer does its tokens. Reading ahead does so, and no jump."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from types import FrameType

from oomless.child.fastforward import containers, state
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind, Place
from oomless.child.fastforward.traced import tape

_TELLING_TURNS = 16


def _length(place: Place) -> int | None:
    return state.length_of(found) if issubclass(type(found := place.read()), state.CONTAINERS) else None


class Buffers:
    """Of one dataset or stream. Each is known by the name of its length."""

    def __init__(self) -> None:
        self._touched: set[int] = set()  # the ids of what the user's code has used to make items, in this turn
        self._places: dict[int, Place] = {}
        self._turns = collections.Counter[int]()  # for which each has been watched
        self._left: dict[int, int | None] = {}  # their lengths when the latest item of this pass had been made
        self._by_items: set[int] = set()  # those that making an item has changed
        self._by_steps: set[int] = set()
        self._on_card: set[int] = set()  # which grow like any other

    @property
    def are_fed(self) -> bool:
        """The steps add to one that the items are taken from, so only running shows the next."""
        return not self._by_items.isdisjoint(self._by_steps)

    @property
    def unclear(self) -> set[int]:
        young = {name for name in self._places if self._turns[name] < _TELLING_TURNS}
        return young - self._by_items - self._by_steps

    def sift(self, snapshot: Snapshot) -> None:
        """At a head: watch those that items are made with, and take the stream's own out of the loop's state."""
        self._note_steps()
        self._places = {}
        for name, reading in snapshot.readings.items() if self._touched or self._turns else ():
            is_used = name in self._turns or id(reading.subject) in self._touched
            if is_used and reading.kind is Kind.LENGTH and reading.place is not None:
                if any(map(containers.card_bytes, itertools.islice(containers.items_in(reading.subject), 1))):
                    self._on_card.add(name)
                is_local = type(reading.place.holder) is FrameType  # which must not be kept alive
                self._places[name] = Place([reading.subject], 0) if is_local else reading.place
        self._places = {name: place for name, place in self._places.items() if name not in self._on_card}
        self._turns.update(self._places.keys())
        self._touched.clear()
        snapshot.leave_out(self._by_items - self._by_steps - self._on_card)

    def begin_pass(self) -> None:
        self._left = {}

    def _lengths(self) -> dict[int, int | None]:
        return {name: _length(place) for name, place in self._places.items()}

    def _note_steps(self) -> None:
        self._by_steps.update(
            name for name, length in self._lengths().items() if self._left.get(name, length) != length
        )

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """While items are made."""
        self._note_steps()
        before, outer, tape.touched = self._lengths(), tape.touched, self._touched
        try:
            yield
        finally:
            tape.touched = outer
            self._left = self._lengths()
            self._by_items.update(name for name, length in before.items() if self._left[name] != length)
