"""Large host tensors whose contents do not matter: weights, and what was copied back from the card.

A placeholder tensor is an ordinary one whose pages were never touched. It reads as zeros and takes no RAM.
"""

import functools
import mmap
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import driver, kernels, ram, shadows
from oomless.child.device.kernels import Kernel
from oomless.runtime.hooks.patching import around

_LARGE_FILE_BYTES = 1 << 30
_MAP_NORESERVE = 0x4000  # which Python names only from 3.13 on
_storages: dict[int, "weakref.ref[Any]"] = {}


def is_large(tensor: Tensor) -> bool:
    return bool(tensor.numel() > shadows.SMALL_FLOATS and tensor.is_floating_point())


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and shadows.address(tensor) in _storages


def is_placeholder_storage(storage: Any) -> bool:
    return storage._cdata in _storages


def adopt_storage(storage: Any) -> None:
    key = storage._cdata
    if key not in _storages:
        driver.make_placeholder(storage.data_ptr(), storage.nbytes())
        _storages[key] = weakref.ref(storage, lambda _: _storages.pop(key, None))
        ram.count(storage.nbytes(), storage)


def adopt(tensor: Tensor) -> bool:
    """Make a host tensor a placeholder, unless it shares its storage with values that are real."""
    if is_placeholder(tensor):
        return True
    if tensor.untyped_storage().nbytes() != tensor.nbytes:
        return False
    adopt_storage(tensor.untyped_storage())
    return True


def new(shape: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    adopt(tensor)
    return tensor


def _has_become_placeholder(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and is_large(tensor) and adopt(tensor)


def _skip_initialisation() -> None:
    def initialise(original: Any, tensor: Any = None, *args: Any, **kwargs: Any) -> Any:
        return tensor if _has_become_placeholder(tensor) else original(tensor, *args, **kwargs)

    for name in ("uniform_", "normal_", "trunc_normal_", "orthogonal_"):
        around(torch.nn.init, name)(initialise)
    for name in ("kaiming_uniform_", "kaiming_normal_", "xavier_uniform_", "xavier_normal_"):
        around(torch.nn.init, name)(initialise)

    # `weight.data.normal_()`. Random numbers that are data stay real.
    def method(original: Any) -> Any:
        @functools.wraps(original)
        def fill(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_name
            is_weight = isinstance(tensor, torch.nn.Parameter) or "init" in caller or "reset_param" in caller
            if (is_placeholder(tensor) or (is_weight and caller != "__init__")) and _has_become_placeholder(tensor):
                return tensor
            return original(tensor, *args, **kwargs)

        return fill

    for name in ("uniform_", "normal_"):
        setattr(Tensor, name, method(getattr(Tensor, name)))


def _copy_as_placeholders() -> None:
    """Changes of type and layout, and loading one set of weights over another, all come down to these two ops."""

    @kernels.in_front_of("copy_", "CPU")
    def copy(original: Kernel, keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            source = kernels.as_tensor(source, None)
        elif target.shape == source.shape and is_large(target) and is_placeholder(source) and adopt(target):
            return target
        return original(keys, target, source, non_blocking)

    @kernels.in_front_of("cat", "CPU")
    def cat(original: Kernel, keys: Any, parts: list[Tensor], *rest: Any) -> Tensor:
        if any(map(is_placeholder, parts)):
            outline = torch.cat([torch.empty_like(part, device="meta") for part in parts], *rest)
            if is_large(outline):
                return new(outline.shape, outline.dtype)
        return original(keys, parts, *rest)


def _map_without_reserving() -> None:
    """Linux refuses a private mapping of a file that is larger than the RAM, and a checkpoint's shard may be."""

    @around(torch.UntypedStorage, "from_file")
    def from_file(original: Any, filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        if shared or nbytes < _LARGE_FILE_BYTES:
            return original(filename, shared, nbytes)
        with open(filename, "rb") as file:
            mapped = mmap.mmap(file.fileno(), nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()


def install() -> None:
    ram.return_large_blocks()
    _skip_initialisation()
    _copy_as_placeholders()
    _map_without_reserving()
