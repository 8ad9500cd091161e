"""The memory that a jump has yet to take, and whose it is: that of a container's new items, or of something else."""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomless.child.fastforward import containers
from oomless.child.fastforward.graphs import Anchor, Graphs
from oomless.child.fastforward.growth import Leak, are_mostly_live
from oomless.child.fastforward.repeats import Originals
from oomless.child.fastforward.totals import Term
from oomless.child.tracking.tracker import allocator, inventory

_ABOUT, _MOSTLY = 0.9, 0.5
_LATEST_ITEMS = 256

Blocks = dict[int, int]  # sizes by address


def _blocks_outside(banks: Iterable[Any]) -> Blocks:
    """Return those in use that no container holds, and that are no filler."""
    items = {id(item): item for bank in banks for item in containers.items_in(bank)}
    taken = set[int]().union(*map(containers.blocks_of, (*items.values(), *inventory.fillers)))
    return {address: size for address, size in allocator.snapshot()[0].items() if address not in taken}


class Holder(NamedTuple):
    """A container to which the jump has added."""

    name: int  # the variable that is its length
    originals: Originals
    added: int
    blocks: Blocks  # of the originals
    latest: set[int]  # the addresses of its latest real items

    def share_in(self, other: "Holder") -> float:
        """Return the share of an item's bytes that the other has too."""
        return sum(self.blocks[each] for each in self.blocks.keys() & other.latest) / (sum(self.blocks.values()) or 1)


@dataclass(kw_only=True, eq=False)
class Part:
    """Its filler goes with the new items of its holders, or else with some real blocks of its kind."""

    blocks: float
    size_bytes: float
    like: Blocks = field(default_factory=dict)
    holders: list[Holder] = field(default_factory=list)
    tensors: list["weakref.ref[Any]"] = field(default_factory=list)  # of the repeated ones
    is_attached: bool = False  # one of those, to a graph that goes with this holder alone
    is_of_lists: bool = False  # which later steps may change one by one
    graphs: Graphs | None = None  # that it includes

    def overlap(self, other: "Part") -> float:
        if self.is_attached != other.is_attached or self.is_of_lists or other.is_of_lists:
            return 0.0
        pairs = itertools.product(self.holders, other.holders)
        return max((max(own.share_in(theirs), theirs.share_in(own)) for own, theirs in pairs), default=0.0)

    @property
    def due(self) -> "Part | None":
        """What is left of it, since the container may have been emptied."""
        if not self.tensors or any(each() is not None for each in self.tensors):
            return self if self.size_bytes > 0 else None
        if (graphs := self.graphs) and graphs.anchor() is not None and are_mostly_live(graphs.witnesses):
            return Part(blocks=graphs.blocks, size_bytes=graphs.size_bytes, like=graphs.witnesses)
        return None


@dataclass(kw_only=True)
class Debt:
    """It waits for one step, in which a bounded container cuts itself back."""

    loop: object | None  # the token of a loop at whose inner loops' heads it is not due yet
    blocks: int
    size_bytes: float
    spread: float
    leak: Leak
    has_rare_blocks: bool  # of other steps than those in which the leak was measured
    item_sizes: dict[int, tuple[float, float]]  # blocks and bytes with their graphs, as far as those are known
    parts: list[Part] = field(default_factory=list)

    def add(self, name: int, container: Any, originals: Originals, count: int) -> None:
        """The jump has added so many items, by repeating some."""
        items = originals.items_in(container)
        if not (tensors := [tensor for item in items for tensor in containers.tensors_of(item)]):
            return
        own, end = containers.blocks_of(tensors), max(len(container) - count, 0)
        latest = itertools.islice(containers.items_in(container), max(end - _LATEST_ITEMS, 0), end)
        own_blocks, own_bytes = len(own) / len(items), sum(own.values()) / len(items)
        blocks, size_bytes = self.item_sizes.get(name, (own_blocks, own_bytes))
        part = Part(blocks=blocks * count, size_bytes=size_bytes * count, like=self.leak.blocks)
        part.holders = [Holder(name, originals, count, own, set(own).union(*map(containers.blocks_of, latest)))]
        attached = [each for each in tensors if each.grad_fn is not None]
        part.tensors, part.is_attached = [*map(weakref.ref, tensors)], bool(attached)
        part.is_of_lists = isinstance(items[0], (list, collections.deque)) and len({*map(type, items[0])}) == 1
        if blocks > own_blocks and attached:
            more = (blocks - own_blocks) * count, (size_bytes - own_bytes) * count
            part.graphs = Graphs(*more, Anchor.of(attached[0]), witnesses={})
        self.parts.append(part)

    def add_terms(self, name: int, latest: Term, count: int) -> None:
        """The jump has added so many to a running total."""
        if name in self.item_sizes:
            blocks, size_bytes = (each * count for each in self.item_sizes[name])
            self.parts.append(Part(blocks=blocks, size_bytes=size_bytes, like=latest.blocks, tensors=[latest.largest]))

    def _join_parts(self) -> None:
        """Containers may hold the same tensors, as an epoch's list and that of the whole run do."""
        joined: list[Part] = []
        for part in sorted(self.parts, key=lambda each: -each.size_bytes):
            larger = max(joined, key=part.overlap, default=None)
            if larger is None or (share := part.overlap(larger)) < _MOSTLY:
                joined.append(part)
                continue
            larger.blocks += part.blocks * (1 - share)
            larger.size_bytes += part.size_bytes * (1 - share)
            larger.holders += part.holders
            larger.tensors += part.tensors
        self.parts = sorted(joined, key=self.parts.index)

    def share_out(self, banks: Sequence[Any]) -> None:
        """What steps keep beside their items, such as a graph in a running total, outlives a list that is emptied."""
        self._join_parts()
        own_blocks, own_bytes = sum(part.blocks for part in self.parts), sum(part.size_bytes for part in self.parts)
        loose = Part(blocks=self.blocks - own_blocks, size_bytes=self.size_bytes - own_bytes)
        outside = functools.cache(lambda: _blocks_outside(banks))
        if loose.blocks >= 1 and loose.size_bytes > 0:
            loose.like = self._kept_among(outside(), loose.size_bytes / loose.blocks)
        if own_bytes:  # uneven items may be larger than those that were looked at
            loose.size_bytes = min(loose.size_bytes, loose.blocks * max(loose.like.values())) if loose.like else 0
            loose.blocks *= bool(loose.like)
        for part in self.parts:
            if graphs := part.graphs:
                graphs.witnesses = self._kept_among(outside(), graphs.size_bytes / graphs.blocks)
            part.blocks *= (self.blocks - loose.blocks) / (own_blocks or 1)
            part.size_bytes *= (self.size_bytes - loose.size_bytes) / (own_bytes or 1)
        loose.like = loose.like or self.leak.blocks
        self.parts.append(loose)

    def _kept_among(self, blocks: Blocks, mean_bytes: float) -> Blocks:
        """The steps that were measured may have kept others."""
        measured, older = (dict(each.items() & blocks.items()) for each in (self.leak.blocks, self.leak.older_blocks))
        if not self.has_rare_blocks and max(measured.values(), default=0) >= mean_bytes * _ABOUT:
            return measured
        alike = {address: size for address, size in (measured | older).items() if size >= mean_bytes * _ABOUT}
        return alike or measured | (older if self.has_rare_blocks else {})
