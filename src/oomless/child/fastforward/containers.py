"""Bring a container or a joined array to the size that it has after a jump."""

import collections
import contextlib
import copy
import heapq
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Reversible, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from oomless.child.device import placeholders, shadows
from oomless.child.fastforward import series, state
from oomless.child.fastforward.shelves import Shelves
from oomless.child.fastforward.traced import plain
from oomless.child.tracking.allocator import block_bytes
from oomless.child.tracking.tensors import tensors_in
from oomless.child.tracking.tracker import allocator

_MOST_ITEMS, _MOST_RENEWED, _MOST_COMPARED = 5_000_000, 100_000, 64
_RISING_KEYS = 8
_MOST_COPIES, _MANY_BLOCKS = 4000, 10_000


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
        found = zip(_entries(container), map(id, self.cores_in(container)), strict=True)
        return ((key, item, core) for (key, item), core in found if core in self.ids)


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


def most_copies() -> int:
    """Of items, with memory of their own. Filler takes that of the rest, since many blocks slow each look at them."""
    return max(int(_MOST_COPIES / max(allocator.level().blocks / _MANY_BLOCKS, 1) ** 2), 64)


@contextlib.contextmanager
def _spare_keys_apart() -> Iterator[None]:
    state.SpareKey.is_apart = True
    try:
        yield
    finally:
        state.SpareKey.is_apart = False


def _lacking_keys(container: dict[Any, Any]) -> list[int]:
    return [key for key in state.range_of_keys(container) if key not in container]


@_spare_keys_apart()
def name_spare_keys(container: dict[Any, Any]) -> None:
    """Once it has as many rows as there can be, later steps replace those."""
    spares = [container.pop(key) for key in list(container) if isinstance(key, state.SpareKey)]
    if spares:
        container.update(zip(_lacking_keys(container), spares, strict=False))


def _uneven_keys(container: dict[Any, Any], size: int, period: int) -> Iterable[Any]:
    """Numbers that rise go on at their mean pace. Of those in no order, only a dict that is all but full gets the
    keys that it lacks. Later steps would find those in any other.
    """
    newest = [plain(key) for key in itertools.islice(reversed(container), _RISING_KEYS)]
    if {*map(type, newest)} == {int} and len(newest) == _RISING_KEYS and newest == sorted(newest, reverse=True):
        return map(int, itertools.count(newest[0] + (gap := (newest[0] - newest[-1]) / (_RISING_KEYS - 1)), gap))
    possible, (key, item) = state.range_of_keys(container), next(reversed(container.items()))
    if 0 <= len(possible) - size <= 8 * period:
        name_spare_keys(container)
        return _lacking_keys(container)
    kind = next((kind for kind in (int, str, tuple) if isinstance(key, kind)), None)
    if kind is None or not any(tensor.is_cuda for tensor in tensors_of(item)):
        return ()
    fixed = {"is_apart": True} if isinstance(container, collections.OrderedDict) else {}
    return map(type("Key", (state.SpareKey, kind), fixed), itertools.repeat(key))


def shorten(container: Any, size: int, is_at_front: bool) -> None:
    """Take out of a list or a deque what the skipped steps would have."""
    items = list(container)
    container.clear()
    container.extend(items[len(items) - size :] if is_at_front else items[:size])


def add_to_the_oldest(container: Any, size: int) -> None:
    """If it is a list of which only the latest items stay on the card."""
    if isinstance(container, list) and container and card_bytes(container[-1]):
        at = next((at for at, item in enumerate(container[:_MOST_COMPARED]) if not card_bytes(item)), None)
        if at is not None:
            container[at:at] = container[at : at + 1] * min(size - len(container), _MOST_ITEMS)


def _typical(items: Reversible[Any], shares: Sequence[float]) -> Any:
    """Return the item that is nearest in size to a skipped step's. `shares` are the latest batches' of theirs."""
    recent = list(itertools.islice(reversed(items), _MOST_COMPARED))
    sizes = list(map(card_bytes, recent))
    wanted_bytes = sum(sizes[: len(shares)]) / sum(shares[-len(sizes) :])
    return recent[min(range(len(sizes)), key=lambda at: abs(sizes[at] - wanted_bytes))]


@_spare_keys_apart()
def resize(container: Any, size: int, period: int, shares: Sequence[float] = ()) -> list[Any]:
    """Bring a container to a size by repeating its last `period` items, which takes no memory. Return those."""
    more = min(size - len(container), _MOST_ITEMS)
    if isinstance(container, Shelves):
        return container.fill(more)
    if isinstance(container, state.Slots):
        filled = container.whole[: len(container)]
        repeated = resize(filled, max(size, len(filled)), period)
        container.whole[: len(filled)] = filled
        return repeated
    if more < 0 and isinstance(container, (list, collections.deque)):
        shorten(container, size, is_at_front=False)
    if more < 0 and isinstance(container, dict) and card_bytes(next(iter(container.values()))):
        for _ in range(-more):
            container.popitem()
    if more > 0 and isinstance(container, set) and {*map(type, map(plain, container))} in ({int}, {str}):
        last = heapq.nlargest(3, container, key=lambda each: (len(str(each)), each))
        container.update(series.next_keys(last[::-1], more))
    if more <= 0 or not container or isinstance(container, set):
        return []
    items: Any = items_in(container)
    recent = list(itertools.islice(reversed(items), period))[::-1]
    recent = [_typical(items, shares)] if period == 1 and all(shares or [0]) else recent
    repeats = itertools.islice(series.next_items(items, period, more) or itertools.cycle(recent), more)
    if not isinstance(container, dict):
        container.extend(repeats)
    else:
        keys = series.next_keys(list(itertools.islice(reversed(container), 3))[::-1], more)
        if type(next(reversed(container))) is tuple:
            keys = series.next_items(container, period, more)
        is_of_hooks = type(container) is collections.OrderedDict and all(map(callable, recent))
        container.update(zip(keys or _uneven_keys(container, size, period), repeats, strict=False))
        if is_of_hooks and keys and type(keys[-1]) is int:  # or later hooks would take the place of these
            RemovableHandle.next_id = max(RemovableHandle.next_id, keys[-1] + 1)
    return recent


def copied(item: Any, depth: int = 4) -> Any:
    """Return an item like this one, with memory of its own on the card."""
    if isinstance(item, Tensor):
        if not item.is_cuda or item.layout is not torch.strided or isinstance(item, torch.nn.Parameter):
            return item
        if item.nbytes == item.untyped_storage().nbytes():
            return item.detach().clone()
        whole = item.new_empty(item.untyped_storage().nbytes() // item.element_size())
        return whole.as_strided(item.shape, item.stride(), item.storage_offset())
    if not depth or next(tensors_of(item), None) is None:
        return item
    if isinstance(item, (tuple, list)):
        parts = [copied(part, depth - 1) for part in item]
        return tuple.__new__(type(item), parts) if isinstance(item, tuple) else parts
    if type(item) is collections.deque:
        return collections.deque((copied(part, depth - 1) for part in item), item.maxlen)
    twin = copy.copy(item)
    holder = twin if isinstance(twin, dict) else state.attributes(twin)
    for key, part in list(holder.items()):
        holder[key] = copied(part, depth - 1)
    return twin


def items_in(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, (dict, Shelves)) else container


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, (dict, Shelves)) else enumerate(container)


def tensors_of(item: Any) -> Iterator[Tensor]:
    return tensors_in([item, state.attributes(item)])


def blocks_of(item: Any) -> dict[int, int]:
    """Return their sizes by address."""
    storages = (each.untyped_storage() for each in tensors_of(item) if type(each) is Tensor)
    return {each.data_ptr(): block_bytes(each.nbytes()) for each in storages}


def card_bytes(item: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(item))


@_spare_keys_apart()
def fill_in(name: int, holder: Any, repeated: Originals, most_bytes: float) -> tuple[int, Repeats | None]:
    """Give repeats memory of their own, the oldest first. Return how many there were, and those that are left."""
    entries = list(repeated.entries_in(holder))
    originals = {core: at for at, (*_, core) in reversed(list(enumerate(entries)))}
    repeats = [(key, item) for at, (key, item, core) in enumerate(entries) if originals[core] != at]
    if not repeats or next(tensors_of(repeats[-1][1]), None) is None:
        return len(repeats), None
    most_bytes += allocator.level().allocated_bytes
    with contextlib.suppress(torch.cuda.OutOfMemoryError), allocator.probing():
        for count, (key, item) in enumerate(repeats[: most_copies()]):
            if count % 8 == 1 and allocator.level().allocated_bytes >= most_bytes:
                break
            holder[key] = copied(item)
    left = max(surplus(repeated.counts_in(holder), repeated.ids), 1)
    newest = {key[0]: key for key, _ in repeats}.values() if isinstance(holder, Shelves) else [repeats[-1][0]]
    companions = [weakref.ref(each) for key in newest for each in itertools.islice(tensors_of(holder[key]), 1)]
    return len(repeats), Repeats(name, repeated, left, companions, left)


def renew(bank: Any, count: int) -> bool:
    """If its newest item is larger or smaller than all the oldest, put so many more like it in their place."""
    oldest = [card_bytes(item) for item in itertools.islice(bank, min(_MOST_COMPARED, len(bank) // 2))]
    if len(oldest) < 2 or min(oldest) * 0.98 <= card_bytes(bank[-1]) <= max(oldest) * 1.02:
        return False
    count = min(count, len(bank) - 1, _MOST_RENEWED)
    shorten(bank, len(bank) - count, is_at_front=True)
    with allocator.probing():
        for left in range(count, 0, -1):
            try:
                bank.append(copied(bank[-1]))
            except torch.cuda.OutOfMemoryError:  # which the next step is to find
                bank.extend([bank[-1]] * left)
                break
    return True


def lengthened(array: Any, axis: int, size: int) -> Any:
    """Return it as if more had been joined on along this axis, repeating what it has."""
    if type(array) is str:
        return (array * math.ceil(size / len(array)))[:size]
    if state.is_kind_of_frame(type(array)):
        rows, labels = array.take([at % len(array) for at in range(size)]), array.index.tolist()
        labels += series.next_keys(labels, size - len(labels))
        return rows.set_axis(labels) if len(labels) == size else rows
    shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
    is_large = torch.Size(shape).numel() > 16 * shadows.SMALL_FLOATS
    if not isinstance(array, Tensor):
        if is_large and array.dtype.kind == "f":
            return placeholders.new(shape, torch.from_numpy(array[:0].copy()).dtype).numpy()
        return array.take(range(size), axis=axis, mode="wrap")
    if array.is_cuda and not array.requires_grad and (is_large or not shadows.is_known(array)):
        return array.new_empty(shape)
    if is_large and array.is_cpu and array.is_floating_point():
        return placeholders.new(shape, array.dtype)
    return array.index_select(axis, torch.arange(size, device=array.device) % array.shape[axis])
