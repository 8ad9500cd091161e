"""The clock that the script reads. In a loop it moves by the time that the steps would take, skipped ones too."""

import sys
import time
from collections.abc import Callable
from typing import Any

from oomless.child.fastforward.traced import apply, tape, traced
from oomless.child.script import user_code

_READ_SECONDS = 1e-4  # by which each reading moves it, so that no duration is zero
_WAITING_READS = 200  # a step that looks this often is waiting, and gets the real time
monotonic = time.monotonic  # the real one
WALL_ORIGIN_SECONDS = time.time() - monotonic()


class _Reader:
    """Like a built-in function, and unlike one of ours, it is not bound when a class holds it."""

    def __init__(self, clock: "Clock", original: Callable[[], float]) -> None:
        self._clock, self.__wrapped__ = clock, original
        self.__name__ = self.__qualname__ = original.__name__
        self._is_in_nanoseconds = original.__name__.endswith("_ns")
        self._origin_seconds = original() / (1e9 if self._is_in_nanoseconds else 1) - monotonic()

    def __call__(self) -> Any:
        clock = self._clock
        if not clock.has_started:
            return self.__wrapped__()
        frame = sys._getframe(1)
        if (
            not user_code.is_users(frame)
            and str(frame.f_globals.get("__name__")).partition(".")[0] not in clock.readers
        ):
            return self.__wrapped__()
        seconds = clock.read(self._origin_seconds)
        return apply(frame, int, "int({})", seconds * 1e9) if self._is_in_nanoseconds else seconds

    def __reduce__(self) -> Any:
        return getattr, (time, self.__name__)


class Clock:
    def __init__(self) -> None:
        self.has_started = False
        self.readers: set[str] = set()  # the packages whose loops are followed; others keep the real time
        self._formula = ""
        self._lead_seconds = 0.0  # on the real clock
        self._head_seconds: float | None = None  # at the head of a loop, while one is followed
        self._reads = 0
        self.slept_seconds = 0.0  # in this turn

    def now(self, worked_seconds: float = 0.0) -> float:
        if self._head_seconds is None or self._reads > _WAITING_READS:
            return max(monotonic() + self._lead_seconds, self._head_seconds or 0.0)
        return self._head_seconds + worked_seconds + self.slept_seconds + self._reads * _READ_SECONDS

    def set(self, seconds: float, formula: str | None) -> None:
        """Begin a turn of the tape at this time, or with no formula go back to the real clock's pace."""
        self.has_started, self._formula, self._reads = True, formula or "", 0
        self.slept_seconds = 0.0
        self._head_seconds, self._lead_seconds = seconds if formula else None, seconds - monotonic()

    def read(self, origin_seconds: float) -> Any:
        self._reads += 1
        if self._head_seconds is None or not tape.turn or self._reads > _WAITING_READS:
            return self.now() + origin_seconds
        offset_seconds = origin_seconds + self.slept_seconds + self._reads * _READ_SECONDS
        return traced(self._head_seconds + offset_seconds, f"({self._formula} + {offset_seconds!r})")

    def read_like(self, seconds: float) -> Any:
        """Read it as a clock would whose real time is now this: the system's, in some time zone."""
        zone_seconds = round((seconds - WALL_ORIGIN_SECONDS - monotonic()) / 60) * 60
        return self.read(WALL_ORIGIN_SECONDS + zone_seconds)

    def install(self) -> None:
        for name in ("time", "monotonic", "perf_counter", "time_ns", "monotonic_ns", "perf_counter_ns"):
            setattr(time, name, _Reader(self, getattr(time, name)))


clock = Clock()
