"""At the head of a loop: end one turn, jump as far as is planned, and begin the next."""

import copy
import gc
import math
import sys
import time
import traceback
import weakref
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

from oomless.child.device import driver, ram
from oomless.child.fastforward import containers, extents, files, growth, helper_modules, lockstep, stamps, steering
from oomless.child.fastforward.blanks import Filling
from oomless.child.fastforward.carrying import Carrier
from oomless.child.fastforward.clock import clock
from oomless.child.fastforward.contents import contents
from oomless.child.fastforward.debts import Debt
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.expressions import expressions
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.hidden import hidden_counters
from oomless.child.fastforward.kept_sizes import KeptSizes, feeding
from oomless.child.fastforward.listed import Listed
from oomless.child.fastforward.loaders import loaders
from oomless.child.fastforward.lookahead import lags
from oomless.child.fastforward.loops import Loop, Loops
from oomless.child.fastforward.moving import move
from oomless.child.fastforward.notes import Notes, Place
from oomless.child.fastforward.parts import parts
from oomless.child.fastforward.paths import Path, is_opaque
from oomless.child.fastforward.phases import Phases
from oomless.child.fastforward.planning import Planner
from oomless.child.fastforward.producers import EVENT
from oomless.child.fastforward.pulls import pulls
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.repeats import Originals
from oomless.child.fastforward.rises import rises
from oomless.child.fastforward.scalars import scalars
from oomless.child.fastforward.shelves import Shelves
from oomless.child.fastforward.shortfalls import shortfalls
from oomless.child.fastforward.skimming import Skimmer
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.fastforward.tables import longest_rows_in_reach, tables
from oomless.child.fastforward.timers import timers
from oomless.child.fastforward.totals import Terms
from oomless.child.fastforward.traced import tape
from oomless.child.tracking.tracker import inventory, modules, timeline
from oomless.protocol.channel import channel
from oomless.protocol.events.process import OwnFault
from oomless.protocol.plan import PLAN

_STUCK_TURNS = 2000


class Pacer:
    def __init__(self) -> None:
        self.loops, self.fillers = Loops(self._at_head, lambda: self._skimmer.is_under_way), growth.Fillers()
        self._recorder = Recorder(self.fillers)
        self._carrier = Carrier(self._recorder, self.fillers)
        self._planner = Planner(self._recorder, self._carrier)
        self._skimmer = Skimmer(self._recorder, self._planner, self._end_skim)
        self._phases = Phases()
        self._joint: set[Hashable] = set()  # loops in which the ranks have met
        self._items: dict[int, list[list[int]]] = {}  # see `Notes`
        self._blanks: dict[int, Any] = {}  # see `Filling`
        self._skipped_backwards = 0
        self._has_started = self._has_given_up = False

    def install(self) -> None:
        steering.skimmer = self._skimmer
        modules.before_each_use.append(self._note_use)
        modules.before_each_step.insert(0, lambda phase: self.fillers.drop_stale())
        draws.longest_rows = longest_rows_in_reach
        draws.size_of = _size_of

    def _note_use(self, frame: FrameType, model: Any, inputs: Sequence[Any]) -> None:
        self._skimmer.at_use(frame, inputs)

        def tell(running: list[Loop]) -> None:
            self._skimmer.note_real_use(running, frame, inputs)
            shortfalls.note_use(running, inputs)

        self.loops.note_use(frame, tell)
        if tape.turn and model is not None:
            self._recorder.note_model(model)

    def _at_head(self, running: list[Loop], depth: int, frames: list[FrameType]) -> None:
        if PLAN.full or self._has_given_up:
            return
        if sys.modules.get("numpy") is None:  # torch imports it if it is there
            self._has_given_up = True
            channel.caveat("No step was skipped. That needs NumPy in the script's environment: pip install numpy")
            return
        if not self._has_started:
            self._has_started = True
            for part in (scalars, expressions, self._recorder, files):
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
        timers.ring()

    def _steer(self, running: list[Loop], depth: int, frames: list[FrameType], number: int) -> None:
        loop, recorder = running[depth], self._recorder
        for at, each in enumerate(running):
            if each.notes is None:
                each.notes = Notes(Filling(self._blanks), items=self._items)
                tables.begin_pass(each.site, each.notes.lookups)
                if at == 0:
                    weakref.finalize(each, recorder.rest).atexit = False
            each.notes.heads += 1
        contents.matter |= loop.is_users
        notes: Notes = loop.notes
        notes.lookups.position += 1
        notes.turn_heads, notes.heads = notes.heads, 0
        notes.turn_launches, notes.launches = driver.launches() - notes.launches, driver.launches()
        backwards = timeline.tally.backwards + self._skipped_backwards
        notes.turn_backwards, notes.backwards = backwards - notes.backwards, backwards
        has_trained = notes.is_of_steps or (loop.turns > 1 and notes.turn_backwards > 0)
        notes.is_of_steps = has_trained and not loop.is_over_epochs
        notes.turn_seconds = time.process_time() - notes.seconds
        notes.passes = range(notes.passes.stop if loop.turns > 1 else len(loaders.passes), len(loaders.passes))
        lines = () if loop.cursor else tuple((id(f.f_code), f.f_lineno) for f in frames)
        head: Hashable = loop.site, lines, tuple(each.cursor and each.cursor.setting for each in running)
        pulls.forget_idle()
        self._skimmer.at_head()
        self._carrier.before_snapshot(notes)
        snapshot = recorder.snapshot(running, frames)
        head = head, self._phases.at(head, snapshot.switches), len(parts)
        arrival = recorder.end_turn(head, running, depth, snapshot, number)
        recorder.repertoire.era += helper_modules.rewrite_those_of(tape.modules)
        notes.was_seen_whole &= arrival is not None
        if arrival is not None and arrival.depth > depth > 0 and notes.was_seen_whole:
            may_be_a_part = not (loop.has_steps or all(outer.is_short for outer in running[:depth]))
            parts.note(loop.site, notes.lookups.position, arrival.runs[-1], may_be_a_part)
        tables.running = [each.notes.lookups for each in running]
        tables.watch(snapshot, recorder.names, recorder.growing)
        notes.filling.note(snapshot, notes.lookups.position)
        is_unclear = hidden_counters.is_unclear_in(number)
        may_jump = self._carrier.debt is None and not is_unclear  # a step has to show the peak with what a jump added
        if arrival is not None and is_unclear:
            arrival.is_settled = False
        self._carrier.after_snapshot(running, depth, arrival, snapshot)
        if arrival is not None and (source := feeding(arrival, snapshot)):
            source.note_work(arrival, arrival.runs[-1].work_bytes, max(lags(loop, source)))
        landing = place = None
        if arrival is not None:
            if (
                notes.leak is None
                and (twin := recorder.repertoire.usual_twin(arrival, depth, snapshot.flags)) is not arrival
            ):
                arrival, notes.turn_launches = twin, twin.runs[-1].launches
            values = recorder.values(snapshot)
            place = Place(
                loop=loop, notes=notes, depth=depth, head=head, arrival=arrival, snapshot=snapshot, values=values
            )
            if may_jump and not self._carrier.has_renewed:
                place.held = self._carrier.held(place)
                landing = self._skimmer.plan(running, place)
        # Until the ranks have met in a loop, it may be one that this rank runs alone.
        if lockstep.peers.meetings != loop.meetings or loop.site in self._joint:
            self._joint.add(loop.site)
            agreed = lockstep.least(notes.lookups.position, landing.iterations if landing else 0)
            if place and landing and agreed != landing.iterations:
                landings = self._planner.forecast(place).run(place.values, {}, agreed).landings
                landing = landings[-1] if landings else None
        if place and landing:
            now, recorder.repertoire.arrival = self._jump(place, landing), place.arrival
            del place, snapshot
            snapshot = recorder.snapshot(running, frames)
            snapshot.readings[recorder.meters["clock"]].value = now
        elif loop.turns == _STUCK_TURNS and notes.lookups.position == loop.turns:
            self._say_why_not(loop, arrival)
        notes.seconds = time.process_time()
        recorder.begin_turn(head, running, snapshot)

    def _end_skim(self, place: Place, landing: Landing) -> None:
        clock.set(max(self._jump(place, landing), clock.now()), None)

    def _say_why_not(self, loop: Loop, arrival: Path | None) -> None:
        changes = arrival.runs[-1].changes if arrival else {}
        names = [
            ".".join(self._recorder.names.keys(name)) for name in changes if arrival and name not in arrival.formulas
        ]
        what = f" No rule was found for `{'`, `'.join(list(filter(None, names))[:3])}`." if any(names) else ""
        for test in (
            each for each in (arrival.runs[-1].tests if arrival else ()) if is_opaque(each) and each is not EVENT
        ):
            what = f" Line {test.site[1]} tests a function of a counter that cannot be foretold."  # type: ignore[index]
        channel.caveat(f"The loop at {loop.place} was run step by step: its steps did not repeat.{what}")

    def _jump(self, place: Place, landing: Landing) -> float:
        """Make things as if the iterations before the landing had run. Return the time of day there."""
        meters = self._recorder.meters
        self._phases.note_jump()
        rises.note_jump(landing.runs)
        place.notes.filling.fill(place.snapshot, landing.iterations)
        moved = {key: landing.values[name] - place.values[name] for key, name in meters.items()}
        sizes = KeptSizes(place, landing, Listed(place, landing, moved["blocks"]))
        followed_bytes = ram.followed_bytes
        debt, shares = self._carrier.debt_for(place, landing, sizes), sizes.shares_of_latest
        place.notes.proportion.sizes.clear()
        has_resized = self._move_variables(place, landing, debt, shares)
        host_bytes, witness = moved["ram"] - (ram.followed_bytes - followed_bytes), ram.latest and ram.latest()
        if has_resized and host_bytes > 0 and witness is not None:
            ram.count(int(host_bytes), witness)
        if debt is not None:
            banks = filter(None, map(place.snapshot.readings.get, self._recorder.growing))
            debt.share_out([bank.container for bank in banks])
        self._carrier.debt = debt
        place.notes.lookups.position += landing.iterations
        self._skipped_backwards += round(moved["passes"])
        place.notes.backwards += round(moved["passes"])
        if not round(moved["passes"]):
            shortfalls.note_jump(place.loop, landing.iterations)
        _count(landing.iterations, round(moved["updates"]), round(moved["passes"]))
        return float(landing.values[meters["clock"]])

    def _move_variables(self, place: Place, landing: Landing, debt: Debt | None, shares: Sequence[float]) -> bool:
        """Return whether a container was resized."""
        recorder, readings, has_resized = self._recorder, place.snapshot.readings, False
        restamping = stamps.moves(readings, place.values, landing.values)
        # Lists come first, while the counters in them can still be told from other numbers.
        for name, before in sorted(place.values.items(), key=lambda each: each[0] not in recorder.growing):
            reading, after = readings[name], landing.values[name]
            if reading.kind is Kind.LENGTH and reading.most is not None and before <= reading.most:
                after = min(after, reading.most)  # the last step that adds to it may be one that adds several
            if isinstance(reading.subject, Shelves) and (outer := recorder.names.outer(name)) in place.values:
                more_lists = landing.values[outer] - place.values[outer]
                if outer in recorder.growing and reading.subject.come_whole(after - before, more_lists):
                    continue
            if type(reading.subject) is Terms:
                if debt and round(after) > before > 0:
                    debt.add_terms(name, reading.subject[-1], round(after) - before)
                reading.subject.extend(reading.subject[-1:] * (round(after) - before))
            elif reading.kind is Kind.LENGTH and name in recorder.growing and round(after) != before:
                period = max(math.ceil((after - before) / landing.iterations), 1)
                period = getattr(place.arrival.runs[-1].changes.get(name), "stride", period)
                if debt is None:
                    containers.add_to_the_oldest(reading.subject, round(after))
                moves = restamping.pop(id(reading.subject), [])
                repeated = self._resize(name, reading, round(after), max(period, 1), shares)
                originals = Originals.among(repeated, stamps.make(moves))
                if debt and round(after) > before:
                    debt.add(name, reading.container, originals, round(after) - before)
                has_resized = True
            elif name in recorder.emptied and after < before:
                with reading.changing() as container:
                    containers.shorten(container, round(after), recorder.emptied[name])
            elif reading.kind is Kind.AXIS and after < before and name not in recorder.joined:
                continue
            elif reading.kind is Kind.NUMBER or after != before:  # reading ahead may have moved a collator's own count
                move(reading, after)
        for moves in restamping.values():
            stamps.make(moves)
        for name in (each for each in place.values if readings[each].kind is Kind.TALLY):
            recorder.tallies.move(name, readings[name], landing.values[name])
        return has_resized

    def _resize(self, name: int, reading: Reading, size: int, period: int, shares: Sequence[float]) -> list[Any]:
        """Return the items that were repeated."""
        if name in self._recorder.replaced and reading.place:  # it may be a row of the data
            reading.subject = copy.copy(reading.subject)
            reading.place.write(reading.subject)
        with self.fillers.cutting(), reading.changing() as container:
            return containers.resize(container, size, period, shares)


def _size_of(option: Any) -> int:
    with contents.left_out():
        return extents.total(extents.of(option)) or (option if type(option) is int else 0)


def _count(iterations: int, updates: int, passes: int) -> None:
    if updates:
        timeline.skip_updates(updates)
        timeline.note_skipped("epochs", iterations if updates > iterations else 0)
    elif passes:
        timeline.note_skipped("micro-batches" if any(True for _ in inventory.optimizers) else "training steps", passes)
    else:
        timeline.note_skipped("evaluation batches", iterations)


pacer = Pacer()
