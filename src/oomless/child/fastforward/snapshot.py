"""Read the state that a loop can reach, through the built-in types' own methods, so no code of the script's runs."""

import collections
import ctypes
import functools
import gc
import inspect
import itertools
import operator
import queue
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from oomless.child.device import shadows
from oomless.child.fastforward import amounts, queues, stack, stamps
from oomless.child.fastforward.phases import switch_of
from oomless.child.fastforward.shelves import ALL, Shelves
from oomless.child.fastforward.state import (
    CONTAINERS,
    COUNTDOWNS,
    ISLICE_STOP,
    WRAPPERS,
    Flags,
    Followed,
    Kind,
    Names,
    Place,
    Reading,
    Slots,
    SpareKey,
    attributes,
    built_in_base,
    fields,
    inner_iterators,
    is_kind_of_array,
    is_kind_of_frame,
    range_of_keys,
    slots_of,
)
from oomless.child.fastforward.traced import NUMBERS, is_bystander, plain, unboxed
from oomless.child.script import syntax, user_code

_MOST_ITEMS = 64  # of a list that is looked into; a longer one is data
_MOST_ENTRIES = 1024  # of a dict
_FEWEST_KEYS = 2
_MOST_NAMES = 32  # a dict that has grown, but to no more, may only be getting its counters one by one
_MOST_OBJECTS = 100_000
_DEEPEST = 24
_ATOMS = {str, bytes, bool, type(None), torch.dtype, torch.device, torch.Size, torch.nn.Parameter, range}
_NUMBERS = set(NUMBERS)
_SETTINGS = {*NUMBERS, bool, str, type(None)}
_REGISTRIES = {dict, set, collections.OrderedDict}
_HOLDERS = ("Namespace", "SimpleNamespace", "UserDict", "UserList", "ChainMap", "_local")  # of the script's values
_CODE = (types.FrameType, types.MethodType, types.FunctionType, types.CellType, functools.partial)


class Snapshot:
    """It holds the script's objects, so it must be gone before the script goes on."""

    def __init__(self, names: Names, growing: set[int], stand_ins: dict[int, Any]) -> None:
        self.readings: dict[int, Reading] = {}
        self.followed: dict[int, Followed] = {}
        self.tables: dict[int, Any] = {}  # lists and the like, in which a loop may look its batches up
        self.dictionaries: list[dict[Any, Any]] = []  # too large to look into
        self.attached: dict[int, torch.Tensor] = {}  # to a graph
        self.cache_room = 0  # entries that the small caches of `lru_cache` can still take
        self.flags: Flags = {}
        self.switches: dict[int, Hashable] = {}  # of all that the user's code names
        self.settings: dict[int, Place] = {}  # the numbers, flags and texts that a function of the user's may set
        self._names, self._growing, self._stand_ins = names, growing, stand_ins
        self._seen: set[int] = set()
        self._waiting: collections.deque[tuple[int, Any, Place | None, int]] = collections.deque()

    def add(self, key: Hashable, value: Any) -> None:
        """Take in all that a root leads to. A value is named by the first root, and by the shortest path from that."""
        waiting, seen, stand_ins = self._waiting, self._seen, self._stand_ins
        waiting.append((self._names.of(0, key), value, None, 0))
        while waiting and len(seen) < _MOST_OBJECTS:
            name, value, place, depth = waiting.popleft()
            if (identity := id(value)) in seen or depth >= _DEEPEST:
                continue
            if identity in stand_ins:
                waiting.append((name, stand_ins.pop(identity), place, depth))
            else:
                seen.add(identity)
                kind: Any = type(value)
                _reader(kind)(self, name, value, place, depth + 1)

    def leave_out(self, names: set[int]) -> None:
        """These, and all that was found through them."""
        for found in (self.readings, self.settings, self.flags, self.switches) if names else ():
            for name in [name for name in found if not names.isdisjoint(self._names.lineage(name))]:
                del found[name]

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def add_frame(self, depth: int, frame: types.FrameType) -> None:
        if user_code.is_users(frame):
            self.add(("globals", frame.f_globals.get("__name__")), Globals(frame.f_globals))
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function's, with variables of its own
            self.add((depth, id(frame.f_code)), frame)

    def _take(self, name: int, holder: Any, items: Iterable[tuple[Any, Any]], depth: int, at: Any = None) -> None:
        flags = self.flags.setdefault(name, {})
        for key, value in items:
            kind = type(value)
            label = key if type(key) is str or type(key) is int else id(key)
            if is_named := type(key) is str and syntax.is_named([key]):
                self.switches[self._names.of(name, label)] = switch_of(value)
            if kind in _SETTINGS and _may_be_set(holder, key):
                self.settings[self._names.of(name, label)] = Place(holder, key)
            if kind in _NUMBERS or (is_named and type(unboxed(value)) in _NUMBERS):
                box = getattr(value, "box", None) if kind in _NUMBERS else value
                reading = Reading(Kind.NUMBER, unboxed(value), Place(holder, key, at), box)
                self.readings[self._names.of(name, label)] = reading
            elif is_named and amounts.is_amount(value):
                reading = Reading(Kind.AMOUNT, amounts.units(value), Place(holder, key, at), value)
                self.readings[self._names.of(name, label)] = reading
            elif kind not in _ATOMS:
                if id(value) not in self._seen:
                    self._waiting.append((self._names.of(name, label), value, Place(holder, key, at), depth))
            elif kind is str and is_named:  # such as a prompt that grows
                self.readings[self._names.of(name, label)] = Reading(Kind.AXIS, len(value), Place(holder, key), value)
            elif value is True or value is None:
                flags[label] = value
            elif kind is torch.nn.Parameter:
                flags[label] = value.requires_grad, value.numel()

    def _followed(self, name: int, value: Any, place: Place | None, depth: int) -> None:
        self.followed[name] = value
        if (items := id(vars(value).get("items"))) != id(None):  # the iterator that it stands in for
            self._stand_ins.pop(items, None)
            if "items" not in dict(value.followed()):  # it is read ahead, so a jump must not move what it takes from
                self._seen.add(items)
                own, inner = attributes(vars(value)["items"]), self._names.of(name, ("own",))
                self._take(inner, own, [each for each in own.items() if type(each[1]) in _SETTINGS], depth)
                self._take_defaults(inner, vars(value)["items"])
        self._take(name, vars(value), value.followed(), depth)

    def _object(self, name: int, value: Any, place: Place | None, depth: int) -> None:
        kind: Any = type(value)
        if torch.utils.data.Dataset in kind.__mro__:
            self.tables[name] = value
        own = fields(value) if slots_of(kind) else attributes(value)
        if threading.local in kind.__mro__:
            own = threading.local.__getattribute__(value, "__dict__")
        items = list(own.items())
        if "_modules" in own:  # with a dozen empty registries of PyTorch's
            items = [(key, each) for key, each in items if type(each) not in _REGISTRIES or each or key[0] != "_"]
        self._take(name, value if slots_of(kind) else own, items, depth)
        if is_users_class(kind):
            self._take(name, None, [("__class__", kind)], depth)
            self._take_defaults(name, value)

    def _take_defaults(self, name: int, value: Any) -> None:
        """Of its class. It gets an attribute of its own when one is first set."""
        for key, default in vars(type(value)).items():
            if type(default) in _SETTINGS and _may_be_set(value, key):
                self.settings.setdefault(self._names.of(name, key), Place(value, key))

    def _bystander(self, name: int, value: Any, place: Place | None, depth: int) -> None:
        kind, own = type(value), attributes(value)
        if kind.__module__.startswith(("pandas", "datasets.arrow_dataset")):
            self.tables[name] = value
            if is_kind_of_frame(kind):
                self.readings[self._names.of(name, 0)] = Reading(Kind.AXIS, len(value.index), place, value)
        elif (
            issubclass(kind, queue.Queue)
            and queues.is_own(value)
            and isinstance(items := own.get("queue"), (list, collections.deque))
        ):
            self.readings[name] = Reading(Kind.LENGTH, len(items), None, items, most=value.maxsize or None)
        elif kind.__name__ == "Synchronized" and type(plain(number := value.value)) in (int, float):
            self.readings[name] = Reading(Kind.NUMBER, number, Place(value, "value"))
        elif kind is functools._lru_cache_wrapper and 0 < ((info := value.cache_info()).maxsize or 0) <= _MOST_ENTRIES:
            self.cache_room += info.maxsize - info.currsize
        else:
            self._take(name, None, [item for item in own.items() if issubclass(type(item[1]), Followed)], depth)

    def _code(self, name: int, value: Any, place: Place | None, depth: int) -> None:
        kind, take = type(value), functools.partial(self._take, name, depth=depth)
        if kind is types.FrameType:
            with user_code.variables(value) as own:
                take(value, list(own.items()))
        elif kind is types.MethodType:
            take(None, [(0, value.__self__), (1, value.__func__)])
        elif kind is functools.partial:
            take(None, enumerate((value.func, value.args, value.keywords)))
        elif kind is types.FunctionType:
            if (value.__closure__ or value.__defaults__) and value.__code__.co_filename in user_code.trees:
                take(None, enumerate((*(value.__closure__ or ()), value.__defaults__)))
            if vars(value):
                take(vars(value), vars(value).items())
        elif kind is types.CellType:
            take(value, [("cell_contents", contents) for contents in gc.get_referents(value)])
        elif issubclass(kind, types.ModuleType):
            if attributes(value).get("__file__") in user_code.trees:
                self._waiting.append((name, Globals(vars(value), is_running=False), None, depth))
        elif kind is Globals:
            if id(value.names) not in self._seen:
                self._seen.add(id(value.names))
                take(value.names, value.items())
            self._seen.discard(id(value))
        elif is_users_class(value):
            take(value, [item for item in vars(value).items() if item[0][:2] != "__" and not _is_a_method(item[1])])

    def _array(self, name: int, array: Any, place: Place | None, depth: int) -> None:
        is_tensor = type(array) is torch.Tensor
        is_plain = is_tensor and not array.is_nested and shadows.unwrapped(array) is array
        if issubclass(type(array), torch.Tensor) and not is_plain:
            return
        if is_tensor and array.requires_grad and not array.is_leaf:
            self.attached[name] = array
        for axis, size in enumerate(shape := array.shape):
            self.readings[self._names.of(name, axis)] = Reading(Kind.AXIS, size, place, array, axis)
        if len(shape) == 1 and not (is_tensor and array.is_cuda):
            self.tables[name] = array
        if not is_tensor or shape.numel() != 1 or place is None or place.key == "num_batches_tracked":
            return
        may_count = array.dtype in (torch.int64, torch.int32) or (
            array.dtype is torch.float32 and (array.is_cuda or not shape) and not array.requires_grad
        )
        if may_count and (array.is_cpu or (array.is_cuda and shadows.is_known(array))):
            value = (shadows.read(array) if array.is_cuda else array).item()
            self.readings[name] = Reading(Kind.SCALAR, plain(value), place, array)

    def _container(self, name: int, container: Any, place: Place | None, depth: int) -> None:
        kind: Any = type(container)
        base = built_in_base(kind)
        size = base.__len__(container)
        if kind is not base and (own := attributes(container)):
            self._take(self._names.of(name, ("own",)), own, list(own.items()), depth)
        if base not in (tuple, frozenset) or (kind is tuple and _is_a_window(container, place)):
            most = container.maxlen if kind is collections.deque else None
            self.readings[name] = Reading(Kind.LENGTH, size, place, container, most=most)
        if base is dict and size >= _FEWEST_KEYS and type(next(reversed(dict.keys(container)))) is not str:
            self._whole_keys(name, container)
        if base is list and size > _MOST_ITEMS:
            filled = self._names.of(name, -1)
            if filled in self._growing or list.__getitem__(container, -1) is None:
                self.readings[filled] = Reading(Kind.LENGTH, len(slots := Slots(container)), None, slots, most=size)
        is_of_layers = place is not None and place.key == "_modules"  # each new one changes the steps
        is_left_out = name in self._growing and not (base is dict and (size <= _MOST_NAMES or is_of_layers))
        if base in (dict, list) and size:
            values = functools.partial(dict.values if base is dict else list.__iter__, container)
            is_long = size > (_MOST_ENTRIES if base is dict else _MOST_ITEMS)
            if is_left_out or is_long or self._names.of(name, ALL) in self._growing:
                is_left_out |= self._has_shelves(name, values)
        if base is dict and size and name in self._growing and self._names.of(name, ALL) not in self.readings:
            self._newest_log(name, next(reversed(dict.values(container))), depth)
        if is_left_out:
            for each in stamps.in_records(container, name, self._names):
                each.add_to(self.readings)
            return
        if base in (list, tuple):
            if size > 8 and not (place and type(place.holder) is dict and "_modules" in place.holder):
                self.tables[name] = container
            if size <= _MOST_ITEMS:
                self._take(name, container, enumerate(base.__iter__(container)), depth, place)
        elif size <= _MOST_ENTRIES and base is not collections.deque:
            self._take(name, container, list(dict.items(container)) if base is dict else (), depth)
        elif base is dict:
            self.dictionaries.append(container)

    def _newest_log(self, name: int, entry: Any, depth: int) -> None:
        """Steps may add to it, as in `losses[epoch].append(loss)`. Under its key it would be another in each epoch."""
        if type(entry) is list and entry and type(entry[0]) in _NUMBERS:
            self._waiting.append((self._names.of(name, ("newest", "entry")), entry, None, depth))

    def _has_shelves(self, name: int, values: Callable[[], Iterable[Any]]) -> bool:
        if (all_ := Shelves.among(values)) is not None:
            self.readings[self._names.of(name, ALL)] = Reading(Kind.LENGTH, len(all_), None, all_, most=all_.most)
        return all_ is not None

    def _whole_keys(self, name: int, container: dict[Any, Any]) -> None:
        """Keys that rise may be a window on the steps. Those in no order, as of rows, end with their range."""
        newest = [plain(key) for key in itertools.islice(reversed(dict.keys(container)), 8)]
        if any(type(key) is not int and not issubclass(type(key), SpareKey) for key in newest):
            return
        if any(type(key) is not int for key in newest):
            self.readings[name].most = len(range_of_keys(container)) if isinstance(newest[0], int) else None
        elif newest == sorted(newest, reverse=True):
            stamps.of(container, stamps.KEYS, name, self._names).add_to(self.readings)
        elif name in self._growing and newest != sorted(newest):
            self.readings[name].most = len(range_of_keys(container))

    def _iterator(self, name: int, iterator: Any, place: Place | None, depth: int) -> None:
        if type(iterator) in COUNTDOWNS or (type(iterator) is itertools.repeat and operator.length_hint(iterator)):
            self.readings[name] = Reading(Kind.LEFT, -operator.length_hint(iterator), subject=iterator)
            return
        take = functools.partial(self._take, name, depth=depth)
        if (field := WRAPPERS.get(type(iterator))) is not None:
            count: ctypes.c_ssize_t = stack.field(iterator, field)
            stop = stack.field(iterator, ISLICE_STOP).value if type(iterator) is itertools.islice else -1
            self.readings[name] = Reading(Kind.COUNT, count.value, subject=iterator, most=None if stop < 0 else stop)
        frame = getattr(iterator, "gi_frame", None)
        if frame is not None and not is_bystander(frame.f_globals.get("__name__")):
            take(None, [("frame", frame)])
        take(None, enumerate(inner_iterators(iterator)))
        if type(iterator) is itertools.cycle:  # it keeps what it has handed out
            take(None, [("kept", part) for part in gc.get_referents(iterator) if type(part) is list])


@dataclass(frozen=True)
class Globals:
    names: dict[str, Any]
    is_running: bool = True

    def items(self) -> list[tuple[str, Any]]:
        """A project may have hundreds of modules, and a step can change only what some function names."""
        items = [item for item in self.names.items() if not item[0].startswith("__")]
        if self.is_running:
            return items
        own = syntax.words_in_functions(user_code.trees[self.names["__file__"]])
        return [item for item in items if item[0] in own or syntax.is_taken_from_a_module([item[0]])]


@functools.cache
def _reader(kind: type) -> Callable[..., None]:
    """Return the method of a snapshot that takes in a value of this type."""
    if is_kind_of_array(kind):
        return Snapshot._array
    if issubclass(kind, CONTAINERS):
        return Snapshot._container
    if issubclass(kind, Followed):
        return Snapshot._followed
    if kind in (*COUNTDOWNS, *WRAPPERS, types.GeneratorType, filter) or kind.__module__ == "itertools":
        return Snapshot._iterator
    if kind in (*_CODE, Globals) or issubclass(kind, (types.ModuleType, type)):
        return Snapshot._code
    return Snapshot._bystander if _is_left_alone(kind) else Snapshot._object


def _may_be_set(holder: Any, key: Any) -> bool:
    """By what makes a batch, which reaches no running function's own variables. A model has too many."""
    if type(holder) is types.CellType:
        return True
    is_closed = type(holder) is types.FrameType or (type(holder) is dict and "_modules" in holder)
    return type(key) is str and not is_closed and syntax.is_named_in_a_function([key])


def _is_a_window(items: tuple[Any, ...], place: Place | None) -> bool:
    """A tuple that the user's code may make anew with one more tensor, as in `(*past, state)[-64:]`."""
    is_named = place is not None and type(place.key) is str and syntax.is_named([place.key])
    return is_named and all(type(item) is torch.Tensor and item.is_cuda for item in items[-2:])


def _is_a_method(value: Any) -> bool:
    """One that keeps nothing from call to call."""
    if type(value) is not types.FunctionType or vars(value) or value.__code__.co_freevars not in ((), ("__class__",)):
        return False
    return {dict, list}.isdisjoint(map(type, value.__defaults__ or ()))


def _is_left_alone(kind: type) -> bool:
    module = str(kind.__module__)
    if any(str(base.__module__).startswith(("rich.", "tqdm.")) for base in kind.__mro__):
        return True
    return (is_bystander(module) or module.startswith("oomless.child")) and kind.__name__ not in _HOLDERS


@functools.cache
def is_users_class(kind: type) -> bool:
    module = vars(kind).get("__module__")
    return module == "__main__" or attributes(sys.modules.get(str(module))).get("__file__") in user_code.trees
