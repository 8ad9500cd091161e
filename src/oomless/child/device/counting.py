"""Ops whose kernels read a count back from the card and size their result by it. Those kernels cannot run here."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import assumptions, driver, kernels, ranges, shadows
from oomless.child.device.kernels import Kernel
from oomless.child.device.shadows import Range

_UNIQUE = ("_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive")
OPS = {*_UNIQUE, "nonzero", "nonzero.out"}


def _indices(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device=like.device)


def _can_be_counted(name: str, tensor: Tensor) -> bool:
    driver.synchronize()
    is_known = shadows.is_known(tensor)
    if not is_known and assumptions.true_share.get() is None and shadows.contents(tensor) is None:
        assumptions.note_largest_shape(name)
    return is_known


def _nonzero(original: Kernel, keys: Any, tensor: Tensor) -> Tensor:
    if _can_be_counted("nonzero", tensor):
        return shadows.read(tensor).nonzero().to(tensor.device)
    _in_order = tensor.new_empty(0 if tensor.is_contiguous() else tensor.numel())
    count = math.ceil(ranges.most_true(tensor) * (assumptions.true_share.get() or 1))
    places = _indices(tensor, tensor.dim(), count).t()
    shadows.keep_whole(places, Range(0, len(tensor) - 1, is_count=True) if tensor.dim() == 1 else None)
    return places


def _nonzero_into(original: Kernel, keys: Any, tensor: Tensor, *, out: Tensor) -> Tensor:
    found = tensor.nonzero()
    return out.resize_(found.shape).copy_(found)


def _unique(name: str, original: Kernel, keys: Any, tensor: Tensor, *rest: Any) -> Any:
    if not _can_be_counted(name, tensor):
        return _largest_unique(name, tensor, rest)
    _largest_unique(name, tensor, rest)  # for what it takes
    return tuple(part.to(tensor.device) for part in kernels.op_named(name)(shadows.read(tensor), *rest))


def _largest_unique(name: str, tensor: Tensor, rest: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The kernel makes its results for values that all differ, and then cuts them without giving memory back."""
    names = [each.name for each in kernels.op_named(name)._schema.arguments[1:]]
    given = dict(zip(names, rest, strict=False))
    dim, has_inverse, has_counts = given.get("dim"), given.get("return_inverse"), given.get("return_counts")
    rows = tensor.numel() if dim is None else tensor.shape[dim]
    is_sorted = dim is None and "consecutive" not in name
    if dim is None:  # a sorted copy, and for the inverse two tables of places
        scratch_bytes = is_sorted * (tensor.nbytes + (16 - 8 * bool(has_counts)) * rows * bool(has_inverse))
    else:  # the order of the rows, and a copy that has them first
        scratch_bytes = 8 * rows + tensor.nbytes * (not tensor.movedim(dim, 0).is_contiguous())
    _scratch = tensor.new_empty(scratch_bytes, dtype=torch.uint8)
    values = tensor.new_empty(rows if dim is None else tensor.shape)
    inverse = _indices(tensor, *((tensor.shape if dim is None else [rows]) if has_inverse else [0]))
    counts = _indices(tensor, rows if has_counts else 0)
    if is_sorted and (bounds := ranges.of(tensor)):
        for result in (values, counts):
            result.resize_(min(len(result), bounds.high - bounds.low + 1))
    return (values, inverse) if name == "_unique" else (values, inverse, counts)


def install() -> None:
    kernels.in_front_of("nonzero")(_nonzero)
    kernels.in_front_of("nonzero.out")(_nonzero_into)
    for name in _UNIQUE:
        kernels.in_front_of(name)(functools.partial(_unique, name))
