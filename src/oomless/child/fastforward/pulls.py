"""Data that a step takes for itself, by `next`, `islice` or a method such as `get`. Each source gets a cursor."""

import functools
import inspect
import io
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from oomless.child.fastforward import queues, state
from oomless.child.fastforward.cursors import Cursor
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.traced import Site, is_bystander, is_tracing, site_of, tape
from oomless.runtime.hooks.patching import relay

_REFERENCES_OF_A_TEMPORARY = (lambda items, *default: sys.getrefcount(items))(iter(()))
_STALL_SECONDS = 0.5


class _Calls:
    """What a method returns, up to the first result that is empty or of another type."""

    def __init__(self, method: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.method, self._args, self._options = method, args, options
        self.end: list[Any] = []  # that result
        self._kind: type | None = None

    def __iter__(self) -> "_Calls":
        return self

    @relay
    def __next__(self) -> Any:
        if not self.end:
            is_ahead = not tape.turn and self.method.__name__ == "get"  # its producer may be waiting for the step
            item = self.method(timeout=_STALL_SECONDS) if is_ahead else self.method(*self._args, **self._options)
            self._kind = self._kind or type(item)
            if type(item) is self._kind and item is not None and (type(item) not in (str, bytes, list) or item):
                return item
            self.end.append(item)
        raise StopIteration


class Pulls:
    def __init__(self) -> None:
        self.cursors: dict[int, Cursor] = {}  # by the id of their source
        self._met: dict[int, tuple[Any, int]] = {}  # the same: one that has no cursor, and the turn that took from it
        self._sought = 0, 0  # the id of the file that the script has moved last, and in which turn
        self._sites: set[Site] = set()  # that have taken from a stream

    def _is_a_stream(self, source: Any, site: Site) -> bool:
        """Return whether turn after turn takes from it here, and only reading ahead tells what it has."""
        if not (is_tracing() and draws.is_wanted and is_bystander(type(source).__module__)) or queues.is_own(source):
            return False
        if isinstance(source, io.IOBase) and (not source.seekable() or self._sought == (id(source), tape.turn)):
            return False
        if site not in self._sites and self._met.setdefault(id(source), (source, tape.turn))[1] == tape.turn:
            return False
        self._sites.add(site)
        self._met.pop(id(source), None)
        return True

    def _cursor(self, items: Any, frame: types.FrameType) -> Cursor | None:
        is_state = type(items) in (types.GeneratorType, *state.WRAPPERS, *state.COUNTDOWNS)
        is_new = id(items) not in self.cursors and hasattr(type(items), "__next__")
        if is_new and (is_state or self._is_a_stream(items, site_of(frame))):
            self.cursors[id(items)] = Cursor(items, site_of(frame), position=0)
        return self.cursors.get(id(items))

    @relay
    def next(self, items: Any, *default: Any) -> Any:
        """`next`, for the user's code."""
        cursor = self._cursor(items, sys._getframe(1)) if sys.getrefcount(items) > _REFERENCES_OF_A_TEMPORARY else None
        return next(cursor or items, *default)

    def iterator(self, items: Any, frame: types.FrameType) -> Iterator[Any]:
        return self._cursor(items, frame) or items

    def method(self, method: Any, frame: types.FrameType) -> Callable[..., Any]:
        source = getattr(method, "__self__", None)
        if getattr(method, "__name__", None) == "__next__":
            is_own = method == getattr(source, "__next__", None)  # and not that of `super()`
            return self.iterator(source, frame).__next__ if is_own else method
        if getattr(method, "__name__", None) == "seek":  # what was read ahead no longer comes next
            self.cursors.pop(id(source), None)
            self._sought = id(source), tape.turn
            return method  # type: ignore[no-any-return]
        is_queue = hasattr(type(source), "get_nowait") and not inspect.iscoroutinefunction(method)
        is_source = is_queue or hasattr(type(source), "__next__")
        if id(source) in self.cursors or (is_source and self._is_a_stream(source, site_of(frame))):
            return functools.partial(self._call, method, site_of(frame))
        return method  # type: ignore[no-any-return]

    @relay
    def _call(self, method: Any, site: Any, *args: Any, **options: Any) -> Any:
        key = id(method.__self__)
        cursor = self.cursors[key] = self.cursors.get(key) or Cursor(_Calls(method, args, options), site, position=0)
        try:
            return next(cursor)
        except StopIteration:
            end = getattr(self.cursors.pop(key).items, "end", None)
        return end[0] if end else method(*args, **options)

    def forget_idle(self) -> None:
        """A cursor must not keep alive a source that the script has let go of."""
        self._met = {key: met for key, met in self._met.items() if sys.getrefcount(met[0]) > 2}
        for key, cursor in list(self.cursors.items()):
            calls = cursor.items if type(cursor.items) is _Calls else None
            if sys.getrefcount(calls.method.__self__) <= 2 if calls else cursor.is_idle:
                del self.cursors[key]


pulls = Pulls()
