"""At the head of a loop: how many iterations can be skipped, and the jump over them."""

import collections
import gc
import math
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from oomless.child.device import driver, ram
from oomless.child.fastforward import extents, files, garbage, growth, lockstep
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.forecast import Forecast, Landing, Outlook
from oomless.child.fastforward.hidden import hidden_counters
from oomless.child.fastforward.loops import Loop, Loops
from oomless.child.fastforward.moving import move
from oomless.child.fastforward.paths import Path, Values
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.sources import UNKNOWN_TOTAL, Source
from oomless.child.fastforward.state import Kind, Snapshot
from oomless.child.fastforward.stretching import stretcher
from oomless.child.fastforward.tables import Lookups, tables
from oomless.child.fastforward.traced import plain, tape
from oomless.child.script import syntax
from oomless.child.tracking.tracker import allocator, inventory, modules, timeline
from oomless.protocol.channel import channel
from oomless.protocol.events.process import OwnFault
from oomless.protocol.plan import PLAN

# Measured in kernel launches, of which a BERT step has about 900 and a second of rehearsal up to 25,000.
_WORTH_LAUNCHES = 300  # less is run sooner than it is skipped
_CAREFUL_LAUNCHES = 300_000  # the same, after a crash that skipping may have caused
_RUN_ON_LAUNCHES = 30_000  # a failure as near as this is reached step by step
_WATCH_LAUNCHES = 10_000  # for which a leak is watched, to see the gaps that it leaves
_JOINING_LAUNCHES = 150_000
_HEAD_LAUNCHES = 300  # what the least of steps costs, with all that is done at its head
_CHEAP_LAUNCHES = 3000  # in an epoch
_CHECKS, _DRIFTING_CHECKS = 4, 12  # evenly spaced landings
_ENDLESS_STREAM = 2_100_000  # batches that one jump takes from a stream whose end is not known
_STREAM_REACH = 500  # times what has been taken of it, so that a short stream gets no long forecasts
_STUCK_TURNS = 2000
_FORECAST_SECONDS, _LONG_FORECAST = 5.0, 20  # the latter in iterations


@dataclass
class _Notes:
    """Of one pass through a loop."""

    lookups: Lookups = field(default_factory=Lookups)
    leak: growth.Leak | None = None
    leak_phase: Path | None = None  # it is measured after this path only: gradients outlive a micro-batch too
    leak_era: int = 0  # in which it is measured: a step that needs more leaves no gaps by that
    leak_turn: int = 0  # in which it was last looked at
    garbage: list[Any] | None = None  # filler for what the steps leave in reference cycles, if they do
    is_near_failure: bool = False
    span: int = 0  # the most iterations that a forecast has covered
    launches: int = field(default_factory=driver.launches)  # at the latest head
    turn_launches: int = 0
    heads: int = 0  # of this loop and those within, since its latest
    turn_heads: int = 1
    resting_until: int = 0  # a position

    @property
    def shortest_jump(self) -> int:
        return math.ceil((_CAREFUL_LAUNCHES if PLAN.careful else _WORTH_LAUNCHES) / max(self.turn_launches, 10))


@dataclass
class _Debt:
    """Memory that a jump has yet to take. It waits for one step, in which a bounded container cuts itself back."""

    loop: object | None  # the token of the loop at whose next head it is due; None for any
    repeats: dict[int, tuple[set[int], int]]  # by container: the items that were repeated, and how many were added
    blocks: int
    leak: growth.Leak | None


@dataclass(kw_only=True)
class _Place:
    """The head that is being decided."""

    loop: Loop
    notes: _Notes
    depth: int
    arrival: Path
    snapshot: Snapshot
    values: Values


class Pacer:
    def __init__(self) -> None:
        self.loops, self.fillers = Loops(self._at_head), growth.Fillers()
        self._recorder = Recorder(self.loops, self.fillers)
        self._meter = timeline.new_meter()
        self._peaks: collections.deque[int] = collections.deque(maxlen=4)
        self._joint: set[Hashable] = set()  # loops in which the ranks have met
        self._debt: _Debt | None = None
        self._leaks: dict[Hashable, growth.Leak] = collections.defaultdict(growth.Leak)  # by the loop's site
        self._carried_bytes, self._forecast_seconds = 0, _FORECAST_SECONDS
        self._has_started = self._has_given_up = False

    def install(self) -> None:
        modules.before_each_use.append(self._note_use)
        modules.before_each_step.insert(0, lambda phase: self.fillers.drop_stale())
        draws.size_of = lambda option: sum(extents.of(option).values()) or (option if type(option) is int else 0)

    def _note_use(self, frame: FrameType, model: Any) -> None:
        self.loops.note_use(frame)
        if tape.turn and model is not None and len(self._recorder.models) < 64:
            self._recorder.models.append(id(model))

    def _at_head(self, running: list[Loop], depth: int, frames: list[FrameType]) -> None:
        if PLAN.full or self._has_given_up or stretcher.wanted:
            return
        if not self._has_started:
            self._has_started = True
            for part in (scalars, self._recorder, files):
                part.install()
        number, tape.turn = tape.turn, 0
        is_collecting = gc.isenabled()
        gc.disable()  # a snapshot's many objects would bring collections that the real run does not have
        try:
            self._steer(running, depth, frames, number)
        except Exception:
            self._has_given_up = True
            self._recorder.rest()
            channel.emit(OwnFault(traceback.format_exc()))
        finally:
            if is_collecting:
                gc.enable()

    def _steer(self, running: list[Loop], depth: int, frames: list[FrameType], number: int) -> None:
        loop, recorder = running[depth], self._recorder
        for at, each in enumerate(running):
            if each.notes is None:
                each.notes = _Notes()
                tables.forget_order()
                if at == 0:
                    weakref.finalize(each, recorder.rest).atexit = False
            each.notes.heads += 1
        notes: _Notes = loop.notes
        notes.lookups.position += 1
        notes.turn_heads, notes.heads = notes.heads, 0
        notes.turn_launches, notes.launches = driver.launches() - notes.launches, driver.launches()
        lines = () if loop.cursor else tuple((id(f.f_code), f.f_lineno) for f in frames)
        head = loop.site, lines, tuple(each.cursor and each.cursor.setting for each in running)
        self.loops.forget_idle_cursors()
        if notes.garbage is not None:
            gc.collect()
        self.fillers.drop_stale()
        timeline.settle()
        self._peaks.append(self._meter.take())
        snapshot = recorder.snapshot(running, frames)
        arrival = recorder.end_turn(head, running, depth, snapshot, number)
        tables.running = [each.notes.lookups for each in running]
        tables.watch(snapshot.tables, recorder.names)
        # A step has to show the peak with what a jump has added.
        may_jump = self._debt is None and not hidden_counters.is_unclear_in(number)
        if self._debt is not None and self._debt.loop in (None, loop.token):
            self._pay(self._debt, snapshot)
        elif notes.leak is not None and self._debt is None:
            if arrival is not None and len(arrival.runs) == 1:
                notes.leak.restart()
                notes.leak_phase = None
            elif arrival is notes.leak_phase and notes.leak_era == recorder.era:
                notes.leak.observe()
        landing = place = None
        if arrival is not None:
            values = recorder.values(snapshot)
            place = _Place(loop=loop, notes=notes, depth=depth, arrival=arrival, snapshot=snapshot, values=values)
            landing = self._plan(place, head) if may_jump else None
        # Until the ranks have met in a loop, it may be one that this rank runs alone.
        if lockstep.peers.meetings != loop.meetings or loop.site in self._joint:
            self._joint.add(loop.site)
            agreed = lockstep.least(notes.lookups.position, landing.iterations if landing else 0)
            if place and landing and agreed != landing.iterations:
                landings = self._forecast(place, head).run(place.values, {}, agreed).landings
                landing = landings[-1] if landings else None
        if place and landing:
            now = self._jump(place, landing)
            del place, snapshot
            snapshot = recorder.snapshot(running, frames)
            snapshot.readings[recorder.meters["clock"]].value = now
        elif loop.turns == _STUCK_TURNS and notes.lookups.position == loop.turns:
            self._say_why_not(loop, arrival)
        recorder.begin_turn(head, running, snapshot)

    def _say_why_not(self, loop: Loop, arrival: Path | None) -> None:
        changes = arrival.runs[-1].changes if arrival else {}
        names = [
            ".".join(self._recorder.names.keys(name)) for name in changes if arrival and name not in arrival.formulas
        ]
        what = f" No rule was found for `{'`, `'.join(list(filter(None, names))[:3])}`." if any(names) else ""
        channel.caveat(f"The loop at {loop.place} was run step by step: its steps did not repeat.{what}")

    def _forecast(self, place: _Place, head: Hashable) -> Forecast:
        recorder, waiting = self._recorder, draws.waiting()
        known: dict[Hashable, list[Path]] = {}
        pending = [head]
        while pending:
            if (at := pending.pop()) not in known:
                known[at] = [
                    path
                    for path in recorder.known[at].values()
                    if path.is_settled and path.era == recorder.era and waiting.isdisjoint(path.runs[-1].draws)
                    if not path.is_local or at == head
                ]
                known[at].sort(key=lambda path: (path.is_disused, -len(path.runs[-1].tests)))
                pending += [path.target for path in known[at] if path.depth > place.depth]
        return Forecast(known, recorder.quantities, head, place.arrival, recorder.meters["blocks"])

    def _plan(self, place: _Place, head: Hashable) -> Landing | None:
        loop, notes, arrival = place.loop, place.notes, place.arrival
        sources = {name: each for name, each in place.snapshot.followed.items() if isinstance(each, Source)}
        if arrival.depth <= place.depth or notes.lookups.position < notes.resting_until:
            return None
        if loop.cursor is not None and not loop.cursor.is_skippable:
            return None
        taken = [s for n, s in sources.items() if self._recorder.names.of(n, "taken") in arrival.runs[-1].changes]
        trains = self._recorder.meters["passes"] in arrival.runs[-1].changes
        if not loop.is_over_epochs and any(source.is_held(trains) for source in taken):
            return None
        most: float = min(tables.stops(notes.lookups, not loop.is_over_epochs), default=math.inf)
        if loop.cursor is not None and loop.cursor.left is not None:
            most = min(most, loop.cursor.left)
        blocks, name_of = self._recorder.meters["blocks"], self._recorder.names.of
        bounds = {
            name_of(n, "taken"): plain(s.taken) + min(plain(s.taken) * _STREAM_REACH, _ENDLESS_STREAM)
            for n, s in sources.items()
            if s.total == UNKNOWN_TOTAL
        }
        forecast, steady = self._forecast(place, head), notes.is_near_failure
        forecast.seconds = self._forecast_seconds
        outlook = forecast.run(place.values, bounds, most, steady)
        foreseen = outlook.covered
        if notes.leak is not None and 3 < outlook.crest < outlook.covered - 3:
            most = outlook.crest  # sizes may rise, so a bank that is emptied now and then is run when last full
            outlook = forecast.run(place.values, bounds, most, steady)
        if not outlook.landings:
            draws.force(outlook.draws, 1)
            return None
        far, limit = outlook.landings[-1], self._limit_for_growth(place, outlook.landings[-1])
        if limit == 0:
            steady, limit = True, math.inf
        is_growing = limit < math.inf or far.values[blocks] > place.values[blocks]
        most = min(most, limit, self._limit_for_sizes(place, outlook, is_growing))
        if most < outlook.covered or (steady and far.values[blocks] > place.values[blocks]):
            outlook = forecast.run(place.values, bounds, most, steady)
        is_worthwhile = outlook.landings and outlook.landings[-1].iterations >= notes.shortest_jump
        if is_worthwhile and self._bound_by_data(place, sources, outlook.landings[-1], bounds):
            outlook = forecast.run(place.values, bounds, most, steady)
        lead = self._lead(place, outlook, forecast, is_growing)
        landing = next((each for each in reversed(outlook.landings) if each.iterations <= outlook.covered - lead), None)
        if foreseen > _LONG_FORECAST:  # one that looks far beyond the jump is time lost
            factor = 2 if landing and landing.iterations * 8 > foreseen else 0.25
            self._forecast_seconds = min(
                max(self._forecast_seconds * factor, _FORECAST_SECONDS / 64), _FORECAST_SECONDS
            )
        if landing is None or landing.iterations < notes.shortest_jump:
            if outlook.covered < notes.shortest_jump:  # or else a commoner path than this may jump
                notes.resting_until = notes.lookups.position + outlook.covered
            draws.force(outlook.draws, 1)
            return None
        draws.force(outlook.draws, outlook.covered - landing.iterations + 1)
        if arrival.is_erratic and not notes.lookups.rows:
            channel.caveat(
                f"The steps at {loop.place} differ in size for a reason that was not found. Some were skipped."
            )
        return landing

    def _lead(self, place: _Place, outlook: Outlook, forecast: Forecast, is_growing: bool) -> int:
        """Return how many iterations to run before the stop. They make anew what the script derives from counters."""
        loop, arrival = place.loop, place.arrival
        if loop.is_over_epochs:
            return int(loop.cursor is None or outlook.is_at_end or outlook.covered == loop.cursor.left)
        if is_growing or loop.is_users or arrival.is_drifting:
            return 1 + is_growing
        stale = (name for path in outlook.last_turns for name in forecast.left_stale(path))
        keys = (self._recorder.names.keys(name)[-1:] for name in stale)
        if not outlook.landings or not any(map(syntax.is_named_in_a_function, keys)):
            return 0
        # A loader that fetches ahead has made its last batches before the last steps can change the data.
        return 1 + min(outlook.covered - outlook.landings[-1].iterations, 1)

    def _limit_for_sizes(self, place: _Place, outlook: Outlook, is_growing: bool) -> float:
        """Sizes may follow a counter in a way that is not traced, so some steps are run all along the way."""
        notes = place.notes
        notes.span = max(notes.span, outlook.covered)
        is_drifting = any(path.is_drifting for path in outlook.last_turns)
        limits: list[float] = [turn + 1 for _, turn in outlook.records.values()]
        if is_drifting and not is_growing:
            limits.append(notes.span // _DRIFTING_CHECKS + 2)
        elif place.depth == 0 and (not place.loop.is_over_epochs or notes.turn_launches < _CHEAP_LAUNCHES):
            limits += (
                [max(notes.span // _CHECKS, notes.shortest_jump) + 2]
                if notes.span > 200 and place.loop.is_users
                else []
            )
        if is_drifting or (is_growing and notes.leak is not None):  # what is seldom done needs most the last time
            arrival = place.arrival
            limits += [
                turn
                for path, turn in outlook.last_turns.items()
                if turn < outlook.covered - 8
                and (path.work_bytes > arrival.work_bytes * 1.05 or path.target != arrival.target)
            ]
        return min(limits, default=math.inf)

    def _limit_for_growth(self, place: _Place, far: Landing) -> float:
        """Return how many iterations can be skipped, and still leave the one that fails to be run."""
        notes, name = place.notes, self._recorder.meters["blocks"]
        room_bytes = allocator.free_and_total_bytes()[0] + allocator.level().reserved_bytes - max(self._peaks)
        launches, limit = max(notes.turn_launches, notes.turn_heads * _HEAD_LAUNCHES), math.inf
        joined = [
            (reading, far.values[at] - reading.value)
            for at, reading in place.snapshot.readings.items()
            if reading.kind is Kind.AXIS and reading.value and far.values.get(at, 0) > reading.value
        ]
        on_card = [(r, more) for r, more in joined if getattr(r.subject, "is_cuda", False)]
        if growth.is_material(size_bytes := sum(r.subject.nbytes * more / r.value for r, more in on_card)):
            # A block that is replaced by a larger one is there twice for a moment, and leaves a gap that nothing fits.
            # Those gaps bring the failure sooner by a share that only running shows, so the stretch before it is run.
            to_failure = room_bytes * far.iterations / (2 * size_bytes)
            if far.iterations > to_failure / 2:
                limit = min(far.iterations, to_failure) - _JOINING_LAUNCHES // launches
            if limit < 3:
                notes.resting_until = notes.lookups.position + 16
                return 1
            # The script may cut it to a length that it has not reached yet.
            now_bytes = max(sum(r.subject.nbytes for r, _ in on_card), allocator.free_and_total_bytes()[1] // 200)
            limit = min(limit, max(now_bytes * far.iterations // size_bytes, 3))
        if (blocks := far.values[name] - place.values[name]) <= 0:
            return limit
        if notes.leak is None:
            notes.leak, notes.leak_turn = self._leaks[place.loop.site], place.loop.turns
        if notes.leak_phase is None or notes.leak_era != self._recorder.era:
            notes.leak_phase, notes.leak_era = place.arrival, self._recorder.era
            notes.leak.restart()
            notes.leak.observe()
        if not notes.leak.blocks:
            return 0
        if notes.garbage is None and not notes.leak.has_outlived_a_collection:
            notes.garbage = garbage.pile_of(notes.leak, place.loop.place, room_bytes)
            notes.leak.has_outlived_a_collection = notes.garbage is None
            if notes.garbage is not None:
                notes.leak.restart()
                self._recorder.era += 1
                return 0
        if not growth.is_material(size_bytes := blocks * notes.leak.block_bytes * notes.leak.spread):
            return limit
        to_failure = room_bytes * far.iterations / size_bytes
        notes.is_near_failure = to_failure <= far.iterations and to_failure * launches < _RUN_ON_LAUNCHES
        gaps_matter = to_failure < 2 * far.iterations and not notes.leak.has_shown_its_gaps and not self._carried_bytes
        notes.leak.watched_launches += (place.loop.turns - notes.leak_turn) * launches
        notes.leak_turn = place.loop.turns
        if notes.is_near_failure or notes.leak.watched_launches < (
            _JOINING_LAUNCHES if gaps_matter else _WATCH_LAUNCHES
        ):
            notes.resting_until = notes.lookups.position + (8 if blocks * 8 > far.iterations else 0)
            return 0
        return min(limit, max(to_failure * 9 // 10, 1))

    def _bound_by_data(self, place: _Place, sources: dict[int, Source], far: Landing, bounds: Values) -> bool:
        """Add a bound before each batch that must be run. Return whether the forecast has to be made again."""
        recorder, has_changed = self._recorder, False
        phase = recorder.era, place.arrival, self._carried_bytes * 50 // allocator.free_and_total_bytes()[1]
        for name, source in sources.items():
            taken, total = recorder.names.of(name, "taken"), recorder.names.of(name, "total")
            count = round(far.values.get(taken, 0) - plain(source.taken))
            # Between epochs, a loader is the last one's or has just begun. The epochs that are run look through it.
            if count <= 0 or (place.loop.is_over_epochs and count >= plain(source.total)):
                continue
            source.data.by_contents |= place.loop.is_users
            extents.dictionaries[:] = place.snapshot.dictionaries[:4]
            skippable = source.skippable(count + 1, phase)
            extents.dictionaries.clear()
            if skippable <= count:
                bounds[taken], has_changed = plain(source.taken) + skippable, True
            if plain(source.total) != place.values[total]:  # reading ahead has found its end
                place.snapshot.readings[total].value = place.values[total] = plain(source.total)
                has_changed = True
        return has_changed

    def _jump(self, place: _Place, landing: Landing) -> float:
        """Make things as if the iterations before the landing had run. Return the time of day there."""
        meters = self._recorder.meters
        moved = {key: landing.values[name] - place.values[name] for key, name in meters.items()}
        repeats, followed_bytes = {}, ram.followed_bytes
        for name, before in place.values.items():
            reading, after = place.snapshot.readings[name], landing.values[name]
            if reading.kind is Kind.LENGTH and name in self._recorder.growing and round(after) != before:
                period = max(math.ceil((after - before) / landing.iterations), 1)
                period = getattr(place.arrival.runs[-1].changes.get(name), "stride", period)
                repeats[name] = growth.resize(reading.subject, round(after), max(period, 1)), round(after) - before
            elif reading.kind is Kind.NUMBER or after != before:  # reading ahead may have moved a collator's own count
                move(reading, after)
        host_bytes, witness = moved["ram"] - (ram.followed_bytes - followed_bytes), ram.latest and ram.latest()
        if repeats and host_bytes > 0 and witness is not None:
            ram.count(int(host_bytes), witness)
        if moved["blocks"] > 0:
            due = None if place.loop.is_over_epochs else place.loop.token
            self._debt = _Debt(due, repeats, round(moved["blocks"]), place.notes.leak)
        place.notes.lookups.position += landing.iterations
        _count(landing.iterations, round(moved["updates"]), round(moved["passes"]))
        return float(landing.values[meters["clock"]])

    def _pay(self, debt: _Debt, snapshot: Snapshot) -> None:
        self._debt = None
        if debt.leak is None:
            return
        before, companion = allocator.level(), None
        size_bytes, share = debt.blocks * debt.leak.block_bytes, 1.0
        for name, (items, added) in debt.repeats.items():
            if name in snapshot.readings and added > 0:
                room_bytes = size_bytes - (allocator.level().allocated_bytes - before.allocated_bytes)
                kept, newest = growth.fill_in(snapshot.readings[name].subject, items, room_bytes)
                if newest is not None:
                    companion, share = newest, min(share, kept / added)
        after = allocator.level()
        left_bytes = size_bytes * share - (after.allocated_bytes - before.allocated_bytes)
        if left_bytes > size_bytes / 200:
            blocks = round(debt.blocks * share) - (after.blocks - before.blocks)
            self.fillers.add(int(left_bytes), blocks, debt.leak, companion)
        gap_bytes = size_bytes * share * (debt.leak.spread - 1) - max(
            allocator.level().idle_bytes - before.idle_bytes, 0
        )
        if gap_bytes > size_bytes * share / 25:  # blocks taken in a row lie closer together
            self.fillers.add(int(gap_bytes), 0, debt.leak, companion)
        self._carried_bytes += int(size_bytes * share)
        debt.leak.restart()
        draws.repeat_extremes()
        now = snapshot.readings[self._recorder.meters["clock"]]
        self._recorder.read_meters(snapshot)
        snapshot.readings[self._recorder.meters["clock"]] = now


def _count(iterations: int, updates: int, passes: int) -> None:
    if updates:
        timeline.skip_updates(updates)
        timeline.note_skipped("epochs", iterations if updates > iterations else 0)
    elif passes:
        timeline.note_skipped("micro-batches" if any(True for _ in inventory.optimizers) else "training steps", passes)
    else:
        timeline.note_skipped("evaluation batches", iterations)


pacer = Pacer()
