"""How large the blocks are that skipped steps would keep. They may go with the batch, or with a counter."""

import math
import statistics

from oomless.child.fastforward import extents
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.growth import Leak
from oomless.child.fastforward.listed import Listed
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.paths import Path
from oomless.child.fastforward.proportions import are_alike
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.sources import Source
from oomless.child.tracking.tracker import allocator

_TREND_SHARE = 0.01  # of the card, that one jump may take on trust
_MOST_UNCLEAR_TURNS = 200
_FAR_MORE = 4  # times the mean of varied items is no longer a long one among them
SCORE_BYTES = 4096  # no more is a loss or a score, whatever the batch


def feeding(arrival: Path | None, snapshot: Snapshot) -> Source | None:
    """Return the data from which that path has taken its step's batch."""
    taken = [snapshot.followed.get(name) for name in (arrival.runs[-1].sources if arrival else ())]
    sources = [each for each in taken if isinstance(each, Source)]
    return max(sources, key=lambda each: (each.data.is_varied, extents.elements(each.data.latest)), default=None)


def latest_elements(loop: Loop, arrival: Path | None, snapshot: Snapshot) -> int | None:
    """Of the latest step's batch, if it has one."""
    if not loop.reads_a_store and (source := feeding(arrival, snapshot)):
        return extents.elements(source.data.latest)
    return loop.input_elements or None


class KeptSizes:
    """Of the steps before a landing."""

    def __init__(self, place: Place, landing: Landing, listed: Listed) -> None:
        self._place, self._notes, self._iterations = place, place.notes, landing.iterations
        self.listed, self.blocks = listed, listed.all_blocks
        source = None if place.loop.reads_a_store else feeding(place.arrival, place.snapshot)
        self._ahead = source.elements_ahead(landing.iterations) if source else {}
        self._elements = statistics.fmean(self._ahead.values()) if self._ahead else 0.0
        if place.loop.reads_a_store:
            self._elements = landing.mean_elements or place.notes.proportion.usual_elements
        self._step_bytes = place.notes.proportion.bytes_for(self._elements) if self._elements else None
        is_drawn = len(place.loop.input_rises) == 2 and bool(place.arrival.runs[-1].draws)
        self._needs_a_sample = is_drawn and not self._elements and place.notes.turn_heads == 1
        if self._needs_a_sample and (means := place.notes.proportion.means):
            (self._elements, self._step_bytes), self._needs_a_sample = means, False

    @property
    def shares_of_latest(self) -> list[float]:
        """The size of each of the latest batches, as a share of the mean of these."""
        return [size / self._elements for size in self._notes.proportion.sizes] if self._elements else []

    @property
    def _may_vary(self) -> bool:
        arrival = self._place.arrival
        is_varied = any(run.quantities or run.is_data_varied for run in arrival.runs)
        works = [run.work_bytes for run in arrival.runs]
        return is_varied or arrival.is_drifting or bool(self._notes.lookups.rows) or min(works) < max(works) * 0.99

    @property
    def _is_noisy(self) -> bool:
        sizes = [size for _, size in sorted(self._ahead.items())]
        is_sorted = len(sizes) > 2 and sorted(sizes) in (sizes, sizes[::-1])
        return not is_sorted and any(run.is_data_varied or run.draws for run in self._place.arrival.runs)

    @property
    def may_have_a_trend(self) -> bool:
        """Whether the size of a step may follow a counter, or data in a way that has not been found."""
        return self._may_vary and not (self._step_bytes or self.listed.is_foreseen)

    def reach(self, block_bytes: float) -> float:
        """Return for how many steps it is known how they change."""
        place, notes, limit = self._place, self._notes, math.inf
        if self.listed.is_foreseen:
            return limit
        if self._needs_a_sample and block_bytes > SCORE_BYTES and place.loop.turns < _MOST_UNCLEAR_TURNS:
            return 0
        if self.may_have_a_trend:
            most_bytes = allocator.free_and_total_bytes()[1] * _TREND_SHARE * self._iterations / self.blocks
            limit = max(notes.trend.reach(notes.lookups.position, block_bytes, most_bytes), notes.shortest_jump + 3)
        if self._ahead and place.loop.turns < _MOST_UNCLEAR_TURNS and not notes.proportion.covers(self._elements):
            now = latest_elements(place.loop, place.arrival, place.snapshot) or 0
            unlike = (at for at, size in self._ahead.items() if not are_alike(size, now))
            if (first := min(unlike, default=math.inf)) < limit:
                limit = first if first > 3 else 0
        return limit

    @property
    def _is_even_beside_items(self) -> bool:
        """Each path then tells the size of such blocks. The steps that were measured may have held a rare one."""
        return bool(self.listed.usual_block_bytes) and not self._may_vary

    def _is_mixed(self, leak: Leak) -> bool:
        """Return whether the blocks that were measured may be another mix than those of the skipped steps."""
        listed, counts = self.listed, self.listed.counts.values()
        if self._is_even_beside_items or listed.is_foreseen:
            return True
        if not counts:
            return listed.has_idle_containers and listed.has_rare_others
        if listed.has_rare_others or not leak.blocks or (listed.is_all and listed.is_even and not self._may_vary):
            return True
        is_alike = 1 / _FAR_MORE < listed.size_bytes(1, ()) / self.blocks / leak.block_bytes < _FAR_MORE
        if min(counts) >= self._iterations * self._notes.turn_heads / 2:
            return listed.is_all and listed.has_idle_containers and not is_alike
        return max(counts) > 2 * min(counts) or not listed.is_all or not is_alike

    def size_bytes(self, leak: Leak, most: float = math.inf) -> float:
        """Of all, if they were like those of no more than so many steps."""
        if self._is_mixed(leak):
            factor = 1 / (statistics.fmean(self.shares_of_latest or [1]) or 1)
            return self.listed.size_bytes(factor, leak.blocks.values(), self._is_even_beside_items)
        return self.blocks * leak.block_bytes * self._scale(leak.block_bytes, most) if leak.blocks else 0.0

    def spread(self, leak: Leak) -> float:
        """The gaps that were measured tell nothing of another mix."""
        if not self._is_mixed(leak):
            return leak.spread
        return leak.spread if math.isclose(self.size_bytes(leak), self.blocks * leak.block_bytes, rel_tol=0.1) else 1.0

    def _scale(self, block_bytes: float, most: float) -> float:
        """Return their mean size, as a share of the measured one."""
        if self._step_bytes:  # the skipped steps may keep something less often than those that were run
            blocks = self.blocks / self._iterations
            fewer = max(self._notes.proportion.usual_blocks - blocks, 0)
            idle_blocks, idle_bytes = self.listed.idle_items  # as of a window that has filled up since
            share = min(fewer / idle_blocks, 1) if idle_bytes < self._step_bytes / 2 and idle_blocks else 0
            return (self._step_bytes - share * idle_bytes) / (blocks + fewer - share * idle_blocks) / block_bytes
        trend = self._notes.trend
        slope = (trend.confirmed_slope if self._is_noisy else trend.slope)(self._notes.lookups.position, block_bytes)
        rise = slope * min(self._iterations, most) / 2 if self._may_vary else 0.0
        return max(1 + rise / block_bytes, 0.5)
