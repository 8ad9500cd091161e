"""From the allocator's state and its history of one step, to the life of each block and the card's levels."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from oomless.child.fastforward.wiring import FILLER_MAKERS
from oomless.child.history import names
from oomless.child.tracking.allocator import block_bytes
from oomless.child.tracking.breakdown import now_us
from oomless.child.tracking.tracker import breakdown
from oomless.common import downsampling

Entry = dict[str, Any]
RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_INNER_FRAMES = 6
_WITHOUT_MODULE = {"backward": ("(backward pass)",), "optimizer": ("(optimizer step)",)}


@dataclass
class Block:
    address: int
    size_bytes: int
    requested_bytes: int
    stream: int
    frames: list[Entry]
    # The block is there after each number of the history's entries from `since` up to, but not with, `until`.
    since: int = 0
    until: float = math.inf
    born_us: int | None = None  # None if that was in an earlier step
    freed_us: float = math.inf
    owner: str = ""
    module: names.Path = ()

    @property
    def is_filler(self) -> bool:
        return any((frame["filename"], frame["name"]) in FILLER_MAKERS for frame in self.frames[:_INNER_FRAMES])


def _lives(segments: list[Entry], trace: list[Entry]) -> list[Block]:
    """Backwards from the present, since the history may have lost its beginning."""
    blocks = [
        Block(block["address"], block["size"], block["requested_size"], segment["stream"], block.get("frames", []))
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]
    live = {block.address: block for block in blocks}
    for at in range(len(trace), 0, -1):
        entry = trace[at - 1]
        if entry["action"] == "free_requested":
            # The history has the size that was asked for. A release has the frames of its allocation.
            size_bytes = block_bytes(entry["size"])
            block = Block(entry["addr"], size_bytes, entry["size"], entry["stream"], entry.get("frames", []))
            block.until, block.freed_us, live[block.address] = at, entry["time_us"], block
            blocks.append(block)
        elif entry["action"] == "alloc" and (born := live.pop(entry["addr"], None)):
            born.since, born.born_us = at, entry["time_us"]
    return blocks


def _label(block: Block, sightings: list[names.Sighting], times: list[int]) -> None:
    during = sightings[bisect.bisect_left(times, block.born_us or 0) : bisect.bisect_left(times, block.freed_us)]
    known = next((sighting.owners[block.address] for sighting in during if block.address in sighting.owners), None)
    mark = breakdown.mark_at(block.born_us)
    block.owner = known or breakdown.presumed_owner(block.address, block.size_bytes, mark)
    if known in ("weights", "gradients", "optimizer_state"):
        block.module = names.of_block.get(block.address, ())
    elif block.is_filler:
        block.owner = "kept_outputs"
    elif mark is not None and known != "workspace":
        block.module = names.of_module.get(mark[1]) or _WITHOUT_MODULE.get(mark[0], ())


class Course:
    """One device over one step. A point is the card after a number of the history's entries, from none to all."""

    def __init__(self, state: Entry, device: int, sightings: list[names.Sighting]) -> None:
        self.device, self.settings = device, state.get("allocator_settings", {})
        self.segments = [segment for segment in state["segments"] if segment["device"] == device]
        self.trace: list[Entry] = state["device_traces"][device]
        self.blocks = _lives(self.segments, self.trace)
        self._changes: list[tuple[int, str, int]] = []  # the point, an owner, and its gain in bytes
        times, gains = [sighting.time_us for sighting in sightings], [0] * (len(self.trace) + 1)
        for block in self.blocks:
            _label(block, sightings, times)
            self._changes.append((block.since, block.owner, block.size_bytes))
            if block.until != math.inf:
                self._changes.append((int(block.until), block.owner, -block.size_bytes))
        self._changes.sort(reverse=True)
        for at, _, gain_bytes in self._changes:
            gains[at] += gain_bytes
        self.levels = list(accumulate(gains))
        reserving = [RESERVING.get(entry["action"], 0) * entry["size"] for entry in self.trace]
        first_bytes = sum(segment["total_size"] for segment in self.segments) - sum(reserving)
        self.reserved = list(accumulate(reserving, initial=first_bytes))

    def phase_at(self, point: int) -> str:
        mark = breakdown.mark_at(self.trace[max(point - 1, 0)]["time_us"] if self.trace else now_us())
        return mark[0] if mark else breakdown.first_phase()

    def points(self, most: int, ooms_us: list[int]) -> tuple[list[Any], list[int]]:
        """Those that give the outline, and which of them are the ones at the OOM events."""
        times = [entry["time_us"] for entry in self.trace]
        refused = {bisect.bisect_right(times, time_us) for time_us in ooms_us}
        moves = sorted({0, len(self.trace), *refused, *(at for at, _, _ in self._changes)})
        outline = downsampling.outline([self.levels[at] for at in moves], [self.phase_at(at) for at in moves], most)
        chosen = sorted({*refused, *(moves[at] for at in outline)})
        points, changes, owners = [], list(self._changes), Counter[str]()
        for at in chosen:
            while changes and changes[-1][0] <= at:
                _, owner, gain_bytes = changes.pop()
                owners[owner] += gain_bytes
            points.append((self.phase_at(at), dict(+owners), self.reserved[at]))
        return points, sorted(map(chosen.index, refused))
