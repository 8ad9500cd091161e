"""The memory that a jump has yet to take, and whose it is: that of a container's new items, or of something else."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from oomless.child.fastforward import containers
from oomless.child.fastforward.growth import Leak
from oomless.child.tracking.tracker import inventory


@dataclass
class Addition:
    """What a jump has added to one container, by repeating some items."""

    ids: set[int]
    count: int
    blocks: float = 0.0
    size_bytes: float = 0.0
    has_graphs: bool = False  # which may hold any amount more
    tensors: list["weakref.ref[Any]"] = field(default_factory=list)  # of those items

    @classmethod
    def to(cls, container: Any, ids: set[int], count: int) -> "Addition":
        latest = (item for item in containers.items_in(container) if id(item) in ids)
        items = list(itertools.islice(latest, len(ids)))
        tensors = [tensor for item in items for tensor in containers.tensors_of(item)]
        sizes, times = containers.blocks_of(tensors).values(), count / max(len(items), 1)
        has_graphs = any(tensor.grad_fn is not None for tensor in tensors)
        return cls(ids, count, len(sizes) * times, sum(sizes) * times, has_graphs, [*map(weakref.ref, tensors)])


@dataclass
class Debt:
    """It waits for one step, in which a bounded container cuts itself back."""

    loop: object | None  # the token of a loop at whose inner loops' heads it is not due yet
    blocks: int
    size_bytes: float
    spread: float
    leak: Leak
    has_rare_blocks: bool  # of other steps than those in which the leak was measured
    additions: dict[int, Addition] = field(default_factory=dict)  # by the variable that is the container's length
    loose: "Debt | None" = None  # more, which no container holds

    @property
    def is_void(self) -> bool:
        """As it is if that step has emptied the containers."""
        tensors = [each for addition in self.additions.values() for each in addition.tensors]
        return not self.size_bytes or (bool(tensors) and all(each() is None for each in tensors))

    def split(self, banks: Iterable[Any]) -> "Debt":
        """What steps keep beside their items, such as a graph in a running total, outlives a list that is emptied."""
        additions = self.additions.values()
        blocks = round(self.blocks - sum(each.blocks for each in additions))
        size_bytes = self.size_bytes - sum(each.size_bytes for each in additions)
        if blocks < 1 or size_bytes <= 0 or any(each.has_graphs for each in additions):
            return self
        items = {id(item): item for bank in banks for item in containers.items_in(bank)}
        taken = set[int]().union(*map(containers.blocks_of, (*items.values(), *inventory.fillers)))
        kept, leak = self.leak.blocks | (self.leak.older_blocks if self.has_rare_blocks else {}), Leak()
        leak.blocks = {address: size for address, size in kept.items() if address not in taken}
        if not leak.blocks:
            return self
        if blocks < self.blocks:  # or else uneven items would count as something beside them
            size_bytes = min(size_bytes, blocks * max(leak.blocks.values()))
        loose = replace(self, blocks=blocks, size_bytes=size_bytes, leak=leak, additions={})
        return replace(self, blocks=self.blocks - blocks, size_bytes=self.size_bytes - size_bytes, loose=loose)
