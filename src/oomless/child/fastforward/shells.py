"""Items on the host that a jump repeats. The script may move each to the card in place, so none stands twice."""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from oomless.child.fastforward import records, state

_DEEPEST, _MOST_ENTRIES = 4, 4096
_LEAST_ELEMENTS = 1024  # of an array that is worth it
_MOST_FIELDS = 500_000  # that one jump looks at


class _Maker:
    def __init__(self) -> None:
        self.fields = 0

    def shell(self, item: Any, depth: int = _DEEPEST) -> Any:
        """Return the item itself if it holds nothing large on the host. The memory stays shared."""
        if isinstance(item, nn.Module):
            return self._module(item, {}) if {each.is_cpu for each in item.parameters()} == {True} else item
        is_a_state_dict = type(item) in (dict, OrderedDict) and len(item) <= _MOST_ENTRIES
        fields = {} if not depth else item if is_a_state_dict else records.fields(item)
        self.fields += len(fields)
        changes = {key: self.shell(part, depth - 1) for key, part in fields.items()}
        may_change = not isinstance(item, tuple)
        if not any(changes[key] is not part or (may_change and _is_large(part)) for key, part in fields.items()):
            return item
        return type(item)(changes) if is_a_state_dict else records.replaced(item, changes)

    def _module(self, module: nn.Module, weights: dict[int, Any]) -> nn.Module:
        """`weights` has those that were made so far, since some may be tied."""
        self.fields += len(vars(module))
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), _buffers=dict(module._buffers), _parameters=dict(module._parameters))
        vars(twin)["_modules"] = {
            key: None if each is None else self._module(each, weights) for key, each in module._modules.items()
        }
        for key, weight in module._parameters.items():
            if type(weight) is nn.Parameter:
                twin._parameters[key] = weights.setdefault(id(weight), nn.Parameter(weight.data, weight.requires_grad))
        return twin


def _is_large(value: Any) -> bool:
    is_on_host = state.is_array(value) and getattr(value, "is_cpu", True) and not getattr(value, "is_nested", False)
    return is_on_host and math.prod(value.shape) >= _LEAST_ELEMENTS


def cycle(items: list[Any]) -> Iterator[Any]:
    """As `itertools.cycle`."""
    maker = _Maker()
    while maker.fields < _MOST_FIELDS and any(map(operator.is_not, shells := [*map(maker.shell, items)], items)):
        yield from shells
    yield from itertools.cycle(items)
