"""Find the tensors in a value, and the allocator's block of each."""

from collections import UserDict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from oomless.child.device.shadows import unwrapped


def stored_in(value: Any) -> Iterator[Any]:
    """What a container stores. None of its own code is run: a lazy mapping or a proxy may do anything when asked."""
    kind = type(value)
    if issubclass(kind, UserDict):
        return stored_in(vars(value).get("data"))
    if issubclass(kind, dict):
        return iter(dict.values(value))
    if kind is list:
        return list.__iter__(value)
    base: Any = next((each for each in (list, tuple, set, deque) if issubclass(kind, each)), None)
    return base.__iter__(value) if base else iter(())


def _is_flat(value: Any) -> bool:
    """Return whether its first 100 items are numbers or texts."""
    return all(issubclass(kind, (int, float, str)) for kind in set(map(type, islice(stored_in(value), 100))))


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """The tensors on the card in a value and its plain containers."""
    if issubclass(type(value), Tensor):
        if value.is_cuda and value.layout is torch.strided:
            yield unwrapped(value)
    elif depth and not _is_flat(value):
        for item in stored_in(value):
            yield from tensors_in(item, depth - 1)


def block_of(tensor: Tensor) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor)  # this rank's shard of a DTensor
    try:
        return int(tensor.data_ptr() - tensor.storage_offset() * tensor.element_size())
    except RuntimeError:  # a subclass that only wraps other tensors
        return 0
