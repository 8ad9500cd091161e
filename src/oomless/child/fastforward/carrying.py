"""When steps keep memory: how far they can be skipped, and the memory that a jump over them has to take."""

import collections
import gc
import math
from collections.abc import Hashable
from dataclasses import replace

from oomless.child.fastforward import containers, garbage, growth, row_caches
from oomless.child.fastforward.debts import Debt, Part
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.holding import Cycles, Held
from oomless.child.fastforward.kept_sizes import SCORE_BYTES, KeptSizes, latest_elements
from oomless.child.fastforward.listed import Listed
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.notes import Notes, Place
from oomless.child.fastforward.paths import Path
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.repeats import Repeats, fill_in, hand_on
from oomless.child.fastforward.shelves import Shelves
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.state import Kind
from oomless.child.tracking.allocator import LEAST_BLOCK_BYTES
from oomless.child.tracking.tracker import allocator, timeline

# Measured in kernel launches.
_RUN_ON_LAUNCHES = 30_000  # a failure as near as this is reached step by step
_WATCH_LAUNCHES = 10_000  # for which a leak is watched, to see the gaps that it leaves
_JOINING_LAUNCHES = 150_000
_HEAD_LAUNCHES = 300  # what the least of steps costs, with all that is done at its head

_AMPLE_STEPS = 10
_HIGHER = 1.005  # times the most that was kept so far
_MOST_TRIES, _MOST_WAITS = 2, 32


def _fill_in(part: Part, snapshot: Snapshot) -> tuple[Repeats | None, float]:
    """Return the repeats that are left without memory, and the share of the new items that has outlived the step."""
    holders = [(each, snapshot.readings[each.name]) for each in part.holders if each.name in snapshot.readings]
    if not holders:
        return None, 1.0
    kept = {holder.name: holder.originals.repeats_in(reading.container) for holder, reading in holders}
    (fullest, reading), *others = sorted(holders, key=lambda each: -len(kept[each[0].name]))
    with reading.changing():
        repeats, copies = fill_in(
            fullest.name, reading.container, fullest.originals, kept[fullest.name], part.size_bytes
        )
    for holder, reading in others:
        with reading.changing():
            hand_on(copies, reading.container, kept[holder.name], min(holder.added / fullest.added, 1))
    return repeats, min(len(kept[fullest.name]) / max(each.added for each in part.holders), 1.0) if repeats else 1.0


class Carrier:
    def __init__(self, recorder: Recorder, fillers: growth.Fillers) -> None:
        self._recorder, self._fillers = recorder, fillers
        self.debt: Debt | None = None
        self.carried_bytes = self._highest_bytes = self._fullest_bytes = 0
        self._gap_bytes = 0.0  # between the blocks that jumps have taken, where no more of them fit
        self.has_renewed = False  # a bank, at this head
        self._jump: tuple[Path | None, int] = None, 0  # at the head before: its path, and its length
        self._meter = timeline.new_meter()
        self._peaks: collections.deque[int] = collections.deque(maxlen=4)
        self._cycles: dict[Hashable, Cycles] = collections.defaultdict(Cycles)  # by the loop's site
        self._leaks: dict[Hashable, growth.Leak] = collections.defaultdict(growth.Leak)  # by the loop's site

    def before_snapshot(self, notes: Notes) -> None:
        if notes.garbage is not None:
            gc.collect()
        self._fillers.drop_stale()
        timeline.settle()
        self._peaks.append(self._meter.take())
        self._fullest_bytes = max(self._fullest_bytes, allocator.level().allocated_bytes)

    def after_snapshot(self, running: list[Loop], depth: int, arrival: Path | None, snapshot: Snapshot) -> None:
        notes: Notes = running[depth].notes
        notes.cache_rooms.append(snapshot.cache_room)
        for reading in filter(None, map(snapshot.readings.get, self._recorder.growing)):
            if isinstance(reading.subject, dict) and reading.value >= (reading.most or math.inf):
                containers.name_spare_keys(reading.subject)
        (path, count), self._jump = self._jump, (None, 0)
        self.has_renewed = arrival is not None and arrival is path and self.renew_banks(arrival, snapshot, count)
        elements = latest_elements(running[depth], arrival, snapshot)
        if elements is None or notes.turn_heads > 1 or self.debt is not None:
            notes.proportion.sizes.clear()
        else:
            blocks = snapshot.readings[self._recorder.meters["blocks"]].value
            notes.proportion.note(elements, self._recorder.kept_bytes, blocks)
            self._cycles[running[depth].site].note(notes.lookups.position, elements, allocator.level())
        if self.debt is not None and all(self.debt.loop is not outer.token for outer in running[:depth]):
            self._pay(self.debt, snapshot)
        elif notes.leak is not None and self.debt is None:
            if arrival is not None and len(arrival.runs) == 1:
                notes.leak.restart()
                notes.leak_phase = None
            elif arrival and arrival is notes.leak_phase and notes.leak_era == self._recorder.repertoire.era:
                notes.leak.observe(arrival.runs[-1].work_bytes)
                notes.leak_waits = 0
            elif not notes.leak.blocks:
                notes.leak_waits += 1
                if notes.leak_waits > _MOST_WAITS:  # that path may never come again
                    notes.leak_phase, notes.leak_waits = None, 0

    def renew_banks(self, path: Path, snapshot: Snapshot, steps: int) -> bool:
        """Give full banks the items that so many steps like the latest would. Return whether any has changed."""
        is_steady = path.is_usual and not (path.runs[-1].is_data_varied or path.runs[-1].draws)
        banks = filter(None, map(snapshot.readings.get, self._recorder.banks if is_steady else ()))
        has_changed = False
        for bank in banks:
            with bank.changing() as items:
                has_changed |= containers.renew(items, steps)
        return has_changed

    def held(self, place: Place) -> Held | None:
        """Return how the steps hold their latest batches together, if they do."""
        if not (elements := latest_elements(place.loop, place.arrival, place.snapshot)):
            return None
        banks = (each.subject for each in filter(None, map(place.snapshot.readings.get, self._recorder.banks)))
        found = [Held(len(bank), containers.card_bytes(bank[-1]) / elements) for bank in banks if len(bank) > 1]
        found += filter(None, [self._cycles[place.loop.site].held])
        held = max(found, key=lambda each: each.batches * each.element_bytes, default=None)
        is_notable = held is not None and held.element_bytes * elements > SCORE_BYTES
        return replace(held, room_bytes=self._room_bytes) if held and is_notable else None

    @property
    def _room_bytes(self) -> int:
        """Beside the largest of the latest steps."""
        return allocator.free_and_total_bytes()[0] + allocator.level().reserved_bytes - max(self._peaks)

    @property
    def has_ample_room(self) -> bool:
        return self._room_bytes > _AMPLE_STEPS * (max(self._peaks) - allocator.level().allocated_bytes)

    def weights(self, place: Place, far: Landing) -> dict[int, float]:
        """Return the bytes that go with one more of each variable."""
        listed = Listed(place, far, self._blocks(place, far))
        block_bytes = listed.usual_block_bytes or LEAST_BLOCK_BYTES
        weights = {name: size - blocks * block_bytes for name, (blocks, size) in listed.item_sizes.items()}
        return weights | {self._recorder.meters["blocks"]: block_bytes}

    def banks(self, place: Place, far: Landing) -> dict[int, float]:
        """Return the bytes of an item of each, if these steps empty any."""
        if not any(path.shortens(name) for path in far.runs for name in self._recorder.growing):
            return {}
        return {name: size for name, (_, size) in Listed(place, far, self._blocks(place, far)).item_sizes.items()}

    def is_a_record(self, more_bytes: float) -> bool:
        """Return whether so much more would be more than was kept at any head."""
        return more_bytes > 0 and allocator.level().allocated_bytes + more_bytes > self._fullest_bytes * _HIGHER

    def limit(self, place: Place, far: Landing) -> float:
        """Return how many iterations can be skipped, and still leave the one that fails to be run."""
        launches = max(place.notes.turn_launches, place.notes.turn_heads * _HEAD_LAUNCHES)
        limit = self._limit_for_joins(place, far, launches)
        return limit if limit == 1 else min(limit, self._limit_for_blocks(place, far, launches))

    def _limit_for_joins(self, place: Place, far: Landing, launches: int) -> float:
        joined = [
            (reading, far.values[at] - reading.value)
            for at, reading in place.snapshot.readings.items()
            if reading.kind is Kind.AXIS and reading.value and far.values.get(at, 0) > reading.value
        ]
        on_card = [(r, more) for r, more in joined if getattr(r.subject, "is_cuda", False)]
        if not growth.is_material(size_bytes := sum(r.subject.nbytes * more / r.value for r, more in on_card)):
            return math.inf
        # A block that is replaced by a larger one is there twice for a moment, and leaves a gap that nothing fits.
        # Those gaps bring the failure sooner by a share that only running shows, so the stretch before it is run.
        now_bytes, level = sum(r.subject.nbytes for r, _ in on_card), allocator.level()
        unseen_bytes = max(level.allocated_bytes + now_bytes - max(self._peaks), 0)  # if the latest steps joined none
        to_failure, limit = (self._room_bytes - unseen_bytes) * far.iterations / (2 * size_bytes), math.inf
        if far.iterations > to_failure / 2:
            limit = min(far.iterations, to_failure) - _JOINING_LAUNCHES // launches
        if limit < 3:
            place.notes.resting_until = place.notes.lookups.position + 16
            return 1
        # The script may cut it to a length that it has not reached yet.
        now_bytes = max(now_bytes, allocator.free_and_total_bytes()[1] // 200)
        return float(min(limit, max(now_bytes * far.iterations // size_bytes, 3)))

    def _limit_for_blocks(self, place: Place, far: Landing, launches: int) -> float:
        notes, room_bytes = place.notes, self._room_bytes
        listed = Listed(place, far, self._blocks(place, far))
        if (blocks := listed.all_blocks) <= 0:
            return math.inf
        if len(set(notes.cache_rooms)) > 1:  # native code keeps it, so only running fills it
            return 0
        if notes.leak is None:
            notes.leak, notes.leak_turn = self._leaks[place.loop.site], place.loop.turns
        sizes = KeptSizes(place, far, listed)
        is_stale = self._is_stale(place, sizes, notes.leak)
        if notes.leak_phase is None or notes.leak_era != self._recorder.repertoire.era or is_stale:
            notes.leak_phase, notes.leak_era = place.arrival, self._recorder.repertoire.era
            notes.leak.restart()
            notes.leak.observe(place.arrival.runs[-1].work_bytes)
        if not notes.leak.blocks:
            return 0
        if notes.garbage is None and not notes.leak.has_outlived_a_collection:
            notes.garbage = garbage.pile_of(notes.leak, place.loop.place, room_bytes)
            notes.leak.has_outlived_a_collection = notes.garbage is None
            if notes.garbage is not None:
                notes.leak.restart()
                self._recorder.repertoire.era += 1
                return 0
        if (limit := sizes.reach(notes.leak.block_bytes)) == 0:
            return 0
        size_bytes = sizes.size_bytes(notes.leak, limit) * sizes.spread(notes.leak)
        if not growth.is_material(size_bytes):
            return limit
        room_bytes -= int(min(self._gap_bytes, allocator.level().gap_bytes))
        to_failure = room_bytes * far.iterations / size_bytes
        notes.is_near_failure = to_failure <= far.iterations and to_failure * launches < _RUN_ON_LAUNCHES
        gaps_matter = to_failure < 2 * far.iterations and not notes.leak.has_shown_its_gaps and not self.carried_bytes
        notes.leak.watched_launches += (place.loop.turns - notes.leak_turn) * launches
        notes.leak_turn = place.loop.turns
        if notes.is_near_failure or notes.leak.watched_launches < (
            _JOINING_LAUNCHES if gaps_matter else _WATCH_LAUNCHES
        ):
            notes.resting_until = notes.lookups.position + (8 // notes.turn_heads if blocks * 8 > far.iterations else 0)
            return 0
        return float(min(max(to_failure * 9 // 10, 1), limit))

    def _is_stale(self, place: Place, sizes: KeptSizes, leak: growth.Leak) -> bool:
        """It was measured in a step of another size than the latest. Sizes in no order get a few tries."""
        is_unlike = leak.blocks and not math.isclose(place.arrival.runs[-1].work_bytes, leak.work_bytes, rel_tol=0.2)
        is_stale = bool(is_unlike) and place.notes.leak_tries < _MOST_TRIES and sizes.may_have_a_trend
        place.notes.leak_tries += is_stale
        return is_stale

    def _blocks(self, place: Place, landing: Landing) -> float:
        name = self._recorder.meters["blocks"]
        return float(landing.values[name] - place.values[name])

    def debt_for(self, place: Place, landing: Landing, sizes: KeptSizes) -> Debt | None:
        """Before the jump."""
        notes = place.notes
        notes.leak_tries = 0
        self._jump = place.arrival, landing.iterations
        if sizes.blocks <= 0:
            self._fillers.release(-sizes.blocks)
            return None
        leak, loop = notes.leak or growth.Leak(), None if place.loop.is_over_epochs else place.loop.token
        size_bytes, spread = sizes.size_bytes(leak), sizes.spread(leak)
        if leak.blocks:
            notes.trend.note(notes.lookups.position, leak.block_bytes)
        return Debt(
            loop=loop,
            blocks=round(sizes.blocks),
            size_bytes=size_bytes,
            spread=spread,
            leak=leak,
            has_rare_blocks=sizes.listed.has_rare_others,
            item_sizes=sizes.listed.item_sizes,
        )

    def _pay(self, debt: Debt, snapshot: Snapshot) -> None:
        self.debt = None
        if not (parts := [due for part in debt.parts if (due := part.due)]):
            return
        for part in parts:
            if not part.tensors and row_caches.give_to_rows(part, debt.leak, self._fillers):
                self.carried_bytes += int(part.size_bytes)
            else:
                self._take(part, debt.spread, snapshot)
        for reading in (each for each in snapshot.readings.values() if isinstance(each.subject, Shelves)):
            reading.subject.look_again()
            reading.value = len(reading.subject)
        debt.leak.restart()
        if (level_bytes := allocator.level().allocated_bytes) > self._highest_bytes:
            self._highest_bytes = level_bytes
            draws.repeat_heaviest()
        now = snapshot.readings[self._recorder.meters["clock"]]
        self._recorder.read_meters(snapshot)
        snapshot.readings[self._recorder.meters["clock"]] = now

    def _take(self, part: Part, spread: float, snapshot: Snapshot) -> None:
        before = allocator.level()
        repeats, share = _fill_in(part, snapshot)
        companions = repeats.companions if repeats else [] if part.holders else part.tensors
        after, size_bytes = allocator.level(), part.size_bytes * share
        left_bytes = size_bytes - (after.allocated_bytes - before.allocated_bytes)
        if left_bytes > part.size_bytes / 200:
            blocks = max(round(part.blocks * share) - (after.blocks - before.blocks), 0)
            self._fillers.add(int(left_bytes), blocks, part.like, companions, repeats, part.graphs if repeats else None)
        own_gap_bytes = min(max(allocator.level().gap_bytes - before.gap_bytes, 0), size_bytes * (spread - 1))
        self._gap_bytes = min(self._gap_bytes, before.gap_bytes) + own_gap_bytes
        gap_bytes = size_bytes * (spread - 1) - own_gap_bytes
        if gap_bytes > size_bytes / 25:  # blocks taken in a row lie closer together
            self._fillers.add(int(gap_bytes), 0, part.like, companions, repeats)
        self.carried_bytes += int(size_bytes)
