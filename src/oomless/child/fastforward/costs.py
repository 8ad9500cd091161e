"""What steps allocate for batches of each size. If that rises from pass to pass, the largest have to be run again."""

import collections
import itertools
import sys
from collections.abc import Hashable

_DEARER = 1.05
_MOST_SIZES = 256
_MOST_TRIES = 4  # steps of a pass that are run for one that can be compared


class Costs:
    """Of one dataset."""

    def __init__(self) -> None:
        self.rises = 0
        self._work: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)  # by path, and by elements
        self._pass: Hashable = None  # in which that was measured
        self._tries = collections.Counter[Hashable]()  # by pass

    def is_unsure_of(self, this_pass: Hashable) -> bool:
        return self._pass not in (None, this_pass) and 0 < self._tries[this_pass] < _MOST_TRIES

    def note(self, path: Hashable, this_pass: Hashable, elements: int, work_bytes: int) -> None:
        work = self._work[path]
        if self._pass in (None, this_pass):
            self._pass = this_pass
            if len(work) < _MOST_SIZES:
                work[elements] = max(work_bytes, work.get(elements, 0))
            return
        sizes = sorted(work)
        is_among = bool(sizes) and sizes[0] <= elements <= sizes[-1]
        self._tries[this_pass] += _MOST_TRIES if is_among else 1
        most = list(itertools.accumulate(map(work.__getitem__, sizes), max))
        if is_among and work_bytes > _DEARER * sys.modules["numpy"].interp(elements, sizes, most):
            self.rises, self._pass = self.rises + 1, this_pass
            self._work.clear()
