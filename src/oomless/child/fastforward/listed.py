"""What skipped steps would keep, by the items that they add to containers. Each container may have another pace."""

import collections
import itertools
import statistics
from collections.abc import Iterable
from typing import Any

from oomless.child.fastforward import containers, graphs, state
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.paths import Path, Run
from oomless.child.fastforward.state import Kind
from oomless.child.tracking.allocator import LEAST_BLOCK_BYTES

_KINDS = (list, collections.deque, dict, tuple)
_FIRST_ITEMS, _LAST_ITEMS = 3, 32
_UNLISTED_SHARE = 0.1
_RARE_SHARE = 0.25  # of the steps

Kept = tuple[float, float]  # blocks and bytes


def _own_blocks(container: Any) -> tuple[list[list[int]], bool]:
    """Return the sizes of the blocks that some items have and the first has not, and whether they have graphs."""
    items: Any = containers.items_in(container)
    sample = [*itertools.islice(items, _FIRST_ITEMS), *itertools.islice(reversed(items), _LAST_ITEMS)]
    first, *others = map(containers.blocks_of, {id(item): item for item in sample}.values())
    sizes = [[size for address, size in each.items() if address not in first] for each in others]
    has_graphs = any(tensor.grad_fn is not None for tensor in containers.tensors_of([sample[0], sample[-1]]))
    return [[*first.values()]] if len(sample) == 2 else sizes, has_graphs


def _latest(container: Any, count: int) -> list[Any]:
    items: Any = containers.items_in(container)
    return list(itertools.islice(reversed(items), count))[::-1]


def _saved_for(container: Any, banks: list[Any]) -> list[int]:
    """Return the blocks that its latest item has in its graph alone. The item before claims the weights."""
    held = set[int]().union(*(containers.blocks_of(item) for bank in banks for item in _latest(bank, _LAST_ITEMS)))
    attached = ([each for each in containers.tensors_of(item) if each.grad_fn] for item in _latest(container, 2))
    claims = [{at: size for each in tensors for at, size in graphs.claimed_by(each).items()} for tensors in attached]
    return [size for at, size in claims[-1].items() if at not in held]


def _totals(kept: Iterable[tuple[Kept, int]]) -> Kept:
    """Of all steps, from what one keeps along each path and the count of such."""
    products = [(blocks * n, size_bytes * n) for (blocks, size_bytes), n in kept if blocks > 0 and size_bytes > 0]
    return sum(each[0] for each in products), sum(each[1] for each in products)


def _added(path: Path, name: int) -> int:
    return max(path.runs[-1].stride(name), 0)


class Listed:
    def __init__(self, place: Place, landing: Landing, blocks: float) -> None:
        """`blocks` is by how many there will be more, all in all."""
        self._runs = landing.runs
        self._with_graphs: list[int] = []
        self._items = self._sample(place)  # by the variable that is a container's length
        changes = {name: landing.values[name] - place.values[name] for name in self._items}
        self.counts = {name: more for name, more in changes.items() if more > 0}  # of new items
        self.blocks = float(sum(more * len(self._items[name][-1]) for name, more in self.counts.items()))
        freed = {name: -more * len(self._items[name][-1]) for name, more in changes.items() if more < 0}
        self._unlisted_blocks = blocks - self.blocks + sum(freed.values())
        are_too_many = self._unlisted_blocks < -_UNLISTED_SHARE * self.blocks - sum(freed.values()) / 2
        if are_too_many and not self._are_items_new():
            self._items, self.counts, self.blocks, self._unlisted_blocks, freed = {}, {}, 0, blocks, {}
        own = (name for name in self.counts if name not in self._with_graphs)
        self._means = {name: mean for name in own if (mean := place.item_bytes(name, landing)) is not None}
        # A list that the steps fill and empty may be shorter at the landing. The jump frees those items by itself.
        blocks += sum(count for name, count in freed.items() if any(_added(path, name) for path in self._runs))
        self.all_blocks = max(blocks, self.blocks) if self.counts else blocks
        least = self._runs.total() * _RARE_SHARE
        rare = ((self._beside(path.runs[-1]), n) for path, n in self._runs.items() if n < least)
        self._rare_blocks, self._rare_bytes = _totals(rare)
        usual_blocks, usual_bytes = _totals((self._usually_beside(p), n) for p, n in self._runs.items() if n >= least)
        self.usual_block_bytes = usual_bytes / (usual_blocks or 1)  # of those that most steps keep beside items

    def _sample(self, place: Place) -> dict[int, list[list[int]]]:
        """Return the blocks of some items of each container, with those of their graphs."""
        self._items, with_graphs = {}, self._with_graphs
        for name in place.values:
            if (reading := place.snapshot.readings[name]).kind is Kind.LENGTH and isinstance(reading.subject, _KINDS):
                has_items = state.length_of(reading.subject)  # reading ahead may have taken them
                items, has_graphs = _own_blocks(reading.subject) if has_items else (place.notes.items.get(name), False)
                if items and all(items):
                    self._items[name] = place.notes.items[name] = items
                    with_graphs += [name] * has_graphs
        banks = [place.snapshot.readings[name].subject for name in self._items]
        for name in with_graphs:
            if (graph := self._graph(name, with_graphs)) is None:
                graph = _saved_for(place.snapshot.readings[name].subject, banks)
            self._items[name] = place.notes.items[name] = [item + graph for item in self._items[name]]
        return self._items

    def _graph(self, name: int, with_graphs: list[int]) -> list[int] | None:
        """Return the blocks of an item's: what steps keep only if they add one. None if the steps do not tell."""
        paths = [path for path, _ in self._runs.most_common()]
        if (adding := next((path for path in paths if _added(path, name)), None)) is None:
            return None
        if sum(_added(adding, each) > _added(paths[0], each) * (adding is not paths[0]) for each in with_graphs) > 1:
            return None
        blocks, size_bytes = self._usually_beside(adding)
        if adding is not paths[0]:
            usual_blocks, usual_bytes = _totals([(self._usually_beside(paths[0]), 1)])
            blocks, size_bytes = blocks - usual_blocks, size_bytes - usual_bytes
        each = round(blocks / (count := _added(adding, name)))
        return [round(size_bytes / count / each)] * each if each > 0 and size_bytes > 0 else []

    def _are_items_new(self) -> bool:
        """Return whether steps keep as many blocks as they add in items. If not, those are kept elsewhere too."""
        listed = kept = 0
        for path, n in self._runs.items():
            if added := sum(_added(path, name) * len(items[-1]) for name, items in self._items.items()):
                listed += n * added
                kept += n * min(max(statistics.median_high(run.kept_blocks for run in path.runs), 0), added)
        return kept >= (1 - _UNLISTED_SHARE) * listed

    def _beside(self, run: Run) -> Kept:
        """Return what it has kept beside new items."""
        added = [(change.stride, self._items[name]) for name, change in run.changes.items() if name in self._items]
        blocks = run.kept_blocks - sum(count * len(items[-1]) for count, items in added)
        size_bytes = run.kept_bytes - sum(count * statistics.fmean(map(sum, items)) for count, items in added)
        return max(blocks, min(run.kept_blocks, 1)), size_bytes  # an item's block may count only in the next step

    def _usually_beside(self, path: Path) -> Kept:
        return statistics.median_high(map(self._beside, path.runs))

    @property
    def item_sizes(self) -> dict[int, Kept]:
        means = {name: statistics.fmean(map(sum, items)) for name, items in self._items.items()} | self._means
        return {name: (len(items[-1]), means[name]) for name, items in self._items.items()}

    @property
    def is_foreseen(self) -> bool:
        """The steps keep nothing but items, and the size of those that differ is known."""
        uneven = {name for name in self.counts if len(set(map(sum, self._items[name]))) > 1}
        return bool(self._means) and uneven <= self._means.keys() and self.is_all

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
    def idle_items(self) -> Kept:
        """One of each such container's."""
        return _totals((sizes, 1) for name, sizes in self.item_sizes.items() if name not in self.counts)

    @property
    def is_even(self) -> bool:
        return all(len(set(map(sum, self._items[name]))) == 1 for name in self.counts)

    def size_bytes(self, factor: float, measured: Iterable[int], is_even: bool = False) -> float:
        """Items that differ in size get so many times their mean. Other blocks are like those that were measured."""
        total, own = 0.0, {size for items in self._items.values() for item in items for size in item}
        for name, count in self.counts.items():
            sizes = list(map(sum, self._items[name]))
            total += count * self._means.get(name, statistics.fmean(sizes) * (factor if len(set(sizes)) > 1 else 1))
        rare_blocks = min(max(self._unlisted_blocks, 0), self._rare_blocks)
        total += self._rare_bytes * rare_blocks / (self._rare_blocks or 1)
        others = [size for size in measured if size not in own] or [min(own, default=0)]
        other_bytes = max(self.usual_block_bytes, LEAST_BLOCK_BYTES) if is_even else statistics.fmean(others)
        return total + max(self._unlisted_blocks - rare_blocks, 0) * other_bytes
