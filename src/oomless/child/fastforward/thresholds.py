"""Numbers that the user's code compares a size with, as in `if len(batch) > 4096: continue`.

The largest batch may then be dropped or cut, so the largest within each threshold has to be run too.
"""

import itertools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from oomless.child.fastforward.traced import unboxed

_RANKING = re.compile(r"{}( [<>]=? {})+")
_LEAST, _MOST_TESTS = 8, 64


def _whole(operand: Any) -> int | None:
    is_scalar = type(operand) is Tensor and operand.is_cpu and not operand.ndim
    number = operand.item() if is_scalar else unboxed(operand)
    return int(number) if type(number) in (int, float) and abs(number) < 1 << 62 else None


class Thresholds:
    def __init__(self) -> None:
        self.all: list[int] = []  # in order; each is the largest size on its side of a test
        self._sides: dict[Hashable, tuple[int, ...]] = {}  # of each test: the left and the right, or -1 once changed

    def note(self, site: Hashable, form: str, operands: Sequence[Any]) -> None:
        if not _RANKING.fullmatch(form):
            return
        pairs = zip(form.split()[1::2], itertools.pairwise(map(_whole, operands)), strict=True)
        for at, (sign, (left, right)) in enumerate(pairs):
            if left is not None and right is not None and ((site, at) in self._sides or len(self._sides) < _MOST_TESTS):
                now = (left - 1, right) if sign in (">", "<=") else (left, right - 1)
                sides = zip(now, self._sides.get((site, at), now), strict=True)
                self._sides[site, at] = tuple(side if side == before else -1 for side, before in sides)
        self.all = sorted({max(sides) for sides in self._sides.values() if max(sides) >= _LEAST})

    def limit_from(self, size: float) -> float:
        """Return the least size that fails a test which this one has passed or just reached."""
        return next((limit + 1 for limit in self.all if limit + 1 >= size), math.inf)


thresholds = Thresholds()
