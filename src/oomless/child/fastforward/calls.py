"""Keep a number traced through a call of `int`, `float`, or a function of `math` or NumPy."""

import math
import sys
from collections.abc import Callable
from typing import Any

from oomless.child.fastforward import traced
from oomless.child.fastforward.traced import is_live
from oomless.runtime.hooks.patching import relay

_MOST_ITEMS = 256  # of a table among the arguments


def _name_in_formulas(function: Any) -> str | None:
    if function is int or function is float:
        return str(function.__name__)
    name = str(getattr(function, "__name__", ""))
    owners = (module for module in (math, sys.modules.get("numpy")) if getattr(module, name, None) is function)
    return next((f"{module.__name__}.{name}" for module in owners if module), None)


def _as_list(value: Any) -> list[Any] | None:
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.ndim == 1
    if not (is_array or type(value) in (list, tuple)) or len(value) > _MOST_ITEMS:
        return None
    items = [traced.plain(traced.unboxed(item)) for item in value]
    return items if all(type(item) in (int, float) for item in items) else None


@relay
def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not any(map(is_live, args)) or (name := _name_in_formulas(function)) is None:
        return function(*args, **kwargs)
    tables = {at: _as_list(arg) for at, arg in enumerate(args) if not isinstance(traced.unboxed(arg), (int, float))}
    if None in tables.values():
        return function(*args)

    def with_tables(*numbers: Any) -> Any:
        rest = iter(numbers)
        return function(*(arg if at in tables else next(rest) for at, arg in enumerate(args)))

    form = f"{name}({', '.join(repr(tables[at]) if at in tables else '{}' for at in range(len(args)))})"
    numbers = (arg for at, arg in enumerate(args) if at not in tables)
    is_stepping = function is int or name.endswith(("floor", "ceil", "trunc", "round"))
    return traced.apply(sys._getframe(1), with_tables, form, *numbers, is_stepping=is_stepping)


class Members:
    """Stands for an array after `in`, which would compare a counter out of sight."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @relay
    def __contains__(self, item: Any) -> bool:
        if is_live(item) and (items := _as_list(self._array)) is not None:
            item.note_lookup(sys._getframe(1), set(items))
        return item in self._array
