"""Bring a container or a joined array to the size that it has after a jump."""

import collections
import contextlib
import copy
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Reversible, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from oomless.child.device import placeholders, shadows
from oomless.child.fastforward import series, shells, state
from oomless.child.fastforward.shelves import Shelves
from oomless.child.fastforward.totals import Term
from oomless.child.fastforward.traced import plain
from oomless.child.tracking.allocator import block_bytes
from oomless.child.tracking.tensors import tensors_in
from oomless.child.tracking.tracker import allocator

_MOST_ITEMS, _MOST_RENEWED, _MOST_COMPARED = 5_000_000, 100_000, 64
_RISING_KEYS = 8
_MOST_COPIES, _MANY_BLOCKS = 4000, 10_000


def most_copies() -> int:
    """Of items, with memory of their own. Filler takes that of the rest, since many blocks slow each look at them."""
    return max(int(_MOST_COPIES / max(allocator.level().blocks / _MANY_BLOCKS, 1) ** 2), 64)


@contextlib.contextmanager
def spare_keys_apart() -> Iterator[None]:
    state.SpareKey.is_apart = True
    try:
        yield
    finally:
        state.SpareKey.is_apart = False


def _lacking_keys(container: dict[Any, Any]) -> list[int]:
    return [key for key in state.range_of_keys(container) if key not in container]


@spare_keys_apart()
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


@spare_keys_apart()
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
    cycle = itertools.cycle if any(map(card_bytes, recent)) else shells.cycle
    repeats = itertools.islice(series.next_items(items, period, more) or cycle(recent), more)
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


def _clone(tensor: Tensor) -> Tensor:
    if tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor.detach().clone()
    whole = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size())
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def copied(item: Any, twin_of: Callable[[Tensor], Tensor] = _clone, depth: int = 4) -> Any:
    """Return an item like this one, with memory of its own on the card."""
    if isinstance(item, Tensor):
        is_kept = not item.is_cuda or item.layout is not torch.strided or isinstance(item, torch.nn.Parameter)
        return item if is_kept else twin_of(item)
    if not depth or next(tensors_of(item), None) is None:
        return item
    if isinstance(item, (tuple, list)):
        parts = [copied(part, twin_of, depth - 1) for part in item]
        return tuple.__new__(type(item), parts) if isinstance(item, tuple) else parts
    if type(item) is collections.deque:
        return collections.deque((copied(part, twin_of, depth - 1) for part in item), item.maxlen)
    twin = copy.copy(item)
    holder = twin if isinstance(twin, dict) else state.attributes(twin)
    for key, part in list(holder.items()):
        holder[key] = copied(part, twin_of, depth - 1)
    return twin


def items_in(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, (dict, Shelves)) else container


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, (dict, Shelves)) else enumerate(container)


def tensors_of(item: Any) -> Iterator[Tensor]:
    return tensors_in([item, state.attributes(item)])


def blocks_of(item: Any) -> dict[int, int]:
    """Return their sizes by address."""
    if type(item) is Term:
        return item.blocks
    storages = (each.untyped_storage() for each in tensors_of(item) if type(each) is Tensor)
    return {each.data_ptr(): block_bytes(each.nbytes()) for each in storages}


def card_bytes(item: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(item))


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
