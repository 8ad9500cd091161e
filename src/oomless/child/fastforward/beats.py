"""Steps may treat their batches differently, as when each 16th adds a penalty or a rising length cuts them.

The largest batch of all may then fall to a light step. So each kind of step gets the largest that falls to it, and
those that are largest when weighed by the step's other sizes.
"""

import collections
import functools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oomless.child.fastforward import extents, products
from oomless.child.fastforward.extents import Extent, Maxima
from oomless.child.fastforward.forecast import Steps
from oomless.child.fastforward.paths import Path, Values, names_in

MOST_STEPS = 1 << 18  # that are told apart ahead of a jump
_MOST_KINDS = 62
_POWERS = (0.3, 1.0, 3.0, 10.0)  # of a size beside the batch's. Some pair of them ranks steps as their memory does.
_NOTCHES = 50  # to a factor of e. Sizes within one count as the same.
_COMMON_SHARE = 0.1

Scores = dict[Any, float]  # logarithms, by the kind of step and the way of weighing


@functools.cache
def _kind(path: Path) -> Hashable:
    """A library that only logs makes no other kind. Launches vary a little with the batch, so the first count holds."""
    run = path.runs[-1]
    return run.launches, frozenset((test.site, test.answer) for test in run.tests if test.is_users)


def are_alike(paths: Collection[Path]) -> bool:
    return len(set(map(_kind, paths))) < 2 and not any(path.factors for path in paths)


def _effort(path: Path) -> tuple[int, ...]:
    """One that leads into an inner loop is only the start of its step."""
    return path.ends_turn_of, path.runs[-1].launches, min(run.work_bytes for run in path.runs)


def draws_for_large_batches(runs: collections.Counter[Path]) -> Values:
    """Return the tested ones of the common step that does most, and None for each that may be a size."""
    drawing = collections.Counter({path: count for path, count in runs.items() if path.runs[-1].drawn})
    common = [path for path, count in drawing.items() if count >= drawing.total() * _COMMON_SHARE]
    drawn = max(common, key=_effort).runs[-1].drawn if common else {}
    tested = set[int]().union(*(names_in(test.formula) for path in runs for test in path.runs[-1].tests))
    return {name: value if name in tested else None for name, value in drawn.items()}


def floor(run: Scores, key: Hashable) -> float:
    """Return the score above which a step counts as larger than those that were run."""
    return run.get(key, 0) + 1 / _NOTCHES


def _notches(sizes: Any) -> Any:
    import numpy

    return (numpy.log(sizes.clip(min=1)) * _NOTCHES).round().astype(int)


def _weights(kind: Hashable, sizes: dict[Hashable, float]) -> Scores:
    sizes = sizes | ({"all": sum(sizes.values())} if len(sizes) > 1 else {})
    return {(kind, None, 0): 0.0} | {
        (kind, key, power): size * power for key, size in sizes.items() for power in _POWERS
    }


@dataclass(frozen=True)
class Beats:
    """How the steps ahead weigh the batches at each position of a pass."""

    first: int = 0  # position
    labels: Any = ()  # from there on: the place of a step's weights
    weights: Sequence[Scores] = ()
    lags: Sequence[int] = ()  # by which the step that uses a batch may follow the one that fetches it
    run: Scores = field(default_factory=dict)  # the highest of the steps that were run

    @classmethod
    def of(cls, log: Mapping[Path, Steps], first: int, start: int, others: Mapping[Hashable, Sequence[int]]) -> "Beats":
        """`start` is what the log's counter was at the pass's first batch. `others` has more sizes, turn by turn."""
        import numpy

        count = 1 + max(int(steps.turns.max()) for steps in log.values())
        kinds = list(dict.fromkeys(map(_kind, log)))[:_MOST_KINDS]
        sites = list(dict.fromkeys(each for path in log for each in path.factors.items()))[: products.MOST_FACTORS]
        ends, columns = numpy.full(count, first), numpy.zeros((1 + len(sites), count), numpy.int64)
        for path, steps in log.items():
            numpy.maximum.at(ends, steps.turns, steps.counts.round().astype(int) - start)
            columns[0, steps.turns] |= 1 << kinds.index(_kind(path)) if _kind(path) in kinds else 0
            for site in path.factors.items() & sites:  # with its formula, whose constants may come from a batch
                numpy.maximum.at(columns[1 + sites.index(site)], steps.turns, _notches(steps.sizes[site[0]]))
        for ahead in others.values():
            columns = numpy.vstack([columns, _notches(numpy.pad(ahead[:count], (0, max(count - len(ahead), 0))))])
        labels = numpy.zeros(count, numpy.int64)
        for column in columns:
            codes = numpy.unique(column, return_inverse=True)[1]
            _, examples, labels = numpy.unique(labels * count + codes, return_index=True, return_inverse=True)
        weights = [
            _weights(
                frozenset(kind for at, kind in enumerate(kinds) if bits >> at & 1),
                {site: size / _NOTCHES for site, size in zip((*sites, *others), sizes, strict=True)},
            )
            for bits, *sizes in columns[:, examples].T.tolist()
        ]
        return cls(first, labels.repeat(numpy.diff(numpy.maximum.accumulate(ends), prepend=first)), weights)

    @property
    def end(self) -> int:
        return self.first + len(self.labels)

    def labels_at(self, position: int) -> Iterator[tuple[int, int]]:
        """Each with its lag."""
        lags = (lag for lag in self.lags if self.first <= position + lag < self.end)
        return ((lag, self.labels.item(position + lag - self.first)) for lag in lags)

    def scores(self, position: int, elements: float) -> Scores:
        size = math.log(max(elements, 1))
        labels = self.labels_at(position)
        return {(lag, key): size + weight for lag, label in labels for key, weight in self.weights[label].items()}

    def heaviest(self, first: int, sizes: Any) -> dict[Hashable, int]:
        """Return the position of the batch with each highest score, among these from `first` on."""
        import numpy

        if not self.lags:
            return {}
        best, sizes = Best(self), numpy.asarray(sizes)
        by_size = numpy.argsort(-sizes, kind="stable")
        for lag in self.lags:
            order = by_size[(self.first <= by_size + first + lag) & (by_size + first + lag < self.end)]
            for at in order[numpy.unique(self.labels[order + first + lag - self.first], return_index=True)[1]].tolist():
                best.add(first + at, sizes.item(at))
        return best.positions

    def note_run(self, position: int, elements: int) -> None:
        self.run.update({key: max(new, self.run.get(key, 0)) for key, new in self.scores(position, elements).items()})

    def tops(self) -> dict[Hashable, Any]:
        """Return a mask of the labels' places for each kind of step, and for the largest value of each of its sizes."""
        import numpy

        keys = dict.fromkeys(key for each in self.weights for key in each if key[2] in (0, _POWERS[-1]))
        weights = {key: numpy.array([each.get(key, -math.inf) for each in self.weights]) for key in keys}
        return {key: (each == each.max())[self.labels] for key, each in weights.items()}


@dataclass
class Best:
    """The batches that score higher than any that was run."""

    beats: Beats
    positions: dict[Hashable, int] = field(default_factory=dict)
    _scores: Scores = field(default_factory=dict)
    _elements: dict[Hashable, float] = field(default_factory=dict)  # the most so far, by label

    def add(self, position: int, elements: float) -> bool:
        if elements <= self._elements.get(labels := tuple(self.beats.labels_at(position)), 0):
            return False
        self._elements[labels], is_best = elements, False
        for key, score in self.beats.scores(position, elements).items():
            if score > self._scores.get(key, floor(self.beats.run, key)):
                self._scores[key], self.positions[key], is_best = score, position, True
        return is_best


class MaximaOnBeats(Maxima):
    def __init__(self, floor: Extent, by_contents: bool, best: Best) -> None:
        super().__init__(floor, by_contents)
        self._best = best

    def add(self, position: int, extent: Extent) -> bool:
        is_best = bool(self._best.beats.lags) and self._best.add(position, extents.elements(extent))
        return super().add(position, extent) or is_best

    @property
    def positions(self) -> set[int]:
        return super().positions | set(self._best.positions.values())
