"""`datetime.now()` on the loop's clock. Python's own reads the system's in C, and its arithmetic would lose a trace."""

import datetime
import math
import operator
from collections.abc import Callable
from typing import Any

from oomless.child.fastforward.clock import clock
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.traced import plain, text

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY_SECONDS = 86_400


class Span(datetime.timedelta, Followed):
    reading: Any  # in seconds

    days = property(lambda self: math.floor(_seconds(self)) // _DAY_SECONDS)
    seconds = property(lambda self: math.floor(_seconds(self)) % _DAY_SECONDS)

    def total_seconds(self) -> Any:
        return _seconds(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return datetime.timedelta, super().__reduce__()[1]


class Moment(datetime.datetime, Followed):
    reading: Any  # in seconds since the epoch, in its own zone if it names none

    def original(self) -> tuple[datetime.datetime, str]:
        """Return it as one of Python's own in its zone, and the formula for that."""
        since = f"datetime.timedelta(0, {text(self.reading + _seconds(self.utcoffset() or datetime.timedelta()))})"
        return datetime.datetime.combine(self.date(), self.time()), f"({_EPOCH!r} + {since})"

    def __sub__(self, other: Any) -> Any:
        return _between(self, other) if isinstance(other, datetime.datetime) else super().__sub__(other)

    def __rsub__(self, other: Any) -> Any:
        return _between(other, self) if isinstance(other, datetime.datetime) else NotImplemented

    def __reduce_ex__(self, protocol: Any) -> Any:
        return datetime.datetime, super().__reduce_ex__(protocol)[1]


def _seconds(value: Any) -> Any:
    if hasattr(value, "reading"):
        return value.reading
    if isinstance(value, datetime.datetime):
        if value.tzinfo is not None:
            return value.timestamp()
        value = datetime.datetime.__sub__(value, _EPOCH)
    return datetime.timedelta.total_seconds(value)


def _between(later: datetime.datetime, sooner: datetime.datetime) -> Span:
    reading = _seconds(later) - _seconds(sooner)
    made = Span(seconds=plain(reading))
    made.reading = reading
    return made


def _comparison(compare: Callable[[Any, Any], Any], kind: type) -> Callable[[Any, Any], Any]:
    return lambda one, other: compare(_seconds(one), _seconds(other)) if isinstance(other, kind) else NotImplemented


for _name in ("lt", "le", "gt", "ge"):
    setattr(Span, f"__{_name}__", _comparison(getattr(operator, _name), datetime.timedelta))
    setattr(Moment, f"__{_name}__", _comparison(getattr(operator, _name), datetime.datetime))


def on_the_loops_clock(now: datetime.datetime) -> datetime.datetime:
    real_seconds = _seconds(now)
    reading = clock.read_like(real_seconds)
    later = now + datetime.timedelta(seconds=plain(reading) - real_seconds)
    moment = Moment.combine(later.date(), later.timetz())
    moment.reading = reading
    return moment
