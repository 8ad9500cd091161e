"""An item with a few fields: a tuple, a list, a dict or an object such as a dataclass."""

import functools
import types
from collections.abc import Mapping
from typing import Any

from oomless.child.fastforward import state

_MOST_FIELDS = 32


@functools.cache
def _is_a_plain_class(kind: Any) -> bool:
    """Its attributes are all that there is to an object."""
    is_native = any(each.__new__ is not object.__new__ or hasattr(each, "__del__") for each in kind.__mro__)
    return kind is types.SimpleNamespace or not (is_native or state.slots_of(kind))


def fields(item: Any) -> Mapping[Any, Any]:
    """Return them by place or name. Anything else has none."""
    kind: Any = type(item)
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(item)) if len(item) <= _MOST_FIELDS else {}
    found = item if kind is dict else state.attributes(item) if _is_a_plain_class(kind) else {}
    return found if len(found) <= _MOST_FIELDS else {}


def replaced(item: Any, changes: Mapping[Any, Any]) -> Any:
    """Return a record like this one. No code of the script's runs."""
    kind: Any = type(item)
    merged = {**fields(item), **changes}
    if issubclass(kind, (dict, list, tuple)):
        return merged if kind is dict else getattr(kind, "_make", kind)(merged.values())
    vars(record := kind.__new__(kind)).update(merged)
    return record
