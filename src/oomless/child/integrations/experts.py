"""Mixtures of experts. A router's scores are unknown, so its choice is made up, as the one that needs most memory."""

import functools
import re
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import kernels, shadows
from oomless.child.device.kernels import Kernel
from oomless.child.process import taint
from oomless.child.script import user_code
from oomless.child.tracking.tracker import modules
from oomless.protocol.channel import channel
from oomless.protocol.events.process import RoutedToExperts

_MOST_EXPERTS = 2048
_ROUTING = re.compile(r"MoE|Moe|MOE|Router|Expert|Gating")
# By the code that chose: whether its load is even. Checkpointing runs it again where no module is followed.
_routers: dict[CodeType, bool] = {}


def _is_a_mixture(module: Any, options: int) -> bool:
    """By its name or its parts', or by a list of as many layers as one of its own gives scores."""
    parts = module._modules.values()
    has_list = any(isinstance(part, torch.nn.ModuleList) and len(part) == options for part in parts)
    has_gate = any(getattr(part, "out_features", None) == options for part in parts)
    is_named = _ROUTING.search(type(module).__name__) or any("expert" in name for name in module._modules)
    return bool(is_named) or (has_list and has_gate)


def _has_even_load(options: int) -> bool | None:
    """None if the running code is no router."""
    code = next(f.f_code for f in user_code.stack() if not f.f_globals.get("__name__", "").startswith("oomless."))
    inner = modules.running[-2:]
    if any(_is_a_mixture(module, options) for module in inner):
        # An expert with a capacity drops what is over it, and so an even load keeps the most.
        _routers[code] = any("capacity" in name for module in inner for name in vars(module))
    return _routers.get(code)


def choice(tokens: int, experts: int, each: int, is_even: bool) -> Tensor:
    """For each token, `each` different experts. Every expert is chosen, if there are tokens enough."""
    first = torch.arange(tokens, device="cpu") * each
    if not is_even:
        first[first >= experts] = 0
    return (first[:, None] + torch.arange(each, device="cpu")) % experts


@functools.cache
def _announce() -> None:
    channel.emit(RoutedToExperts())


def _make_up(indices: Tensor, scores: Tensor, axis: int, each: int) -> None:
    is_last_axis = scores.dim() >= 2 and axis in (-1, scores.dim() - 1)
    if not is_last_axis or not scores.is_floating_point() or not each <= scores.shape[-1] <= _MOST_EXPERTS:
        return
    if not each or shadows.is_known(indices) or (is_even := _has_even_load(scores.shape[-1])) is None:
        return
    channel.caveat(
        "Which experts a token goes to is not computed. The load that needs most was taken: "
        + ("the same for all." if is_even else "every expert gets a token, and the first ones get all the rest.")
    )
    _announce()
    taint.mark()
    shadows.write(indices, choice(indices.numel() // each, scores.shape[-1], each, is_even).view(indices.shape))


def _top(original: Kernel, keys: Any, scores: Tensor, each: int, axis: int = -1, *rest: Any) -> Any:
    best, indices = original(keys, scores, each, axis, *rest)
    _make_up(indices, scores, axis, each)
    return best, indices


def _best(original: Kernel, keys: Any, scores: Tensor, *rest: Any) -> Any:
    result = original(keys, scores, *rest)
    if rest and rest[0] is not None:
        _make_up(result if isinstance(result, Tensor) else result[1], scores, rest[0], 1)
    return result


def install() -> None:
    kernels.in_front_of("topk")(_top)
    for name in ("argmax", "max.dim"):
        kernels.in_front_of(name)(_best)
