"""Batches that are held together, in one graph or in a full bank. The heaviest run of them must not be skipped."""

import math
from dataclasses import dataclass

import torch

from oomless.child.fastforward import growth
from oomless.child.tracking.allocator import Level

_FEWEST_STEPS = 2
_SHORT_RUN = 128


@dataclass(frozen=True)
class Held:
    batches: int
    element_bytes: float  # for each element of a batch
    room_bytes: int = 0  # beside the latest steps

    @property
    def risky_elements(self) -> float:
        """With so many more, a run may not fit."""
        return self.room_bytes / 2 / self.element_bytes

    @property
    def notable_elements(self) -> float:
        """With so many more, a run is worth its time."""
        return growth.material_bytes() / self.element_bytes if self.batches <= _SHORT_RUN else self.risky_elements


class Cycles:
    """Finds the steps over which blocks pile up before they go all at once, as with losses that are added up."""

    def __init__(self) -> None:
        self.held: Held | None = None
        self._trough = 0  # blocks
        self._latest: tuple[int, Level] | None = None  # a position, and the level there
        self._rises: list[tuple[int, int, int]] = []  # of each step that was run since: blocks, bytes and elements

    def note(self, position: int, elements: int, level: Level) -> None:
        (before, earlier), self._latest = self._latest or (position, level), (position, level)
        more_blocks, is_next = level.blocks - earlier.blocks, position == before + 1
        if position > before and more_blocks > 0:
            self._rises += [(more_blocks, level.requested_bytes - earlier.requested_bytes, elements)] * is_next
            return
        piled = earlier.blocks - self._trough
        if is_next and len(self._rises) >= _FEWEST_STEPS and -more_blocks > piled / 2 > 0:
            blocks, size_bytes, elements = map(sum, zip(*self._rises, strict=True))
            # A run of twice the length holds a whole cycle, wherever that begins.
            batches = 2 * (math.ceil(piled * len(self._rises) / blocks) + 1)
            self.held = Held(batches, max(size_bytes, 0) / max(elements, 1))
        if is_next or position <= before:
            self._trough, self._rises = level.blocks, []


def heaviest_run(sizes: dict[int, int], batches: int) -> tuple[range, int]:
    """Return its positions and its elements. A batch that was not measured is like the smaller of its neighbours."""
    positions, elements = torch.tensor(sorted(sizes.items()), device="cpu").unbind(dim=1)
    filled = torch.minimum(elements[:-1], elements[1:]).repeat_interleave(positions.diff())
    filled = torch.cat([filled, elements[-1:]]).index_put([positions - positions[0]], elements)
    at, total = heaviest_in_a_row(filled, batches)
    return range(first := int(positions[0]) + at, first + min(batches, len(filled))), total


def heaviest_in_a_row(sizes: torch.Tensor, count: int) -> tuple[int, int]:
    """Return where so many begin that have the largest sum, and that sum."""
    sums, count = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)), min(count, len(sizes))
    total, at = (sums[count:] - sums[:-count]).max(dim=0)
    return int(at), int(total)
