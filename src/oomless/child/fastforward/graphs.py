"""The autograd graphs of items that a jump has added to a container, and how to tell that they are gone."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Anchor:
    """Lives as long as the graph of a tensor does, whichever of its results holds that."""

    @classmethod
    def of(cls, tensor: Tensor) -> "weakref.ref[Anchor]":
        node: Any = tensor.grad_fn
        while earlier := [each for each, _ in node.next_functions if each is not None and each.next_functions]:
            node = earlier[0]
        return weakref.ref(node.metadata.setdefault(cls, cls()))


@dataclass
class Graphs:
    """Of a container's new items. Something else may hold them for longer, as a running total does."""

    blocks: float
    size_bytes: float
    anchor: "weakref.ref[Anchor]"  # of a real one
    witnesses: dict[int, int]  # blocks of real ones, which a backward pass frees while the anchor stays
