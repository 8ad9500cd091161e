"""Keep a number traced through a call of `int`, `float`, or a function of `math` or NumPy."""

import math
import sys
from collections.abc import Callable
from typing import Any

from oomless.child.fastforward import traced
from oomless.child.fastforward.traced import is_live
from oomless.runtime.hooks.patching import relay


def _name_in_formulas(function: Any) -> str | None:
    if function is int or function is float:
        return str(function.__name__)
    name = str(getattr(function, "__name__", ""))
    owners = (module for module in (math, sys.modules.get("numpy")) if getattr(module, name, None) is function)
    return next((f"{module.__name__}.{name}" for module in owners if module), None)


@relay
def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_live, args)) or (name := _name_in_formulas(function)) is None:
        return function(*args, **kwargs)
    return traced.call(sys._getframe(1), function, name, args, kwargs)


class Members:
    """Stands for an array after `in`, which would compare a counter out of sight."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @relay
    def __contains__(self, item: Any) -> bool:
        if is_live(item) and (items := traced.as_list(self._array)) is not None:
            item.note_lookup(sys._getframe(1), set(items))
        return item in self._array
