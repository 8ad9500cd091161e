"""Set a variable to the value that it has after a jump, wherever it is kept."""

import collections
import contextlib
import itertools
import math
import operator
import sys
from typing import Any

import torch

from oomless.child.fastforward import amounts, containers, stack, state
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.tracking.tracker import allocator


def _boxed(number: Any, like: Any) -> Any:
    """Return it as a scalar of NumPy's, of that type if it fits."""
    scalar = sys.modules["numpy"].asarray(number)[()]
    return scalar.astype(like.dtype) if scalar.astype(like.dtype) == scalar else scalar


def move(reading: Reading, value: Any) -> None:
    whole = round(value) if math.isfinite(value) else value
    if reading.kind is Kind.NUMBER and reading.place is not None:
        number = whole if isinstance(reading.value, int) and abs(whole - value) < 1e-6 else value
        reading.place.write(number if reading.subject is None else _boxed(number, reading.subject))
    elif reading.kind is Kind.AMOUNT and reading.place is not None:
        with contextlib.suppress(OverflowError):  # the calendar has ended
            reading.place.write(amounts.like(reading.subject, whole))
    elif reading.kind is Kind.SCALAR:
        with torch.inference_mode(reading.subject.is_inference()):
            reading.subject.fill_(value if reading.subject.is_floating_point() else whole)
    elif reading.kind is Kind.LEFT:
        collections.deque(itertools.islice(reading.subject, max(operator.length_hint(reading.subject) + whole, 0)), 0)
    elif reading.kind is Kind.COUNT:
        stack.field(reading.subject, state.WRAPPERS[type(reading.subject)] or 0).value = whole
        if type(reading.subject) is itertools.islice:
            stack.field(reading.subject, state.ISLICE_NEXT).value += whole - reading.value
    elif reading.kind is Kind.AXIS and reading.place is not None and reading.value and 0 < whole != reading.value:
        while whole != reading.value:  # what does not fit is left for the next step to find
            with contextlib.suppress(torch.cuda.OutOfMemoryError), allocator.probing():
                return reading.place.write(containers.lengthened(reading.subject, reading.axis, whole))
            whole = reading.value + int((whole - reading.value) * 0.9)
