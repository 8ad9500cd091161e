"""Paths that change numbers in an array or a long list, which no jump does for them. One may be a size."""

import collections

from oomless.child.fastforward.paths import Path
from oomless.child.fastforward.state import Sums

_DOUBTED_RUNS = 2


class Writers:
    """Such a path is not skipped for as long as a step needs more than ever after it."""

    def __init__(self) -> None:
        self._turn = 0
        self._sums: Sums = {}
        self._changed: set[int] = set()  # in the latest turn
        self._restless: set[int] = set()  # they change in turn after turn, as tallies do
        self._ran: dict[Path, int] = {}  # the latest turn of each
        self._wrote: dict[Path, int] = {}
        self._rising: set[Path] = set()  # in their latest run, with no write before it
        self._doubts: collections.Counter[Path] = collections.Counter()

    def note(self, path: Path, sums: Sums) -> None:
        self._turn += 1
        pairs = ((name, self._sums.get(name, now), now) for name, now in sums.items())
        changed = {name for name, then, now in pairs if then[0] == now[0] and then[1] != now[1]}
        self._restless |= changed & self._changed
        self._sums, self._changed = self._sums | sums, changed
        if changed - self._restless:
            self._wrote[path] = self._turn
        self._doubts[path] -= 1
        writers = [each for each, turn in self._wrote.items() if turn > self._ran.get(path, self._turn)]
        for writer in writers if path.is_at_a_record and path not in self._rising else ():
            self._doubts[writer], writer.is_settled = _DOUBTED_RUNS, False
        (self._rising.add if path.is_at_a_record and not writers else self._rising.discard)(path)
        self._ran[path] = self._turn
        path.is_settled &= self._doubts[path] <= 0
