"""Follow a variable through what the user's code computes from it, where a traced number is not asked.

Native code takes it for a plain number in `5e4 <= step`, `f"{step}"` or `edges.searchsorted(step)`. The script computes
those as it always does. The result gets a formula if the operation has no side effect and its operands are small.
"""

import contextlib
import functools
import inspect
import itertools
import math
import re
import sys
import time
import weakref
from collections.abc import Hashable, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from oomless.child.fastforward import amounts, extents, paths, stages, state, torch_calls, traced
from oomless.child.fastforward.clock import WALL_ORIGIN_SECONDS, clock
from oomless.child.fastforward.contents import contents
from oomless.child.fastforward.moments import Moment
from oomless.child.fastforward.operands import (
    ASKING,
    TABLES,
    UNKNOWN,
    frozen,
    held,
    is_known,
    is_small,
    keys_of,
    listed,
    on_host,
    written,
)
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.stores import is_store, stores
from oomless.child.fastforward.tables import tables
from oomless.child.fastforward.thresholds import thresholds
from oomless.child.fastforward.traced import TracedInt, is_bystander, is_live, is_tracing, plain, tape, unboxed
from oomless.child.fastforward.trims import trims
from oomless.child.script import user_code
from oomless.runtime.hooks.patching import around

_CALL_BY_NAME = re.compile(r"{}\.(\w+)\(")  # of a method, or of a module's function
_ORIGIN = 1  # in units: a constant of each type, which is the same in every turn
_MOST_KEYS = 64  # a larger table in which a step finds its key holds rows, and no schedule


def _is_asked(form: str, operands: Sequence[Any]) -> bool:
    """Return whether traced numbers have seen to this. A float on the left does not ask an int on its right."""
    if form.startswith("{}["):
        return not any(map(expressions.is_derived, operands))  # `tables` follows an index
    is_call = form.startswith("{}(") and any(operands[0] is each for each in ASKING)
    kinds = [type(each) for each in operands[is_call:] if each is not UNKNOWN]
    pairs = itertools.permutations(kinds, 2) if is_call else itertools.pairwise(kinds)
    return {*kinds} <= {*traced.NUMBERS} and (float, TracedInt) not in pairs and not form.startswith(("{}.", "''"))


def _is_unseen(value: Any, form: str, operands: Sequence[Any]) -> bool:
    """Return whether a function that takes no note of traced numbers has made this number of one."""
    if type(unboxed(value)) not in (int, float) or not _CALL_BY_NAME.match(form):
        return False
    module = operands[0].__name__ if type(operands[0]) is ModuleType else None
    return is_bystander(module) and module != "random"


def _module_called(form: str, operands: Sequence[Any]) -> object:
    """Return the name of the module whose code this operation runs, as far as its operands tell."""
    called = operands[0]
    if call := _CALL_BY_NAME.match(form):
        called = inspect.getattr_static(called, call[1], None)
    return called.__module__ if type(called) is FunctionType else type(called).__module__


def _is_only_shown(value: Any, form: str, operands: Sequence[Any]) -> bool:
    is_call = form.startswith("{}(") or _CALL_BY_NAME.match(form)
    return value is None and bool(is_call) and is_bystander(_module_called(form, operands))


def _is_users_call(form: str, operands: Sequence[Any]) -> bool:
    is_function = form.startswith("{}(") and type(operands[0]) is FunctionType
    return is_function and operands[0].__code__.co_filename in user_code.trees


def _is_search(value: Any, operands: Sequence[Any]) -> bool:
    return (value is None or type(value) is re.Match) and (operands[0] is re or type(operands[0]) is re.Pattern)


@functools.cache
def _is_a_package(module: str) -> bool:
    return traced.is_users_package(module)


class Expressions:
    def __init__(self) -> None:
        self._derived: dict[int, tuple[Any, str, Any]] = {}  # by id: a value, its formula, and its number if it has one
        self._twins: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # the same, of one on the card: its contents
        self._named: dict[str, list[Any]] = {}  # the numbers that each text was made from
        self._found: dict[Hashable, set[Any]] = {}  # keys, by the place of their lookup
        self._oldest: dict[Hashable, int] = {}  # the same, of a dict that grows
        self._turn = 0
        self._parts: dict[Hashable, Any] = {}  # results that an operation around them has yet to take

    def is_derived(self, value: Any) -> bool:
        return id(value) in self._derived

    def part(self, key: Hashable) -> Any:
        return self._parts.pop(key, UNKNOWN)

    def follow(self, frame: FrameType, value: Any, form: str, key: Hashable, operands: Sequence[Any]) -> Any:
        """`value` is `form.format(*operands)`. With a `key`, it is an operand in its turn."""
        self._catch_up()
        operands = [self._twin_of(scalars.number(each, each)) for each in operands]
        if form.startswith("{}.") and type(operands[0]) is Moment and is_live(vars(operands[0]).get("reading")):
            operands[0] = self._derive(frame, *operands[0].original())
        if tape.operands is not None:
            lengths = (scalars.traced_length(each, 0) for each in operands if id(each) in tables.growing)
            tape.operands += [each.formula for each in (*operands, *lengths) if is_live(each)]
        if tape.touched is not None:
            tape.touched.update(map(id, (value, *operands)))
        for amount in (each for each in operands if scalars.amounts and amounts.is_amount(each)):
            self._find_variable(frame, amount)
        contents.note(form, value, operands)
        thresholds.note(traced.site_of(frame), form, operands)
        stores.note(traced.site_of(frame), form, value, operands)
        if form.startswith(("{}[{}]", "{}[({},", "{}[{},")):
            tables.note_index(*operands[:2])
        if form == "{}[{}]":
            value = tables.entry(frame, operands[0], operands[1], value)
        if form in ("{}[{}:]", "{}[:{}]") and type(value) in (list, tuple, Tensor):
            trims.note(traced.site_of(frame), operands[1])
        if ", :{}" in form and state.is_array(value) and len(cuts := list(filter(is_live, operands))) == 1:
            tape.steps.append((traced.site_of(frame), length := cuts[0] + 0))  # as in `batch[:, :length]`
            self._hand_on(value, form, [length])
        self._hand_on(value, form, operands)
        if followed := [each for each in operands if is_live(each) or id(each) in self._derived]:
            is_torchs = _CALL_BY_NAME.match(form) and (operands[0] is torch or any(map(is_live, operands)))
            if type(value) is Tensor and value.numel() == 1 and is_torchs:
                torch_calls.follow(frame, value, form, operands, self._text)
            tape.modules.add(_module_called(form, operands))
            for table in (each for each in operands if issubclass(type(each), TABLES)):
                self._note_lookups(frame, table, followed)
                if type(table) is dict and id(table) in tables.growing and type(followed[0]) is TracedInt:
                    self._note_window(frame, plain(next(iter(table), None)), followed[0])
            stages.note_labels(frame, operands)
            is_lost = value is not None and not is_live(value) and not _is_asked(form, operands)
            if is_lost and (row := on_host(value)) is not None:
                self._follow_on_host(frame, value, row, form, operands)
            elif is_lost and is_small(value) and self._is_repeatable(value, form, operands):
                value = self._derive(frame, value, self._formula(form, operands), operands, form.endswith(".item()"))
            elif is_lost and _is_unseen(value, form, operands):
                value = self._derive(frame, value, paths.OPAQUE, operands)
            elif _is_search(value, operands):
                tape.note(frame, paths.checked(f"({self._formula(form, operands)} is None)"), value is None)
            elif is_lost:
                for operand in followed:
                    stages.note_mask(frame, frozen(operand), self._text(operand))
        if key is not None:
            is_attribute = form.startswith("{}.") and "(" not in form
            is_kept = is_attribute and (is_store(value) or _is_a_package(type(value).__module__))
            self._parts[key] = value if is_kept else held(self._twin_of(scalars.number(value, value)), is_attribute)
        return value

    def _hand_on(self, value: Any, form: str, operands: Sequence[Any]) -> None:
        """Mark the numbers that this operation may have taken for sizes. The user's functions tell for themselves."""
        if type(value) is bool or is_live(value):
            return
        parts = [part for each in operands for part in (each[:8] if type(each) in (tuple, list) else [each])]
        numbers = [each for each in parts if type(each) is TracedInt]
        named = [number for each in parts if type(each) is str for number in self._named.get(each, ())]
        if type(value) is str and (numbers or named):
            self._named[value] = numbers + named
        elif (numbers or named) and not (_is_only_shown(value, form, operands) or _is_users_call(form, operands)):
            for number in numbers:
                number.is_handed_on = number.is_an_argument = True
            for number in named:  # as in `getattr(model, f"stage{number}")`
                number.is_an_argument = True

    def _twin_of(self, value: Any) -> Any:
        reference, twin = self._twins.get(id(value), (None, None))
        return twin if reference is not None and reference() is value else value

    def _follow_on_host(self, frame: FrameType, value: Tensor, twin: Tensor, form: str, operands: list[Any]) -> None:
        """To hold a tensor on the card would change when it is freed."""
        operands = [each if (row := on_host(each)) is None else row for each in operands]
        if any(type(each) is Tensor and each.ndim for each in operands) and self._is_repeatable(twin, form, operands):
            self._derive(frame, twin, self._formula(form, operands), operands)
            self._twins[id(value)] = weakref.ref(value), twin

    def _find_variable(self, frame: FrameType, amount: Any) -> None:
        """The step may have added to it since the head."""
        for place, number in scalars.amounts if id(amount) not in self._derived else ():
            if place.read() is amount and is_live(number):
                count = number + (amounts.units(amount) - plain(number))
                self._derive(frame, amount, f"amount({written(amounts.like(amount, _ORIGIN))}, {count.formula})")

    def _catch_up(self) -> None:
        if self._turn != tape.turn:
            self._turn, self._derived, self._parts, self._twins, self._named = tape.turn, {}, {}, {}, {}

    def _tell_the_time(self, original: Any, *args: Any) -> Any:
        """`strftime`, `localtime` or `gmtime`. Given no time, they would read the system's clock."""
        frame, is_text = sys._getframe(2), original.__name__ == "strftime"
        if len(args) != is_text or not (is_tracing() and user_code.is_users(frame)):
            return original(*args)
        self._catch_up()
        seconds, split = clock.read(WALL_ORIGIN_SECONDS), time.localtime if is_text else original
        date, formula = split(plain(seconds)), f"time.{split.__name__}({traced.text(seconds)})"
        if is_text:
            return self._derive(frame, original(*args, date), f"time.strftime({written(args[0])}, {formula})")
        return self._derive(frame, date, formula)

    def install(self) -> None:
        for name in ("strftime", "localtime", "gmtime"):
            around(time, name)(self._tell_the_time)

    def _note_lookups(self, frame: FrameType, table: Any, followed: list[Any]) -> None:
        """A path that has found a key stands only for the keys that were found so far."""
        keys = {plain(part) for key in keys_of(table) for part in (key if type(key) is tuple else [key])}
        for at, operand in enumerate(followed):
            kinds, site = (str,) if type(operand) is str else (int, float), (traced.site_of(frame), at)
            if not isinstance(operand, kinds) or not (alike := {key for key in keys if type(key) in kinds}):
                continue
            is_found, formula = plain(operand) in alike, self._text(operand)
            if is_found and len(keys) > _MOST_KEYS and site not in self._found:
                continue
            found = self._found.setdefault(site, set())
            found.update(alike & {plain(operand)})
            tape.note(frame, paths.checked(formula), is_found, set(found) if is_found else alike)

    def _note_window(self, frame: FrameType, oldest: Any, key: Any) -> None:
        """As in `kept.pop(step - 100, None)`, which does nothing until the key comes to the dict's oldest."""
        if type(oldest) is int and self._oldest.setdefault(traced.site_of(frame), oldest) == oldest > plain(key):
            tape.note(frame, f"({key.formula} >= {oldest})", False)

    def _is_repeatable(self, value: Any, form: str, operands: Sequence[Any]) -> bool:
        """Try it with the operands that a forecast can have. Another function, or a method that changes one, fails."""
        with contextlib.suppress(Exception):
            known = {at: frozen(each) for at, each in enumerate(operands) if is_known(each)}
            trial = paths.compiled(form.format(*(f"x[{at}]" for at in range(len(operands)))))
            return bool(listed(eval(trial, {"x": known})) == listed(value))
        return False

    def _text(self, operand: Any) -> str:
        if id(operand) in self._derived:
            return self._derived[id(operand)][1]
        if is_live(operand):
            return str(operand.formula) if operand.box is None else f"numpy.asarray({operand.formula})[()]"
        return written(operand)

    def _formula(self, form: str, operands: Sequence[Any]) -> str:
        return f"({form.removesuffix('.item()').format(*map(self._text, operands))})"  # a forecast has many at once

    def _derive(
        self, frame: FrameType, value: Any, formula: str, operands: Sequence[Any] = (), is_item: bool = False
    ) -> Any:
        is_boxed = state.is_array(value) and math.prod(value.shape) == 1
        number = value.item() if is_boxed else plain(value)
        if type(unboxed(number)) in (bool, int, float):
            numbers = [self._derived[id(each)][2] if id(each) in self._derived else each for each in operands]
            whole = f"numpy.squeeze({formula})[()]" if is_boxed or is_item else formula
            number = traced.conclude(frame, number, paths.checked(whole), numbers, type(unboxed(number)) is int)
            if not is_boxed:
                return number
        elif type(value) is str and (size := extents.file_bytes(value)):  # what is read from it may set a size
            traced.conclude(frame, size, paths.checked(f"(file_bytes({formula}) or {size})"), [], True)
        self._derived[id(value)] = value, formula, number
        return value


expressions = Expressions()
