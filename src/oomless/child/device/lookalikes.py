"""Stand-ins for unknown probabilities and orders. A script may check that those add up to one, or look a rank up.

The host gets what the same op makes of random scores. On the card the result stays unknown.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import kernels, shadows
from oomless.child.device.kernels import Kernel

Recipe = Callable[[], Tensor]
_MAKERS = ("_softmax", "_log_softmax", "sigmoid", "sort.stable", "topk")  # of their last result
generator = torch.Generator(device="cpu")
_recipes: dict[int, tuple[Recipe, torch.dtype, "weakref.ref[Any]"]] = {}  # by storage


def recipe_for(tensor: Tensor) -> Recipe | None:
    if tensor.layout is not torch.strided or (entry := _recipes.get(shadows.address(tensor))) is None:
        return None
    whole, part = entry[0], (tensor.shape, tensor.stride(), tensor.storage_offset())
    return (lambda: whole().as_strided(*part)) if entry[1] is tensor.dtype else None


def _keep(tensor: Tensor, make: Recipe) -> None:
    key, shape, strides = shadows.address(tensor), tensor.shape, tensor.stride()

    def whole() -> Tensor:
        values = make()
        return values.new_empty_strided(shape, strides).copy_(values)

    _recipes[key] = whole, tensor.dtype, weakref.ref(tensor.untyped_storage(), lambda _: _recipes.pop(key, None))


def _make(name: str, original: Kernel, keys: Any, scores: Tensor, *rest: Any, **options: Any) -> Any:
    result, shape = original(keys, scores, *rest, **options), scores.shape
    rest = (rest[0], False) if "softmax" in name else rest  # the host does not widen its type

    def make() -> Tensor:
        made = kernels.op_named(name)(torch.randn(shape, generator=generator, device="cpu"), *rest, **options)
        return made if isinstance(made, Tensor) else made[-1]

    if 1 < scores.numel() <= shadows.SMALL_INTEGERS:
        _keep(result if isinstance(result, Tensor) else result[-1], make)
    return result


def _join(original: Kernel, keys: Any, parts: list[Tensor], *axis: int) -> Any:
    joined = original(keys, parts, *axis)
    if _recipes and not any(axis) and parts[-1].numel() and (last := recipe_for(parts[-1])):
        rows = len(joined)
        _keep(joined, lambda: (values := last())[torch.arange(rows, device="cpu") % len(values)])
    return joined


def _exp(original: Kernel, keys: Any, logs: Tensor) -> Any:
    result = original(keys, logs)
    if recipe := recipe_for(logs):
        _keep(result, lambda: recipe().exp())
    return result


def install() -> None:
    for name in _MAKERS:
        kernels.in_front_of(name)(functools.partial(_make, name))
    kernels.in_front_of("cat")(_join)
    kernels.in_front_of("exp")(_exp)
