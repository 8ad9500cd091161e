"""Functions of torch's that make one number from a counter, as `bucketize` does. A forecast calls them too."""

import functools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import shadows
from oomless.child.fastforward import paths, traced
from oomless.child.fastforward.operands import is_small
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.traced import is_live, plain

_DRAWS = torch.Tag.nondeterministic_seeded
_CONVERSIONS = ("tensor", "as_tensor", "to", "cuda", "cpu", "clone", "detach", "long", "int", "float", "double")


@functools.cache
def _tags(name: str) -> set[torch.Tag]:
    op = getattr(torch.ops.aten, name, None) if hasattr(torch, name) and not name.endswith("_") else None
    return {tag for each in op.overloads() for tag in getattr(op, each).tags} if op else {_DRAWS}


def _by_torch(name: str, *arguments: Any, **options: Any) -> Any:
    tensors = (torch.tensor(each, device="cpu") for each in arguments)
    return getattr(torch, name)(*tensors, **options).numpy()[()]


paths.FUNCTIONS["by_torch"] = _by_torch


def follow(frame: FrameType, result: Tensor, form: str, operands: Sequence[Any], text: Callable[[Any], str]) -> None:
    """`form` is a call of a function of torch's or of a tensor's method. `text` gives an operand's formula."""
    name, _, arguments = form.removeprefix("{}.").partition("(")
    given, arguments = (operands[1:], arguments) if operands[0] is torch else (operands, "{}, " + arguments)
    if not given or (result.is_cuda and not shadows.is_known(result)):
        return
    if name in _CONVERSIONS and is_live(given[0]):
        scalars.follow_tensor(result, given[0])
        return
    is_computed = torch.Tag.pointwise in _tags(name) or any(type(each) is Tensor for each in given)  # unlike `ones(n)`
    if not is_computed or _DRAWS in _tags(name) or not all(map(is_small, given)):
        return
    formula = paths.checked(f"numpy.squeeze(by_torch({name!r}, {arguments.format(*map(text, given))})[()]")
    number = plain(result.item())
    scalars.follow_tensor(result, traced.conclude(frame, number, formula, given, not result.is_floating_point()))
