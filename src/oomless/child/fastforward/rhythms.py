"""Steps that come again and again may get other rows in each pass. In one that is skipped, those may be the longest."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from oomless.child.fastforward.beats import Beats


@dataclass
class _Rhythm:
    first: int  # position
    mask: Any  # from there on, in the latest pass
    has_moved: bool
    is_waiting: bool | None = None  # for the longest rows, once it is known that passes are skipped

    def differs_from(self, first: int, mask: Any) -> bool:
        start = max(first, self.first)
        own, other = self.mask[start - self.first :], mask[start - first :]
        return bool((own[: len(other)] != other[: len(own)]).any())


class Rhythms:
    """Of one dataset."""

    def __init__(self) -> None:
        self._rhythms: dict[Hashable, _Rhythm] = {}
        self._labels: Any = None  # the latest
        self._current: list[_Rhythm] = []  # those that they have

    def note(self, beats: Beats, is_shuffled: bool) -> None:
        if beats.labels is self._labels:
            return
        self._labels, self._current = beats.labels, []
        for key, mask in beats.tops().items():
            comes_again = (mask[1:] > mask[:-1]).sum() + mask[:1].sum() > 1
            for lag in (lag for lag in beats.lags if comes_again or (lag, key) in self._rhythms):
                rhythm = self._rhythms.setdefault((lag, key), _Rhythm(beats.first - lag, mask, is_shuffled))
                rhythm.has_moved |= rhythm.differs_from(beats.first - lag, mask)
                rhythm.first, rhythm.mask = beats.first - lag, mask
                self._current.append(rhythm)

    def await_the_longest(self, passes: int) -> bool:
        """Return whether so many more passes are likely to give them to steps that have not had them."""
        moving = [each for each in self._rhythms.values() if each.has_moved and each.is_waiting is None]
        for rhythm in (likely := [each for each in moving if passes * each.mask.mean() >= 0.5]):
            rhythm.is_waiting = True
        return bool(likely)

    def place_for_the_longest(self, first: int, end: int) -> int | None:
        for rhythm in (each for each in self._current if each.is_waiting):
            positions = rhythm.mask.nonzero()[0] + rhythm.first
            for position in positions[(positions >= first) & (positions < end)][:1].tolist():
                for each in self._current:  # one step may be of several
                    if each.is_waiting and each.first == rhythm.first and each.mask[position - each.first]:
                        each.is_waiting = False
                return int(position)
        return None
