"""Copies between the host and the card: the only places where a value, true or tainted, reaches the script."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import driver, kernels, lookalikes, placeholders, ram, ranges, shadows
from oomless.child.device.kernels import Kernel
from oomless.child.device.operations import operations
from oomless.child.process import taint

OPS = {"copy_", "_local_scalar_dense"}
_FOLLOWED_BYTES = 1024  # a smaller copy would not fill the RAM in a million steps


def usual_stand_in(tensor: Tensor) -> float:
    """Return a value that is finite and safe to divide by. A mask selects all that it can, and a count is its most."""
    if tensor.is_floating_point() or tensor.is_complex():
        return 0.5
    if tensor.dtype is torch.bool:
        return bool(tensor.numel() > 1)
    bounds = ranges.of(tensor)
    if bounds is None:
        return 1
    return bounds.high if bounds.is_count else max(min(1, bounds.high), bounds.low)


class StandIns:
    """What the script is told in place of unknown values."""

    def __init__(self) -> None:
        self.choose: Callable[[Tensor], float] = usual_stand_in

    def of(self, tensor: Tensor) -> float:
        taint.mark()
        return self.choose(tensor)


stand_ins = StandIns()
before_each_upload: list[Callable[[Tensor], None]] = []  # given the tensor on the host


def _is_count(tensor: Tensor) -> bool:
    bounds = ranges.of(tensor)
    return bounds is not None and bounds.is_count


def _to_host(original: Kernel, keys: Any, target: Tensor, source: Tensor, non_blocking: bool) -> None:
    driver.answer_reads(True)
    try:
        original(keys, target, source, non_blocking)
    finally:
        driver.answer_reads(False)
    is_known = shadows.is_known(source)
    is_placeholder = not is_known and placeholders.is_large(target)
    if not is_placeholder and target.nbytes >= _FOLLOWED_BYTES and target.nbytes == target.untyped_storage().nbytes():
        ram.count(target.nbytes, target.untyped_storage(), is_pretended=False)
    if is_known:
        target.copy_(shadows.read(source))
        return
    value = stand_ins.of(source)
    is_class = type(value) is int and value == 1 and target.numel() > 1 and not _is_count(source)
    if is_placeholder:
        placeholders.adopt(target)
    elif (is_class or source.is_floating_point()) and target.numel() > 1 and (recipe := lookalikes.recipe_for(source)):
        target.copy_(recipe())
    elif target.is_floating_point() and target.dim() >= 2:  # logits: a metric may divide by the count of each class
        target.copy_(torch.randn(target.shape, generator=lookalikes.generator, device="cpu"))
    elif is_class:
        target.copy_(torch.randint(2, target.shape, generator=lookalikes.generator, device="cpu"))
    else:
        target.fill_(value)


def _to_card(original: Kernel, keys: Any, target: Tensor, source: Tensor, non_blocking: bool) -> None:
    value = None
    for hook in before_each_upload if source.is_cpu else ():
        hook(source)
    if source.is_cuda:
        elements = -1 if shadows.is_spread(source) else shadows.known_elements(source)
        if elements >= 0 and target.numel() <= max(elements, shadows.size_limit(target.dtype)):
            value = shadows.read(source)
    elif source.is_cpu and target.numel() <= shadows.size_limit(source.dtype):
        is_weight = source.requires_grad or isinstance(source, torch.nn.Parameter)
        value = (
            None if is_weight or source.layout is not torch.strided or placeholders.is_placeholder(source) else source
        )
    original(keys, target, source, non_blocking)
    if operations.captured is not None:
        operations.captured.add(shadows.address(target))
        shadows.forget(target)
    elif value is not None:
        shadows.write(target, value)
    elif source.dim() and shadows.can_defer([source]) and not target.is_complex():
        shadows.defer(target, lambda values: values, [source])
    else:
        shadows.keep_whole(target, ranges.of_copy(target, source))


def _is_between_unknown_floats(target: Tensor, source: Tensor) -> bool:
    """Return whether a copy leaves nothing to note. Casts of activations are the commonest op in mixed precision."""
    if not (source.is_cuda and target.is_cuda and target.is_floating_point()) or operations.captured is not None:
        return False
    return shadows.address(source) not in shadows.known and shadows.address(target) not in shadows.known


def install() -> None:
    @kernels.in_front_of("copy_")
    def copy(original: Kernel, keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            source = kernels.as_tensor(source, None)
        elif _is_between_unknown_floats(target, source):
            return original(keys, target, source, non_blocking)
        (_to_card if target.is_cuda else _to_host)(original, keys, target, source, non_blocking)
        return target

    @kernels.in_front_of("_local_scalar_dense")
    def item(original: Kernel, keys: Any, tensor: Tensor) -> Any:
        driver.synchronize()
        return shadows.read(tensor).item() if shadows.is_known(tensor) else stand_ins.of(tensor)
