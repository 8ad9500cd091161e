"""An empty tensor that is filled through a known permutation, as `pack_padded_sequence` inverts its order, is known."""

from typing import Any

import torch
from torch import Tensor

from oomless.child.device import kernels, shadows
from oomless.child.device.kernels import Kernel


def _blank_if_covered(target: Tensor, index: Tensor | None) -> None:
    """What it held before then does not matter."""
    if index is None or target.ndim != 1 or index.shape != target.shape or index.dtype is not torch.int64:
        return
    if shadows.is_known(target) or len(target) > shadows.size_limit(target.dtype):
        return
    if index.is_cpu or shadows.is_known(index):
        places = index if index.is_cpu else shadows.read(index)
        if len((places % len(target)).unique()) == len(target):
            shadows.write(target, torch.zeros((), device="cpu"))


def _scatter(original: Kernel, keys: Any, target: Tensor, axis: int, index: Tensor, source: Tensor) -> Any:
    _blank_if_covered(target, index)
    return original(keys, target, axis, index, source)


def _put(original: Kernel, keys: Any, target: Tensor, indices: list[Tensor | None], values: Any, *rest: Any) -> Any:
    if len(indices) == 1 and not any(rest[:1]):  # or else it adds to them
        _blank_if_covered(target, indices[0])
    return original(keys, target, indices, values, *rest)


def install() -> None:
    kernels.in_front_of("scatter_.src")(_scatter)
    kernels.in_front_of("_index_put_impl_")(_put)
