"""The keys that a sampler gives for one pass. They are drawn only as far as is foreseen: the steps may change it."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.producers import Producer
from oomless.child.fastforward.sources import UNKNOWN_TOTAL, Data
from oomless.child.fastforward.state import COUNTDOWNS
from oomless.child.fastforward.traced import tape
from oomless.runtime.hooks.patching import relay


class Order:
    def __init__(self, keys: Iterator[Any], data: Data, length: int | None, most: int) -> None:
        """`length` may be a guess. Positions from `most` on repeat the first keys."""
        self.total = operator.length_hint(keys) if type(keys) in COUNTDOWNS else length or data.total
        self._data, self._most = data, most
        self._keys: list[Any] = []
        self._producer = Producer(keys, data, self.total)
        self._has_ended = False
        self._error: Exception | None = None  # that drawing ahead met, and that the script will

    def __len__(self) -> int:
        """So far."""
        return len(self._keys)

    def __getitem__(self, position: int) -> Any:
        return self._keys[position % len(self._keys)]

    @property
    def failing(self) -> set[int]:
        return {len(self)} if self._error else set()

    @property
    def events(self) -> set[int]:
        return self._producer.events

    def as_at(self, position: int) -> contextlib.AbstractContextManager[None]:
        """The sampler may tell the dataset how to make this batch."""
        return self._producer.as_at(position)

    @relay
    def come_to(self, position: int) -> None:
        """In the step that takes this batch, if there is one."""
        if position < len(self):
            self._producer.hand_out(position)
        elif self._error is not None:
            raise self._error
        else:
            tests, steps = len(tape.tests), len(tape.steps)
            with self._data.making():
                self._draw(map(Producer.make, itertools.repeat(self._producer)), position + 1)
            del tape.tests[tests:], tape.steps[steps:]  # or this step would differ from one whose keys were drawn ahead

    def draw_ahead(self, end: int, counters: Counters) -> None:
        if self._error is None and len(self) < end:
            keys = map(self._producer.make_ahead, itertools.count(len(self)), itertools.repeat(counters))
            try:
                with self._producer.ahead():
                    self._draw(keys, end)
            except Exception as error:
                self._error = error

    @relay
    def _draw(self, keys: Iterator[Any], end: int) -> None:
        if not self._has_ended:
            self._keys.extend(itertools.islice(keys, max(min(end, self._most) - len(self), 0)))
            self._has_ended = len(self) < min(end, self._most)
        self.total = len(self) if self._has_ended else self.total if len(self) <= self.total else UNKNOWN_TOTAL
