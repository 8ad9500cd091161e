"""A loop's place in what it iterates over, and the numbers in the items that it takes."""

import collections
import functools
import gc
import itertools
import math
import operator
import sys
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from oomless.child.fastforward import extents, schedules, state
from oomless.child.fastforward.draws import caller, draws
from oomless.child.fastforward.loaders import Batches, loaders
from oomless.child.fastforward.numbering import Line
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.schedules import Place
from oomless.child.fastforward.sources import Data
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.streams import Stored, Stream
from oomless.child.fastforward.stretching import stretcher
from oomless.child.fastforward.tables import tables
from oomless.child.fastforward.traced import TracedInt, is_bystander, is_live, plain
from oomless.child.script import syntax, user_code
from oomless.runtime.hooks.patching import relay

MOST_SETTINGS = 64  # a shorter list without arrays may be one of settings, each of which can differ
OVER_NAMES = ("dict_", "odict_", "set_iterator")  # iterators, as over the layers of a model or the parts of a batch
_MOST_VALUES = 8  # of a setting in a longer one, each of which is run
_MOST_PARTS = 8  # of an item whose numbers are followed


class Turn:
    """What the cursors and the loops tell each other."""

    def __init__(self) -> None:
        self.uses = 0  # of the card, so far
        self.has_run_out = False  # an iterator, in this turn
        self.has_left_a_line = False  # a number in an item has, so the paths that test it have the wrong formula


turn = Turn()
_strides: dict[Hashable, Any] = {}  # by a loop's site and a number's place in its items
_data: dict[Hashable, Data] = collections.defaultdict(lambda: Data("a stream"))  # by the site
_streams = weakref.WeakValueDictionary[int, Stream]()  # by the id of each iterator that they take from


def _wrapped(iterator: Any) -> list[Any]:
    frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
    is_progress_bar = frame is not None and is_bystander(frame.f_globals.get("__name__"))
    return state.inner_iterators(iterator) if type(iterator) in state.WRAPPERS or is_progress_bar else []


def leaves(iterator: Any) -> list[Any]:
    """Return the iterators at the bottom of one that only numbers, joins or counts their items."""
    return [leaf for part in _wrapped(iterator) for leaf in leaves(part)] or [iterator]


def _steers_the_model(iterator: Any) -> bool:
    """Reading such a generator ahead would do that before its steps."""
    is_users = type(iterator) is types.GeneratorType and iterator.gi_code.co_filename in user_code.trees
    return is_users and syntax.switches_training(iterator.gi_code)


def items_left(iterator: Any) -> int | None:
    if type(iterator) in state.COUNTDOWNS:
        return operator.length_hint(iterator)
    if type(iterator) in (itertools.cycle, itertools.chain, itertools.islice, itertools.zip_longest):
        return None
    lefts: list[Any] = list(map(items_left, _wrapped(iterator)))
    return None if None in lefts else min(lefts, default=None)


class Cursor(Followed):
    """Takes items from an iterator, so that a jump can move it and the numbers in its items are traced.

    Counters, and whatever hands on a loader's batches, are state like any other. All else is read as a stream.
    """

    def __init__(self, items: Iterator[Any], site: Hashable, position: int) -> None:
        self.position = position
        self.items, self._site = items, site
        self._left = items_left(items)
        if type(items).__name__.startswith(OVER_NAMES) and operator.length_hint(items) > MOST_SETTINGS:
            self._left = operator.length_hint(items)
        self._total = None if self._left is None else position + self._left
        self._lines: dict[Place, Line] = {}
        self._schedules = {path: (table, index - position - 1) for path, table, index in schedules.of(items)}
        self._stream: Stream | None = None
        self.unread: Data | None = None  # a stream that cannot be read ahead, and is left to the steps
        bottom = leaves(items)
        counts = all(type(leaf) in (state.COUNTDOWNS[0], itertools.count, itertools.repeat) for leaf in bottom)
        has_loader = any(type(leaf) in (Batches, Cursor) for leaf in bottom)
        self._lists: list[Any] = [leaf for leaf in bottom if has_loader and type(leaf) is state.COUNTDOWNS[1]]
        if not counts and not has_loader:
            if self._left is None or type(items) is map:
                self._stream = Stream(_data[site], items, self._total)
            else:
                holders = {id(each) for each in gc.get_referents(*bottom) if isinstance(each, (list, dict))}
                self._stream = Stored(_data[site], items, self._total, holders)
            self._stream.begin_at(position)
            self._stream.can_be_left = True
            self._stream.data.is_unforeseeable |= any(map(_steers_the_model, bottom))
            for leaf in bottom:
                other = _streams.setdefault(id(leaf), self._stream)  # neither can read ahead what the other takes
                other.data.is_unforeseeable |= other is not self._stream
                self._stream.data.is_unforeseeable |= other is not self._stream
            self._stream.measure = _Measure(self._lines, self._stream.data)
            self._stream.is_foreseen = functools.partial(_is_foreseen, self._lines)

    def followed(self) -> list[tuple[str, Any]]:
        inner = ("items", self.items) if self._stream is None else ("stream", self._stream)
        return [("position", self.position), inner]

    @property
    def is_idle(self) -> bool:
        """The script has let go of its iterator."""
        return sys.getrefcount(self.items) <= (2 if self._stream is None else 3)

    @property
    def total(self) -> int | None:
        return self._total

    @property
    def left(self) -> int | None:
        return None if self._total is None else int(self._total - plain(self.position))

    @property
    def is_skippable(self) -> bool:
        if self._stream is None or extents.has_arrays(self._stream.data.latest):
            return True
        return bool(plain(self._stream.total) > MOST_SETTINGS and (self._total or plain(self.position) > 8))

    @property
    def setting(self) -> int | None:
        """Its position in a short list such as `("train", "val")`. What runs within may differ for each entry."""
        return None if self.is_skippable or self._total is None else int(plain(self.position))

    def __iter__(self) -> "Cursor":
        return self

    @relay
    def __next__(self) -> Any:
        before = loaders.fetches, turn.uses
        if self._stream is not None and self._stream.data.is_unforeseeable and not self._stream.is_ahead:
            self.unread, self._stream = self._stream.data, None
        try:
            if self._stream is None:
                item = next(self.items)
            else:
                with draws.left_alone():
                    item = stretcher.stretch(next(self._stream), self._stream.data)
        except StopIteration:
            turn.has_run_out = True
            raise
        self.position += 1
        for parts in (leaf.__reduce__() for leaf in self._lists):
            if len(parts) > 2:
                tables.look_up(parts[1][0], parts[2] - 1)
        if loaders.fetches != before[0] and (batches := loaders.latest) is not None and self._left is None:
            self._total = batches.total
        if self._left is None and plain(self.position) > (self._total or 0):  # the loader is chained or cycled
            self._total = None
        if before != (loaders.fetches, turn.uses):
            self._stream = None
        return self._numbered(item, ())

    def _numbered(self, item: Any, path: Place) -> Any:
        if path in self._schedules:  # a jump does not move a cycle
            table, offset = self._schedules[path]
            number, index = table[(plain(self.position) + offset) % len(table)], self.position + offset
            return tables.entry(caller(), table, index, number)
        if (self._stream is not None or type(item) is tuple) and (parts := _parts(item, path)):
            numbered = [self._numbered(part, (*path, key)) for key, part in parts]
            if isinstance(item, tuple):
                return tuple.__new__(type(item), numbered)
            item.update(zip(list(item), numbered, strict=True))
        is_scalar = type(item) is Tensor and not item.ndim and item.is_cpu  # as from `torch.arange`
        if is_scalar and is_live(number := self._numbered(item.item(), path)):
            scalars.follow_tensor(item, number)
        if is_live(item) and type(item) is TracedInt:
            return item
        return self._on_its_line(plain(item), path) if type(plain(item)) is int or isinstance(item, float) else item

    def _on_its_line(self, number: Any, path: Place) -> Any:
        position, is_read_ahead = plain(self.position), self._stream is not None
        if path not in self._lines:
            stride = _strides.get((self._site, path), 1 if type(number) is int else 0.0)
            self._lines[path] = Line(position, number, stride)
        if not (line := self._lines[path]).holds:
            return number
        if self._stream is not None and self._stream.is_stand_in:
            if line.is_off:
                return number
            number = line.at(position)
        turn.has_left_a_line |= is_read_ahead and line.is_used and not line.foresees(position, number)
        line.follow(position, number, may_break=is_read_ahead)
        _strides[self._site, path] = line.stride
        is_followed = line.is_a_counter or (line.holds and is_read_ahead and type(number) is int)
        return line.traced(self.position, number) if is_followed else number


def _parts(item: Any, path: Place) -> list[tuple[Hashable, Any]]:
    is_named_tuple = type(item).__bases__ == (tuple,) and hasattr(type(item), "_fields")
    if not (type(item) in (tuple, dict) or is_named_tuple) or len(path) >= 2 or len(item) > _MOST_PARTS:
        return []
    return list(item.items() if type(item) is dict else enumerate(item))


def _is_foreseen(lines: dict[Place, Line], position: int, item: Any, path: Place = ()) -> bool:
    """Return whether its numbers are what a forecast takes them to be, if the script uses any."""
    if type(item := plain(item)) is int and (line := lines.get(path)) and line.holds:
        if line.foresees(position, item):
            return True
        line.is_off = not any(each.is_used for each in lines.values())
        return line.is_off
    return all(_is_foreseen(lines, position, part, (*path, key)) for key, part in _parts(item, path))


class _Measure:
    """The extent of an item. A number in it that does not count evenly may be a size, and a setting may be anything."""

    def __init__(self, lines: dict[Place, Line], data: Data) -> None:
        self._lines, self._data = lines, data
        self._values: dict[Any, set[Any]] = collections.defaultdict(set)  # of each setting

    def __call__(self, item: Any) -> extents.Extent:
        settings: dict[Any, Any] = {}
        extent = extents.of(item, settings)
        for path in (path for path, line in self._lines.items() if path and line.is_a_counter):
            settings.pop(path, None)
            extent.pop((path, extents.CONTENTS), None)
        if not settings or extents.has_arrays(extent):
            return extent
        extent["all", extents.CONTENTS] = math.prod(max(size, 1) for size in settings.values() if type(size) is int)
        for path, value in settings.items() if self._data.is_of_settings else ():
            if value in self._values[path] or len(self._values[path]) < _MOST_VALUES:
                self._values[path].add(value)
                extent[(path, value), extents.CONTENTS] = 1
        return extent
