"""Arrays that are made blank and filled row by row, as a bank's labels or a table of predictions are.

A jump fills as many more rows as its steps would, with copies of those that real steps have written.
"""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from oomless.child.device import shadows
from oomless.child.fastforward.contents import numbers
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.script import syntax

_FEWEST_ROWS, _MOST_ELEMENTS = 64, 1 << 22
_SAMPLED_ROWS, _BLANK_SHARE = 32, 0.75
_FEWEST_RISES = 2


def _values(reading: Reading) -> Any:
    """Return those of an array that the user's code names, as NumPy's. None if they are unknown, or too many."""
    if reading.kind is not Kind.AXIS or reading.axis or reading.value < _FEWEST_ROWS or reading.place is None:
        return None
    is_named = type(reading.place.key) is str and syntax.is_named([reading.place.key])
    return known_values(reading.subject) if is_named else None


def known_values(array: Any) -> Any:
    if getattr(array, "is_cuda", False):
        array = shadows.read(array) if shadows.is_known(array) else None
    values = numbers(array)
    return values if values is not None and values.size <= _MOST_ELEMENTS else None


def _differs(values: Any, blank: Any) -> Any:
    """For each row."""
    differs = values != blank if blank == blank else values == values  # it may be NaN
    return differs.reshape(len(values), -1).any(1)


def _blank_of(values: Any) -> Any:
    """Return the number that most of its rows are full of, if there is one."""
    sample = values[:: len(values) // _SAMPLED_ROWS]
    candidates = sample.flat[-1], sample.flat[sample.size // 2]
    return next((each for each in candidates if _differs(sample, each).mean() <= 1 - _BLANK_SHARE), None)


@dataclass
class Filling:
    """In one pass through a loop."""

    blanks: dict[int, Any]  # by the array's variable, as any loop has found them
    _counts: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # the same: positions, and rows written
    _arrays: dict[int, "weakref.ref[Any]"] = field(default_factory=dict)  # the same, as at the first head
    _idle: set[int] = field(default_factory=set)  # that a turn has not added to, or has replaced as it does a batch

    def note(self, snapshot: Snapshot, position: int) -> None:
        for name, reading in snapshot.readings.items():
            if name in self._idle or (values := _values(reading)) is None:
                continue
            if name not in self.blanks and (blank := _blank_of(values)) is not None:
                self.blanks[name] = blank
            count = int(_differs(values, self.blanks[name]).sum()) if name in self.blanks else 0
            counts = self._counts.setdefault(name, [])
            is_replaced = self._arrays.setdefault(name, weakref.ref(reading.subject))() is not reading.subject
            if is_replaced or (counts and count <= counts[-1][1]):
                self._idle.add(name)
            counts.append((position, count))

    def fill(self, snapshot: Snapshot, iterations: int) -> None:
        for name, counts in self._counts.items():
            reading = snapshot.readings.get(name)
            if name in self._idle or len(counts) <= _FEWEST_RISES or reading is None:
                continue
            (first, before), (last, now) = counts[0], counts[-1]
            if (values := _values(reading)) is not None:
                more = (now - before) * iterations // (last - first)
                write(reading.subject, _filled(values, self.blanks[name], more))


def _filled(values: Any, blank: Any, more: int) -> Any:
    """Return a copy in which so many blank rows are written, from the last written one on."""
    numpy, is_written, filled = sys.modules["numpy"], _differs(values, blank), values.copy()
    if len(written := is_written.nonzero()[0]):
        rest = (~is_written).nonzero()[0]
        rest = numpy.roll(rest, -rest.searchsorted(written[-1]))[:more]
        filled[rest] = values[numpy.resize(written, len(rest))]
    return filled


def write(array: Any, values: Any) -> None:
    if not isinstance(array, torch.Tensor):
        array[...] = values
    elif array.is_cuda:
        shadows.write(array, torch.from_numpy(values))
    else:
        with torch.inference_mode(array.is_inference()):
            array.detach().copy_(torch.from_numpy(values))
