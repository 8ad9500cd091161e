"""Steps that leave memory on the rows of a stored list, as `row.to("cuda")` does in place. That ends with the rows.

Once the skipped steps are as many as the rows that still lack it, each row gets its own, and later passes keep nothing.
"""

import gc
import itertools
from typing import Any

import torch
from torch import Tensor

from oomless.child.fastforward import containers, state
from oomless.child.fastforward.debts import Blocks, Part
from oomless.child.fastforward.growth import Fillers, Leak
from oomless.child.fastforward.state import Place
from oomless.child.tracking.tracker import allocator

_DEEPEST, _MOST_FIELDS = 4, 64  # of a row
_NEARLY_ALL = 0.95
_Keys = tuple[Any, ...]  # that lead from a row to one of its tensors


def _fields(holder: Any) -> Any:
    return holder if issubclass(type(holder), (dict, list)) else state.attributes(holder)


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    return list(dict.items(holder) if isinstance(holder, dict) else enumerate(list.__iter__(holder)))


def _is_small(holder: Any) -> bool:
    return state.length_of(_fields(holder)) <= _MOST_FIELDS


def _on_card(row: Any, keys: _Keys = ()) -> dict[_Keys, Tensor]:
    if issubclass(type(row), Tensor):
        return {keys: row} if type(row) is Tensor and row.is_cuda else {}
    parts = _entries(_fields(row)) if len(keys) < _DEEPEST and _is_small(row) else []
    return {at: tensor for key, part in parts for at, tensor in _on_card(part, (*keys, key)).items()}


def _tables_holding(blocks: Blocks) -> list[tuple[Any, Any]]:
    """Return the lists and dicts that lead to one of these, the shortest first, each with the row that does."""
    tensors = tuple(each for each in gc.get_objects() if type(each) is Tensor)
    level = tuple(itertools.islice((each for each in tensors if blocks.keys() & containers.blocks_of(each)), 1))
    holders, tables = set(map(id, level)), dict[int, Any]()
    for _ in range(2 * _DEEPEST if level else 0):  # an object and its attributes are two steps
        found = [each for each in gc.get_referrers(*level) if id(each) not in holders and type(each) is not tuple]
        tables |= {id(each): each for each in found if issubclass(type(each), (dict, list)) and not _is_small(each)}
        level = tuple(filter(_is_small, found))
        holders.update(map(id, level))
    rows = (
        (table, next((row for _, row in _entries(table) if id(row) in holders), None))
        for table in sorted(tables.values(), key=state.length_of)
    )
    return [(table, row) for table, row in rows if row is not None]


def _place(table: Any, keys: _Keys) -> Place | None:
    """None if the row has no room for it, as in a list that the steps add to."""
    place = Place(table, keys[0])
    for key in keys[1:]:
        if (holder := place.read()) is None or issubclass(type(holder), Tensor):
            return None
        place = Place(_fields(holder), key)
    return None if isinstance(place.holder, list) and place.read() is None else place


def _lacking(table: Any, rows: dict[Any, dict[_Keys, Tensor]], example: Any) -> list[tuple[Place, Tensor]]:
    """Return where rows are to get a tensor like the example's. Nowhere, unless all rows can become like it."""
    wanted, found = _on_card(example), []
    for key, own in rows.items():
        if not own.keys() <= wanted.keys():
            return []
        for keys in wanted.keys() - own.keys():
            if (place := _place(table, (key, *keys))) is None:
                return []
            found.append((place, wanted[keys]))
    return found


def _fill(lacking: list[tuple[Place, Tensor]]) -> bool:
    """Return whether all has fitted."""
    try:
        with allocator.probing():
            for place, like in lacking:
                is_moved = type(own := place.read()) is Tensor and own.ndim == like.ndim
                place.write(own.to(like.device, like.dtype) if is_moved else containers.copied(like))
    except torch.cuda.OutOfMemoryError:
        return False
    return True


def give_to_rows(part: Part, leak: Leak, fillers: Fillers) -> bool:
    """Return whether the rows have taken this memory, and that of earlier jumps."""
    if not leak.may_be_on_rows:
        return False
    leak.may_be_on_rows = False
    for table, example in _tables_holding(part.like):
        rows = {key: _on_card(row) for key, row in _entries(table)}
        held = containers.blocks_of([tensor for row in rows.values() for tensor in row.values()])
        if sum(size for at, size in part.like.items() if at in held) < _NEARLY_ALL * sum(part.like.values()):
            continue  # the rest may be their graphs
        lacking = _lacking(table, rows, example)
        leak.may_be_on_rows |= bool(lacking)
        if lacking and part.blocks + fillers.blocks_like(held) >= _NEARLY_ALL * len(lacking):
            fillers.drop_like(held)
            return _fill(lacking)
    return False
