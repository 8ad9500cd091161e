"""Choose what the script is told of an unknown value, and say how far that can be trusted."""

from collections import Counter, defaultdict
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import assumptions, driver, ranges, reads, shadows, values
from oomless.child.device.operations import operations
from oomless.child.script import reading, sizes, truth_tests, user_code
from oomless.child.script.sizes import Trend
from oomless.child.script.truth_tests import Purpose
from oomless.child.script.unknown_flow import tainted
from oomless.child.tracking.allocator import Allocator
from oomless.child.tracking.modules import ModuleCalls, has_weights
from oomless.child.tracking.timeline import Timeline
from oomless.common.units import MIB
from oomless.protocol.channel import channel

_OPEN_TURNS = 3  # of a `while` loop that only an unknown value ends
_MOST_TURNS = 100_000  # of one that has another condition too
_MORE_WORK = 1.02
_FEWEST_TOKENS = 16


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


def _bounds(tensor: Tensor) -> shadows.Range | None:
    """`bincount` finds its operand's extremes by kernels that pass no dispatcher."""
    name, operands = values.running_operation() or ("", ())
    return ranges.of(operands[0] if name == "bincount" else tensor)


def _may_steer_a_model(tensor: Tensor, reader: FrameType) -> bool:
    """Return whether reading this unknown tensor may decide which layers run. What it does to sizes is followed."""
    if values.running_operation():  # a kernel sizes its result by it
        return not tensor.is_floating_point() and _bounds(tensor) is None
    if tensor.is_floating_point():
        return any(map(truth_tests.runs_a_layer, sizes.set_by_this_read().choices))
    if tensor.dtype is torch.bool or reading.is_core_library(reader):
        return True
    found = sizes.set_by_this_read()
    return (found.is_grouped and tensor.numel() > 1) or (bool(found.choices) and _ordinary_token(tensor) is None)


def _ordinary_token(tensor: Tensor) -> int | None:
    """Return one that ends no sequence, if that is all it is tested for. Special ones come first or last."""
    bounds = ranges.of(tensor)
    if bounds is None or bounds.is_count or bounds.high - bounds.low < _FEWEST_TOKENS:
        return None
    is_tested = truth_tests.are_ends_of_sequences(sizes.set_by_this_read().choices)
    return (bounds.low + bounds.high) // 2 if is_tested else None


def _test_at(reader: FrameType) -> truth_tests.Test | None:
    """A zero stands for no work only if it is no offset, size or mode."""
    test = truth_tests.at(reader.f_code.co_filename, reader.f_lineno)
    if test is None or not test.zeros:
        return test
    found = sizes.set_by_this_read(test.zeros)
    is_used = found.trend or any(map(truth_tests.runs_a_layer, found.choices))
    return replace(test, purpose=Purpose.CHOOSES) if is_used else test


class Guesses:
    def __init__(self, timeline: Timeline, modules: ModuleCalls, allocator: Allocator) -> None:
        self._timeline, self._modules, self._allocator = timeline, modules, allocator
        self._launches_at_last_read: int | None = None
        self._visits: Counter[tuple[CodeType, int]] = Counter()  # to each test of an unknown tensor
        self._works: dict[tuple[CodeType, int], list[int]] = defaultdict(list)  # at the first of those, in bytes
        self._models_tests: set[tuple[CodeType, int]] = set()  # checkpointing repeats them where no module is followed
        # Lines that work on a tensor whose size was guessed: where that was read, and the bound that was given for it.
        self._sized_lines: dict[tuple[str, int], tuple[str, int | None]] = {}
        self._told: set[str] = set()

    def _place(self) -> str:
        return type(self._modules.running[-1]).__name__ if self._modules.running else user_code.place()

    def _answer(self, tensor: Tensor) -> float:
        reader = next(reading.frames())
        is_truth = tensor.dtype is torch.bool and tensor.numel() == 1
        asks = bounds.asks if (bounds := shadows.range_of(tensor)) else None
        if is_truth and values.running_operation():  # a kernel checks its operands
            return asks == "all"
        test = _test_at(reader) if is_truth else None
        if test is not None and test.purpose is Purpose.COMPLAINS:
            return test.going_on
        if self._timeline.position.phase == "save" and reading.is_core_library(reader):
            return reads.usual_stand_in(tensor)
        self._launches_at_last_read = driver.launches()
        tainted.note_read(reader, is_integer=not is_truth and not tensor.is_floating_point())
        # A module without weights, such as a loss or a metric, runs no layer. The source shows what it does.
        around = self._modules.running if reading.is_core_library(reader) else self._modules.running[-1:]
        is_in_a_model, site = any(map(has_weights, around)), (reader.f_code, reader.f_lineno)
        if not is_truth:
            if is_in_a_model and _may_steer_a_model(tensor, reader):
                self._doubt("reads a count or an index" if _is_whole(tensor) else "tests a value")
            return self._number(tensor)
        if (is_in_a_model or site in self._models_tests) and reading.is_a_check(reader):
            return asks == "all"
        if is_in_a_model or site in self._models_tests:
            self._models_tests.add(site)
            return self._truth_in_a_model(None if reading.is_core_library(reader) else test, asks == "any")
        if reading.is_core_library(reader):
            return False
        if reading.is_within_a_call(reader):  # PyTorch checks that all is well, or that nothing is wrong
            return asks == "all"
        return asks == "any" if test is None else self._truth(test, asks == "any", site)

    def _doubt(self, what: str) -> None:
        if self._modules.running:
            channel.doubt(
                f"{self._place()} {what} that a rehearsal does not compute, so it is not known which way it goes on."
            )

    def _truth_in_a_model(self, test: truth_tests.Test | None, is_of_a_mask: bool) -> bool:
        """It has to be the same each time, so only a test is settled of which one way does all that the other does."""
        if test is None or test.purpose in (Purpose.CHOOSES, Purpose.REPEATS):
            self._doubt("tests a value")
            return False
        if test.purpose is Purpose.ADDS and test.may_resize and not is_of_a_mask:
            self._doubt("tests a value")
        elif self._modules.running:
            channel.caveat(
                f"{self._place()} tests a value that a rehearsal does not compute. "
                "The way that does more was taken, so the real run may need less."
            )
        return test.going_on

    def _truth(self, test: truth_tests.Test, is_likely: bool, site: tuple[CodeType, int]) -> bool:
        self._visits[site] += 1
        if test.purpose is Purpose.ADDS:
            return test.going_on != (self._visits[site] == 2)  # the other way is taken once
        if test.purpose is Purpose.CHOOSES:
            return is_likely != self._takes_the_other_way(site)
        if test.purpose is Purpose.LEAVES or not test.going_on:
            return test.going_on
        if self._visits[site] <= (_OPEN_TURNS if test.purpose is Purpose.REPEATS else _MOST_TURNS):
            return True
        channel.caveat(
            f"The loop at {user_code.place()} ends on a value that a rehearsal does not compute. "
            f"It was left after {self._visits.pop(site) - 1:,} turns."
        )
        return False

    def _takes_the_other_way(self, site: tuple[CodeType, int]) -> bool:
        """The second time, and from the fourth on if that has done more work. A long batch may come at any."""
        works = self._works[site]
        if len(works) < 4:
            works.append(self._allocator.work_bytes())
        if len(works) < 4:
            return len(works) == 2
        return works[2] - works[1] > (works[3] - works[2]) * _MORE_WORK

    def _number(self, tensor: Tensor) -> float:
        bounds, operation = _bounds(tensor), values.running_operation()
        if operation is not None and not tensor.is_floating_point():  # a kernel sizes its result by it
            if operation[0].startswith("repeat_interleave"):
                self._tell_of_size(user_code.place(), bounds.high if bounds else None)
            return reads.usual_stand_in(tensor) if bounds is None else bounds.high
        found = sizes.set_by_this_read()
        if not found.trend:
            return (found.choices and _ordinary_token(tensor)) or reads.usual_stand_in(tensor)
        bound = None
        if bounds is not None and found.trend is not Trend.EITHER:
            # Not 0, with which `x[:-n]` would be empty.
            bound = bounds.high if found.trend is Trend.RISES else min(bounds.low or 1, bounds.high)
        if (place := user_code.place()) not in self._told:
            self._sized_lines |= dict.fromkeys(found.lines, (place, bound))
            operations.watcher = self._watch_for_guessed_size
        return reads.usual_stand_in(tensor) if bound is None else bound

    def _watch_for_guessed_size(self, result: Any) -> None:
        """A slice that is only decoded or printed costs nothing, so a size counts once the card computes with it."""
        if not isinstance(result, Tensor) or not ((result.is_floating_point() and result.dim()) or result.nbytes > MIB):
            return
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in user_code.stack())
        if guess := next(filter(None, map(self._sized_lines.get, lines)), None):
            self._tell_of_size(*guess)
            self._sized_lines = {line: other for line, other in self._sized_lines.items() if other != guess}
            if not self._sized_lines:
                operations.watcher = None

    def _tell_of_size(self, place: str, bound: int | None) -> None:
        self._told.add(place)
        tainted.note_guessed_shape()
        said = f"A tensor's size follows from a value that is read at {place}, and that a rehearsal does not compute."
        if bound is None:
            channel.doubt(f"{said} It has no known bound: give that size a fixed limit to get a verdict.")
        else:
            channel.caveat(f"{said} The one that needs most was taken, {bound:,}, so the real run may need less.")

    def _on_largest_shape(self, name: str) -> None:
        if self._modules.running or not reading.is_core_library(next(reading.frames())):
            tainted.note_guessed_shape()
            channel.caveat(
                f"In {self._place()}, the size of what `{name}` returns depends on values that a rehearsal "
                "does not compute. The largest possible was taken, so the real run may need less."
            )

    def was_just_read(self) -> bool:
        """Return whether no kernel has been launched since the script last read an unknown value."""
        return self._launches_at_last_read == driver.launches()

    def install(self) -> None:
        reads.stand_ins.choose = self._answer
        assumptions.listeners.append(self._on_largest_shape)
