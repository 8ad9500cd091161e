"""What is taken to be so where an operand is unknown. Each choice leads the script down the path that needs more."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import kernels, shadows
from oomless.child.device.kernels import Kernel

OPS = ("_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_")

# Told the name of each op whose result was given the largest size that it can have.
listeners: list[Callable[[str], None]] = []
true_share: contextvars.ContextVar[float | None] = contextvars.ContextVar("true_share", default=None)


@contextlib.contextmanager
def true_in(share: float) -> Iterator[None]:
    """For code that looks for rare elements: there are some, and they are this share of those that it lists."""
    token = true_share.set(share)
    try:
        yield
    finally:
        true_share.reset(token)


def note_largest_shape(name: str) -> None:
    for listener in listeners:
        listener(name)


def _assume(name: str, outcome: Callable[..., bool | None]) -> None:
    """Where the op's result is unknown, `outcome(*operands)` may still tell what every element of it is."""

    @kernels.in_front_of(name)
    def run(original: Kernel, keys: Any, *args: Any) -> Tensor:
        if name.endswith(".Tensor") and not isinstance(args[1], Tensor):
            args = args[0], kernels.as_tensor(args[1], args[0])
        result = original(keys, *args)
        if not shadows.is_known(result) and result.numel() <= shadows.size_limit(result.dtype):
            value = outcome(*args)
            if value is not None:
                shadows.write(result, torch.tensor(value, device="cpu"))
        return result


def _is_all(value: bool, operand: Any) -> bool:
    if not isinstance(operand, Tensor) or not operand.is_cuda or not shadows.is_known(operand):
        return False
    return bool((shadows.read(operand) == value).all())


def _assume_finite() -> None:
    """No step is skipped for overflow, and no check for NaN stops the run."""
    _assume("isnan", lambda tensor: False)
    _assume("eq.Tensor", lambda left, right: True if left is right else None)
    _assume("ne.Tensor", lambda left, right: False if left is right else None)
    _assume("eq.Scalar", lambda tensor, number: False if abs(number) == math.inf else None)
    _assume("ne.Scalar", lambda tensor, number: True if abs(number) == math.inf else None)

    @kernels.in_front_of(OPS[0])
    def unscale(original: Kernel, keys: Any, gradients: list[Tensor], *rest: Any) -> None:
        original(keys, gradients, *rest)  # leaves the flag for "found an infinity" at its known zero
        shadows.forget_all(gradients)


def _assume_logic() -> None:
    """True or anything is true: so a length limit ends generation although the tokens are unknown."""
    for name in ("bitwise_or.Tensor", "bitwise_and.Tensor"):
        deciding = "_or" in name

        def outcome(left: Any, right: Any, deciding: bool = deciding) -> bool | None:
            if deciding and torch.result_type(left, right) is not torch.bool:
                return None
            return deciding if _is_all(deciding, left) or _is_all(deciding, right) else None

        _assume(name, outcome)
    _assume("any", lambda tensor: None if true_share.get() is None else True)


def install() -> None:
    _assume_finite()
    _assume_logic()
