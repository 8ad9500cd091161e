"""Steps that leave tensors in reference cycles. Those pile up until Python's collector runs, and are no leak."""

import gc

import torch
from torch import Tensor

from oomless.child.fastforward import growth
from oomless.child.script import syntax
from oomless.child.tracking.tracker import allocator
from oomless.common.units import size
from oomless.protocol.channel import channel


def _collect(generation: int) -> tuple[int, int]:
    """Return how many objects that freed, and how many bytes on the card."""
    before_bytes = allocator.level().allocated_bytes
    return gc.collect(generation), before_bytes - allocator.level().allocated_bytes


def pile_of(leak: growth.Leak, place: str, room_bytes: int) -> list[Tensor] | None:
    """If these blocks are garbage, return filler for as much as the collector lets pile up.

    A rehearsal makes objects of its own, which bring the collector on sooner. So the pile is worked out, and the
    caller collects at each head from now on.
    """
    objects, freed_bytes = _collect(1)
    if not objects or 2 * len(leak.blocks.items() & allocator.snapshot()[0].items()) > len(leak.blocks):
        return None
    pile_bytes = freed_bytes * max(gc.get_threshold()[0], objects) // objects + _collect(2)[1]
    text = f"The loop at {place} leaves tensors in a reference cycle. An estimated {size(pile_bytes)} of them pile up"
    if pile_bytes > room_bytes and syntax.is_named(["collect"]):
        channel.doubt(f"{text}, unless `gc.collect()` comes sooner. Break the cycle, or collect in every step.")
        return []
    if growth.is_material(pile_bytes):
        channel.caveat(f"{text} before Python's collector frees them.")
    return growth.filler_tensors(pile_bytes, iter(()), torch.device("cuda", allocator.fullest_device()))
