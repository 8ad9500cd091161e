"""What a stream or a sampler changes for itself, such as a packer's tokens and its count of documents.

Reading ahead changes those as the run would, so they need no forecast, and no jump may resize such a container.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Set
from types import FrameType

from oomless.child.fastforward import containers, state
from oomless.child.fastforward.paths import Values
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind, Place
from oomless.child.fastforward.traced import NUMBERS, plain, tape, unboxed

_TELLING_TURNS = 16


def _value(place: Place) -> object:
    if issubclass(type(found := unboxed(place.read())), state.CONTAINERS):
        return state.length_of(found)
    return plain(found) if type(found) in NUMBERS else None


class StreamState:
    """Over all passes. A container is known by the name of its length."""

    def __init__(self) -> None:
        self._touched: set[int] = set()  # the ids of what the user's code has used to make items, in this turn
        self._places: dict[int, Place] = {}
        self._containers: set[int] = set()
        self._on_card: set[int] = set()  # those of them that grow like any other
        self._turns = collections.Counter[int]()  # for which each has been watched
        self._left: Values = {}  # by the making of this pass's latest item
        self._by_items: set[int] = set()  # those that making an item has changed
        self._by_steps: set[int] = set()

    @property
    def own(self) -> set[int]:
        return self._by_items - self._by_steps - self._on_card

    @property
    def is_fed(self) -> bool:
        """The steps add to a container that the items are taken from, so only running shows the next."""
        return bool(self._by_items & self._by_steps & self._containers)

    @property
    def unclear(self) -> set[int]:
        return {name for name in self._places if self._turns[name] < _TELLING_TURNS} - self._by_items - self._by_steps

    def sift(self, snapshot: Snapshot, variables: Set[int]) -> None:
        """At a head: watch what items are made with, and take the stream's own containers out of the loop's state."""
        self._note_steps(self._values())
        self._places = {}
        for name, reading in snapshot.readings.items() if self._touched or self._turns else ():
            if reading.place is None:
                continue
            is_local = type(reading.place.holder) is FrameType  # which must not be kept alive
            if reading.kind is Kind.NUMBER and name in variables and not is_local:
                self._places[name] = reading.place
            elif reading.kind is Kind.LENGTH and (name in self._containers or id(reading.subject) in self._touched):
                self._containers.add(name)
                if any(map(containers.card_bytes, itertools.islice(containers.items_in(reading.subject), 1))):
                    self._on_card.add(name)
                if name not in self._on_card:
                    self._places[name] = Place([reading.subject], 0) if is_local else reading.place
        self._turns.update(self._places.keys())
        self._touched.clear()
        snapshot.leave_out(self.own & self._containers)

    def begin_pass(self) -> None:
        self._left = {}

    def _values(self, are_numbers_left_out: bool = False) -> Values:
        names = self._places.keys() & self._containers if are_numbers_left_out else self._places
        return {name: _value(self._places[name]) for name in names}

    def _note_steps(self, now: Values) -> None:
        self._by_steps.update(name for name, value in now.items() if self._left.get(name, value) != value)

    @contextlib.contextmanager
    def changing(self, *, is_ahead: bool) -> Iterator[None]:
        """While items are made. Ahead of the script, numbers are also set for each, and set back."""
        self._note_steps(before := self._values(is_ahead))
        outer, tape.touched = tape.touched, self._touched
        try:
            yield
        finally:
            tape.touched, self._left = outer, self._values(is_ahead)
            self._by_items.update(name for name, value in before.items() if self._left[name] != value)
