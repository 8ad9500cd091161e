"""The contents of small tensors on the card, kept on the host. A storage with no shadow is unknown.

Looking a tensor up never gives its storage a Python object: that would raise its reference count, by which autograd
decides whether it may add a gradient in place.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

# Floats are nearly always weights and activations. Masks, indices and lengths get more room.
SMALL_FLOATS = 1 << 18
SMALL_INTEGERS = 1 << 22

address = torch._C._storage_address
known: dict[int, tuple[Any, "weakref.ref[Any]"]] = {}


def size_limit(dtype: torch.dtype) -> int:
    """The most elements that a tensor can have and still carry its values."""
    return SMALL_FLOATS if dtype.is_floating_point else 0 if dtype.is_complex else SMALL_INTEGERS


def is_known(tensor: Tensor) -> bool:
    # What is learned differs from the real run's as soon as a step is skipped.
    return tensor.layout is torch.strided and (
        (address(tensor) in known and not tensor.requires_grad) or tensor.numel() == 0
    )


def forget(tensor: Tensor) -> None:
    if tensor.layout is torch.strided:
        known.pop(address(tensor), None)


def forget_all(value: object) -> None:
    if isinstance(value, Tensor):
        forget(value)
    elif isinstance(value, (list, tuple)):
        for item in value:
            forget_all(item)


def contents(tensor: Tensor) -> Any:
    """The host storage behind a known tensor."""
    if tensor.numel() == 0:
        return torch.UntypedStorage(0, device="cpu")
    return known[address(tensor)][0]


def view(tensor: Tensor, storage: Any) -> Tensor:
    """A host tensor over `storage`, laid out as `tensor` is on the card."""
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def read(tensor: Tensor) -> Tensor:
    return view(tensor, contents(tensor))


def keep(tensor: Tensor, storage: Any) -> None:
    key = address(tensor)
    known[key] = storage, weakref.ref(tensor.untyped_storage(), lambda _: known.pop(key, None))


def write(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor these values. The rest of its storage must be known already, or the whole stays unknown."""
    if tensor.numel() == 0:
        return
    if address(tensor) in known:
        storage = contents(tensor).clone()
    elif tensor.untyped_storage().nbytes() == tensor.nbytes:
        storage = torch.UntypedStorage(tensor.nbytes, device="cpu")
    else:
        return
    view(tensor, storage).copy_(value)
    keep(tensor, storage)
