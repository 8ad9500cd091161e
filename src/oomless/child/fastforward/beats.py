"""Steps may treat their batches differently, as when each 16th adds a penalty or a rising length cuts them.

The largest batch of all may then fall to a light step. So each kind of step gets the largest that falls to it.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from oomless.child.fastforward import extents
from oomless.child.fastforward.extents import Extent, Maxima
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.paths import Path, Values, names_in
from oomless.child.fastforward.traced import plain

_MOST_TURNS = 4096  # that are looked through for a rhythm
_HALVINGS = 6
_LARGER = 1.02
_COMMON_SHARE = 0.1


class Beat(NamedTuple):
    """The positions in a pass that fall to one kind of step: so many in a row, and again after each period."""

    start: int
    period: int
    width: int

    def has(self, position: int) -> bool:
        return position >= self.start and (position - self.start) % self.period < self.width

    def sooner(self, positions: int) -> "Beat":
        return self._replace(start=self.start - positions)

    def within(self, first: int, end: int) -> Iterator[int]:
        return filter(self.has, range(first, end))


Beats = dict[Hashable, Beat]  # by the kind


@functools.cache
def _kind(path: Path) -> Hashable:
    """A library that only logs makes no other kind. Launches vary a little with the batch, so the first count holds."""
    run = path.runs[-1]
    return run.launches, frozenset((test.site, test.answer) for test in run.tests if test.is_users)


def are_alike(paths: Iterable[Path]) -> bool:
    return len(set(map(_kind, paths))) < 2


def of_turns(turns: Iterable[tuple[list[Path], int]], position: int) -> Beats:
    """Each turn ahead has its paths and the position after it. A kind that comes unevenly gets some more positions."""
    stretches: dict[Hashable, list[range]] = collections.defaultdict(list)
    kinds = ((frozenset(map(_kind, paths)), end) for paths, end in itertools.islice(turns, _MOST_TURNS))
    for kind, alike in itertools.groupby(kinds, key=operator.itemgetter(0)):
        stretches[kind].append(range(position, position := max(end for _, end in alike)))
    beats = {}
    for kind, some in stretches.items():
        ends = [each.stop for each in some[: max(len(some) - 1, 2)]]  # the last may be cut short
        period, width = math.gcd(*map(operator.sub, ends[1:], ends)), max(map(len, some))
        if 0 < width < period:
            beats[kind] = Beat(ends[0] - width, period, width)
    return beats


def draws_for_large_batches(runs: collections.Counter[Path]) -> Values:
    """Return the tested ones of the common step that launches most, and None for each that may be a size."""
    common = [path.runs[-1] for path, count in runs.items() if count >= runs.total() * _COMMON_SHARE]
    if not common or not (drawn := max(common, key=lambda run: run.launches).drawn):
        return {}
    tested = set[int]().union(*(names_in(test.formula) for path in runs for test in path.runs[-1].tests))
    return {name: value if name in tested else None for name, value in drawn.items()}


def of_sizes(far: Landing, now: Values, total: int, of_pass: Hashable) -> Beats:
    """For sizes that follow a counter: the whole pass, or if they move, its first half, half of the rest, and so on."""
    formulas = {number.formula for path in far.runs for number in path.runs[-1].quantities.values()}
    formulas = {formula for formula in formulas if names_in(formula) <= now.keys()}
    if all(now[name] == far.values[name] for formula in formulas for name in names_in(formula)):
        sizes = frozenset(plain(number) for path in far.runs for number in path.runs[-1].quantities.values())
        return {sizes: Beat(0, 2 * total, total)} if formulas else {}
    edges = [total - (total >> halvings) for halvings in range(_HALVINGS)] + [total]
    parts = enumerate(itertools.pairwise(edges))
    return {(of_pass, number): Beat(start, 2 * total, end - start) for number, (start, end) in parts if start < end}


class MaximaOnBeats(Maxima):
    def __init__(self, floor: Extent, by_contents: bool, beats: dict[Beat, int]) -> None:
        """Each beat comes with the most elements that were run on it."""
        super().__init__(floor, by_contents)
        self._elements = {beat: elements * _LARGER for beat, elements in beats.items()}

    def add(self, position: int, extent: Extent) -> bool:
        beats = [beat for beat in self._elements if beat.has(position)]
        elements = extents.elements(extent) if beats else 0
        for beat in (larger := [beat for beat in beats if elements > self._elements[beat]]):
            self._elements[beat], self._positions[beat] = elements, position
        return super().add(position, extent) or bool(larger)
