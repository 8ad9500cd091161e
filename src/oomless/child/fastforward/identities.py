"""Tell the models that steps call apart. Those that steps make anew, as a copy or as `model[:2]`, count as one."""

import itertools
import weakref
from collections.abc import Hashable

from torch.nn import Module
from torch.nn.parameter import is_lazy


def _build(model: Module) -> tuple[object, ...]:
    weights = (weight for layer in model.modules() for weight in layer._parameters.values() if weight is not None)
    return type(model), *(weight.numel() for weight in weights if not is_lazy(weight))


class Identities:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # by id
        self._passing: dict[Hashable, int] = {}  # by the build of models that have gone
        self._counter = itertools.count()

    def of(self, model: Module) -> int:
        if id(model) not in self._numbers:
            build = _build(model)
            self._numbers[id(model)] = self._passing.get(build, next(self._counter))
            weakref.finalize(model, self._forget, id(model), build).atexit = False
        return self._numbers[id(model)]

    def _forget(self, identity: int, build: Hashable) -> None:
        self._passing.setdefault(build, self._numbers.pop(identity))
