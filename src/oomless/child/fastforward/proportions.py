"""What a step keeps may go with the size of its batch, or with a counter. Skipped steps then keep more or less."""

import collections
import math
import statistics

import torch

_LAGS = 3  # a loader may fetch ahead, and a step's variables live until the next has made its own
_FEWEST_STEPS, _MOST_STEPS = 8, 64
_TOLERANCE, _FURTHEST = 0.03, 2
_LEAST_REACH = 256  # steps


def are_alike(elements: int, others: int) -> bool:
    return math.isclose(elements, others, rel_tol=0.1)


class Proportion:
    """Fits the rise of the allocated bytes in each step to the sizes of the latest batches."""

    def __init__(self) -> None:
        self.sizes: collections.deque[int] = collections.deque(maxlen=_MOST_STEPS)  # of the steps since a jump
        self._level_bytes = self._level_blocks = 0
        self._blocks: collections.deque[int] = collections.deque(maxlen=_MOST_STEPS)  # that each step has kept
        self._steps: collections.deque[list[int]] = collections.deque(maxlen=_MOST_STEPS)  # the sizes, and the rise

    def note(self, elements: int, level_bytes: int, level_blocks: int) -> None:
        self.sizes.append(elements)
        is_a_flush = self._level_blocks - level_blocks > sum(max(each, 0) for each in self._blocks)  # of earlier steps'
        if len(self.sizes) >= _LAGS and not is_a_flush:
            self._steps.append([*list(self.sizes)[-_LAGS:], level_bytes - self._level_bytes])
            self._blocks.append(level_blocks - self._level_blocks)
        self._level_bytes, self._level_blocks = level_bytes, level_blocks

    @property
    def usual_blocks(self) -> float:
        return statistics.fmean(self._blocks or [0])

    @property
    def usual_elements(self) -> float:
        return statistics.fmean([step[_LAGS - 1] for step in self._steps][-_FEWEST_STEPS:] or [0])

    @property
    def means(self) -> tuple[float, float] | None:
        """Of the elements of a batch and of the bytes that its step has kept, once there are enough for a sample."""
        if len(self._steps) < _MOST_STEPS:
            return None
        *_, elements, size_bytes = map(statistics.fmean, zip(*self._steps, strict=True))
        return elements, max(size_bytes, 0.0)

    @property
    def light_elements(self) -> int:
        """The lower quartile, which a run of long batches moves only late."""
        return sorted(step[_LAGS - 1] for step in self._steps)[len(self._steps) // 4] if self._steps else 0

    def covers(self, elements: float) -> bool:
        """Return whether enough steps were run with batches of several sizes, about as large as this."""
        sizes = sorted(step[1] for step in self._steps)
        return len(sizes) >= _FEWEST_STEPS and sizes[2] * (1 + _TOLERANCE) < sizes[-3] >= elements / _FURTHEST

    def bytes_for(self, elements: float) -> float | None:
        """Return what a step keeps of such a batch. None if the sizes do not tell."""
        if not self.covers(elements):
            return None
        steps = torch.tensor(self._steps, dtype=torch.float64, device="cpu")
        sizes, rises = torch.nn.functional.pad(steps[:, :-1], (0, 1), value=1.0), steps[:, -1:]
        factors = torch.linalg.lstsq(sizes, rises, driver="gelsd").solution
        is_explained = (sizes @ factors - rises).abs().mean() <= _TOLERANCE * rises.abs().mean()
        return max(float(factors[:-1].sum() * elements + factors[-1]), 0.0) if is_explained else None


class Trend:
    """How the blocks that steps keep change from one jump to the next."""

    def __init__(self) -> None:
        self._latest: tuple[int, float] | None = None  # a position, and the size of a kept block there
        self._earlier_slope = 0.0

    def note(self, position: int, block_bytes: float) -> None:
        self._earlier_slope, self._latest = self.slope(position, block_bytes), (position, block_bytes)

    def confirmed_slope(self, position: int, block_bytes: float) -> float:
        """The lesser of the last two, if they agree. Between batches of varied size, one alone is chance."""
        return statistics.median([self.slope(position, block_bytes), self._earlier_slope, 0.0])

    def slope(self, position: int, block_bytes: float) -> float:
        return (block_bytes - self._latest[1]) / max(position - self._latest[0], 1) if self._latest else 0.0

    def reach(self, position: int, block_bytes: float, most_bytes: float) -> float:
        """Return over how many steps the slope adds no more than this. It is trusted only a little beyond its past."""
        slope = abs(self.slope(position, block_bytes))
        reach = max(8 * (position - self._latest[0]), _LEAST_REACH) if self._latest else min(2 * position, _LEAST_REACH)
        return min(reach, math.sqrt(2 * most_bytes / slope) if slope else math.inf)
