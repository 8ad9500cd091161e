"""A float that the user's code tests, and that native or a library's code computes, as a learning rate often is.

No formula is known for it. If it moves along a curve, a forecast follows the tangent for as long as that stays close.
"""

import math
from collections.abc import Sequence

_TOLERANCE = 0.01  # of its largest value
_MOST_ROUGH_RUNS = 5  # its first move after a jump only mends the forecast, and three more show the curve


class Curve:
    def __init__(self) -> None:
        self.reach = math.inf  # in runs of its path
        self._rough_runs = 0
        self._largest = 0.0

    @property
    def is_unclear(self) -> bool:
        return 0 < self._rough_runs <= _MOST_ROUGH_RUNS

    def note(self, value: float, strides: Sequence[float]) -> None:
        self._largest = max(self._largest, abs(value))
        bend, bend_before = strides[-1] - strides[-2], strides[-2] - strides[max(len(strides) - 3, 0)]
        if math.isclose(strides[-1], strides[-2], rel_tol=1e-7):
            self._rough_runs, self.reach = 0, self.reach * 2
        elif math.isclose(bend, bend_before, rel_tol=0.2):
            self._rough_runs, self.reach = 0, min(math.sqrt(2 * _TOLERANCE * self._largest / abs(bend)), self.reach * 2)
        else:
            self._rough_runs += 1
            self.reach = self.reach if self.is_unclear else math.inf
