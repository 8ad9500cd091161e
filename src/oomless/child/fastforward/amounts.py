"""Dates, spans and exact numbers may count too. Each is followed as a whole number of small units."""

import datetime
import decimal
import fractions
import functools
from typing import Any

from oomless.child.fastforward.state import Followed

_MICROSECOND = datetime.timedelta(microseconds=1)
_PARTS = 10**12  # of one


def is_amount(value: Any) -> bool:
    kind: Any = type(value)
    return _is_kind_of_amount(kind)


@functools.cache
def _is_kind_of_amount(kind: type) -> bool:
    """What comes from the loop's clock follows that."""
    kinds = datetime.date, datetime.timedelta, decimal.Decimal, fractions.Fraction
    return issubclass(kind, kinds) and not issubclass(kind, Followed) and kind.__name__ != "NaTType"


def units(amount: Any) -> int:
    if isinstance(amount, datetime.datetime):
        amount = datetime.datetime.combine(amount.date(), amount.time()) - datetime.datetime(2000, 1, 1)
    if isinstance(amount, datetime.date):
        return amount.toordinal()
    if isinstance(amount, datetime.timedelta):
        return int(amount // _MICROSECOND)
    return round(amount * _PARTS) if isinstance(amount, fractions.Fraction) or amount.is_finite() else 0


def like(amount: Any, count: float) -> Any:
    """Return the one of its type that has so many units."""
    more = round(count) - units(amount)
    if isinstance(amount, (datetime.datetime, datetime.timedelta)):
        return amount + more * _MICROSECOND
    return amount + (datetime.timedelta(more) if isinstance(amount, datetime.date) else type(amount)(more) / _PARTS)
