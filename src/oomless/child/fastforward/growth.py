"""The blocks that steps keep, and filler for those of skipped steps that no container holds."""

import collections
import contextlib
import itertools
import math
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oomless.child.fastforward import state
from oomless.child.fastforward.containers import most_copies
from oomless.child.fastforward.graphs import Graphs
from oomless.child.fastforward.repeats import Repeats, surplus
from oomless.child.fastforward.shelves import Shelves
from oomless.child.tracking.tracker import allocator, inventory

_MATERIAL_SHARE = 0.005  # of the card
_LEAST_SHRINKING = 0.98
_SNAPSHOTS = 4
_LARGER_STEP = 1.05
_SEGMENTS, _UNEVEN_SEGMENTS = 5, 20


def material_bytes() -> float:
    return _MATERIAL_SHARE * allocator.free_and_total_bytes()[1]


def is_material(size_bytes: float) -> bool:
    return size_bytes > material_bytes()


def are_mostly_live(blocks: dict[int, int], live: dict[int, int] | None = None) -> bool:
    staying = (live or allocator.snapshot()[0]).items() & blocks.items()
    return 2 * sum(size_bytes for _, size_bytes in staying) >= max(sum(blocks.values()), 1)


class Leak:
    """The blocks that outlive their step, in one loop. Batches differ in size, so the level cannot tell."""

    def __init__(self) -> None:
        self.blocks: dict[int, int] = {}  # sizes by address
        self.work_bytes = 0  # all that the step allocated whose blocks they are
        self.watched_launches = 0
        self.has_outlived_a_collection = False
        self.may_be_on_rows = True  # until a look at the heap has found otherwise
        self._spread = 1.0
        self._most_work_bytes = self._excused_bytes = 0  # the latter were reserved in steps larger than all before
        self._origin: dict[int, int] = {}  # the first snapshot of all
        self._snapshots: list[dict[int, int]] = []
        self._observed = 0  # steps, since the first of those
        self._segments: list[tuple[int, int]] = []  # the allocated and the reserved bytes, when those rose

    @property
    def is_measured(self) -> bool:
        return len(self._snapshots) == _SNAPSHOTS

    def observe(self, work_bytes: int) -> None:
        level = allocator.level()
        if self._segments and work_bytes > self._most_work_bytes * _LARGER_STEP:  # its segments are no gaps
            self._excused_bytes = max(level.reserved_bytes - self._segments[-1][1], 0)
        self._most_work_bytes = max(self._most_work_bytes, work_bytes)
        reserved_bytes = level.reserved_bytes - self._excused_bytes
        if not self._segments or reserved_bytes > self._segments[-1][1]:
            self._segments.append((level.allocated_bytes, reserved_bytes))
        if self.blocks:
            return
        if self._snapshots and level.blocks < len(self._snapshots[0]):  # a bank was emptied
            self._snapshots = []
        self._snapshots = [*self._snapshots[:1], *self._snapshots[1:][2 - _SNAPSHOTS :], allocator.snapshot()[0]]
        self._origin = self._origin or self._snapshots[0]
        self._observed = self._observed + 1 if len(self._snapshots) > 1 else 1
        self.work_bytes = work_bytes if len(self._snapshots) == 2 else self.work_bytes
        if self.is_measured:
            self._find_blocks()

    def _find_blocks(self) -> None:
        """A step's own tensors and the kept ones may swap addresses, so the count of each size has the last word."""
        first, *later = (blocks.items() for blocks in self._snapshots)
        stayed = set(later[0]).intersection(*later) - first
        growing = collections.Counter(size for _, size in later[-1]) - collections.Counter(size for _, size in first)
        share = (self._observed - _SNAPSHOTS + 1) / (self._observed - 1)  # of the steps, whose blocks can have stayed
        wanted = {size: int(count * share + 1e-9) for size, count in growing.items()}
        self.blocks = {address: size for address, size in stayed if wanted.get(size) == 0}
        for address, size in (*stayed, *((later[-1] & later[-2]) - first - stayed)):
            if wanted.get(size):
                self.blocks[address], wanted[size] = size, wanted[size] - 1

    @property
    def older_blocks(self) -> dict[int, int]:
        """Those that have stayed from steps before the measured ones."""
        first, *later = (blocks.items() for blocks in self._snapshots or [{}])
        return dict(set(first).intersection(*later) - self._origin.items())

    @property
    def block_bytes(self) -> float:
        return sum(self.blocks.values()) / max(len(self.blocks), 1)

    @property
    def has_shown_its_gaps(self) -> bool:
        """Blocks of varied size fill segments of several sizes, of which the largest has to be a small share."""
        rises = [now[1] - then[1] for then, now in itertools.pairwise(self._segments[1:])]
        is_enough = len(set(rises)) <= 1 or sum(rises) >= _UNEVEN_SEGMENTS * sorted(rises)[-2]
        return len(self._segments) > _SEGMENTS and is_enough

    @property
    def spread(self) -> float:
        """Kept blocks may leave gaps between them, so that the card fills this much faster than their sizes say."""
        if len(self._segments) <= _SEGMENTS or not self.blocks:
            return self._spread
        rises = [(now[0] - then[0], now[1] - then[1]) for then, now in itertools.pairwise(self._segments[1:])]
        rises.remove(max(rises, key=lambda rise: rise[1] / max(rise[0], 1)))  # it may be a larger step's
        allocated_bytes, reserved_bytes = map(sum, zip(*rises, strict=True))
        spread = reserved_bytes / max(allocated_bytes, 1)
        return min(spread, 2.0) if spread > 1.04 else 1.0

    def restart(self) -> None:
        """After a jump, or a step of a new kind: a bank may have filled up since."""
        self._spread = self.spread
        self.blocks, self._snapshots, self._segments = {}, [], []


@dataclass
class _Filler:
    tensors: list[Tensor]
    blocks: int  # that it stands for
    witnesses: dict[int, int]  # it goes when most of their bytes do
    companions: list["weakref.ref[Any]"]  # or with the last of these
    repeats: Repeats | None
    share: float = 1.0  # of the bytes that it had at first
    graphs: Graphs | None = None

    @property
    def blocks_left(self) -> int:
        if (repeats := self.repeats) is None:
            return round(self.blocks * self.share)
        each = round(self.blocks / repeats.count) or self.blocks / repeats.count  # a fraction would show as a leak
        return max(round(self.blocks - each * (repeats.count - repeats.left)), 0)

    def is_more_than(self, share: float) -> bool:
        return bool(self.tensors) and share < self.share * _LEAST_SHRINKING

    def shrink_to(self, share: float) -> None:
        if self.is_more_than(share):
            size_bytes = int(sum(each.nbytes for each in self.tensors) * share / self.share)
            sizes, device = [each.nbytes for each in self.tensors], self.tensors[0].device
            self.tensors.clear()
            self.tensors += filler_tensors(size_bytes, iter(sizes), device)
            self.share = share


class Fillers:
    def __init__(self) -> None:
        self._fillers: list[_Filler] = []
        self._recent_blocks: collections.deque[int] = collections.deque(maxlen=8)
        self._lengths: dict[int, int] = {}  # of the containers that have repeats, at the latest look
        self._is_cutting = False

    def missing_blocks(self, readings: dict[int, state.Reading]) -> int:
        """Return how many more blocks the real run has. There, an item that replaces a repeat frees as many."""
        fillers = [filler for filler in self._fillers if filler.tensors]
        shared = [(each, each.repeats) for each in fillers if each.repeats and each.repeats.count > 1]
        for name in {repeats.name for _, repeats in shared} & readings.keys():
            length, self._lengths[name] = self._lengths.get(name, math.inf), readings[name].value
            if readings[name].value > length and not (
                isinstance(readings[name].subject, Shelves) and readings[name].most
            ):
                continue  # one list that still grows drives none out, and counting takes long
            container = readings[name].container
            counted: dict[object, collections.Counter[int]] = {}
            for filler, repeats in (each for each in shared if each[1].name == name):
                ids, core = originals = repeats.originals
                counts = counted[core] = counted.get(core) or originals.counts_in(container)
                repeats.left = min(surplus(counts, ids), repeats.count)
                if ids <= counts.keys() and filler.is_more_than(repeats.left / repeats.count):
                    # Those that have left the container may stand in another.
                    cores = {id(each): each for each in originals.cores_in(container) if id(each) in ids}
                    filler.shrink_to(sum(map(sys.getrefcount, cores.values())) / repeats.count)
        return sum(each.blocks_left - len(each.tensors) for each in fillers)

    def _like(self, blocks: dict[int, int]) -> list[_Filler]:
        return [each for each in self._fillers if not blocks.keys().isdisjoint(each.witnesses)]

    def blocks_like(self, blocks: dict[int, int]) -> int:
        """Return for how many blocks the filler stands that goes with some of these."""
        return sum(each.blocks_left for each in self._like(blocks) if each.tensors)

    def drop_like(self, blocks: dict[int, int]) -> None:
        for filler in self._like(blocks):
            filler.tensors.clear()

    def release(self, blocks: float) -> None:
        """A jump has passed the emptying of a bank whose items were not found, and lands with so many fewer."""
        for filler in (each for each in reversed(self._fillers) if each.witnesses and each.blocks and each.tensors):
            released = min(blocks, filler.blocks * filler.share)
            filler.shrink_to(filler.share - released / filler.blocks)
            blocks -= released

    def add(
        self,
        size_bytes: int,
        blocks: int,
        like: dict[int, int],
        companions: list["weakref.ref[Any]"],
        repeats: Repeats | None,
        graphs: Graphs | None = None,
    ) -> None:
        """Take the memory that skipped steps would have kept. What does not fit is left for the next step to find."""
        devices = allocator.devices()
        if len(devices) > 1:
            devices.sort(key=lambda device: -len(like.keys() & allocator.snapshot(device)[0].keys()))
        filler = _Filler([], blocks, {} if repeats or companions else like, companions, repeats, graphs=graphs)
        sizes = itertools.islice(itertools.cycle(like.values()), min(blocks, most_copies()))
        filler.tensors = filler_tensors(size_bytes, sizes, torch.device("cuda", devices[0]))
        self._fillers.append(filler)
        self._recent_blocks.clear()
        self._await_a_companion(filler)

    def _await_a_companion(self, filler: _Filler) -> bool:
        """Return whether one is left."""
        for reference in filler.companions:
            if (companion := reference()) is not None:
                weakref.finalize(companion, self._outlive_repeats, filler).atexit = False
                return True
        return False

    @contextlib.contextmanager
    def cutting(self) -> Iterator[None]:
        """While a jump cuts a list back. That leaves its oldest items, whose graphs tell nothing of the others'."""
        self._is_cutting = True
        try:
            yield
        finally:
            self._is_cutting = False

    def _outlive_repeats(self, filler: _Filler) -> None:
        if self._await_a_companion(filler):
            return
        graphs = None if self._is_cutting else filler.graphs
        if graphs and graphs.witnesses and (anchor := graphs.anchor()) is not None:
            filler.repeats, filler.witnesses = None, graphs.witnesses
            weakref.finalize(anchor, list.clear, filler.tensors)
            self._recent_blocks.clear()
        else:
            filler.tensors.clear()

    def drop_stale(self) -> None:
        if not any(filler.witnesses for filler in self._fillers):
            return
        blocks = allocator.level().blocks
        if blocks < min(self._recent_blocks, default=blocks + 1):  # a snapshot at every step would be slow
            live = allocator.snapshot()[0]
            for filler in (each for each in self._fillers if each.witnesses):
                if not are_mostly_live(filler.witnesses, live):
                    filler.tensors.clear()
                elif filler.graphs and filler.tensors:
                    filler.shrink_to(filler.share * filler.graphs.size_bytes / sum(t.nbytes for t in filler.tensors))
            self._fillers = [each for each in self._fillers if each.tensors]
        self._recent_blocks.append(blocks)


def filler_tensors(size_bytes: int, sizes: Iterator[int], device: torch.device) -> list[Tensor]:
    """Return blocks of these sizes, which leave the gaps that the real ones would, and then a few large ones."""
    tensors, most_bytes = [], size_bytes
    with allocator.probing():
        while (piece_bytes := min(next(sizes, most_bytes), most_bytes, size_bytes)) > 0:
            try:
                tensors.append(torch.empty(piece_bytes, dtype=torch.uint8, device=device))
                inventory.fillers.add(tensors[-1])
                size_bytes -= piece_bytes
            except torch.cuda.OutOfMemoryError:
                most_bytes = piece_bytes // 2 if piece_bytes > 1 << 20 else 0
    return tensors
