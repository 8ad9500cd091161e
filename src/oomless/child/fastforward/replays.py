"""Data that comes in the same order in each pass. It is known which batch falls to which step in any later one."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from oomless.child.fastforward.beats import MOST_STEPS, Beats, Scores
from oomless.child.fastforward.forecast import Steps
from oomless.child.fastforward.paths import Path

_FEWEST_MATCHES = 8
_WHOLE_SHARE = 0.8  # the first batches of a pass are run, and not read ahead


class Replay:
    def __init__(self) -> None:
        self._elements: dict[int, int] = {}  # by position
        self._readers: dict[int, int] = {}  # the same: the pass that read it first
        self.is_used = False  # to plan a jump
        self._matches = 0
        self._has_other_orders = False

    def note(self, reader: int, position: int, elements: int) -> None:
        if not self._has_other_orders and position < MOST_STEPS:
            self._has_other_orders = self._elements.setdefault(position, elements) != elements
            self._matches += self._readers.setdefault(position, reader) != reader

    def knows(self, total: int) -> bool:
        is_fixed = self._matches >= _FEWEST_MATCHES and not self._has_other_orders
        return is_fixed and len(self._elements) >= total * _WHOLE_SHARE

    def elements(self, positions: range) -> list[int]:
        return [self._elements.get(position, 0) for position in positions]

    def heaviest(self, log: Mapping[Path, Steps], lags: Sequence[int], run: Scores) -> list[tuple[int, Scores]]:
        """Return the turns that score higher than any that was run, with their scores. The log has positions."""
        import numpy

        self.is_used = True
        width = 1 + max(int(steps.counts.max()) for steps in log.values())
        keys = {path: steps.turns * width + steps.counts.astype(int).clip(min=0) for path, steps in log.items()}
        fetches = numpy.unique(numpy.concatenate(list(keys.values())))
        ranks = {path: fetches.searchsorted(each) for path, each in keys.items()}
        beats = Beats.of({p: steps._replace(turns=ranks[p], counts=ranks[p] + 1) for p, steps in log.items()}, 0, 0, {})
        beats = replace(beats, lags=lags, run=run)
        sizes = numpy.array(self.elements(range(-1, width - 1)))[fetches % width]
        found: dict[int, dict[Hashable, float]] = {}
        for key, at in beats.heaviest(0, sizes).items():
            if key in run:  # and not a step that the log has joined with the end of its pass
                found.setdefault(at, {})[key] = beats.scores(at, sizes.item(at))[key]
        return [(fetches.item(at) // width, scores) for at, scores in found.items()]
