"""Keys and logged items that go on as the last ones did, so that a script finds the skipped steps in its history."""

import collections
import itertools
import math
import re
from collections.abc import Mapping, Reversible, Sequence
from typing import Any

from oomless.child.fastforward import records
from oomless.child.fastforward.traced import TracedInt, plain

_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
_FEWEST_STRIDES = 2
_MOST_RECORDS = 500_000


def next_keys(keys: list[Any], count: int) -> list[Any]:
    """Return keys that go on as the last ones did: numbers, or names with a number in them. Else none."""
    parts = [_NUMBERED.fullmatch(key) if type(key) is str else None for key in keys[-3:]]
    numbers = [int(part[2]) if part else plain(key) for part, key in zip(parts, keys[-3:], strict=True)]
    if len(numbers) < 2 or any(type(number) is not int for number in numbers):
        return []
    stride, last = numbers[-1] - numbers[-2], parts[-1]
    if not stride or numbers[1] - numbers[0] != stride:
        return []
    following = range(numbers[-1] + stride, numbers[-1] + stride * (count + 1), stride)
    return [f"{last[1]}{number:0{len(last[2])}}{last[3]}" for number in following] if last else list(following)


def _is_a_counter(number: Any) -> bool:
    """Labels may rise for a while too, and so does a remainder."""
    return type(number) is TracedInt and "%" not in vars(number).get("formula", "")


def _stride(values: Sequence[Any], period: int) -> Any:
    """Return by how much a counter or a time rises in a period. 0 of any other value."""
    kinds = {*map(type, numbers := list(map(plain, values)))}
    if kinds not in ({int}, {float}) or len(numbers) <= period:
        return 0
    strides = [now - then for then, now in zip(numbers, numbers[period:], strict=False)]
    if kinds == {float}:
        last = strides[-2:]  # a script may divide by the gap between two times
        return last[1] if len(last) == 2 and last[1] > 0 and math.isclose(*last, rel_tol=0.1) else 0
    stride, count = collections.Counter(strides).most_common(1)[0]
    may_begin_anew = count >= _FEWEST_STRIDES  # with an epoch
    return stride if count >= len(strides) - may_begin_anew and any(map(_is_a_counter, values)) else 0


def _fields(item: Any) -> Mapping[Any, Any]:
    """Of a record that holds nothing but numbers and texts, and so no memory."""
    fields = records.fields(item)
    return fields if all(each is None or isinstance(each, (int, float, str)) for each in fields.values()) else {}


def _column(numbers: list[Any], stride: Any, count: int) -> list[Any]:
    """Return so many that follow one period of numbers. The last shows the next jump that they count."""
    rounds = zip(*(itertools.count(plain(each) + stride, stride) for each in numbers), strict=True)
    *column, last = itertools.islice(itertools.chain.from_iterable(rounds), count)
    return [*column, TracedInt(last) if type(last) is int else last]


def next_items(items: Reversible[Any], period: int, count: int) -> list[Any]:
    """Return so many to come, if each turn adds `period` of them. None if nothing in them counts."""
    latest = list(itertools.islice(reversed(items), period + max(period, _FEWEST_STRIDES + 1)))[::-1]
    if stride := _stride(latest, period):
        return _column(latest[-period:], stride, count)
    if count > _MOST_RECORDS or not _fields(latest[-1]):
        return []
    recent = list(map(_fields, latest))
    fields = {key: [each.get(key) for each in recent] for key in recent[-1]}
    strides = {key: stride for key, values in fields.items() if (stride := _stride(values, period))}
    columns = [_column(fields[key][-period:], stride, count) for key, stride in strides.items()]
    rows = zip(itertools.cycle(latest[-period:]), zip(*columns, strict=True))
    return [records.replaced(record, dict(zip(strides, numbers, strict=True))) for record, numbers in rows]
