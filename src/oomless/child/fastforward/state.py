"""What a loop's state is made of: numbers, sizes and the positions of iterators, each with a name and a place."""

import array
import bisect
import collections
import contextlib
import enum
import functools
import gc
import itertools
import sys
import types
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from oomless.child.fastforward.traced import plain
from oomless.child.script import syntax, user_code

COUNTDOWNS: tuple[type, ...] = (type(iter(range(0))), type(iter([])), type(iter(())))
# The field that holds the count of each, if it has one.
WRAPPERS: dict[Any, int | None] = {
    enumerate: 0,
    itertools.count: 0,
    itertools.islice: 4,
    zip: None,
    map: None,
    itertools.chain: None,
}
WRAPPERS |= {itertools.cycle: None, itertools.zip_longest: None}
_LINKS = (tuple, types.FrameType, *map(type, gc.get_referents(itertools.tee(())[0])))  # to another iterator
ISLICE_NEXT, ISLICE_STOP = 1, 2  # its other fields
CONTAINERS = (dict, list, collections.deque, set, frozenset, tuple, bytearray, array.array)


class Kind(enum.Enum):
    NUMBER = enum.auto()
    SCALAR = enum.auto()  # a tensor that holds one number, as an optimizer counts its steps in
    AMOUNT = enum.auto()  # a date or the like, in its units
    LENGTH = enum.auto()  # of a container
    AXIS = enum.auto()  # of a tensor or an array
    LEFT = enum.auto()  # items that a built-in iterator has left, as a negative number, so that it counts up
    COUNT = enum.auto()  # of `enumerate` and its like
    STAMP = enum.auto()  # the key or counter of a bank's oldest or newest item
    TALLY = enum.auto()  # the sum of an array's, a list's or a dict's counts
    METER = enum.auto()  # a reading of ours, such as the clock


class Followed:
    """An object of ours that is part of the loop's state. Its public attributes are, and its numbers are variables."""

    def followed(self) -> Iterable[tuple[str, Any]]:
        return [(key, value) for key, value in vars(self).items() if not key.startswith("_")]


@dataclass(slots=True)
class Place:
    """Where a value is kept."""

    holder: Any
    key: Any
    outer: "Place | None" = None  # of a tuple, which has to be replaced as a whole
    written: Any = None  # the tuple that was last put here

    @property
    def is_a_name(self) -> bool:
        """Of a function or a module, and no attribute or item."""
        return type(self.holder) is types.FrameType or (type(self.holder) is dict and "__name__" in self.holder)

    def read(self) -> Any:
        """Return what is there now, or None."""
        holder, kind = self.holder, type(self.holder)
        if kind is dict:
            return holder.get(self.key)
        if kind is types.FrameType:
            with user_code.variables(holder) as names:
                return names.get(self.key)
        with contextlib.suppress(LookupError, AttributeError):
            if issubclass(kind, (dict, list)):
                return (dict if issubclass(kind, dict) else list).__getitem__(holder, self.key)
            return vars(holder)[self.key] if issubclass(kind, type) else object.__getattribute__(holder, str(self.key))
        return None

    def write(self, value: Any) -> None:
        holder, kind = self.holder, type(self.holder)
        if kind is types.FrameType:
            user_code.assign(holder, self.key, value)
        elif issubclass(kind, tuple) and self.outer is not None:
            items = list(self.outer.written or holder)
            items[self.key] = value
            with contextlib.suppress(TypeError):  # a tuple of C's making
                self.outer.written = tuple.__new__(kind, items)
                self.outer.write(self.outer.written)
        elif issubclass(kind, (dict, list)):
            with contextlib.suppress(IndexError):  # the same jump has shortened the list
                (dict if issubclass(kind, dict) else list).__setitem__(holder, self.key, value)
        elif issubclass(kind, type):
            type.__setattr__(holder, self.key, value)
        elif isinstance(self.key, str):
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(holder, self.key, value)


@dataclass(slots=True)
class Reading:
    kind: Kind
    value: Any
    place: Place | None = None
    subject: Any = None  # the container, tensor or iterator, or a number as NumPy's scalar
    axis: int = 0
    most: int | None = None  # of a length or a count

    @property
    def container(self) -> Any:
        return self.subject.whole if type(self.subject) is Slots else self.subject

    @contextlib.contextmanager
    def changing(self) -> Iterator[Any]:
        """Yield the container. A tuple is a list meanwhile, and a new one takes its place."""
        if type(self.subject) is not tuple or self.place is None:
            yield self.subject
            return
        self.subject = list(self.subject)
        self.place.write(())  # so that what is taken out is freed at once
        try:
            yield self.subject
        finally:
            self.subject = tuple(self.subject)
            self.place.write(self.subject)


class Names:
    """A number for each path from a frame to a value, the same in every snapshot."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Hashable], int] = {}
        self._paths: list[tuple[int, Hashable]] = [(0, "")]

    def of(self, outer: int, key: Hashable) -> int:
        number = self._numbers.get(path := (outer, key))
        if number is None:
            number = self._numbers[path] = len(self._paths)
            self._paths.append(path)
        return number

    def outer(self, name: int) -> int:
        return self._paths[name][0]

    def lineage(self, name: int) -> Iterator[int]:
        while name:
            yield name
            name = self.outer(name)

    def keys(self, name: int) -> list[str]:
        outer, key = self._paths[name]
        return [*self.keys(outer), *([key] if isinstance(key, str) else [])] if name else []


def attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


@functools.cache
def slots_of(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def fields(value: Any) -> dict[str, Any]:
    """Return an object's attributes, those in slots too."""
    found = dict(attributes(value))
    kind: Any = type(value)
    for member in slots_of(kind):
        with contextlib.suppress(AttributeError):
            found[member.__name__] = member.__get__(value)
    return found


def inner_iterators(iterator: Any) -> list[Any]:
    """Return the iterators that a built-in one, or a generator that is waiting, takes its items from."""
    parts = gc.get_referents(iterator)
    parts += [inner for part in parts if type(part) in _LINKS for inner in gc.get_referents(part)[:64]]
    return [part for part in parts if hasattr(type(part), "__next__")]


class SpareKey:
    """Stands in a dict for a key that a skipped step would have added. Elsewhere it is the real key that it copies."""

    is_apart = False  # while we use it, and always in an OrderedDict, which looks each key up as it iterates

    def __hash__(self) -> int:
        return id(self) if self.is_apart else super().__hash__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self).__bases__[1], (type(self).__bases__[1](self),)


@functools.cache
def built_in_base(kind: type) -> Any:
    """Of a container. Its methods run no code of the script's."""
    return next(base for base in CONTAINERS if issubclass(kind, base))


def length_of(container: Any) -> int:
    kind: Any = type(container)
    return int(built_in_base(kind).__len__(container))


def range_of_keys(container: dict[Any, Any]) -> range:
    keys = [key for key in map(plain, dict.keys(container)) if type(key) is int] or [0]
    low, high = min(keys), max(keys)
    return range(low, min(high + 1, low + sys.maxsize))


def is_array(value: Any) -> bool:
    kind: Any = type(value)
    return is_kind_of_array(kind)


@functools.cache
def is_kind_of_array(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(kind, torch.Tensor) or (numpy is not None and kind in (numpy.ndarray, numpy.memmap))


def is_kind_of_frame(kind: type) -> bool:
    return kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas")


# By holder and key: True, None, or whether a weight trains and its size. Any other value is left out.
Flags = dict[int, dict[Hashable, Any]]


def flips(before: Flags, after: Flags) -> set[tuple[int, Hashable, Any]]:
    """Return what has changed. Of a holder that is new, only weights count; a None only if the user's code names it."""
    found: set[tuple[int, Hashable, Any]] = set()
    for holder, now in after.items():
        if (then := before.get(holder)) != now:
            for key in {*now, *(then or ())}:
                states = now.get(key, False), (then or {}).get(key, False)
                is_switch = True in states or (None in states and syntax.is_named([str(key)]))
                if states[0] != states[1] and (tuple in map(type, states) or (then is not None and is_switch)):
                    found.add((holder, key, states[0]))
    return found


@dataclass
class Slots:
    """The part that is in use of a list which began as `[None] * size`."""

    whole: list[Any]

    def __len__(self) -> int:
        places = range(len(self.whole))
        return bisect.bisect_left(places, True, 1, key=lambda at: list.__getitem__(self.whole, at) is None)
