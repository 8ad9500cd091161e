"""Follow a variable through what the user's code computes from it, where a traced number is not asked.

Native code takes it for a plain number in `5e4 <= step`, `f"{step}"` or `edges.searchsorted(step)`. The script computes
those as it always does. The result gets a formula if the operation has no side effect and its operands are small.
"""

import bisect
import contextlib
import datetime
import decimal
import fractions
import itertools
import math
import pickle
import sys
import zlib
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

import torch

from oomless.child.fastforward import extents, paths, scalars, state, traced
from oomless.child.fastforward.tables import WatchedList, is_array_of_numbers, tables
from oomless.child.fastforward.traced import TracedInt, is_live, plain, tape, unboxed

_MOST_ITEMS = 256
_MOST_GROWING_KEYS, _MOST_KEYS, _MOST_SPARSE_KEYS = 8, 64, 1024
_TABLES: tuple[Any, ...] = (dict, set, frozenset, type({}.keys()))
_NUMPY = sys.modules.get("numpy")
_MODULES: list[Any] = [bisect, datetime, decimal, fractions, math, zlib, *filter(None, [_NUMPY])]
_ASKING: tuple[Any, ...] = (abs, bool, divmod, max, min, pow, round)  # they leave the work to the numbers
_NAMES = {
    id(member): f"{module.__name__}.{name}"
    for module in _MODULES
    for name, member in vars(module).items()
    if callable(member)
}
_BUILT_IN: tuple[Any, ...] = (*_ASKING, bin, float, format, hash, hex, int, len, repr, str)
_NAMES |= {id(each): each.__name__ for each in (*_MODULES, *_BUILT_IN)}
_NAMES[id(scalars.length)] = "len"
_VALUES = (int, float, bool, type(None), range, datetime.timedelta, decimal.Decimal, fractions.Fraction)
_UNKNOWN = object()

_constants: dict[int, Any] = {}
_places: dict[bytes, int] = {}  # among those, by a constant's pickle
paths.FUNCTIONS.update({module.__name__: module for module in _MODULES}, c=_constants, file_bytes=extents.file_bytes)


def _is_small(value: Any) -> bool:
    """Return whether it is data on the host, which can be held and copied without any effect on the script."""
    kind = type(plain(unboxed(value)))
    if state.is_array(value):
        if kind is torch.Tensor:
            return value.is_cpu and not value.requires_grad and not value.is_nested and value.numel() <= _MOST_ITEMS
        return not issubclass(kind, torch.Tensor) and not value.dtype.hasobject and value.size <= _MOST_ITEMS
    if kind in (list, tuple, WatchedList):
        return len(value) <= _MOST_ITEMS and all(type(item) is not list and _is_small(item) for item in value)
    return kind in _VALUES or (kind in (str, bytes) and len(value) <= _MOST_ITEMS)


def _is_known(value: Any) -> bool:
    return id(value) in _NAMES or _is_small(value)


def _keys(table: Any) -> list[Any]:
    base = next(base for base in _TABLES if issubclass(type(table), base))
    most = _MOST_GROWING_KEYS if id(table) in tables.growing else _MOST_SPARSE_KEYS
    return list(base.__iter__(table)) if base.__len__(table) <= most else []


def _held(value: Any, is_attribute: bool) -> Any:
    """Return what can be kept of an operand until its operation has run. A function may free a tensor it is given."""
    is_table = issubclass(type(value), _TABLES)
    if _is_known(value) or (is_attribute and (is_table or is_array_of_numbers(value))):
        return value
    return {key for key in _keys(value) if _is_small(key)} if is_table else _UNKNOWN


def _frozen(value: Any) -> Any:
    """Return what stands for an operand in a forecast: nothing that a method can change, or that takes torch's time."""
    if state.is_array(value):
        array = (value.numpy() if isinstance(value, torch.Tensor) else value).copy()
        array.flags.writeable = False
        return array
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    return plain(value) if getattr(value, "box", None) is None else value.box


def _listed(value: Any) -> Any:
    return _frozen(value.tolist() if hasattr(value, "tolist") else value)


def _is_asked(form: str, operands: Sequence[Any]) -> bool:
    """Return whether traced numbers have seen to this. A float on the left does not ask an int on its right."""
    if form.startswith("{}["):
        return not any(map(expressions.is_derived, operands))  # `tables` follows an index
    is_call = form.startswith("{}(") and any(operands[0] is each for each in _ASKING)
    kinds = [type(each) for each in operands[is_call:] if each is not _UNKNOWN]
    pairs = itertools.permutations(kinds, 2) if is_call else itertools.pairwise(kinds)
    return {*kinds} <= {*traced.NUMBERS} and (float, TracedInt) not in pairs and not form.startswith(("{}.", "''"))


class Expressions:
    def __init__(self) -> None:
        self._derived: dict[int, tuple[Any, str, Any]] = {}  # by id: a value, its formula, and its number if it has one
        self._found: dict[Hashable, set[Any]] = {}  # keys, by the place of their lookup
        self._turn = 0
        self._parts: dict[Hashable, Any] = {}  # results that an operation around them has yet to take

    def is_derived(self, value: Any) -> bool:
        return id(value) in self._derived

    def part(self, key: Hashable) -> Any:
        return self._parts.pop(key, _UNKNOWN)

    def follow(self, frame: FrameType, value: Any, form: str, key: Hashable, operands: Sequence[Any]) -> Any:
        """`value` is `form.format(*operands)`. With a `key`, it is an operand in its turn."""
        if self._turn != tape.turn:
            self._turn, self._derived, self._parts = tape.turn, {}, {}
        if form.startswith(("{}[{}]", "{}[({},", "{}[{},")):
            tables.note_index(*operands[:2])
        if followed := [each for each in operands if is_live(each) or id(each) in self._derived]:
            for table in (each for each in operands if issubclass(type(each), _TABLES)):
                self._note_lookups(frame, table, followed)
            is_lost = value is not None and not is_live(value) and not _is_asked(form, operands)
            if is_lost and _is_small(value) and self._is_repeatable(value, form, operands):
                value = self._derive(frame, value, form, operands)
        if key is not None:
            self._parts[key] = _held(value, is_attribute=form.startswith("{}.") and "(" not in form)
        return value

    def _note_lookups(self, frame: FrameType, table: Any, followed: list[Any]) -> None:
        """A path that has found a key stands only for the keys that were found so far."""
        keys = {plain(part) for key in _keys(table) for part in (key if type(key) is tuple else [key])}
        for at, operand in enumerate(followed):
            kinds, site = (str,) if type(operand) is str else (int, float), (traced.site_of(frame), at)
            if not isinstance(operand, kinds) or not (alike := {key for key in keys if type(key) in kinds}):
                continue
            is_found, formula = plain(operand) in alike, self._text(operand)
            if is_found and len(keys) > _MOST_KEYS and site not in self._found:  # rows, and no schedule
                continue
            found = self._found.setdefault(site, set())
            found.update(alike & {plain(operand)})
            tape.note(frame, paths.checked(formula), is_found, set(found) if is_found else alike)

    def _is_repeatable(self, value: Any, form: str, operands: Sequence[Any]) -> bool:
        """Try it with the operands that a forecast can have. Another function, or a method that changes one, fails."""
        with contextlib.suppress(Exception):
            known = {at: _frozen(each) for at, each in enumerate(operands) if _is_known(each)}
            trial = paths.compiled(form.format(*(f"x[{at}]" for at in range(len(operands)))))
            return bool(_listed(eval(trial, {"x": known})) == _listed(value))
        return False

    def _text(self, operand: Any) -> str:
        if id(operand) in self._derived:
            return self._derived[id(operand)][1]
        if is_live(operand):
            return str(operand.formula) if operand.box is None else f"numpy.asarray({operand.formula})[()]"
        if not _is_small(operand):  # the end of a chain of comparisons that was not reached stops a forecast
            return _NAMES.get(id(operand), "unknown")
        if type(constant := _frozen(operand)) in (int, float):
            return f"({constant!r})"
        place = _places.setdefault(pickle.dumps(constant), len(_places))
        _constants[place] = constant
        return f"c[{place}]"

    def _derive(self, frame: FrameType, value: Any, form: str, operands: Sequence[Any]) -> Any:
        formula = f"({form.removesuffix('.item()').format(*map(self._text, operands))})"  # a forecast has many at once
        is_boxed = state.is_array(value) and math.prod(value.shape) == 1
        number = value.item() if is_boxed else plain(value)
        if type(unboxed(number)) in (bool, int, float):
            numbers = [self._derived[id(each)][2] if id(each) in self._derived else each for each in operands]
            whole = f"numpy.squeeze({formula})[()]" if is_boxed or form.endswith(".item()") else formula
            number = traced.conclude(frame, number, paths.checked(whole), numbers, type(unboxed(number)) is int)
            if not is_boxed:
                return number
        elif type(value) is str and (size := extents.file_bytes(value)):  # what is read from it may set a size
            traced.conclude(frame, size, paths.checked(f"(file_bytes({formula}) or {size})"), [], True)
        self._derived[id(value)] = value, formula, number
        return value


expressions = Expressions()
