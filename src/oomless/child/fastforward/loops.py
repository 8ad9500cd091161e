"""Find the loops around each use of the card, and be told whenever one of them comes to its head."""

import collections
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

from oomless.child.fastforward import extents, lockstep, stack, state
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.loaders import Batches, loaders
from oomless.child.fastforward.sources import UNKNOWN_TOTAL, Data, Stream
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.tables import tables
from oomless.child.fastforward.traced import conclude, is_bystander, is_live, plain, unboxed
from oomless.child.script import syntax, user_code
from oomless.child.tracking.tracker import timeline
from oomless.runtime.hooks.patching import relay

_FEWEST_LEFT = 3  # a loop with fewer iterations left is only a part of its outer loop's step
_MOST_SETTINGS = 64  # a shorter list without arrays may be one of settings, each of which can differ
_MOST_VALUES = 8  # of a setting in a longer one, each of which is run
_NOT_STEERED = ("torch.", "oomless.", "transformers.generation", "accelerate.utils.memory")
_OVER_NAMES = ("dict_", "odict_", "set_iterator")  # loops over the layers of a model, or the parts of a batch


_REFERENCES_OF_A_TEMPORARY = (lambda items, *default: sys.getrefcount(items))(iter(()))


def leaves(iterator: Any) -> list[Any]:
    """Return the iterators at the bottom of one that only numbers, joins or counts their items."""
    frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
    is_progress_bar = frame is not None and is_bystander(frame.f_globals.get("__name__"))
    inner = state.inner_iterators(iterator) if type(iterator) in state.WRAPPERS or is_progress_bar else []
    return [leaf for part in inner for leaf in leaves(part)] or [iterator]


def _left(iterator: Any) -> int | None:
    bottom = leaves(iterator)
    is_plain = type(iterator) not in (itertools.cycle, itertools.chain, itertools.islice)
    if is_plain and all(type(leaf) in state.COUNTDOWNS for leaf in bottom):
        return min(map(operator.length_hint, bottom))
    return None


class Cursor(Followed):
    """Takes items from an iterator, so that a jump can move it and the numbers in its items are traced.

    Counters, and whatever hands on a loader's batches, are state like any other. All else is read as a stream.
    """

    def __init__(self, items: Iterator[Any], loops: "Loops", site: Hashable, position: int) -> None:
        self.position = position
        self.items, self._loops, self._site = items, loops, site
        self._left = _left(items)
        self._total = None if self._left is None else position + self._left
        # By a number's place in the item: its offset, and how often that was wrong.
        self._lines: dict[tuple[int, ...], tuple[Any, int]] = {}
        self._latest: dict[tuple[int, ...], tuple[int, Any]] = {}  # the position and the number
        self._counters: set[tuple[int, ...]] = set()
        self._stream: Stream | None = None
        bottom = leaves(items)
        counts = all(type(leaf) in (state.COUNTDOWNS[0], itertools.count, itertools.repeat) for leaf in bottom)
        if not counts and not any(type(leaf) is Batches for leaf in bottom):
            is_stored = self._left is not None and type(items) is not map
            self._stream = Stream(loops.data_at(site), items, self._total, keeps_all=is_stored)
            self._stream.begin_at(position)
            self._stream.measure = _Measure(self._counters, self._stream.data)

    def followed(self) -> list[tuple[str, Any]]:
        inner = ("items", self.items) if self._stream is None else ("stream", self._stream)
        return [("position", self.position), inner]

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
        return bool(plain(self._stream.total) > _MOST_SETTINGS and (self._total or plain(self.position) > 8))

    @property
    def setting(self) -> int | None:
        """Its position in a short list such as `("train", "val")`. What runs within may differ for each entry."""
        return None if self.is_skippable or self._total is None else int(plain(self.position))

    @relay
    def take(self) -> Any:
        before = loaders.fetches, self._loops.uses
        try:
            if self._stream is None:
                item = next(self.items)
            else:
                with draws.left_alone():
                    item = next(self._stream)
        except StopIteration:
            self._loops.has_run_out = True
            raise
        self.position += 1
        for leaf in leaves(self.items) if self._stream is None else ():  # a list that is zipped with a loader
            parts: Any = leaf.__reduce__() if type(leaf) is state.COUNTDOWNS[1] else ()
            if len(parts) > 2:
                tables.look_up(parts[1][0], parts[2] - 1)
        if loaders.fetches != before[0] and (batches := loaders.latest) is not None and self._left is None:
            self._total = batches.total if plain(self.position) <= (batches.total or 0) else None  # it may be chained
        if before != (loaders.fetches, self._loops.uses):
            self._stream = None
        return self._numbered(item, ())

    def _numbered(self, item: Any, path: tuple[int, ...]) -> Any:
        if type(item) is tuple and len(path) < 2 and len(item) <= 8:
            return tuple(self._numbered(part, (*path, at)) for at, part in enumerate(item))
        if type(item) is not int and not isinstance(item, float):
            return item
        position, strides = plain(self.position), self._loops.strides
        stride = strides.get((self._site, path), 1 if type(item) is int else 0.0)
        offset, misses = self._lines.get(path, (item - stride * position, 0))
        if self._stream is not None and self._stream.is_stand_in and misses < 2:
            return self.position * stride + offset
        if abs(item - offset - stride * position) > (0 if type(item) is int else abs(item) * 1e-6):
            earlier, number = self._latest[path]
            divide = operator.floordiv if type(item) is int else operator.truediv
            stride = strides[self._site, path] = unboxed(divide(item - number, position - earlier or 1))
            offset, misses = unboxed(item) - stride * position, misses + 1
        self._lines[path], self._latest[path] = (unboxed(offset), misses), (position, item)
        (self._counters.add if stride and misses < 2 else self._counters.discard)(path)
        if path not in self._counters or not is_live(line := self.position * stride + unboxed(offset)):
            return item
        return conclude(sys._getframe(), item, line.formula, [], is_stepping=False)


class _Measure:
    """The extent of an item. A number in it that does not count evenly may be a size, and a setting may be anything."""

    def __init__(self, counters: set[tuple[int, ...]], data: Data) -> None:
        self._counters, self._data = counters, data
        self._values: dict[Any, set[Any]] = collections.defaultdict(set)  # of each setting

    def __call__(self, item: Any) -> extents.Extent:
        settings: dict[Any, Any] = {}
        extent = extents.of(item, settings)
        if not settings or extents.has_arrays(extent):
            return extent
        settings = {path: value for path, value in settings.items() if not (path and path in self._counters)}
        sizes = {path: value for path, value in settings.items() if type(value) is int}
        extent |= {(path, extents.CONTENTS): size for path, size in sizes.items()}
        extent["all", extents.CONTENTS] = math.prod(max(size, 1) for size in sizes.values())
        for path, value in settings.items() if self._data.is_of_settings else ():
            if value in self._values[path] or len(self._values[path]) < _MOST_VALUES:
                self._values[path].add(value)
                extent[(path, value), extents.CONTENTS] = 1
        return extent


class Loop:
    """One pass through a loop statement."""

    def __init__(self, site: Hashable, frame: FrameType, statement: stack.Statement) -> None:
        self.site, self.statement = site, statement
        self.place = str(user_code.site(frame.f_code.co_filename, frame.f_lineno))
        self.is_users = user_code.is_users(frame)
        self.package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self.cursor: Cursor | None = None
        self.turns = 0  # that were run
        self.updates = timeline.position.updates  # at its latest head
        self.is_over_epochs = False
        self.inside: tuple[int, object] = (-1, None)  # of a `while`: where its frame was at the last use, and in what
        self.notes: Any = None  # the steering's
        self.token, self.frame_id, self.meetings = object(), id(frame), lockstep.peers.meetings


class Head:
    """Stands in for a `for` statement's iterator."""

    def __init__(self, loop: Loop, loops: "Loops") -> None:
        self.loop, self._loops = loop, loops

    def __iter__(self) -> "Head":
        return self

    @relay
    def __next__(self) -> Any:
        loop, cursor = self.loop, self.loop.cursor
        assert cursor is not None
        self._loops.begin_turn(loop, sys._getframe(1))
        item = cursor.take()
        if loop.is_over_epochs:
            timeline.at_epoch(plain(cursor.position))
        else:
            timeline.at_batch(plain(cursor.position), None if cursor.total == UNKNOWN_TOTAL else cursor.total)
        return item


class _Mark:
    """Kept in a frame's slot for a tracer, so that it goes with the frame and keeps nothing of it alive."""

    def __init__(self) -> None:
        self.whiles: dict[int, Loop] = {}
        self.token = object()

    def __call__(self, *unused: Any) -> None:
        pass


def _mark(frame: FrameType) -> _Mark:
    if not isinstance(frame.f_trace, _Mark):
        frame.f_trace = _Mark()
    return frame.f_trace


def _is_steered(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    if frame.f_code.co_flags & inspect.CO_GENERATOR and (user_code.is_users(frame) or frame.f_code.co_name[0] == "<"):
        # What takes its items may be out of reach. A sum keeps none of them.
        return user_code.is_users(frame) and syntax.is_summed(frame.f_code)
    return user_code.is_users(frame) or not (is_bystander(module) or module.startswith(_NOT_STEERED))


def _runs_a_generators_steps(frames: list[FrameType], at: int) -> bool:
    """As `for loss in train():` does. Its own body may never use the card."""
    inner = frames[at + 1 : at + 2]
    is_generator = bool(inner and user_code.is_users(inner[0]) and inner[0].f_code.co_flags & inspect.CO_GENERATOR)
    return is_generator and user_code.is_users(frames[at]) and _is_steered(frames[at])


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """Return the stack from the outermost frame in."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]


class Loops:
    def __init__(self, at_head: Callable[[list[Loop], int, list[FrameType]], None]) -> None:
        """`at_head` is given the running loops, the depth of the one whose head it is, and the stack."""
        self._at_head = at_head
        self.uses = 0  # of the card
        self.has_run_out = False  # an iterator, in this turn
        self.strides: dict[Hashable, Any] = {}
        self.cursors: dict[int, Cursor] = {}  # of iterators that the script calls `next` on, by their id
        self._data: dict[Hashable, Data] = {}

    def data_at(self, site: Hashable) -> Data:
        if site not in self._data:
            self._data[site] = Data("a stream")
            loaders.all_data.append(self._data[site])
        return self._data[site]

    def note_use(self, frame: FrameType) -> None:
        """Called at each call of a model and each backward pass."""
        self.uses += 1
        frames = frames_from(frame)
        running, turning = self._running(frames, is_use=True)
        if turning is not None:
            self._turn(running, running.index(turning), frames)

    def begin_turn(self, loop: Loop, frame: FrameType) -> None:
        frames = frames_from(frame)
        running = [*self._running(frames, is_use=False)[0], loop]
        self._turn(running, len(running) - 1, frames)

    def _turn(self, running: list[Loop], depth: int, frames: list[FrameType]) -> None:
        loop, updates = running[depth], timeline.position.updates
        loop.turns += 1
        loop.is_over_epochs |= updates > loop.updates + 1
        self._at_head(running, depth, frames)
        self.has_run_out = False
        for each in running[depth:]:  # a `while` jumps from within its inner loops, which made none of those updates
            each.updates = timeline.position.updates

    def _running(self, frames: list[FrameType], is_use: bool) -> tuple[list[Loop], Loop | None]:
        """Return the loops on the stack, and the outermost `while` among them that has just begun a new turn."""
        running: list[Loop] = []
        turning = None
        for at in reversed(range(len(frames))):
            frame = frames[at]
            statements = stack.loops_around(frame) if _is_steered(frame) else []
            if is_use and not running and _runs_a_generators_steps(frames, at):
                statements += filter(None, [stack.fetching(frame)])
            if isinstance(frame.f_trace, _Mark):
                frame.f_trace.whiles = {o: w for o, w in frame.f_trace.whiles.items() if w.statement in statements}
            inner: Loop | None = None
            for statement in reversed(statements):
                site = tuple((id(f.f_code), f.f_lineno) for f in frames[:at]), id(frame.f_code), statement.offset
                if statement.slot is not None:
                    loop = self._for_loop(frame, statement, site, is_use, has_inner=bool(running))
                else:
                    whiles = _mark(frame).whiles
                    loop = whiles[statement.offset] = whiles.get(statement.offset) or Loop(site, frame, statement)
                    if is_use:
                        inside = inner.token if inner else _mark(frames[at + 1]).token if frames[at + 1 :] else object()
                        if frame.f_lasti <= loop.inside[0] and inside is not loop.inside[1]:
                            turning = loop
                        loop.inside = frame.f_lasti, inside
                if loop is not None:
                    running.append(inner := loop)
        return running[::-1], turning

    def _for_loop(
        self, frame: FrameType, statement: stack.Statement, site: Hashable, is_use: bool, has_inner: bool
    ) -> Loop | None:
        assert statement.slot is not None
        items = stack.read(frame, statement.slot)
        if type(items) is Head:
            return items.loop
        if not is_use or not hasattr(type(items), "__next__"):
            return None
        left = _left(items)
        names = (leaf for leaf in leaves(items) if type(leaf).__name__.startswith(_OVER_NAMES))
        is_over_names = any(
            operator.length_hint(leaf) < _MOST_SETTINGS or not user_code.is_users(frame) for leaf in names
        )
        is_in_while = any(outer.slot is None for outer in stack.loops_around(frame))  # whose turns this one tells
        if not has_inner and not is_in_while and (is_over_names or (left is not None and left < _FEWEST_LEFT)):
            return None
        loop = Loop(site, frame, statement)
        loop.cursor = Cursor(items, self, site, position=1)
        stack.replace(frame, statement.slot, Head(loop, self))
        if not has_inner and (left is not None or timeline.position.batch == 2):  # it may have fetched one ahead
            timeline.at_batch(1, loop.cursor.total or timeline.position.total_batches)
        return loop

    @relay
    def next(self, items: Any, *default: Any) -> Any:
        """`next`, for the user's code."""
        is_followed = type(items) in (types.GeneratorType, *state.WRAPPERS, *state.COUNTDOWNS)
        if not is_followed or sys.getrefcount(items) <= _REFERENCES_OF_A_TEMPORARY:
            return next(items, *default)
        if id(items) not in self.cursors:
            frame = sys._getframe(1)
            self.cursors[id(items)] = Cursor(items, self, (id(frame.f_code), frame.f_lasti), position=0)
        try:
            return self.cursors[id(items)].take()
        except StopIteration:
            if not default:
                raise
        return default[0]

    def forget_idle_cursors(self) -> None:
        """A cursor must not keep alive an iterator that the script has let go of."""
        for key, cursor in list(self.cursors.items()):
            if sys.getrefcount(cursor.items) <= (2 if cursor._stream is None else 3):
                del self.cursors[key]
