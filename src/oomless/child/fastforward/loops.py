"""Find the loops around each use of the card, and be told whenever one of them comes to its head."""

import inspect
import operator
import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from oomless.child.fastforward import lockstep, stack
from oomless.child.fastforward.cursors import MOST_SETTINGS, OVER_NAMES, Cursor, items_left, leaves, turn
from oomless.child.fastforward.loaders import loaders
from oomless.child.fastforward.parts import parts
from oomless.child.fastforward.sources import UNKNOWN_TOTAL
from oomless.child.fastforward.traced import is_bystander, plain
from oomless.child.script import syntax, user_code
from oomless.child.tracking.tracker import timeline
from oomless.runtime.hooks.patching import relay

_FEWEST_LEFT = 3  # a loop with fewer iterations left is only a part of its outer loop's step
_NOT_STEERED = ("torch.", "oomless.", "transformers.generation", "accelerate.utils.memory")


class Loop:
    """One pass through a loop statement."""

    def __init__(self, site: Hashable, frame: FrameType, statement: stack.Statement) -> None:
        self.site, self.statement = site, statement
        self.place = str(user_code.site(frame.f_code.co_filename, frame.f_lineno))
        self.is_users = user_code.is_users(frame)
        self.package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self.cursor: Cursor | None = None
        self.turns = 0  # that were run
        self.turns_as_a_part = parts.begin(site)  # that are left
        self._fetches = loaders.fetches
        self.updates = timeline.position.updates  # at its latest head
        self.is_over_epochs = False
        self.call: list[int] = []  # the lines that led to its latest turn's first use, if a step can be cut off there
        self.reads_a_store = False  # before that
        self.has_parts = False  # around that use
        self.input_elements = 0  # of that use
        self.input_rises: set[bool] = set()  # whether they have risen or fallen, each time that they changed
        self.inside: tuple[int, object] = (-1, None)  # of a `while`: where its frame was at the last use, and in what
        self.notes: Any = None  # the steering's
        self.token, self.frame_id, self.meetings = object(), id(frame), lockstep.peers.meetings

    @property
    def is_short(self) -> bool:
        return self.cursor is not None and (self.cursor.total or UNKNOWN_TOTAL) <= MOST_SETTINGS

    @property
    def has_steps(self) -> bool:
        """Of its own: its latest turn has updated weights, or it takes batches from a loader, or the ranks meet."""
        now = timeline.position.updates, loaders.fetches, lockstep.peers.meetings
        return now != (self.updates, self._fetches, self.meetings)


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
        item = next(cursor)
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
    def __init__(
        self, at_head: Callable[[list[Loop], int, list[FrameType]], None], is_paused: Callable[[], bool]
    ) -> None:
        """`at_head` is given the running loops, the depth of the one whose head it is, and the stack."""
        self._at_head, self._is_paused = at_head, is_paused

    def note_use(self, frame: FrameType, tell: Callable[[list[Loop]], None]) -> None:
        """Called at each call of a model and each backward pass. `tell` is given the loops before any turns."""
        turn.uses += 1
        frames = frames_from(frame)
        running, turning = self._running(frames, is_use=True)
        tell(running)
        if turning is not None:
            self._turn(running, running.index(turning), frames)

    def begin_turn(self, loop: Loop, frame: FrameType) -> None:
        if self._is_paused():
            return
        frames = frames_from(frame)
        running = [*self._running(frames, is_use=False)[0], loop]
        self._turn(running, len(running) - 1, frames)

    def _turn(self, running: list[Loop], depth: int, frames: list[FrameType]) -> None:
        loop, updates = running[depth], timeline.position.updates
        if loop.turns_as_a_part:
            loop.turns_as_a_part -= 1
            return
        running = [each for each in running if not each.turns_as_a_part]
        depth = running.index(loop)
        loop.turns += 1
        loop.is_over_epochs |= updates > loop.updates + 1
        self._at_head(running, depth, frames)
        turn.has_run_out = turn.has_left_a_line = False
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
        left = items_left(items)
        names = (leaf for leaf in leaves(items) if type(leaf).__name__.startswith(OVER_NAMES))
        is_over_names = any(
            operator.length_hint(leaf) < MOST_SETTINGS or not user_code.is_users(frame) for leaf in names
        )
        is_in_while = any(outer.slot is None for outer in stack.loops_around(frame))  # whose turns this one tells
        if not has_inner and not is_in_while and (is_over_names or (left is not None and left < _FEWEST_LEFT)):
            return None
        loop = Loop(site, frame, statement)
        loop.cursor = Cursor(items, site, position=1)
        stack.replace(frame, statement.slot, Head(loop, self))
        if not has_inner and (left is not None or timeline.position.batch == 2):  # it may have fetched one ahead
            timeline.at_batch(1, loop.cursor.total or timeline.position.total_batches)
        return loop
