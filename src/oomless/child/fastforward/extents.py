"""How large a batch or a row is, along every dimension of every array in it, whatever holds those."""

import bisect
import collections
import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from oomless.child.fastforward import state
from oomless.child.fastforward.contents import FAR, contents, is_a_task, is_row_of_whole_numbers, numbers
from oomless.child.fastforward.thresholds import thresholds
from oomless.child.fastforward.traced import unboxed
from oomless.child.script import syntax, user_code

Extent = dict[tuple[Any, Any], int]  # by the array's place in the batch, and what is measured
_SCALARS, _LISTS = (int, float, bool, bytes, type(None)), (list, tuple, collections.deque)
_MOST_PARTS, _MOST_FIELDS, _MOST_LAYOUTS = 256, 8, 4
_DEEPEST = 5
_LONGEST_PATH, _LONGEST_NAME = 400, 32
_MOST_FOLDERS, _MOST_TABLES = 8, 4
CONTENTS = "contents"  # a size that lies in an array's values
_NAME = object()  # leads the place of a name that stands in the source
WITHIN = "within"  # a size once more, to be ranked only with those below the same threshold
# A text's tokens may go with these sooner than with its characters.
TOKEN_GUESSES: dict[str, Callable[[str], int]] = {
    "words": lambda text: text.count(" "),
    "bytes": lambda text: len(text.encode(errors="replace")),
}
_dictionaries: list[dict[Any, Any]] = []
_columns: list[Any] = []
_list_lengths: dict[tuple[Any, ...], set[int]] = collections.defaultdict(set)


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
        shape, how = _shape(part)
        if shape:
            _note(extent, path, shape, "padded" if _is_padded(part) else how)
        if _is_array(part):
            extent[path, "itemsize"] = max(extent.get((path, "itemsize"), 0), part.itemsize)
        _add_contents(extent, path, part)
    if len(arrays := shapes(extent)) > 1:
        extent[(), "together"] = sum(map(math.prod, arrays.values()))
    if tasks := [path for path, how in extent if how == CONTENTS and _is_a_task(path)]:  # each has its largest batch
        extent |= dict.fromkeys(((path, CONTENTS) for path in tasks), sum(map(math.prod, arrays.values())) or 1)
    for key, size in list(extent.items()) if (limits := thresholds.all) else ():
        if size <= limits[-1]:
            how = CONTENTS if key[1] == CONTENTS else WITHIN
            extent[(WITHIN, limits[bisect.bisect_left(limits, size)], key), how] = size
    return extent


def _is_a_task(path: tuple[Any, ...]) -> bool:
    return bool(path) and (path[0] is _NAME or is_a_task(path[-1]))


def total(extent: Extent) -> int:
    """Return one number by which batches of one kind can be ranked."""
    return sum(size for key, size in extent.items() if key[0][:1] != (WITHIN,) and size < FAR / 2)


def _note(extent: Extent, path: tuple[Any, ...], shape: tuple[int, ...], how: str) -> None:
    for axis, size in enumerate(shape):
        extent[path, axis] = max(extent.get((path, axis), 0), size)
    elements = math.prod(shape)
    extent[path, how] = extent.get((path, how), 0) + elements
    if len(shape) > 1:  # attention grows as the square of the length
        extent[path, "square"] = extent.get((path, "square"), 0) + elements * shape[1]


def _note_number(extent: Extent, path: tuple[Any, ...], number: int) -> None:
    extent[path, CONTENTS] = max(extent.get((path, CONTENTS), 0), number)


def _parts(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield a value and all that it holds, each with its place."""
    yield path, value
    if len(path) <= _DEEPEST and type(value) not in _SCALARS:
        for key, part in itertools.islice(_held_in(path, value), _MOST_PARTS + 1):
            yield from _parts((*path, key), part)


def _held_in(path: tuple[Any, ...], value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if state.is_array(value):
        if _columns and is_row_of_whole_numbers(value):  # it may pick rows, whose lengths are kept beside them
            fitting = (each for each in _columns if 0 <= value.min() <= value.max() < len(each))
            return [(id(column), int(column[value.tolist()].max())) for column in fitting]
        is_of_objects = not issubclass(kind, torch.Tensor) and value.dtype == object
        return [("*", [each for each in value.ravel() if type(each) not in (int, float)])] if is_of_objects else ()
    if kind is str:
        return [(id(table), dict.get(table, value)) for table in _dictionaries]
    if kind.__module__.startswith("pyarrow") and hasattr(kind, "to_pydict"):
        return dict(value.to_pydict()).items()
    if state.is_kind_of_frame(kind):
        return [("values", value.to_numpy())]
    if kind.__module__.startswith("pathlib"):
        return [("name", str(value))]
    if issubclass(kind, _LISTS):
        if _is_row(value) or _is_a_record(path, len(value)):
            return () if _is_row(value) else enumerate(value)
        rest = (row for row in itertools.islice(value, _MOST_PARTS, None) if _has_length(row))
        return zip(itertools.repeat("*"), itertools.chain([max(rest, key=len, default=None)], value))
    if issubclass(kind, (type, torch.nn.Module)) or _is_image(kind):
        return ()
    parts = dict.items(value) if issubclass(kind, dict) else state.fields(value).items()
    return (part for part in parts if part[0] != "_encodings")


def _is_a_record(path: tuple[Any, ...], length: int) -> bool:
    """A list that is long, or has had many lengths in this place, holds rows. Those count together."""
    if length <= _MOST_FIELDS:
        _list_lengths[path].add(length)
    return length <= _MOST_FIELDS and len(_list_lengths[path]) <= _MOST_LAYOUTS


def _has_length(row: Any) -> bool:
    return type(row) in (list, str) or _is_array(row)


def _is_row(items: Any) -> bool:
    return bool(items) and type(items[0]) in (int, float) and (isinstance(items, list) or len(items) > 8)


def _is_image(kind: type) -> bool:
    return kind.__module__.startswith("PIL.") and hasattr(kind, "getbands")


def _is_array(value: Any) -> bool:
    return state.is_array(value) and not getattr(value, "is_nested", False) and bool(value.ndim)


def _shape(value: Any) -> tuple[tuple[int, ...], str]:
    """Return its own sizes, without those of what it holds, and what they are of."""
    kind = type(value)
    if _is_array(value):
        return tuple(value.shape), "full"
    if kind in (str, bytes):
        return ((kind is str and file_bytes(value)) or len(value),), "text"
    if _is_image(kind):
        return value.size, "full"
    if issubclass(kind, _LISTS) and (_is_row(value) or len(value) > _MOST_PARTS):
        return (len(value),), "full" if _is_row(value) else "text"
    return (), ""


def _add_contents(extent: Extent, path: tuple[Any, ...], value: Any) -> None:
    if type(number := unboxed(value)) in (bool, int):
        _note_number(extent, path, number)
    elif not contents.matter:
        return
    elif type(value) is str and len(value) <= _LONGEST_NAME and syntax.is_named([value]):
        _note_number(extent, (_NAME, value), 1)
    elif type(value) is str:
        for name, measure in TOKEN_GUESSES.items():
            _note_number(extent, (*path, name), measure(value))
    elif _is_array(value):
        for name, size in contents.sizes(value).items():
            _note_number(extent, (*path, name), size)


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
    if not _is_array(array) or array.ndim != 2 or (rows := numbers(array, "biu")) is None:
        return False
    return bool(rows[:, 0].nonzero()[0].size != rows[:, -1].nonzero()[0].size)


def has_arrays(extent: Extent) -> bool:
    return any(key[1] in ("full", "padded") for key in extent)


def elements(extent: Extent) -> int:
    return sum(map(math.prod, shapes(extent).values()))


def longest(value: Any) -> int:
    """Return the longest axis of anything in a row or a batch."""
    return max((size for _, part in _parts((), value) for size in _shape(part)[0]), default=0)


def shapes(extent: Extent) -> dict[Any, tuple[int, ...]]:
    found: dict[Any, tuple[int, ...]] = {}
    for (path, axis), size in extent.items():
        if type(axis) is int and (path, "text") not in extent:
            found[path] = (*found.get(path, ()), size)
    return found


class Maxima:
    """The largest of some extents in each respect, and where each was first found."""

    def __init__(self, floor: Extent, by_contents: bool = False) -> None:
        self._sizes, self._by_contents = dict(floor), by_contents
        self._positions: dict[Any, int] = {}

    def add(self, position: int, extent: Extent) -> bool:
        larger = [key for key, size in extent.items() if size > self._sizes.get(key, 0)]
        larger = [key for key in larger if self._by_contents or key[1] != CONTENTS]
        for key in larger:
            self._sizes[key], self._positions[key] = extent[key], position
        return bool(larger)

    @property
    def positions(self) -> set[int]:
        return set(self._positions.values())
