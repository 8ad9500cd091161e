"""The autograd graphs that steps keep: what they have saved, and how to tell that they are gone."""

import contextlib
import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oomless.child.tracking.allocator import block_bytes
from oomless.child.tracking.tensors import tensors_in

_MOST_BARE_NODES = 48  # that have saved nothing, after which a backward pass is taken to have freed the graph
_CLAIM, _WALK = object(), object()  # keys in a node's metadata

claimed: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that count for some graph


@functools.cache
def _slots(kind: Hashable) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_by(node: Any) -> list[Any]:
    """Return them as they are packed, so no hook runs. PyTorch shows them since 2.10."""
    found = []
    kind: Any = type(node)
    for name in _slots(kind):
        with contextlib.suppress(RuntimeError):  # they were freed
            slot = getattr(node, name)
            found += [getattr(each, "data", None) for each in (slot if type(slot) is tuple else [slot])]
    return [each for each in found if each is not None]


def newly_saved(tensor: Tensor, mark: Hashable) -> tuple[list[Any], bool]:
    """Mark the nodes of its graph. Return the storages on the card that they hold, and whether any had the mark."""
    saved, has_met_a_mark = list[Any](), False
    nodes: list[Any] = [tensor.grad_fn]
    seen = set(nodes)
    for count, node in enumerate(nodes):
        if count > _MOST_BARE_NODES and not saved:
            break
        if mark in node.metadata:
            has_met_a_mark = True
            continue
        node.metadata[mark] = None
        saved += _saved_by(node)
        earlier = {each: None for each, _ in node.next_functions if each and each not in seen and each.next_functions}
        nodes += earlier
        seen.update(earlier)
    tensors = (each for each in tensors_in(saved, 1) if type(each) is Tensor)
    return [each.untyped_storage() for each in tensors], has_met_a_mark


def claimed_by(tensor: Tensor) -> dict[int, int]:
    """Return the sizes by address of the blocks that its graph has saved, unless another has claimed them before."""
    notes: Any = tensor.grad_fn.metadata
    if _CLAIM not in notes:
        storages = [each for each in newly_saved(tensor, _WALK)[0] if each not in claimed]
        claimed.update(storages)
        notes[_CLAIM] = blocks_of(storages)
    return dict(notes[_CLAIM])


def blocks_of(storages: list[Any]) -> dict[int, int]:
    return {each.data_ptr(): block_bytes(each.nbytes()) for each in storages}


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
