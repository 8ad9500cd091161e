"""Keep a number traced where it leaves Python's arithmetic: in a tensor of one element, a length or a cosine."""

import contextlib
import functools
import itertools
import math
import operator
import sys
import weakref
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import kernels, shadows
from oomless.child.fastforward import state, traced
from oomless.child.fastforward.draws import LONGEST_ARRAY, draws
from oomless.child.fastforward.traced import is_live, plain, tape
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around, relay

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "iadd", "imod", "eq", "ne", "lt", "le", "gt", "ge")
_DRAWS: tuple[str, ...] = ("uniform_", "random_.from", "normal_", "exponential_", "multinomial", "poisson")
_DRAWS += ("bernoulli_.float", "bernoulli_.Tensor")
_MOST_OUTCOMES = 64
_ITEM_MARGIN = 1.1  # with which a jump stops short of a limit to a sum of uneven items
_item = Tensor.item
_generator = torch.Generator(device="cpu")


def _row(tensor: Tensor, is_filled: bool) -> Tensor:
    """Return an operand of a draw as one row on the host. What the draw writes over tells nothing."""
    row = (shadows.read(tensor) if tensor.is_cuda else tensor).detach().reshape(1, -1).clone()
    return row[:, :1].zero_() if is_filled else row


def _trace_shared_values(module: Any) -> None:
    """`multiprocessing.Value` is how a step reaches a loader's workers. It keeps its number in C."""
    stored = module.Synchronized.value

    def read(shared: Any) -> Any:
        value, number = stored.fget(shared), vars(shared).get("_traced")
        return number if is_live(number) and plain(number) == value else value

    def write(shared: Any, number: Any) -> None:
        stored.fset(shared, number)
        shared._traced = number

    module.Synchronized.value = property(read, write)


def _write_plainly(yaml: Any) -> None:
    """PyYAML knows a number by its exact type."""
    for writer in (yaml.SafeRepresenter, yaml.Representer):
        for kind in (traced.TracedInt, traced.TracedFloat):
            writer.add_representer(kind, lambda dumper, number: dumper.represent_data(plain(number)))


class Scalars:
    def __init__(self) -> None:
        self._tensors: dict[int, tuple[weakref.ref[Tensor], Any]] = {}  # by id: its value when it was last traced
        self._lengths: dict[int, Any] = {}  # the same for containers and arrays
        self.counters: set[int] = set()  # the ids of the tensors that are the loop's variables
        self.amounts: list[tuple[state.Place, Any]] = []  # that are variables, each with its units at the head
        self._is_patched = False

    def begin_turn(self) -> None:
        self._tensors, self._lengths, self.counters, self.amounts = {}, {}, set(), []

    def follow_length(self, subject: Any, number: Any) -> None:
        self._lengths[id(subject)] = number

    def traced_length(self, subject: Any, size: int) -> Any:
        number = self._lengths.get(id(subject))
        return number + (size - plain(number)) if is_live(number) else size

    def follow_tensor(self, tensor: Tensor, number: Any) -> None:
        self._tensors[id(tensor)] = weakref.ref(tensor), number
        if not self._is_patched:  # few scripts need it, and it slows all arithmetic a little
            self._is_patched = True
            for name in _OPERATORS:
                around(Tensor, f"__{name}__")(functools.partial(self._operate, getattr(operator, name)))
            for name in ("__setitem__", "fill_", "copy_"):
                around(Tensor, name)(self._store)
            around(Tensor, "item")(lambda original, tensor: self.number(tensor, original(tensor)))
            around(Tensor, "__bool__")(lambda original, tensor: bool(self.number(tensor, original(tensor))))

    def number(self, tensor: Any, otherwise: Any) -> Any:
        reference, number = self._tensors.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor or not is_live(number):
            return otherwise
        if getattr(tensor, "is_cuda", False) and not shadows.is_known(tensor):
            return otherwise
        if not (added := _item(tensor) - plain(number)):
            return number
        # A counter may have been added to in place. Anything may have been done to another tensor, as by a collective.
        return number + added if id(tensor) in self.counters or abs(added) < abs(plain(number)) / 1e6 else otherwise

    def _operate(self, function: Any, original: Any, tensor: Tensor, other: Any) -> Any:
        if (first := self.number(tensor, None)) is None:
            return original(tensor, other)
        second = self.number(other, other)  # before an operation in place
        result = original(tensor, other)
        if type(second) in traced.NUMBERS and result is not NotImplemented:
            with contextlib.suppress(ZeroDivisionError):  # a tensor takes that
                if is_live(number := function(first, second)):
                    self.follow_tensor(result, number)
        return result

    def _store(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if id(tensor) in self._tensors and args and is_live(number := self.number(args[-1], args[-1])):
            self.follow_tensor(tensor, number)
        return original(tensor, *args, **kwargs)

    def last_stored(self, tensor: Tensor, value: Any) -> Any:
        """Return this value of a tensor with its formula, unless something has changed it unseen."""
        reference, number = self._tensors.get(id(tensor), (lambda: None, None))
        return number if reference() is tensor and plain(number) == value else value

    def _draw(self, name: str, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with draws.left_alone():  # one kernel may call another
            result = original(keys, *args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor) and each is not result]
        is_row = result.ndim == 1 and 1 < len(result) <= LONGEST_ARRAY and result.is_cpu and not tensors
        if not (is_row or result.numel() == 1) or not draws.is_wanted or result.dtype is torch.bool:
            return result
        tensors += [] if is_row else [result]
        if not all(each.numel() <= _MOST_OUTCOMES and (each.is_cpu or shadows.is_known(each)) for each in tensors):
            return result
        given = [_row(each, is_filled=each is result) if isinstance(each, Tensor) else each for each in args]

        def sample(count: int) -> list[Any]:
            rows = (each.repeat(count, 1) if isinstance(each, Tensor) else each for each in given)
            values: list[Any] = kernels.op_named(name)(*rows, generator=_generator).flatten().tolist()
            return values

        arguments = [each.tolist() if isinstance(each, Tensor) else each for each in given]
        if is_row:
            result[0] = draws.first_of_many(_item(result[0]), arguments, sample)
            return result
        number = draws.follow(_item(result), arguments, sample)
        result.fill_(plain(number))
        self.follow_tensor(result, number)
        return result

    def install(self) -> None:
        """Called when the first loop is followed: TorchScript, which knows `math` by identity, has run by then."""
        torch.serialization.add_safe_globals([plain])  # which stands for a traced number in a checkpoint
        when_imported("yaml.representer", _write_plainly)
        for name in ("cos", "sin", "exp"):

            def function(original: Any, *args: Any, form: str = f"math.{name}({{}})") -> Any:
                return traced.apply(sys._getframe(2), original, form, *args) if tape.turn else original(*args)

            around(math, name)(function)
        for name, key in itertools.product(_DRAWS, ("CPU", "CUDA")):
            kernels.in_front_of(name, key)(functools.partial(self._draw, name))
        when_imported("multiprocessing.sharedctypes", _trace_shared_values)


scalars = Scalars()


@relay
def length(subject: Any, /) -> Any:
    """`len`, for the user's code. Python's own makes a plain number of what a `__len__` returns."""
    if torch.compiler.is_compiling():
        return len(subject)
    method = getattr(type(subject), "__len__", None)
    size = method(subject) if tape.turn and type(method) is FunctionType else len(subject)
    return size if is_live(size) else scalars.traced_length(subject, operator.index(size))


def total(value: Any, bank: Any) -> Any:
    """Return a sum over a container's items, such as their rows or bytes, as a function of how many there are."""
    if type(value) is not int or not issubclass(type(bank), state.CONTAINERS) or not (size := state.length_of(bank)):
        return value
    if not is_live(count := scalars.traced_length(bank, size)):
        return value
    each = value // size if value % size == 0 else math.ceil(value / size * _ITEM_MARGIN)
    return count * each + (value - size * each)
