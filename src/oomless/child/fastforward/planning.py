"""How far a loop may jump: as far as its paths, its sizes, its data and its growth allow."""

import collections
import copy
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from oomless.child.fastforward import beats
from oomless.child.fastforward.carrying import Carrier
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.forecast import Forecast, Landing, Outlook
from oomless.child.fastforward.kept_sizes import feeding
from oomless.child.fastforward.loaders import loaders
from oomless.child.fastforward.lookahead import Lookahead
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.paths import Path, Values
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.rises import rises
from oomless.child.fastforward.sources import UNKNOWN_TOTAL
from oomless.child.fastforward.state import COUNTDOWNS, Kind
from oomless.child.fastforward.stretching import stretcher
from oomless.child.fastforward.tables import tables
from oomless.child.fastforward.timers import timers
from oomless.child.fastforward.totals import Terms
from oomless.child.fastforward.traced import plain
from oomless.child.script import syntax
from oomless.child.tracking.tracker import allocator
from oomless.protocol.channel import channel
from oomless.protocol.plan import PLAN

_CHEAP_LAUNCHES = 3000  # in an epoch
_CHECKS, _DRIFTING_CHECKS = 4, 12  # evenly spaced landings
_ENDLESS_STREAM = 2_100_000  # batches that one jump takes from a stream whose end is not known
_STREAM_REACH = 500  # times what has been taken of it, so that a short stream gets no long forecasts
_LEAST_SECONDS, _MOST_SECONDS = 0.08, 5.0  # of one forecast
_SHARD_SECONDS = 16.0
_MOST_WAITS = 4


def _force_draws(place: Place, outlook: Outlook, skipped: int) -> None:
    """Those that lead to a new path, and the largest of each size for a step of a new kind."""
    turns = outlook.covered - skipped + 1
    draws.force(outlook.draws, turns if skipped else 1)
    tops = (top for (path, key), top in outlook.tops.items() if top.value > path.tops.get(key, 0))
    if skipped and any(top.first >= skipped for top in tops):
        draws.force(beats.draws_for_large_batches(outlook.runs), turns)
    if outlook.is_stopped and outlook.covered and turns <= max(place.notes.shortest_jump, 4) + 1:
        drawn = beats.draws_for_large_batches(outlook.runs)
        draws.force({name: None for name, value in drawn.items() if value is None}, 1 if outlook.draws else turns)


def _shortened(place: Place, landing: Landing) -> list[int]:
    """Return the running totals that have fewer terms there. No jump can take any away."""
    totals = (name for name in place.values if type(place.snapshot.readings[name].subject) is Terms)
    return [name for name in totals if landing.values[name] < place.values[name]]


def _last_reset(place: Place, outlook: Outlook) -> float:
    """Return the turn in which one of those last begins anew."""
    shorter = {name for landing in outlook.landings for name in _shortened(place, landing)}
    turns = (turn for path, turn in outlook.last_turns.items() if any(map(path.shortens, shorter)))
    return max(turns, default=math.inf)


def _waits_for_a_reset(place: Place, landing: Landing) -> bool:
    """For a few steps, if even the turns before a reset have fewer terms."""
    notes = place.notes
    notes.reset_waits = notes.reset_waits + 1 if _shortened(place, landing) and notes.reset_waits < _MOST_WAITS else 0
    return notes.reset_waits > 0


class Planner:
    def __init__(self, recorder: Recorder, carrier: Carrier) -> None:
        self._recorder, self._carrier, self._data = recorder, carrier, Lookahead(recorder, self.forecast)
        self._seconds: dict[Hashable, float] = {}  # for a forecast, by the loop's site
        self._shard_seconds: dict[Hashable, float] = collections.defaultdict(float)  # the same, for its datasets

    @property
    def _phase(self) -> Hashable:
        """The largest data has to be run in each."""
        return self._recorder.repertoire.era, self._carrier.carried_bytes * 50 // max(allocator.room_bytes(), 1)

    def forecast(self, place: Place) -> Forecast:
        recorder, head, waiting, held = self._recorder, place.head, draws.waiting(), rises.held
        known: dict[Hashable, list[Path]] = {}
        pending = [head]
        while pending:
            if (at := pending.pop()) not in known:
                known[at] = [
                    path
                    for path in recorder.repertoire.known[at].values()
                    if path.is_settled
                    and path not in held
                    and path.era == recorder.repertoire.era
                    and waiting.isdisjoint(path.runs[-1].draws)
                    if not path.is_of_one_pass or at == head
                ]
                known[at].sort(key=lambda path: (path.is_disused, -len(path.runs[-1].tests)))
                pending += [path.target for path in known[at] if path.depth > place.depth]
        forecast = Forecast(known, recorder.repertoire.quantities, head, place.arrival, recorder.meters["blocks"])
        forecast.follow_rates(set[int]().union(*(source.data.variables for source in place.sources.values())))
        return forecast

    def plan(self, place: Place, most_skimmed: int = 0) -> Landing | None:
        """Steps that are to be skimmed show their data themselves."""
        notes, blocks = place.notes, self._recorder.meters["blocks"]
        if self._is_held(place) or (not most_skimmed and self._is_held_for_its_sizes(place)):
            return None
        next_row = min(tables.stops(notes.lookups, not place.loop.is_over_epochs, self._phase), default=math.inf)
        left = math.inf if place.loop.cursor is None or place.loop.cursor.left is None else place.loop.cursor.left
        most: float = min(next_row, left, most_skimmed or math.inf)
        bounds = {
            self._recorder.names.of(name, "taken"): plain(s.taken)
            + min(plain(s.taken) * (1 if PLAN.careful else _STREAM_REACH), _ENDLESS_STREAM)
            for name, s in place.sources.items()
            if s.total == UNKNOWN_TOTAL
        }
        if (due := timers.next_due) is not None:
            bounds[self._recorder.meters["clock"]] = due
        forecast, steady = self.forecast(place), notes.is_near_failure
        place.item_bytes = self._item_bytes(copy.copy(forecast), place.values)  # a copy, which has no time limit
        forecast.weights, forecast.banks = notes.weights or forecast.weights, notes.banks
        seconds = self._seconds.get(place.loop.site, _MOST_SECONDS)
        forecast.seconds, began = max(seconds, notes.turn_seconds * 3), time.process_time()
        outlook = forecast.run(place.values, bounds, most, steady)
        foreseen, was_slow, crest = outlook.covered, time.process_time() - began >= _LEAST_SECONDS, None
        if notes.leak is not None and outlook.landings and any(path.runs[-1].kept_blocks < 0 for path in outlook.runs):
            known, notes.weights = forecast.weights, self._carrier.weights(place, outlook.landings[-1])
            forecast.weights = notes.weights
            if not notes.weights.keys() <= known.keys():
                outlook = forecast.run(place.values, bounds, most, steady)
        if notes.leak is not None and outlook.landings and 3 < outlook.crest < outlook.landings[-1].iterations - 3:
            most = crest = outlook.crest  # sizes may rise, so a bank that is emptied now and then is run when last full
            outlook = forecast.run(place.values, bounds, most, steady)
        if outlook.landings and (short := self._too_short(place, outlook.landings[-1])):
            outlook = forecast.run(place.values, bounds := bounds | short, most, steady)
        if not outlook.landings:
            _force_draws(place, outlook, 0)
            return None
        far = outlook.landings[-1]
        if (sizes := self._carrier.banks(place, far)).keys() - forecast.banks.keys():
            forecast.banks = notes.banks = sizes
            outlook = forecast.run(place.values, bounds, most, steady)
        if place.held and (fed := feeding(place.arrival, place.snapshot)):
            fed.data.held = place.held
        if far.values[blocks] > place.values[blocks] and notes.turn_heads == 1 and not most_skimmed:
            self._data.measure(place, far, self._phase)
        if (limit := self._carrier.limit(place, far)) == 0:
            steady, limit = True, math.inf
        is_growing = limit < math.inf or far.values[blocks] > place.values[blocks]
        most = min(most, limit, self._limit_for_sizes(place, outlook, is_growing), *self._limits_for_lists(place, far))
        most = min(most, math.inf if most_skimmed else self._data.limit_for_replays(place, outlook, self._phase))
        if most < outlook.covered or (steady and far.values[blocks] > place.values[blocks]):
            outlook = forecast.run(place.values, bounds, most, steady)
        is_worthwhile = outlook.landings and outlook.landings[-1].iterations >= notes.shortest_jump
        if is_worthwhile and not most_skimmed and self._data.bound(place, outlook.landings[-1], bounds, self._phase):
            outlook = forecast.run(place.values, bounds, most, steady)
        for find_turn in (self._fullest_turn, _last_reset, _last_reset):  # one total's reset may be amid another's
            if (turn := find_turn(place, outlook)) < outlook.covered:
                outlook = forecast.run(place.values, bounds, crest := int(turn), steady)
        landing = self._land(place, outlook, lead := self._lead(place, outlook, forecast, is_growing))
        if landing is not None and (
            _waits_for_a_reset(place, landing)
            or loaders.needs_another_pass(notes.passes, landing.iterations)
            or self._reads_on(place)
            or self._recorder.rings.bring_the_largest(place.snapshot, landing.iterations + 2, self._phase)
            or self._carrier.renew_banks(place.arrival, place.snapshot, landing.iterations)
        ):
            return None
        if landing is not None and crest == outlook.covered <= landing.iterations + lead:
            notes.resting_until = notes.lookups.position + crest + 1
        if outlook.covered == next_row:
            draws.force(
                beats.draws_for_large_batches(outlook.runs),
                outlook.covered - (landing.iterations if landing else 0) + 2,
            )
        if was_slow:  # one that looks far beyond the jump is time lost
            factor = 4 if landing and landing.iterations * 8 > foreseen else 0.25
            self._seconds[place.loop.site] = min(max(seconds * factor, _LEAST_SECONDS), _MOST_SECONDS)
        return landing

    def _fullest_turn(self, place: Place, outlook: Outlook) -> float:
        """Banks that are emptied at different times may be fullest together in one that would be skipped."""
        more_bytes, turn = outlook.fullest
        turn += not place.loop.is_over_epochs  # the step that empties a bank may add to it first
        return turn if self._carrier.is_a_record(more_bytes) else math.inf

    def _item_bytes(self, forecast: Forecast, values: Values) -> Callable[[int, Landing], float | None]:
        blocks = self._recorder.meters["blocks"]
        log = functools.cache(lambda turns: forecast.steps(values, min(turns, beats.MOST_STEPS), blocks))
        return lambda name, far: self._recorder.item_sizes.mean_bytes(name, far.runs, lambda: log(far.iterations))

    def _too_short(self, place: Place, far: Landing) -> Values:
        """Return the lengths of containers that a jump cannot add to: it needs an item, and two keys of a dict."""
        found = {}
        for name in self._recorder.growing & place.values.keys():
            fewest = 2 if isinstance(place.snapshot.readings[name].subject, dict) else 1
            if (length := place.values[name]) < fewest and far.values[name] >= length + 1:
                found[name] = length
        return found

    def _reads_on(self, place: Place) -> bool:
        """If each turn has a dataset of its own, all are run for as long as there is time for reading."""
        if place.notes.turn_heads == 1 or not loaders.shards(place.notes.passes):
            return False
        self._shard_seconds[place.loop.site] += place.notes.turn_seconds
        if not (has_time := self._shard_seconds[place.loop.site] < _SHARD_SECONDS):
            channel.caveat(f"Each turn at {place.loop.place} has other data. What was not read may be larger.")
        return has_time

    def _is_held(self, place: Place) -> bool:
        loop, notes, arrival = place.loop, place.notes, place.arrival
        if arrival.depth <= place.depth or notes.lookups.position < notes.resting_until:
            return True
        if loop.cursor is not None and not loop.cursor.is_skippable:
            return True
        taken = [source for name, source in place.sources.items() if name in arrival.runs[-1].sources]
        trains = self._data.trains(place)
        changing = self._recorder.growing.union(*(run.changes for run in arrival.runs))
        if any(source.data.state.is_fed or source.data.state.unclear & changing for source in taken):
            return True
        if trains and any(stretcher.is_for(source.data) for source in taken):
            return True
        return not loop.is_over_epochs and any(source.is_held(trains) for source in taken)

    def _is_held_for_its_sizes(self, place: Place) -> bool:
        if not place.arrival.is_erratic or place.notes.lookups.rows:
            return False
        channel.caveat(f"The steps at {place.loop.place} differ in size for a reason that was not found.")
        return not (place.arrival.has_shown_its_top or self._carrier.has_ample_room)

    def _land(self, place: Place, outlook: Outlook, lead: int) -> Landing | None:
        notes = place.notes
        landing = next((each for each in reversed(outlook.landings) if each.iterations <= outlook.covered - lead), None)
        if landing is None or landing.iterations < notes.shortest_jump:
            if outlook.covered < notes.shortest_jump:  # or else a commoner path than this may jump
                notes.resting_until = max(notes.resting_until, notes.lookups.position + outlook.covered)
            _force_draws(place, outlook, 0)
            return None
        _force_draws(place, outlook, landing.iterations)
        draws.force(outlook.keeping_draws, 1)
        later = (path for path, turn in outlook.last_turns.items() if turn >= landing.iterations)
        return replace(landing, runs=landing.runs - collections.Counter(later))

    def _limits_for_lists(self, place: Place, far: Landing) -> Iterator[float]:
        """The largest item is run of one that the loop empties, or takes from as `islice(rows, 8)` does."""
        for name, before in place.values.items():
            reading, moved = place.snapshot.readings[name], far.values[name] - before
            if name in self._recorder.emptied and moved < 0:
                rows, order = reading.subject, slice(None, None, 1 if self._recorder.emptied[name] else -1)
            elif reading.kind is Kind.LEFT and moved > 0 and type(reading.subject) in COUNTDOWNS[1:]:
                rows, order = reading.subject.__reduce__()[1][0], slice(before, None)
            else:
                continue
            if (ahead := tables.items_before_the_largest(rows, order)) < abs(moved) + 8:
                yield ahead * far.iterations // abs(moved)

    def _lead(self, place: Place, outlook: Outlook, forecast: Forecast, is_growing: bool) -> int:
        """Return how many iterations to run before the stop. They make anew what the script derives from counters."""
        loop, arrival = place.loop, place.arrival
        if loop.is_over_epochs:
            return int(loop.cursor is None or outlook.is_at_end or outlook.covered == loop.cursor.left)
        if is_growing or loop.is_users or arrival.is_drifting or rises.unproven:
            return 1 + is_growing
        stale = (name for path in outlook.last_turns for name in forecast.left_stale(path))
        keys = (self._recorder.names.keys(name)[-1:] for name in stale)
        if not outlook.landings or not any(map(syntax.is_named_in_a_function, keys)):
            return 0
        # A loader that fetches ahead has made its last batches before the last steps can change the data.
        return 1 + min(outlook.covered - outlook.landings[-1].iterations, 1)

    def _limit_for_sizes(self, place: Place, outlook: Outlook, is_growing: bool) -> float:
        """Sizes may follow a counter in a way that is not traced, so some steps are run all along the way."""
        notes = place.notes
        notes.span = max(notes.span, outlook.covered)
        is_drifting = any(path.drifts_in(place.depth) for path in outlook.last_turns)
        has_lead = place.loop.is_users and not place.loop.is_over_epochs
        limits: list[float] = []
        for (path, key), top in outlook.tops.items():
            if top.value > path.tops.get(key, 0):
                limits.append(top.first + has_lead)
            elif is_growing and top.value == path.tops.get(key):
                limits.append(top.last + has_lead)
        limits += self._data.limits_for_passes(place, outlook)
        for path, runs in outlook.runs.items():
            limits += [curve.reach * outlook.covered // runs for curve in path.curves.values() if curve.reach < runs]
        is_cheap = not place.loop.is_over_epochs or notes.turn_launches < _CHEAP_LAUNCHES
        span = max(notes.span, (place.loop.cursor and place.loop.cursor.total) or 0)
        if is_drifting and not is_growing:
            limits.append(span // _DRIFTING_CHECKS + 2)
        elif place.depth == 0 and place.loop.is_users and span > 200 and is_cheap:
            limits.append(max(span // _CHECKS, notes.shortest_jump) + 2)
        rare = (path for path in rises.unproven & outlook.last_turns.keys() if not path.is_usual)
        limits += [outlook.last_turns[path] for path in rare]
        if is_drifting or is_growing:  # what is seldom done needs most the last time
            arrival = place.arrival
            usual_bytes = min(path.work_bytes for path in (arrival, *dict(outlook.runs.most_common(1))))
            limits += [outlook.covered - lap for lap in notes.lookups.laps.values() if outlook.covered > 2 * lap]
            limits += [
                turn
                for path, turn in outlook.last_turns.items()
                if turn < outlook.covered - 8
                and (path.work_bytes > usual_bytes * 1.05 or path.target != arrival.target)
            ]
        return min(limits, default=math.inf)
