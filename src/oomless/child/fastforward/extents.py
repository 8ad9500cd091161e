"""How large a batch or a row is, along every dimension of every array in it, whatever holds those."""

import bisect
import collections
import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from oomless.child.fastforward import state
from oomless.child.fastforward.thresholds import thresholds
from oomless.child.fastforward.traced import unboxed
from oomless.child.script import syntax, user_code

Extent = dict[Hashable, int]  # by the array's place in the batch, and what is measured
_SCALARS, _LISTS = (int, float, bool, bytes, type(None)), (list, tuple, collections.deque)
_MOST_PARTS = 256
_DEEPEST = 5
_LONGEST_PATH = 400
_MOST_FOLDERS, _MOST_TABLES = 8, 4
_COUNTED_AT_ONCE = 1 << 22  # elements, each of which takes eight bytes for it
CONTENTS = "contents"  # a size that lies in an array's values
WITHIN = "within"  # a size once more, to be ranked only with those below the same threshold
_dictionaries: list[dict[Any, Any]] = []
_columns: list[Any] = []


@contextlib.contextmanager
def looking_up(dictionaries: list[dict[Any, Any]], tables: Iterable[Any]) -> Iterator[None]:
    """While data is read ahead, whose items may only be keys of these, or the numbers of rows in them."""
    _dictionaries[:] = dictionaries[:_MOST_TABLES]
    _columns[:] = [each for each in tables if is_row_of_whole_numbers(each) and len(each) > _MOST_PARTS][:_MOST_TABLES]
    try:
        yield
    finally:
        _dictionaries.clear()
        _columns.clear()


def of(value: Any, settings: dict[Any, Any] | None = None) -> Extent:
    """`settings` is given the numbers and texts in it, by their place."""
    extent: Extent = {}
    for path, part in _parts((), value):
        if settings is not None and type(plain := unboxed(part)) in (bool, int, float, str):
            settings[path] = plain
        _add(extent, path, part)
    for key, size in list(extent.items()) if (limits := thresholds.all) else ():
        if size <= limits[-1]:
            how = CONTENTS if key[1] == CONTENTS else WITHIN  # type: ignore[index]
            extent[(WITHIN, limits[bisect.bisect_left(limits, size)], key), how] = size
    return extent


def total(extent: Extent) -> int:
    """Return one number by which batches of one kind can be ranked."""
    return sum(size for key, size in extent.items() if key[0][:1] != (WITHIN,))  # type: ignore[index]


def _note(extent: Extent, path: tuple[Any, ...], shape: tuple[int, ...], how: str) -> None:
    for axis, size in enumerate(shape):
        extent[path, axis] = max(extent.get((path, axis), 0), size)
    elements = math.prod(shape)
    extent[path, how] = extent.get((path, how), 0) + elements
    if len(shape) > 1:  # attention grows as the square of the length
        extent[path, "square"] = extent.get((path, "square"), 0) + elements * shape[1]


def _parts(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield a value and all that it holds, each with its place."""
    yield path, value
    if len(path) <= _DEEPEST and type(value) not in _SCALARS:
        for key, part in itertools.islice(_held_in(value), _MOST_PARTS + 1):
            yield from _parts((*path, key), part)


def _held_in(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if state.is_array(value):
        if _columns and is_row_of_whole_numbers(value):  # it may pick rows, whose lengths are kept beside them
            fitting = (
                each for each in _columns if 0 <= value.min() <= value.max() < len(each) and value.dtype != torch.bool
            )
            return [(id(column), int(column[value.tolist()].max())) for column in fitting]
        is_of_objects = not issubclass(kind, torch.Tensor) and value.dtype == object
        return [("*", value.ravel()[:_MOST_PARTS].tolist())] if is_of_objects else ()
    if kind is str:
        return [(id(table), dict.get(table, value)) for table in _dictionaries]
    if kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        return [("values", value.to_numpy())]
    if kind.__module__.startswith("pathlib"):
        return [("name", str(value))]
    if issubclass(kind, _LISTS):
        if _is_row(value) or len(value) <= 8:  # a record. A longer one holds rows, which count together.
            return () if _is_row(value) else enumerate(value)
        rest = (row for row in itertools.islice(value, _MOST_PARTS, None) if _has_length(row))
        return zip(itertools.repeat("*"), itertools.chain([max(rest, key=len, default=None)], value))
    if issubclass(kind, (type, torch.nn.Module)) or _is_image(kind):
        return ()
    parts = dict.items(value) if issubclass(kind, dict) else state.fields(value).items()
    return (part for part in parts if part[0] != "_encodings")


def _has_length(row: Any) -> bool:
    return type(row) in (list, str) or (state.is_array(row) and bool(row.ndim) and not getattr(row, "is_nested", False))


def _is_row(items: Any) -> bool:
    return bool(items) and type(items[0]) in (int, float) and (isinstance(items, list) or len(items) > 8)


def _is_image(kind: type) -> bool:
    return kind.__module__.startswith("PIL.") and hasattr(kind, "getbands")


def _add(extent: Extent, path: tuple[Any, ...], value: Any) -> None:
    kind = type(value)
    if state.is_array(value) and not getattr(value, "is_nested", False) and value.ndim:
        _note(extent, path, tuple(value.shape), "padded" if _is_padded(value) else "full")
        if (lengths := lengths_in(value)) is not None:
            _add(extent, path, int(lengths.max()))
    elif type(number := unboxed(value)) in (bool, int):
        extent[path, CONTENTS] = max(extent.get((path, CONTENTS), 0), number)
    elif kind in (str, bytes):
        _note(extent, path, ((kind is str and file_bytes(value)) or len(value),), "text")
    elif _is_image(kind):
        _note(extent, path, value.size, "full")
    elif issubclass(kind, _LISTS) and (_is_row(value) or len(value) > _MOST_PARTS):
        _note(extent, path, (len(value),), "full" if _is_row(value) else "text")


def _is_row_of_numpys(array: Any) -> bool:
    is_numpys = state.is_array(array) and not isinstance(array, torch.Tensor)
    return is_numpys and array.ndim == 1 and array.size > 0 and array.dtype.kind in "iu"


def _is_of_whole_numbers(array: Any) -> bool:
    is_plain = type(array) is torch.Tensor and array.is_cpu and array.layout is torch.strided and array.numel() > 0
    return is_plain and array.dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_row_of_whole_numbers(array: Any) -> bool:
    return _is_row_of_numpys(array) or (_is_of_whole_numbers(array) and array.ndim == 1)


def lengths_in(array: Any) -> Any:
    """Return what a step may cut each row to: a whole number of its own, or how much of it is no padding."""
    if is_row_of_whole_numbers(array):
        return array
    if not _is_of_whole_numbers(array) or array.ndim != 2:
        return None
    return torch.cat([part.count_nonzero(dim=1) for part in array.split(_COUNTED_AT_ONCE // array.shape[1] + 1)])


@functools.cache
def _folders() -> list[str]:
    """Return those that the script's arguments and source name."""
    words = [*sys.argv[1:], *(word for tree in user_code.trees.values() for word in syntax.words(tree))]
    return sorted({word for word in words if type(word) is str and os.path.isdir(word.rstrip("/"))})[:_MOST_FOLDERS]


def file_bytes(name: str) -> int:
    if len(name) > _LONGEST_PATH or not os.path.splitext(name)[1][1:].isalnum():
        return 0
    paths = (os.path.join(folder, name) for folder in ("", *_folders()))
    return next((os.path.getsize(path) for path in paths if os.path.isfile(path)), 0)


def _is_padded(array: Any) -> bool:
    """Return whether this may be a mask with padding, which can lead to another attention kernel than a full one."""
    if not _is_of_whole_numbers(array) or array.ndim != 2:
        return False
    return bool(array[:, 0].count_nonzero() != array[:, -1].count_nonzero())


def has_arrays(extent: Extent) -> bool:
    return any(key[1] in ("full", "padded") for key in extent)  # type: ignore[index]


def elements(extent: Extent) -> int:
    return sum(map(math.prod, shapes(extent).values()))


def longest(extent: Extent) -> int:
    return max((size for key, size in extent.items() if type(key[1]) is int), default=0)  # type: ignore[index]


def shapes(extent: Extent) -> dict[Any, tuple[int, ...]]:
    found: dict[Any, tuple[int, ...]] = {}
    for (path, axis), size in extent.items():  # type: ignore[misc]
        if type(axis) is int and (path, "text") not in extent:  # type: ignore[has-type]
            found[path] = (*found.get(path, ()), size)  # type: ignore[has-type]
    return found


class Maxima:
    """The largest of some extents in each respect, and where each was first found."""

    def __init__(self, floor: Extent, by_contents: bool = False) -> None:
        self._sizes, self._by_contents = dict(floor), by_contents
        self._positions: dict[Hashable, int] = {}

    def add(self, position: int, extent: Extent) -> bool:
        larger = [key for key, size in extent.items() if size > self._sizes.get(key, 0)]
        larger = [key for key in larger if self._by_contents or key[1] != CONTENTS]  # type: ignore[index]
        for key in larger:
            self._sizes[key], self._positions[key] = extent[key], position
        return bool(larger)

    @property
    def positions(self) -> set[int]:
        return set(self._positions.values())
