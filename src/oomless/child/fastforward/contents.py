"""Sizes that lie in a batch's values. A script may cut it to its longest row, select from it, or branch on it."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from oomless.child.device import placeholders
from oomless.child.fastforward import state
from oomless.child.fastforward.traced import unboxed

_OWN = "own"
_MOST_MARKS, MOST_KINDS = 3, 16
FAR = 1 << 40  # from which the least is counted, so that it ranks as the largest
_MOST_ROWS = 512  # of a batch. A longer row of numbers is one of tokens.
_LONGEST_COLUMN = 1 << 14
_COUNTED_AT_ONCE = 1 << 22  # elements


def numbers(array: Any, kinds: str = "biuf") -> Any:
    """Return it as NumPy's, which is quick on small ones, if it is rows or one row of such numbers on the host."""
    if type(array) is Tensor and array.is_cpu and not array.is_nested and not placeholders.is_placeholder(array):
        with contextlib.suppress(Exception):  # a type or a layout that NumPy lacks
            array = sys.modules["numpy"].from_dlpack(array.detach())  # after `.numpy()` it could not be resized
    is_numpys = not isinstance(array, Tensor) and state.is_array(array)
    return array if is_numpys and array.ndim in (1, 2) and array.size and array.dtype.kind in kinds else None


def is_row_of_whole_numbers(array: Any) -> bool:
    return getattr(numbers(array, "iu"), "ndim", 0) == 1


def is_a_task(name: Any) -> bool:
    """Of a size: that some row has a certain small number."""
    return type(name) is tuple and name[:1] == (_OWN,) and type(name[1]) is int


def _counts(rows: Any, mark: int) -> Any:
    """Return how many in each row differ from the mark. A large table is not copied whole."""
    if rows.size <= _COUNTED_AT_ONCE or len(rows) == 1:
        return (rows != mark).sum(1)
    if not rows.strides[0]:  # one row, expanded
        return _counts(rows[:1], mark).repeat(len(rows))
    return sys.modules["numpy"].concatenate(
        [_counts(half, mark) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])]
    )


class Contents:
    def __init__(self) -> None:
        self.matter = False  # the user's code gets to see the batches
        self._marks: list[int] = []  # that it compares an array with, such as the id of padding

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        matter, self.matter = self.matter, False
        try:
            yield
        finally:
            self.matter = matter

    def note(self, form: str, result: Any, operands: Sequence[Any]) -> None:
        if form in ("{} == {}", "{} != {}") and state.is_array(result):
            marks = [mark for mark in map(unboxed, operands) if type(mark) is int and mark not in self._marks]
            self._marks, self.matter = [*self._marks, *marks][:_MOST_MARKS], self.matter or bool(marks)

    def columns(self, array: Any) -> dict[Any, Any]:
        """Return whole numbers for each row: its own, or how much of it is no padding, or has a mark."""
        if not self.matter or (array := numbers(array)) is None:
            return {}
        rows, is_whole = array.reshape(len(array), -1), array.dtype.kind != "f"
        found: dict[Any, Any] = {}
        for mark in dict.fromkeys([0, *self._marks] if is_whole else [0]):
            found[mark, False] = _counts(rows, mark)
            if mark in self._marks:
                found[mark, True] = rows.shape[1] - found[mark, False]
        if array.ndim == 1:
            scaled = array if is_whole else sys.modules["numpy"].nan_to_num(array.astype(float)).clip(0, 1e9) * 1000
            found[_OWN, None] = scaled.astype("int64")
            kinds = set(array.tolist()) if is_whole and array.max() < MOST_KINDS else ()  # each may be a task
            found |= {(_OWN, kind): array == kind for kind in kinds if kind >= 0}
        return found

    def sizes(self, array: Any) -> dict[Any, int]:
        """Return the largest of each column, and the sum of each that counts."""
        found = {}
        is_one_row = array.ndim == 1 and len(array) > _LONGEST_COLUMN  # such as a sound's samples
        for name, column in self.columns(array[None] if is_one_row else array).items():
            found[name] = int(column.max())
            if name[0] != _OWN:  # in steps of 2%, or noise would make many batches the largest
                found[name, "all"] = int(math.log1p(column.sum()) * 50)
            elif name[1] is None and len(column) <= _MOST_ROWS:
                # A script may divide by the least, or treat each class by itself.
                found[name, "least"], found[name, "kinds"] = FAR - int(column.min()), len(set(column.tolist()))
        return found


contents = Contents()
