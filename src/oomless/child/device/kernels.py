"""Put a Python function in front of one of PyTorch's kernels.

This is done at the back end's dispatch key, below autograd: a TorchDispatchMode would change what autograd keeps.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from oomless.runtime.hooks.patching import relay

Kernel = Callable[..., Any]  # takes the dispatch keys, then the op's arguments

# Each is given an op's full name and its new CUDA kernel, and returns the kernel to register.
observers: list[Callable[[str, Kernel], Kernel]] = []
# Under a dispatch mode PyTorch finds any Python kernel of an op by its name, and gets the newest. So one of ours is
# called directly by the next: through PyTorch, that one would call itself.
_ours: dict[tuple[str, str, str], Kernel] = {}


@functools.cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")


def op_named(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def cuda_op_names() -> set[str]:
    """Those of other libraries have their namespace in front, as in `torchvision::nms`."""
    return {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")}


def _observed(name: str, kernel: Kernel) -> Kernel:
    for observe in observers:
        kernel = observe(name, kernel)
    return kernel


def replace(name: str, key: str, make: Callable[[Kernel], Kernel]) -> None:
    """Register `make(kernel)` in place of the op's present kernel."""
    namespace, _, name = (name if "::" in name else f"aten::{name}").partition("::")
    original = _ours.get((namespace, name, key)) or torch.library.get_kernel(f"{namespace}::{name}", key).call_boxed
    kernel = relay(make(original))
    _ours[namespace, name, key] = kernel = _observed(f"{namespace}::{name}", kernel) if key == "CUDA" else kernel
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that a kernel is overridden
        _library(namespace).m.impl(name, key, kernel, True)


def in_front_of(name: str, key: str = "CUDA") -> Callable[[Kernel], Kernel]:
    """Decorator form of `replace`: the function is handed the present kernel first."""

    def install(function: Kernel) -> Kernel:
        replace(name, key, lambda original: functools.partial(function, original))
        return function

    return install


def above(name: str, function: Kernel) -> None:
    """Like `in_front_of` on the host and the card, for a kernel that takes a lock which another thread may hold.

    That thread may want the GIL, to free a tensor. A kernel that was replaced is called with the GIL held, so this
    one stays in its place and is reached through the dispatcher, which lets go of it.
    """
    namespace, _, op = name.partition("::")
    original, key = torch._C._dispatch_find_schema_or_throw(name, "").redispatch_boxed, torch.DispatchKey.BackendSelect
    ours = relay(functools.partial(function, original))
    by_key: dict[Any, Kernel] = {torch.DispatchKey.CPU: ours, torch.DispatchKey.CUDA: _observed(name, ours)}

    @relay
    def select(keys: Any, *args: Any) -> Any:
        keys = keys.remove(key)
        return by_key.get(keys.highestPriorityTypeId(), original)(keys, *args)

    _library(namespace).m.impl(op, key, select, True)


def as_tensor(number: complex, other: Any) -> torch.Tensor:
    """The dispatcher turns the 2 of `x * 2` back into a number on its way into Python, and will not take it so."""
    if isinstance(other, torch.Tensor) and (other.dim() == 0 or not isinstance(number, int)):
        dtype = torch.result_type(other, number)
    else:
        dtype = torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float32
    return _scalar(number, dtype)


@functools.lru_cache(maxsize=256, typed=True)
def _scalar(number: complex, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=_widest(number), device="cpu").to(dtype)


def _widest(number: complex) -> torch.dtype:
    return torch.int64 if isinstance(number, int) else torch.float64 if isinstance(number, float) else torch.complex128
