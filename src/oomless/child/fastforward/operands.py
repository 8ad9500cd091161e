"""The values and functions that a forecast can be given: small data on the host, and what has no side effect."""

import bisect
import datetime
import decimal
import fractions
import hashlib
import math
import pickle
import re
import sys
import time
import zlib
from typing import Any

import torch

from oomless.child.device import shadows
from oomless.child.fastforward import amounts, extents, paths, scalars, state
from oomless.child.fastforward.moments import Moment
from oomless.child.fastforward.tables import WatchedList, is_array_of_numbers, tables
from oomless.child.fastforward.traced import plain, unboxed

_MOST_ITEMS, _MOST_ON_CARD = 256, 64
_CURVES = ("scipy.interpolate", "numpy.polynomial")  # the modules of objects that are functions of a number
_MOST_GROWING_KEYS, _MOST_KEYS = 8, 1024
TABLES: tuple[Any, ...] = (dict, set, frozenset, type({}.keys()))
_NUMPY = sys.modules.get("numpy")
_MODULES: list[Any] = [bisect, datetime, decimal, fractions, hashlib, math, re, zlib, *filter(None, [_NUMPY])]
ASKING: tuple[Any, ...] = (abs, bool, divmod, max, min, pow, round)  # they leave the work to the numbers
_NAMES = {
    id(member): f"{module.__name__}.{name}"
    for module in _MODULES
    for name, member in vars(module).items()
    if callable(member)
}
_BUILT_IN: tuple[Any, ...] = (*ASKING, bin, float, format, hash, hex, int, len, repr, str)
_NAMES |= {id(each): each.__name__ for each in (*_MODULES, *_BUILT_IN)}
_NAMES[id(scalars.length)] = "len"
_HASHES = type(hashlib.md5()), type(hashlib.sha256()), hashlib.blake2b, hashlib.blake2s
_VALUES: tuple[type, ...] = (int, float, bool, type(None), range, re.Pattern)
_VALUES += (datetime.time, time.struct_time, *_HASHES)
UNKNOWN = object()

_constants: dict[int, Any] = {}
_places: dict[bytes, int] = {}  # among those, by a constant's pickle
paths.FUNCTIONS.update(
    {module.__name__: module for module in (*_MODULES, time)},
    amount=amounts.like,
    c=_constants,
    file_bytes=extents.file_bytes,
)


def _is_a_column(value: Any) -> bool:
    """Of numbers, in pandas. An array stands for it."""
    kind = type(value)
    is_pandas = str(kind.__module__).startswith("pandas") and kind.__name__ in ("Series", "Index", "RangeIndex")
    return is_pandas and type(value.dtype).__module__.startswith("numpy") and value.dtype.kind in "biuf"


def labels_of(table: Any) -> Any:
    """Return the rising numbers that label the rows of a short table of pandas, or of its `loc`. Else None."""
    table = table.obj if type(table).__name__ == "_LocIndexer" else table
    index = table.index if state.is_kind_of_frame(type(table)) else None
    if index is None or not is_small(index) or type(index).__name__ == "RangeIndex":
        return None
    return frozen(index) if index.is_monotonic_increasing else None


def on_host(value: Any) -> Any:
    """Return the contents of a short row of whole numbers on the card, such as milestones. Else None."""
    is_a_row = type(value) is torch.Tensor and value.is_cuda and value.ndim <= 1 and not value.is_floating_point()
    is_plain = is_a_row and shadows.unwrapped(value) is value and value.numel() <= _MOST_ON_CARD
    return shadows.read(value) if is_plain and shadows.is_known(value) else None


def is_small(value: Any) -> bool:
    """Return whether it is data on the host, which can be held and copied without any effect on the script."""
    kind = type(plain(unboxed(value)))
    if state.is_array(value):
        if kind is torch.Tensor:
            return value.is_cpu and not value.requires_grad and not value.is_nested and value.numel() <= _MOST_ITEMS
        return not issubclass(kind, torch.Tensor) and not value.dtype.hasobject and value.size <= _MOST_ITEMS
    if _is_a_column(value):
        return len(value) <= _MOST_ITEMS
    if kind in (list, tuple, WatchedList):
        return len(value) <= _MOST_ITEMS and all(type(item) is not list and is_small(item) for item in value)
    if str(kind.__module__).startswith(_CURVES) or (_NUMPY is not None and kind is _NUMPY.poly1d):
        return True
    return kind in _VALUES or amounts.is_amount(value) or (kind in (str, bytes) and len(value) <= _MOST_ITEMS)


def is_known(value: Any) -> bool:
    return id(value) in _NAMES or is_small(value)


def keys_of(table: Any) -> list[Any]:
    base = next(base for base in TABLES if issubclass(type(table), base))
    most = _MOST_GROWING_KEYS if id(table) in tables.growing else _MOST_KEYS
    return list(base.__iter__(table)) if base.__len__(table) <= most else []


def held(value: Any, is_attribute: bool) -> Any:
    """Return what can be kept of an operand until its operation has run. A function may free a tensor it is given."""
    is_table = issubclass(type(value), TABLES)
    may_be_looked_into = is_table or issubclass(type(value), (list, tuple)) or is_array_of_numbers(value)
    if (
        is_known(value)
        or type(value) is Moment
        or labels_of(value) is not None
        or (is_attribute and may_be_looked_into)
    ):
        return value
    if is_attribute and (row := on_host(value)) is not None and row.ndim:
        return row
    return {key for key in keys_of(value) if is_small(key)} if is_table else UNKNOWN


def frozen(value: Any) -> Any:
    """Return what stands for an operand in a forecast: nothing that a method can change, or that takes torch's time."""
    if _is_a_column(value):
        return frozen(value.to_numpy())
    if state.is_array(value):
        array = (value.numpy() if isinstance(value, torch.Tensor) else value).copy()
        array.flags.writeable = False
        return array
    if isinstance(value, (list, tuple)) and type(value) is not time.struct_time:
        return tuple(map(frozen, value))
    if type(value) in _HASHES:
        return value.copy()
    return plain(value) if getattr(value, "box", None) is None else value.box


def listed(value: Any) -> Any:
    return value.digest() if type(value) in _HASHES else frozen(value.tolist() if hasattr(value, "tolist") else value)


def written(operand: Any) -> str:
    """Return a constant as it stands in a formula."""
    # The end of a chain of comparisons that was not reached stops a forecast.
    if not is_small(operand) or type(operand) in _HASHES:
        return _NAMES.get(id(operand), "unknown")
    if type(constant := frozen(operand)) in (int, float):
        return f"({constant!r})"
    place = _places.setdefault(pickle.dumps(constant), len(_places))
    _constants[place] = constant
    return f"c[{place}]"
