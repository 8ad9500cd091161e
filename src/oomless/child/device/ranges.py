"""Bounds on integers that are unknown. A count of a mask's true elements is at most its size, whatever it holds."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import draws, shadows
from oomless.child.device.shadows import Range

# Given an op's result and then its operands, it returns the range of each result.
Rule = Callable[..., list[Range | None]]
_ROUNDING = 1.02  # an estimate is rounded up to a power of this, so that its noise leaves no trace in the allocator
_MASK = Range(0, 1, is_count=True)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def of(value: Any) -> Range | None:
    """Return the bounds of an integer, or of every element of an integer tensor. None if there are none."""
    if not isinstance(value, Tensor):
        return Range(value, value, is_count=True) if isinstance(value, int) else None
    if not _is_integer(value) or value.numel() == 0:
        return None
    if not value.is_cuda or shadows.is_known(value):
        low, high = (shadows.read(value) if value.is_cuda else value).long().aminmax()
        return Range(int(low), int(high), is_count=True)
    return shadows.range_of(value) or (_MASK if value.dtype is torch.bool else None)


def most_true(tensor: Tensor) -> int:
    """Return how many of its elements may be other than zero."""
    if shadows.is_known(tensor):
        return int(shadows.read(tensor).count_nonzero())
    if (sample := shadows.sample(tensor)) is not None:
        share = max(int(sample.count_nonzero()), 1) / len(sample)
        most = tensor.numel() * (share + draws.margin(share, len(sample)))
        return int(min(_ROUNDING ** math.ceil(math.log(most, _ROUNDING)) + 1, tensor.numel()))
    bounds = shadows.range_of(tensor)
    if bounds is None or bounds.most_true is None or 0 in tensor.stride():
        return int(tensor.numel())
    return int(min(bounds.most_true, tensor.numel()))


def _around(*operands: Any) -> Range | None:
    found = [bounds for operand in operands if (bounds := of(operand)) is not None]
    if len(found) < len(operands) or not found:
        return None
    return Range(min(r.low for r in found), max(r.high for r in found), all(r.is_count for r in found))


def _total(source: Tensor, terms: int) -> Range | None:
    if (each := of(source)) is None:
        return None
    terms = min(terms, most_true(source))
    return Range(min(each.low, 0) * terms, max(each.high, 0) * terms, each.is_count)


def _position(source: Tensor, axis: int | None) -> Range:
    """Where in a mask its first true element lies is a length. Where among scores the best one lies is a class."""
    size = source.numel() if axis is None or source.dim() == 0 else source.shape[axis]
    bounds = of(source)
    return Range(0, size - 1, is_count=bounds is not None and bounds.is_count)


def _arithmetic(operation: Callable[[int, int], int]) -> Rule:
    def rule(result: Tensor, left: Any, right: Any, alpha: int = 1) -> list[Range | None]:
        if (first := of(left)) is None or (second := of(right)) is None or alpha != 1:
            return [None]
        corners = [operation(a, b) for a in (first.low, first.high) for b in (second.low, second.high)]
        return [Range(min(corners), max(corners), first.is_count and second.is_count)]

    return rule


def _quotient(result: Tensor, left: Any, right: Any, **rounding: Any) -> list[Range | None]:
    divisor = of(right)
    return _arithmetic(lambda a, b: a // b)(result, left, right) if divisor and divisor.low > 0 else [None]


def _remainder(result: Tensor, left: Any, right: Any) -> list[Range | None]:
    divisor = of(right)
    return [Range(0, divisor.high - 1, is_count=False) if divisor and divisor.low > 0 else None]


def _clamped(result: Tensor, source: Tensor, low: Any = None, high: Any = None) -> list[Range | None]:
    bounds = of(source)
    if bounds is None:
        return [None if low is None or high is None else Range(int(low), int(high), is_count=False)]
    ends = torch.tensor([bounds.low, bounds.high], device="cpu").clamp(low, high)
    return [Range(int(ends[0]), int(ends[1]), bounds.is_count)]


def _both(result: Tensor, left: Any, right: Any) -> list[Range | None]:
    if result.dtype is not torch.bool:
        return [_around(0, left, right)]
    masks = [mask for mask in (left, right) if isinstance(mask, Tensor) and mask.is_cuda and mask.numel()]
    return [replace(_MASK, most_true=min(most_true(mask) * (result.numel() // mask.numel()) for mask in masks))]


def _marked(source: Tensor, value: Any, places: int) -> list[Range | None]:
    """As in a mask of the best few, whichever those are."""
    bounds = _around(source, value)
    return [bounds and replace(bounds, most_true=most_true(source) + places)]


def _put(result: Tensor, source: Tensor, indices: list[Tensor | None], value: Tensor, *rest: Any) -> list[Range | None]:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(rest[:1]) or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return [None]
    each = math.prod(size for axis, size in enumerate(source.shape) if axis not in given)
    return _marked(source, value, each * math.prod(torch.broadcast_shapes(*(at.shape for at in given.values()))))


def _exceeds(result: Tensor, source: Tensor, number: Any) -> list[Range | None]:
    """`mask.sum() > 0` says what `mask.any()` does."""
    bounds = of(source) if result.numel() == 1 else None
    return [replace(_MASK, asks="any") if bounds and bounds.is_count and bounds.high > number else None]


def _summed(result: Tensor, source: Tensor, *rest: Any, **options: Any) -> list[Range | None]:
    return [_total(source, source.numel() // result.numel())]


def _selected(result: Tensor, source: Tensor, *rest: Any, **options: Any) -> list[Range | None]:
    return [_around(source)]


def _ranked(result: Tensor, source: Tensor, dim: int = -1, *rest: Any, **options: Any) -> list[Range | None]:
    return [_around(source), _position(source, dim)]


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_named("max min amax amin index.Tensor index_select gather masked_select flip roll", _selected),
    **_named("max.dim min.dim sort.stable", _ranked),
    **_named("argmax argmin", lambda result, source, dim=None, *rest: [_position(source, dim)]),
    **_named("add.Tensor add_.Tensor", _arithmetic(lambda a, b: a + b)),
    **_named("sub.Tensor sub_.Tensor", _arithmetic(lambda a, b: a - b)),
    **_named("mul.Tensor mul_.Tensor", _arithmetic(lambda a, b: a * b)),
    **_named("div.Tensor_mode floor_divide", _quotient),
    **_named("clamp clamp_ clamp_min clamp_min_", _clamped),
    **_named("clamp_max clamp_max_", lambda result, source, high: _clamped(result, source, None, high)),
    **_named("bitwise_and.Tensor bitwise_and_.Tensor", _both),
    **_named("gt.Scalar ge.Scalar ne.Scalar", _exceeds),
    **_named(
        "scatter.value scatter_.value scatter.src scatter_.src",
        lambda result, source, dim, index, value: _marked(source, value, index.numel()),
    ),
    "_index_put_impl_": _put,
    "any": lambda result, source: [replace(_MASK, asks="any")],
    "all": lambda result, source: [replace(_MASK, asks="all")],
    "sum.dim_IntList": _summed,
    "count_nonzero.dim_IntList": lambda result, source, *rest: [
        Range(0, min(source.numel() // result.numel(), most_true(source)), is_count=True)
    ],
    "cumsum": lambda result, source, dim, **options: [_total(source, source.shape[dim] if source.dim() else 1)],
    "topk": lambda result, source, each, dim=-1, *rest: _ranked(result, source, dim),
    "maximum": _arithmetic(max),
    "minimum": _arithmetic(min),
    "remainder.Tensor": _remainder,
    "where.self": lambda result, condition, left, right: [_around(left, right)],
    "masked_fill_.Scalar": lambda result, source, mask, value: [_around(source, value)],
    "cat": lambda result, parts, *rest: [_around(*(part for part in parts if part.numel()))],
}


def of_results(rule: Rule, results: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Range | None]:
    """Return the range of each result of an op. Its operands must still have the contents that they had before it."""
    if not _is_integer(results[-1]) or results[0].numel() == 0:
        return []
    found = rule(results[0], *args, **kwargs)
    return [
        _fitted(bounds, result) if bounds and _is_integer(result) else None
        for bounds, result in zip(found, results, strict=True)
    ]


def of_copy(target: Tensor, source: Tensor) -> Range | None:
    bounds = of(source) if source.is_cuda and _is_integer(target) else None
    return bounds and _fitted(bounds if target.numel() == source.numel() else replace(bounds, most_true=None), target)


def _fitted(bounds: Range, tensor: Tensor) -> Range | None:
    """Return None where the tensor's type would wrap around."""
    low, high = (0, 1) if tensor.dtype is torch.bool else (torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max)
    return bounds if low <= bounds.low and bounds.high <= high else None
