"""Notice when the user's code takes data from where nothing can read ahead: a file, a database, a class of its own."""

import contextlib
import functools
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from oomless.child.fastforward import state
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.operands import is_small, listed
from oomless.child.fastforward.paths import names_in
from oomless.child.fastforward.pulls import pulls
from oomless.child.fastforward.tables import is_array_of_numbers, tables
from oomless.child.fastforward.traced import Site, is_live, plain, tape, unboxed

_FEWEST_ENTRIES = 1024  # of a dict or a set that holds data


def _is_a_resource(kind: type) -> bool:
    return hasattr(kind, "close") and kind is not types.GeneratorType and not str(kind.__module__).startswith("tqdm")


@functools.cache
def _may_be_a_store(kind: type) -> bool:
    if state.is_kind_of_array(kind) or issubclass(kind, (str, bytes, list, tuple, range, type, torch.nn.Module)):
        return False
    return _is_a_resource(kind) or issubclass(kind, set) or (hasattr(kind, "__getitem__") and hasattr(kind, "__len__"))


def is_store(value: Any) -> bool:
    kind: Any = type(value)
    if not _may_be_a_store(kind):
        return False
    if issubclass(kind, (dict, set)):
        return state.length_of(value) > _FEWEST_ENTRIES and id(value) not in tables.growing
    return not tables.follows(value) and id(value) not in pulls.cursors


def _is_picked_in_no_order(table: Any, row: Any) -> bool:
    """Of many numbers, such as offsets. `tables` finds the extremes of those that a counter goes through."""
    is_counted = is_live(row) and names_in(row.formula).isdisjoint(draws.values)
    is_large = (issubclass(type(table), list) or is_array_of_numbers(table)) and len(table) > _FEWEST_ENTRIES
    return is_large and not is_counted and id(table) not in tables.growing


def _identity(store: Any) -> Any:
    """One that is made anew in each step may get the address of the last."""
    with contextlib.suppress(TypeError):
        return weakref.ref(store)
    return id(store)


class Stores:
    def __init__(self) -> None:
        self.reads = 0
        self._latest: dict[Site, tuple[int, Any, list[Any]]] = {}  # the turn, the store and the keys

    def note(self, site: Site, form: str, result: Any, operands: Sequence[Any]) -> None:
        """A read takes from the same store as in an earlier turn, and not the same entry, as a setting would be."""
        if (kind := type(unboxed(plain(result)))) in (type(None), bool, int, float):
            if kind is int and form == "{}[{}]" and _is_picked_in_no_order(*operands) and draws.is_wanted:
                keys = [listed(each) for each in operands[1:] if is_small(each)]
                self.reads += keys != self._latest.get(site, (0, None, keys))[2]
                self._latest[site] = tape.turn, None, keys
            return
        for store in (each for each in operands[:2] if is_store(each) and draws.is_wanted):
            identity, keys = _identity(store), [listed(each) for each in operands if is_small(each)]
            turn, earlier, earlier_keys = self._latest.get(site, (0, None, []))
            is_same = earlier is identity or (type(earlier) is type(identity) is int and earlier == identity)
            moves = keys != earlier_keys or _is_a_resource(type(store)) or type(store) in (dict, set)
            self.reads += is_same and moves and turn != tape.turn
            self._latest[site] = tape.turn, identity, keys


stores = Stores()
