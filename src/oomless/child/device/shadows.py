"""The contents of small tensors on the card, kept on the host. A storage with no shadow is unknown.

Looking a tensor up never gives its storage a Python object: that would raise its reference count, by which autograd
decides whether it may add a gradient in place.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from oomless.child.device import deferred
from oomless.child.device.deferred import Deferred, Layout

# Floats are nearly always weights and activations. Masks, indices and lengths get more room.
SMALL_FLOATS = 1 << 18
SMALL_INTEGERS = 1 << 22
_MOST_DEFERRED = 1 << 20  # elements that are computed on demand, at once

_SAMPLED = 1 << 18


@dataclass(frozen=True)
class Range:
    """What is known of every element of an unknown integer tensor."""

    low: int
    high: int
    is_count: bool  # made from masks, as a length is, and not a class or a token
    most_true: int | None = None  # in the whole storage
    asks: Literal["any", "all"] | None = None  # of a truth value that sums a mask up


address = torch._C._storage_address
# By storage: a host storage with the same bytes, a way to compute them, or their range.
known: dict[int, tuple[Any, "weakref.ref[Any]"]] = {}


class _Budget:
    """Bounds the RAM of large shadows, for a script that keeps all its batches on the card."""

    def __init__(self, total_bytes: int, free_below_bytes: int) -> None:
        self._left_bytes, self._free_below_bytes = total_bytes, free_below_bytes

    def _change(self, size_bytes: int) -> None:
        self._left_bytes += size_bytes

    def storage(self, size_bytes: int) -> Any:
        """Return a new one on the host, or None if too many are alive."""
        if size_bytes >= self._free_below_bytes and size_bytes > self._left_bytes:
            return None
        storage = torch.UntypedStorage(size_bytes, device="cpu")
        if size_bytes >= self._free_below_bytes:
            self._change(-size_bytes)
            weakref.finalize(storage, self._change, size_bytes).atexit = False
        return storage


_budget = _Budget(total_bytes=1 << 30, free_below_bytes=1 << 18)


def unwrapped(tensor: Tensor) -> Tensor:
    """Within `torch.func.grad` or `vmap`, a tensor has no storage but wraps one that has."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def size_limit(dtype: torch.dtype) -> int:
    """The most elements that a tensor can have and still carry its values."""
    return SMALL_FLOATS if dtype.is_floating_point else 0 if dtype.is_complex else SMALL_INTEGERS


def range_of(tensor: Tensor) -> Range | None:
    entry = known.get(address(tensor)) if tensor.layout is torch.strided else None
    return entry[0] if entry is not None and isinstance(entry[0], Range) else None


def contents(tensor: Tensor) -> Any:
    """Return its storage on the host or its Deferred, or None if it is unknown."""
    entry = known.get(address(tensor)) if tensor.layout is torch.strided else None
    # What is learned differs from the real run's as soon as a step is skipped.
    if entry is None or tensor.requires_grad or isinstance(entry[0], Range):
        return None
    shadow = entry[0]
    if isinstance(shadow, Deferred):
        return shadow if shadow.dtype is tensor.dtype else None
    return shadow if shadow.nbytes() == tensor.untyped_storage().nbytes() else None  # it may have been resized


def known_elements(tensor: Tensor) -> int:
    """How many different elements of it can be read at once: fewer than it has if it is expanded. -1 if unknown."""
    shadow = contents(tensor)
    if shadow is None:
        return 0 if tensor.numel() == 0 and tensor.layout is torch.strided else -1
    if isinstance(shadow, Deferred):
        return int(tensor.numel()) if tensor.numel() <= _MOST_DEFERRED else -1
    return int(min(tensor.numel(), shadow.nbytes() // tensor.element_size()))


def is_known(tensor: Tensor) -> bool:
    return known_elements(tensor) >= 0


def is_spread(tensor: Tensor) -> bool:
    """Large, but made from something small: better deferred than computed."""
    if tensor.numel() <= SMALL_FLOATS:
        return False
    return isinstance(contents(tensor), Deferred) or 0 <= known_elements(tensor) < tensor.numel()


def forget(tensor: Tensor) -> None:
    if tensor.layout is torch.strided:
        known.pop(address(tensor), None)


def forget_all(value: object) -> None:
    if isinstance(value, Tensor):
        forget(value)
    elif isinstance(value, (list, tuple)):
        for item in value:
            forget_all(item)


def _view(tensor: Tensor, storage: Any) -> Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def snapshot(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
    """Return a known tensor's present values, or if they have to be computed, a function that does so."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    shadow = known[address(tensor)][0]
    return functools.partial(shadow.read, Layout.of(tensor)) if isinstance(shadow, Deferred) else _view(tensor, shadow)


def read(tensor: Tensor) -> Tensor:
    """Return a known tensor's values on the host, not to be changed."""
    values = snapshot(tensor)
    return values if isinstance(values, Tensor) else values()


def sample(tensor: Tensor) -> Tensor | None:
    """Return the values at some places, always the same, of a tensor that is too large to read. None if unknown."""
    if not isinstance(shadow := contents(tensor), Deferred):
        return None
    generator = torch.Generator().manual_seed(0)
    places = [torch.randint(size, (_SAMPLED,), generator=generator, device="cpu") for size in tensor.shape]
    return deferred.Operand(shadow, Layout.of(tensor)).gather(places)


def _keep(tensor: Tensor, shadow: Any) -> None:
    key = address(tensor)
    if shadow is None:
        known.pop(key, None)
    else:
        known[key] = shadow, weakref.ref(tensor.untyped_storage(), lambda _: known.pop(key, None))


def _fills_its_storage(tensor: Tensor) -> bool:
    return bool(tensor.untyped_storage().nbytes() == tensor.nbytes)


def keep_whole(tensor: Tensor, shadow: Deferred | Range | None) -> None:
    """Say what all of a tensor holds. If its storage holds more, that becomes unknown."""
    _keep(tensor, shadow if shadow is not None and _fills_its_storage(tensor) else None)


def write(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor these values. The rest of its storage must be known already, or the whole stays unknown."""
    if tensor.numel() == 0:
        return
    fills = _fills_its_storage(tensor)
    shadow = _budget.storage(tensor.nbytes) if fills else contents(tensor)
    if isinstance(shadow, Deferred):
        shadow = shadow.written(Layout.of(tensor), value)
    elif shadow is not None:
        shadow = shadow if fills else shadow.clone()
        _view(tensor, shadow).copy_(value)
    _keep(tensor, shadow)


def can_defer(args: Sequence[Any]) -> bool:
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.is_cuda]
    return bool(tensors) and all(contents(tensor) is not None for tensor in tensors)


def defer(result: Tensor, function: Callable[..., Tensor], args: Sequence[Any]) -> None:
    """Let a large result of a pointwise op be computed where it is read. `can_defer(args)` must hold."""

    def operand(arg: Any) -> Any:
        if isinstance(arg, Deferred):
            return deferred.Operand(arg, Layout.of(result))
        if not isinstance(arg, Tensor) or not arg.is_cuda:
            return arg
        if arg.dim() == 0:  # stays a scalar, for the rules on types
            return read(arg)
        shadow = contents(arg)
        if not isinstance(shadow, Deferred):
            shadow = torch.empty(0, dtype=arg.dtype, device="cpu").set_(shadow)
        return deferred.Operand(shadow, Layout.of(arg.expand(result.shape)))

    keep_whole(result, deferred.pointwise(function, list(map(operand, args)), result))
