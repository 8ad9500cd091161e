"""A jump adds items to a container by repeating real ones. One step later, the repeats get memory of their own."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomless.child.fastforward.containers import copied, entries, items_in, most_copies, spare_keys_apart, tensors_of
from oomless.child.fastforward.shelves import Shelves
from oomless.child.tracking.tracker import allocator


class Originals(NamedTuple):
    """The items that a jump has repeated. A repeat is the item itself, or a record that has the same core."""

    ids: set[int]  # of their cores
    core: Callable[[Any], Any] | None

    @classmethod
    def among(cls, items: Iterable[Any], core: Callable[[Any], Any] | None) -> "Originals":
        return cls(set(map(id, map(core, items) if core else items)), core)

    def cores_in(self, container: Any) -> Iterable[Any]:
        return map(self.core, items_in(container)) if self.core else items_in(container)

    def counts_in(self, container: Any) -> collections.Counter[int]:
        return collections.Counter(map(id, self.cores_in(container)))

    def entries_in(self, container: Any) -> Iterator[tuple[Any, Any, int]]:
        """Yield the place of each that is one of them or a repeat, the item, and the id of its core."""
        found = zip(entries(container), map(id, self.cores_in(container)), strict=True)
        return ((key, item, core) for (key, item), core in found if core in self.ids)

    def items_in(self, container: Any) -> list[Any]:
        """Return each once."""
        found: dict[int, Any] = {}
        for _, item, core in self.entries_in(container):
            found.setdefault(core, item)
            if len(found) == len(self.ids):
                break
        return list(found.values())

    @spare_keys_apart()
    def repeats_in(self, container: Any) -> list[tuple[Any, Any]]:
        """Return the place of each, and the item."""
        found = list(self.entries_in(container))
        firsts = {core: at for at, (*_, core) in reversed(list(enumerate(found)))}
        return [(key, item) for at, (key, item, core) in enumerate(found) if firsts[core] != at]


@dataclass
class Repeats:
    """Items of one container that stand in it many times, with the memory of one."""

    name: int  # of the container's length
    originals: Originals
    count: int
    companions: list["weakref.ref[Any]"]  # a tensor of the newest in each list. Their filler goes with the last.
    left: int = 0  # that the script has not put other items in place of


def surplus(counts: collections.Counter[int], ids: set[int]) -> int:
    """Return how many items have no memory of their own. One that has the id of an item now gone stands only once."""
    return sum(max(counts[each] - 1, 0) for each in ids)


@spare_keys_apart()
def fill_in(
    name: int, holder: Any, originals: Originals, repeats: list[tuple[Any, Any]], most_bytes: float
) -> tuple[Repeats | None, list[Tensor]]:
    """Give repeats memory of their own, the oldest first. Return those that are left, and the new tensors."""
    copies = list[Tensor]()
    if not repeats or next(tensors_of(repeats[-1][1]), None) is None:
        return None, copies
    most_bytes += allocator.level().allocated_bytes
    with contextlib.suppress(torch.cuda.OutOfMemoryError), allocator.probing():
        for count, (key, item) in enumerate(repeats[: most_copies()]):
            if count and allocator.level().allocated_bytes >= most_bytes:
                break
            holder[key] = twin = copied(item)
            copies += tensors_of(twin)
    left = max(surplus(originals.counts_in(holder), originals.ids), 1)
    newest = {key[0]: key for key, _ in repeats}.values() if isinstance(holder, Shelves) else [repeats[-1][0]]
    companions = [weakref.ref(each) for key in newest for each in itertools.islice(tensors_of(holder[key]), 1)]
    return Repeats(name, originals, left, companions, left), copies


def _memory_of(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage().nbytes(), tensor.dtype


@spare_keys_apart()
def hand_on(copies: list[Tensor], holder: Any, repeats: list[tuple[Any, Any]], share: float) -> None:
    """Put another container's new tensors in the place of this one's repeats: the latest, of which it has a share."""
    spare: dict[Hashable, list[Tensor]] = collections.defaultdict(list)
    for tensor in copies:
        spare[_memory_of(tensor)].append(tensor)
    for key, alike in spare.items():  # spread out, since they keep their segments from being freed
        spare[key] = [alike[int(at / share)] for at in range(int(len(alike) * share))]

    def twin_of(tensor: Tensor) -> Tensor:
        if not (alike := spare[_memory_of(tensor)]):
            return tensor
        return alike.pop().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())  # it may be a slice

    for key, item in reversed(repeats[: len(copies)]):
        holder[key] = copied(item, twin_of)
