"""Numbers that a loop takes beside its batches, as from `zip(loader, cycle(sizes))`. They are entries of a table."""

import gc
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from oomless.child.fastforward import stack, state

_CYCLE_INDEX = 2  # its field
_MOST_ITEMS = 5_000_000

Place = tuple[Hashable, ...]  # of a number in an item


def _table(iterator: Any) -> tuple[list[Any], int]:
    """Return its items, and the index of the next."""
    if type(iterator) in state.COUNTDOWNS and len(parts := iterator.__reduce__()) > 2:
        table, index = parts[1][0], parts[2] or 0
        return (list(table), index) if len(table) <= _MOST_ITEMS else ([], 0)
    if type(iterator) is not itertools.cycle:
        return [], 0
    parts = gc.get_referents(iterator)
    saved = next(part for part in parts if type(part) is list)
    if not (inner := [part for part in parts if hasattr(type(part), "__next__")]):
        return list(saved), stack.field(iterator, _CYCLE_INDEX).value
    table, index = _table(inner[0])
    return (table, index) if index == len(saved) else ([], 0)


def of(items: Any, place: Place = ()) -> Iterator[tuple[Place, list[Any], int]]:
    """Yield each table, with its numbers' place in the items and the index of the next."""
    if type(items) is zip:
        for at, inner in enumerate(items.__reduce__()[1]):
            yield from of(inner, (*place, at))
    elif type(items) is enumerate:
        inner = items.__reduce__()[1][0]
        yield from of(inner, (*place, 1)) if type(inner) not in state.COUNTDOWNS else ()
    elif type(items) is itertools.cycle or (place and type(items) in state.COUNTDOWNS[1:]):
        table, index = _table(items)
        yield from [(place, table, index)] if {*map(type, table)} in ({int}, {float}) else ()
