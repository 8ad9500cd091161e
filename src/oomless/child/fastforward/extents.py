"""How large a batch or a row is, along every dimension of every array in it, whatever holds those."""

import collections
import functools
import itertools
import math
import os
import sys
from collections.abc import Hashable
from typing import Any

import torch

from oomless.child.fastforward import state
from oomless.child.script import syntax, user_code

Extent = dict[Hashable, int]  # by the array's place in the batch, and what is measured
_MOST_PARTS = 256
_DEEPEST = 5
_LONGEST_PATH = 400
_MOST_FOLDERS = 8
_COUNTED_AT_ONCE = 1 << 22  # elements, each of which takes eight bytes for it
CONTENTS = "contents"  # a size that lies in an array's values
dictionaries: list[dict[Any, Any]] = []  # while data is read ahead: the large ones in reach, of which it may hold keys


def of(value: Any) -> Extent:
    extent: Extent = {}
    _add(extent, (), value)
    return extent


def _note(extent: Extent, path: tuple[Any, ...], shape: tuple[int, ...], how: str) -> None:
    for axis, size in enumerate(shape):
        extent[path, axis] = max(extent.get((path, axis), 0), size)
    elements = math.prod(shape)
    extent[path, how] = extent.get((path, how), 0) + elements
    if len(shape) > 1:  # attention grows as the square of the length
        extent[path, "square"] = extent.get((path, "square"), 0) + elements * shape[1]


def _add(extent: Extent, path: tuple[Any, ...], value: Any) -> None:
    kind = type(value)
    if state.is_array(value):
        if not getattr(value, "is_nested", False) and value.ndim:
            _note(extent, path, tuple(value.shape), "padded" if _is_padded(value) else "full")
            if value.dtype == object:
                _add(extent, (*path, "*"), value.ravel()[:_MOST_PARTS].tolist())
            elif (lengths := lengths_in(value)) is not None:
                extent[path, CONTENTS] = max(extent.get((path, CONTENTS), 0), int(lengths.max()))
    elif kind in (str, bytes):
        _note(extent, path, ((kind is str and file_bytes(value)) or len(value),), "text")
        for table in dictionaries if len(path) < _DEEPEST else ():
            _add(extent, (*path, id(table)), dict.get(table, value))
    elif kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        _add(extent, path, value.to_numpy())
    elif issubclass(kind, os.PathLike) and kind.__module__.startswith("pathlib"):
        _add(extent, path, str(value))
    elif kind.__module__.startswith("PIL.") and hasattr(kind, "getbands"):
        _note(extent, path, value.size, "full")
    elif kind in (int, float, bool, type(None)) or len(path) > _DEEPEST:
        return
    elif issubclass(kind, (list, tuple, collections.deque)):
        if value and type(value[0]) in (int, float) and (issubclass(kind, list) or len(value) > 8):
            _note(extent, path, (len(value),), "full")
            return
        is_record = len(value) <= 8  # a longer one holds rows, which count together
        if len(value) > _MOST_PARTS:
            _note(extent, path, (len(value),), "text")
            rows = (row for row in value if type(row) in (list, str) or (state.is_array(row) and row.ndim))
            _add(extent, (*path, "longest"), max(rows, key=len, default=None))
        for at, part in enumerate(itertools.islice(value, _MOST_PARTS)):
            _add(extent, (*path, at if is_record else "*"), part)
    elif not issubclass(kind, (type, torch.nn.Module)):
        parts = dict.items(value) if issubclass(kind, dict) else state.fields(value).items()
        for key, part in itertools.islice(parts, _MOST_PARTS):
            if key != "_encodings":
                _add(extent, (*path, key), part)


def lengths_in(array: Any) -> Any:
    """Return what a step may cut each row to: a whole number of its own, or how much of it is no padding."""
    if type(array) is not torch.Tensor or not array.is_cpu or array.layout is not torch.strided or not array.numel():
        return None
    if array.dtype not in (torch.bool, torch.uint8, torch.int32, torch.int64) or array.ndim not in (1, 2):
        return None
    if array.ndim == 1:
        return array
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
    if type(array) is not torch.Tensor or array.ndim != 2 or not array.is_cpu or array.is_floating_point():
        return False
    if array.layout is not torch.strided or not array.numel():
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
