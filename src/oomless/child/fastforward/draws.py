"""Random numbers that the user's code or its packages draw in a loop. Each is made to take its extremes, and is traced.

A distribution is known only by samples from a generator of ours, so all are followed alike.
"""

import contextlib
import functools
import itertools
import math
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from oomless.child.fastforward.traced import Site, conclude, is_live, is_watched, plain, site_of, tape, traced
from oomless.common.user_code import is_ours

Sampler = Callable[[int], list[Any]]  # given how many to draw

LONGEST_ARRAY = 256
_SAMPLES = 100_000  # an event that is rarer than one in these is left for the forecast to find
_SAMPLES_FOR_A_LARGE = 2000
_MOST_VALUES, _MOST_OPTIONS = 8, 32  # of a number and of a choice, each of which is tried
_MOST_TRACED = 4  # in one turn; each can double the number of paths
_MOST_ERRATIC = 4  # turns
_MOST_FORCED = 256  # at one place in one turn: the script may draw until it gets another value
_DRAWING_PACKAGES = re.compile("/torch/distributions/|/pandas/core/")  # they draw for their caller
_generator = random.Random(0)


@dataclass
class _Draw:
    name: int  # of its variable
    arguments: list[Any] = field(default_factory=list)  # of its latest call
    sampled_for: list[Any] | None = None  # the arguments that gave these extremes
    extremes: list[Any] = field(default_factory=list)  # the largest first
    waiting: list[Any] = field(default_factory=list)  # values that it has yet to take, or functions that give one
    is_a_number: bool = False  # and no option or row of numbers
    erratic_turns: int = 0
    offered: dict[int, int] = field(default_factory=dict)  # by its place: the largest option that was possible there
    heaviest: tuple[int, Any] = (-1, 0)  # the most bytes that a turn has allocated, and its value in that
    sample: Sampler = lambda count: [0] * count

    def large(self) -> Any:
        """Sampled anew each time, since it may be a key and no size."""
        return max(self.sample(_SAMPLES_FOR_A_LARGE)) if self.is_a_number else self.extremes[0]

    def note_offer(self, sizes: dict[int, int]) -> None:
        """An option has yet to be tried if a later stage makes it possible, or larger than any before."""
        if not sizes:
            return
        self.waiting = [each for each in self.waiting if callable(each) or each in sizes]
        if not self.waiting:
            most = max([*self.offered.values(), *sizes.values()])
            news = [at for at, size in sizes.items() if at not in self.offered or size == most > self.offered[at]]
            self.waiting = sorted(news, key=lambda at: -sizes[at]) if self.offered else []
            self.offered |= {at: max(size, self.offered.get(at, 0)) for at, size in sizes.items()}

    def sampler(self) -> Callable[[], Any]:
        return itertools.chain.from_iterable(map(self.sample, itertools.repeat(1024))).__next__


def caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (is_ours(name := frame.f_code.co_filename) or _DRAWING_PACKAGES.search(name)):
        frame = frame.f_back
    return frame


def _plain_size(option: Any) -> int:
    """Other options take too long to measure in each step."""
    parts = option[:_MOST_VALUES] if type(option) is tuple else [option]
    return math.prod(plain(part) for part in parts if type(plain(part)) is int)


def _extremes(sample: Sampler, most_values: int = _MOST_VALUES) -> list[Any]:
    values = set(sample(_SAMPLES))
    return sorted(values, reverse=True) if len(values) <= most_values else [max(values), min(values)]


class Draws:
    def __init__(self) -> None:
        self.name_of: Callable[[Site], int] = hash
        self.size_of: Callable[[Any], int] = lambda option: 0
        self.longest_rows: Callable[[int], list[int]] = lambda count: []  # of the tables that have so many
        self.values: dict[int, Any] = {}  # drawn in this turn, by variable
        self.for_large_batches: dict[int, Any] = {}  # the same: those may be cut, or fall to a step that does more
        self._forced: dict[Site, Iterator[Any]] = {}  # in this turn
        self._traced = 0  # in this turn
        self.has_forced = False  # the same
        self._draws: dict[Site, _Draw] = {}
        self._left_alone, self._traces_choices = 0, False

    def begin_turn(self, traces_choices: bool) -> None:
        """A choice is traced only where it may pick a loader, since a forecast then has to draw it for each step."""
        self._traces_choices = traces_choices
        self.values, self._forced, self._traced, self.has_forced = {}, {}, 0, False

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """For making batches, whose sizes are found by looking at many."""
        self._left_alone += 1  # threads may do this at once
        try:
            yield
        finally:
            self._left_alone -= 1

    def samplers(self) -> dict[int, Callable[[], Any]]:
        return {draw.name: draw.sampler() for draw in self._draws.values() if draw.name in self.values}

    def waiting(self) -> set[int]:
        return {draw.name for draw in self._draws.values() if draw.waiting}

    def force(self, values: dict[int, Any], turns: int) -> None:
        """None stands for a large one."""
        for draw in self._draws.values():
            if draw.name in values and not draw.waiting:
                draw.waiting = [draw.large if values[draw.name] is None else values[draw.name]] * turns

    def note_work(self, work_bytes: int) -> None:
        for draw in self._draws.values():
            if draw.name in self.values and work_bytes > draw.heaviest[0]:
                draw.heaviest = work_bytes, self.values[draw.name]

    def repeat_heaviest(self) -> None:
        """More is kept on the card than when that was run. It comes in the turns before a stop, and at the stop."""
        for draw in self._draws.values():
            draw.waiting = draw.waiting or [draw.heaviest[1]] * 3

    def count_erratic(self, names: set[int]) -> bool:
        """Return whether one of them is no longer traced from now on."""
        erratic = [draw for draw in self._draws.values() if draw.name in names]
        for draw in erratic:
            draw.erratic_turns += 1
        return any(draw.erratic_turns == _MOST_ERRATIC for draw in erratic)

    @property
    def are_left_alone(self) -> bool:
        return self._left_alone > 0

    @property
    def is_wanted(self) -> bool:
        return bool(tape.turn) and not self.are_left_alone and is_watched(caller())

    def _draw_at(self, site: Site) -> _Draw:
        return self._draws.get(site) or self._draws.setdefault(site, _Draw(self.name_of(site)))

    def _hand_out(
        self, value: Any, arguments: list[Any], extremes: Callable[[], list[Any]], sample: Sampler | None = None
    ) -> tuple[_Draw, Any]:
        """A number has a `sample`. A large one that it has yet to take is of this distribution, and not of the last."""
        draw = self._draw_at(site := site_of(caller()))
        if sample is not None:
            draw.sample, draw.is_a_number = sample, True
        pairs = zip(arguments, draw.arguments, strict=False)
        if any(type(now) is type(then) is int and now > then + _MOST_VALUES for now, then in pairs):
            draw.waiting = draw.waiting or [lambda: draw.extremes[0]]  # its range has widened over a jump
        draw.arguments = arguments
        if site not in self._forced:
            is_new = draw.sampled_for is None
            if is_new or (draw.waiting and draw.sampled_for != arguments):
                draw.extremes, draw.sampled_for = extremes(), arguments
            draw.waiting += draw.extremes if is_new else []
            forced = [each() if callable(each) else each for each in draw.waiting[:1]]
            self._forced[site] = iter(
                [min(max(each, min(draw.extremes)), max(draw.extremes)) for each in forced] * _MOST_FORCED
            )
            self.has_forced |= bool(forced)
            del draw.waiting[:1]
        return draw, next(self._forced[site], value) if draw.sampled_for == arguments else value

    def follow(self, value: Any, arguments: list[Any], sample: Sampler) -> Any:
        """Return the number to hand out in place of one that was drawn. Equal arguments mean the same distribution."""
        with self.left_alone():
            draw, value = self._hand_out(value, arguments, functools.partial(_extremes, sample), sample)
        if draw.name in self.values or self._traced >= _MOST_TRACED or draw.erratic_turns >= _MOST_ERRATIC:
            self.values.setdefault(draw.name, value)
            return value
        self.values[draw.name], self._traced = value, self._traced + 1
        if is_live(number := traced(value, f"v[{draw.name}]")):
            number.is_drawn = True
        return number

    def first_of_many(self, value: Any, arguments: list[Any], sample: Sampler) -> Any:
        """The same for the first number of an array, which keeps no trace. Whole numbers may pick rows."""

        def extremes() -> list[Any]:
            counts = [each for each in arguments if type(each) is type(value) is int and each > _MOST_VALUES]
            return [*_extremes(sample, most_values=2), *(row for count in counts for row in self.longest_rows(count))]

        with self.left_alone():
            draw, value = self._hand_out(value, arguments, extremes)
        self.values.setdefault(draw.name, value)
        return value

    def pick(
        self, options: Sequence[Any], at: int, weights: Iterable[float] | None = None, most_options: int = _MOST_OPTIONS
    ) -> int:
        """Return the index of the option to hand out: each of a few in turn, or the largest of many."""

        def possible() -> list[int]:
            """Weights need not have an index, and the draw has used up a generator's."""
            weighed = [at for at, weight in enumerate(() if weights is None else weights) if weight > 0]
            return weighed or list(range(len(options)))

        def extremes() -> list[int]:
            ranked = sorted(possible(), key=lambda at: -self.size_of(options[at]))
            return ranked if len(ranked) <= most_options else ranked[:1]

        few = possible() if len(options) <= most_options else []
        with self.left_alone():  # these are no lookups of the script's
            self._draw_at(site_of(caller())).note_offer({at: _plain_size(options[at]) for at in few})
        draw, at = self._hand_out(at, [len(options), few], extremes)
        if draw.name not in self.values and self._traces_choices and len(options) <= _MOST_VALUES:
            shares = None if weights is None else list(map(float, weights)) or None
            draw.sample = lambda count: _generator.choices(range(len(options)), shares, k=count)
            conclude(caller(), int(at), f"v[{draw.name}]", [], is_stepping=True)
        self.values.setdefault(draw.name, at)
        return int(at)


draws = Draws()
