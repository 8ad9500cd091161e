"""What skipped steps would keep, by the items that they add to containers. Each container may have another pace."""

import collections
import itertools
import statistics
from collections.abc import Iterable
from typing import Any

from oomless.child.fastforward import containers
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.paths import Run
from oomless.child.fastforward.state import Kind

_KINDS = (list, collections.deque, dict)
_FIRST_ITEMS, _LAST_ITEMS = 3, 32
_UNLISTED_SHARE = 0.1
_RARE_SHARE = 0.25  # of the steps


def _own_blocks(container: Any) -> list[list[int]]:
    """Return the sizes of the blocks that some of its items have, and the first has not."""
    items: Any = containers.items_in(container)
    sample = [*itertools.islice(items, _FIRST_ITEMS), *itertools.islice(reversed(items), _LAST_ITEMS)]
    first, *others = map(containers.blocks_of, {id(item): item for item in sample}.values())
    return [[size for address, size in each.items() if address not in first] for each in others]


def _totals(kept: Iterable[tuple[tuple[float, float], int]]) -> tuple[float, float]:
    """Return the blocks and the bytes that steps keep, from those of one along each path and the count of such."""
    products = [(blocks * n, size_bytes * n) for (blocks, size_bytes), n in kept if blocks > 0 and size_bytes > 0]
    return sum(each[0] for each in products), sum(each[1] for each in products)


class Listed:
    def __init__(self, place: Place, landing: Landing, blocks: float) -> None:
        """`blocks` is by how many there will be more, all in all."""
        self._items: dict[int, list[list[int]]] = {}  # by the variable that is a container's length
        self.counts: dict[int, float] = {}  # the same, of new items
        self.blocks, self._unlisted_blocks = 0.0, blocks
        for name, before in place.values.items():
            reading, more = place.snapshot.readings[name], landing.values[name] - before
            is_listed = before and reading.kind is Kind.LENGTH and isinstance(reading.subject, _KINDS)
            if is_listed and (items := _own_blocks(reading.subject)) and all(items):
                self._items[name] = items
                self.counts |= {name: more} if more > 0 else {}
                self.blocks += max(more, 0) * len(items[-1])
                self._unlisted_blocks -= more * len(items[-1])
        dropped = self._unlisted_blocks + self.blocks - blocks
        if self._unlisted_blocks < -_UNLISTED_SHARE * self.blocks - dropped / 2:  # they are kept elsewhere too
            self._items, self.counts, self.blocks, self._unlisted_blocks = {}, {}, 0, blocks
        # A list that the steps fill and empty may be shorter at the landing. The jump frees those items by itself.
        for name, items in self._items.items():
            if any(getattr(path.runs[-1].changes.get(name), "stride", 0) > 0 for path in landing.runs):
                blocks += max(place.values[name] - landing.values[name], 0) * len(items[-1])
        self.all_blocks = max(blocks, self.blocks) if self.counts else blocks
        steps = landing.runs.total()
        rare = [(self._beside(path.runs[-1]), n) for path, n in landing.runs.items() if n < steps * _RARE_SHARE]
        self._rare_blocks, self._rare_bytes = _totals(rare)
        usual = ((path.runs, n) for path, n in landing.runs.items() if n >= steps * _RARE_SHARE)
        usual_blocks, usual_bytes = _totals((statistics.median_low(map(self._beside, runs)), n) for runs, n in usual)
        self.usual_block_bytes = usual_bytes / (usual_blocks or 1)  # of those that most steps keep beside items

    def _beside(self, run: Run) -> tuple[float, float]:
        """Return the blocks and the bytes that it has kept beside new items, such as their graphs."""
        added = [(change.stride, self._items[name]) for name, change in run.changes.items() if name in self._items]
        blocks = run.kept_blocks - sum(count * len(items[-1]) for count, items in added)
        size_bytes = run.kept_bytes - sum(count * statistics.fmean(map(sum, items)) for count, items in added)
        return max(blocks, min(run.kept_blocks, 1)), size_bytes  # an item's block may count only in the next step

    @property
    def is_all(self) -> bool:
        return self._unlisted_blocks <= _UNLISTED_SHARE * self.blocks and not self.has_rare_others

    @property
    def has_rare_others(self) -> bool:
        return self._unlisted_blocks > self._rare_blocks / 2 > 0

    @property
    def has_idle_containers(self) -> bool:
        """They get nothing in these steps, but may have in those that were measured."""
        return len(self._items) > len(self.counts)

    @property
    def is_even(self) -> bool:
        return all(len(set(map(sum, self._items[name]))) == 1 for name in self.counts)

    def size_bytes(self, factor: float, measured: Iterable[int], is_even: bool = False) -> float:
        """Items that differ in size get so many times their mean. Other blocks are like those that were measured."""
        total, own = 0.0, {size for items in self._items.values() for item in items for size in item}
        for name, count in self.counts.items():
            sizes = list(map(sum, self._items[name]))
            total += count * statistics.fmean(sizes) * (factor if len(set(sizes)) > 1 else 1)
        rare_blocks = min(max(self._unlisted_blocks, 0), self._rare_blocks)
        total += self._rare_bytes * rare_blocks / (self._rare_blocks or 1)
        others = [size for size in measured if size not in own] or [min(own, default=0)]
        other_bytes = max(self.usual_block_bytes, containers.LEAST_BLOCK_BYTES) if is_even else statistics.fmean(others)
        return total + max(self._unlisted_blocks - rare_blocks, 0) * other_bytes
