"""Lengths that the user's code cuts banks to, as in `bank = bank[-1000:]`. That does nothing to a shorter bank."""

from collections.abc import Callable, Iterator
from typing import Any

from oomless.child.fastforward.traced import Site, Test, tape

_LEAST = 8


class Trims:
    def __init__(self) -> None:
        self._latest: dict[Site, tuple[int, int | None]] = {}  # the turn, and the length unless that has changed

    def note(self, site: Site, bound: Any) -> None:
        length = abs(bound) if type(bound) is int and abs(bound) >= _LEAST else None
        self._latest[site] = tape.turn, length if self._latest.get(site, (0, length))[1] == length else None

    def tests(self, turn: int, lengths: Callable[[], dict[int, int]]) -> Iterator[Test]:
        """Of this turn of the tape. Any of these, each by its variable, may be the one that is cut."""
        for site, (latest_turn, most) in self._latest.items():
            if most and latest_turn == turn:
                for name, length in lengths().items():
                    yield Test((site, name), f"(v[{name}] >= {most})", length >= most)


trims = Trims()
