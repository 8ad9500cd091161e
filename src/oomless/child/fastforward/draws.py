"""Random numbers that the user's code draws in a loop. Each is made to take its extremes, and is traced."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from oomless.child.fastforward.traced import Site, plain, site_of, tape, traced
from oomless.child.script import user_code
from oomless.common.user_code import is_ours
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around

_RAREST = 1e-6  # an event that is less likely in one step is not forced
_MOST_OPTIONS = 32  # each of which is tried
_MOST_TRACED = 4  # in one turn; each can double the number of paths
_generator = random.Random(0)
_uniform = _generator.random


@dataclass
class _Draw:
    name: int  # of its variable
    waiting: list[Any]  # values that it has yet to take
    extremes: list[Any]
    low: Any = 0
    high: Any = 0

    def again(self) -> Any:
        if type(self.low) is int:
            return self.low + int(_uniform() * (self.high - self.low + 1))
        return self.low + _uniform() * (self.high - self.low)


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class Draws:
    def __init__(self) -> None:
        self.name_of: Callable[[Site], int] = hash
        self.size_of: Callable[[Any], int] = lambda option: 0
        self.values: dict[int, Any] = {}  # drawn in this turn, by variable
        self._forced: dict[Site, Any] = {}  # in this turn
        self._draws: dict[Site, _Draw] = {}
        self._is_left_alone = False

    def begin_turn(self) -> None:
        self.values, self._forced = {}, {}

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """For making batches, whose sizes are found by looking at many."""
        before, self._is_left_alone = self._is_left_alone, True
        try:
            yield
        finally:
            self._is_left_alone = before

    def samplers(self) -> dict[int, Callable[[], Any]]:
        return {draw.name: draw.again for draw in self._draws.values() if draw.name in self.values}

    def waiting(self) -> set[int]:
        return {draw.name for draw in self._draws.values() if draw.waiting}

    def force(self, values: dict[int, Any], turns: int) -> None:
        for draw in self._draws.values():
            if draw.name in values and not draw.waiting:
                draw.waiting = [values[draw.name]] * turns

    def repeat_extremes(self) -> None:
        """More is kept on the card than when they were run."""
        for draw in self._draws.values():
            draw.waiting = draw.waiting or list(draw.extremes)

    @property
    def is_wanted(self) -> bool:
        return bool(tape.turn) and not self._is_left_alone and user_code.is_users(_caller())

    def follow(self, value: Any, low: Any, high: Any, extremes: Callable[[], list[Any]] | None = None) -> Any:
        """Return the number to hand out in place of one that was drawn between these bounds, both included."""
        site, low, high = site_of(_caller()), plain(low), plain(high)
        if site not in self._draws:
            if extremes is not None:
                waiting = extremes()
            elif type(low) is float:
                waiting = [high - (high - low) * _RAREST, low + (high - low) * _RAREST]
            else:
                waiting = list(range(high, low - 1, -1)) if high - low < 8 else [high, low]
            self._draws[site] = _Draw(self.name_of(site), waiting, waiting[:1] + waiting[1:][-1:], low, high)
        draw = self._draws[site]
        if extremes is None and type(high) is int and high > draw.high + 8 and not draw.waiting:
            draw.waiting = [high]  # its range has widened over a jump
        draw.low, draw.high = low, high
        if site not in self._forced:
            self._forced[site] = draw.waiting.pop(0) if draw.waiting else None
        if self._forced[site] is not None:
            value = min(max(self._forced[site], low), high)
        if draw.name in self.values or len(self.values) >= _MOST_TRACED or extremes is not None:
            self.values.setdefault(draw.name, value)
            return value
        self.values[draw.name] = value
        return traced(value, f"v[{draw.name}]")

    def pick(self, options: Sequence[Any], at: int, weights: Sequence[float] | None = None) -> int:
        """Return the index of the option to hand out: each of a few in turn, or the largest of many."""

        def extremes() -> list[int]:
            possible = [at for at in range(len(options)) if weights is None or weights[at] > 0]
            possible.sort(key=lambda at: -self.size_of(options[at]))
            return possible if len(possible) <= _MOST_OPTIONS else possible[:1]

        return int(self.follow(at, 0, len(options) - 1, extremes))

    def _follow_python(self, owner: Any) -> None:
        """`owner` is the module, or the class, whose methods take the generator first."""
        skip = int(isinstance(owner, type))

        def number(bounds: Callable[..., tuple[Any, Any] | None]) -> Callable[..., Any]:
            def draw(original: Any, *args: Any, **kwargs: Any) -> Any:
                value = original(*args, **kwargs)
                found = bounds(*args[skip:]) if self.is_wanted and not kwargs else None
                return value if found is None else self.follow(plain(value), *found)

            return draw

        def choose(original: Any, *args: Any, **kwargs: Any) -> Any:
            options = args[skip] if len(args) > skip else None
            if not self.is_wanted or not isinstance(options, (list, tuple, range)) or "cum_weights" in kwargs:
                return original(*args, **kwargs)
            drawn = original(*args[:skip], range(len(options)), *args[skip + 1 :], **kwargs)
            if type(drawn) is not list:
                return options[self.pick(options, drawn)]
            weights = kwargs.get(
                "weights", args[skip + 1] if original.__name__ == "choices" and args[skip + 1 :] else None
            )
            if drawn and (first := self.pick(options, drawn[0], weights)) not in drawn:
                drawn[0] = first
            return [options[at] for at in drawn]

        if not skip:  # the class's own is what all its other methods draw from
            around(owner, "random")(number(lambda: (0.0, 1.0)))
        around(owner, "uniform")(number(lambda low, high: (float(min(low, high)), float(max(low, high)))))
        around(owner, "randint")(number(lambda low, high: (low, high)))
        around(owner, "randrange")(
            number(lambda *ends: None if ends[2:] else (ends[0] if ends[1:] else 0, ends[-1] - 1))
        )
        for name in ("choice", "choices", "sample"):
            around(owner, name)(choose)

    def _follow_numpy(self, module: Any) -> None:
        def draw(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
            value = original(*args, **kwargs)
            if not self.is_wanted or getattr(value, "ndim", None):
                return value
            given = [arg for arg in args if not isinstance(arg, module.Generator)]
            if name == "choice":
                options = range(given[0]) if isinstance(given[0], int) else list(given[0])
                return options[self.pick(options, options.index(value), kwargs.get("p"))]
            if kwargs:
                return value
            if name in ("randint", "integers"):
                return self.follow(int(value), int(given[0]) if given[1:] else 0, int(given[:2][-1]) - 1)
            low, high = (*given, *(0.0, 1.0)[len(given) :])[:2] if name == "uniform" else (0.0, 1.0)
            return self.follow(float(value), float(low), float(high))

        followed = type("Generator", (module.Generator,), {})  # NumPy's own class takes no patch
        for owner, names in ((module, ("rand", "randint")), (followed, ("integers",))):
            for name in (*names, "random", "uniform", "choice"):
                around(owner, name)(lambda *args, name=name, **kwargs: draw(name, *args, **kwargs))

        @around(module, "default_rng")
        def construct(original: Any, *args: Any, **kwargs: Any) -> Any:
            generator = original(*args, **kwargs)
            return followed(generator.bit_generator) if user_code.is_users(_caller()) else generator

    def install(self) -> None:
        self._follow_python(random)
        when_imported("numpy.random", self._follow_numpy)
        followed = type("Random", (random.Random,), {})
        self._follow_python(followed)
        around(followed, "random")(lambda original, own: self._float(original(own)))

        def new(kind: type, *args: Any, **kwargs: Any) -> Any:
            is_users = kind is random.Random and user_code.is_users(_caller())
            return random.Random.__base__.__new__(followed if is_users else kind, *args)

        followed._randbelow = random.Random._randbelow_with_getrandbits  # type: ignore[attr-defined]
        followed.__reduce__ = lambda own: (random.Random, (), own.getstate())  # type: ignore[assignment,method-assign,misc]
        random.Random.__new__ = new  # type: ignore[assignment,method-assign]

    def _float(self, value: float) -> Any:
        return self.follow(value, 0.0, 1.0) if self.is_wanted else value


draws = Draws()
