"""How far the data lets a loop jump: up to the next batch that must be run, or the next pass that must be read."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from types import FrameType

from oomless.child.fastforward import beats, extents, paths, products
from oomless.child.fastforward.beats import Beats
from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.forecast import Forecast, Landing, Outlook
from oomless.child.fastforward.loaders import Feed, loaders
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.paths import Values
from oomless.child.fastforward.recorder import Recorder
from oomless.child.fastforward.sources import Data, Source
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.fastforward.traced import plain
from oomless.child.script import syntax

_FEWEST_BATCHES, _LEAD = 16, 4  # of a pass; by which a jump may land short


def lags(loop: Loop, source: Source, batches: int = 1) -> Sequence[int]:
    """A loader may fetch one ahead. A `while` turns at a use of the card, before or after its step's forward pass."""
    if loop.cursor is None:
        return 0, 1
    return [int(plain(source.position) == plain(loop.cursor.position) * batches + 1)]


def _whole_passes(source: Source, count: int) -> int:
    """Of so many batches that a jump would skip. The pass in which it ends has to begin for real, to be read."""
    left, total = plain(source.total) - plain(source.position), plain(source.total)
    if count <= left or not source.data.is_varied or total < _FEWEST_BATCHES:
        return count
    return int(passes * total + min(left, _LEAD) if (passes := (count - left - 1) // total) else left)


def _may_reach_data(reading: Reading, keys: list[str]) -> bool:
    """A library's dataset may read an attribute that the user's code sets, and a rare branch of theirs a global."""
    if reading.place is None or not reading.place.is_a_name:
        return syntax.is_named(keys[-1:])
    return type(reading.place.holder) is dict and syntax.is_named_in_a_function(keys[-1:])


class Lookahead:
    def __init__(self, recorder: Recorder, forecast: Callable[[Place], Forecast]) -> None:
        self._recorder, self._forecast = recorder, forecast
        self._passes: dict[int, tuple[Data, int, Sequence[int]]] = {}  # by its position's variable, with total and lags

    def trains(self, place: Place) -> bool:
        return self._recorder.meters["passes"] in place.arrival.runs[-1].changes

    def limits_for_passes(self, place: Place, outlook: Outlook) -> Iterator[float]:
        """A size that has risen meets all batches in the last pass over the data that has it."""
        far, passes = outlook.landings[-1], []  # in turns: to the end of the present one, and of a whole one
        if place.loop.is_over_epochs:
            passes += [(0.0, 1.0) for rows in loaders.passes[place.notes.passes.start :] if rows.is_varied]
        for name, source in place.sources.items() if not place.loop.is_over_epochs else ():
            count = far.values.get(self._recorder.names.of(name, "taken"), 0) - plain(source.taken)
            if source.data.is_varied and count > 0:
                left, total = plain(source.total) - plain(source.position), plain(source.total)
                passes.append((left * far.iterations / count, total * far.iterations / count))
        for (path, site), top in outlook.tops.items() if passes else ():
            seen, formula = path.seen.get(site, ()), path.factors.get(site)
            if formula and not products.goes_round(formula) and min(seen) < top.value >= max(seen):
                yield from (int(max(top.last - whole, left)) for left, whole in passes if top.last > left)

    def limit_for_replays(self, place: Place, outlook: Outlook, phase: Hashable) -> float:
        """Return the first turn in a later pass whose step and batch are larger together than any that were run."""
        now, limit = place.notes.lookups.position, math.inf
        for name, (data, total, its_lags) in self._passes.items() if not beats.are_alike(outlook.runs) else ():
            fetches = sum(count for path, count in outlook.runs.items() if name in path.formulas)
            if fetches < total or not data.replay.knows(total):
                continue
            turns = max(outlook.covered * min(beats.MOST_STEPS, fetches) // fetches, 1)
            key = name, phase, frozenset(outlook.runs)
            if place.notes.replayed.get(key, (0,))[0] < now + (outlook.covered if turns == outlook.covered else 1):
                log = self._forecast(place).steps(place.values, turns, name)
                found = data.replay.heaviest(log, its_lags, data.scores[phase]) if log else []
                place.notes.replayed[key] = now + turns, [(now + turn, scores) for turn, scores in found]
            for position, scores in place.notes.replayed[key][1]:
                if position >= now and any(each > beats.floor(data.scores[phase], at) for at, each in scores.items()):
                    limit = min(limit, position - now)
        return limit

    def measure(self, place: Place, far: Landing, phase: Hashable) -> None:
        """What the steps keep may go with them, so their sizes must be known before the jump is."""
        for source in place.sources.values():
            source.data.is_summed = True
        self.bound(place, far, {}, phase)

    def _beats(self, place: Place, far: Landing, source: Source, taken: int, read: dict[Hashable, Feed]) -> Beats:
        """`read` has the other sources, from which each turn takes one batch."""
        if not source.data.is_varied or (beats.are_alike(far.runs) and not read):
            return Beats()
        position = plain(source.position)
        start, each = place.values[taken] - position, (far.values[taken] - place.values[taken]) / far.iterations
        turns = 1 + min(far.iterations, math.ceil(min(plain(source.total) - position, beats.MOST_STEPS) / each))
        key = taken, start, frozenset(far.runs), tuple(map(id, read.values()))
        if (found := place.notes.beats.get(key)) is None or found.end < position + (turns - 2) * each:
            log = self._forecast(place).steps(place.values, turns, taken)
            others = {name: other.sizes_ahead(turns) for name, other in read.items()}
            found = Beats.of(log, position, start, others) if log else Beats()
            place.notes.beats = {old: kept for old, kept in place.notes.beats.items() if old[0] != taken} | {key: found}
        return replace(found, lags=lags(place.loop, source, round(each)))

    def _counters(self, place: Place, far: Landing, source: Source, taken: int) -> Counters:
        names, ours = self._recorder.names, {id(vars(each)) for each in place.snapshot.followed.values()}
        readings = {
            name: reading
            for name in place.values
            if (reading := place.snapshot.readings[name]).place and id(reading.place.holder) not in ours
            if reading.kind is Kind.NUMBER or (reading.kind is Kind.SCALAR and type(reading.value) is int)
        }
        start, known, forecast = place.values[taken] - plain(source.position), list(far.runs), self._forecast(place)
        places = {name: each.place for name, each in readings.items() if each.place and each.kind is Kind.NUMBER}
        places = {
            name: each
            for name, each in (places | place.snapshot.settings).items()
            if id(each.holder) not in ours and type(each.holder) is not FrameType
        }
        counters = Counters(readings=readings, places=places, usual=place.arrival.formulas.keys(), tested=forecast.live)
        changing = set[int]().union(*(run.changes for path in known for run in path.runs)) - source.data.state.own
        used = source.data.variables & changing
        given = {n for n in changing & readings.keys() if n in used or _may_reach_data(readings[n], names.keys(n))}
        unknown = paths.unforeseeable(given, known)
        source.data.is_unforeseeable |= not used.isdisjoint(unknown | self._recorder.growing)
        counters.are_means = paths.go_by_means(used, known)
        counters.are_used = bool(used & (given := given - unknown))
        if given:
            counters.foresee(given, forecast, place.values, far.values, lambda v: round(v[taken]) - start)
        return counters

    def bound(self, place: Place, far: Landing, bounds: Values, phase: Hashable) -> bool:
        """Add a bound before each batch that must be run. Return whether the forecast has to be made again."""
        recorder, has_changed = self._recorder, False
        draws.for_large_batches = beats.draws_for_large_batches(far.runs)
        read: dict[Hashable, Feed] = {}
        for name, source in sorted(place.sources.items(), key=lambda each: not isinstance(each[1], Feed)):
            taken, total = recorder.names.of(name, "taken"), recorder.names.of(name, "total")
            count = round(far.values.get(taken, 0) - plain(source.taken))
            # Between epochs, a loader is the last one's or has just begun. The epochs that are run look through it.
            if count <= 0 or (place.loop.is_over_epochs and count >= plain(source.total)):
                continue
            source.data.is_of_settings |= place.notes.turn_heads > 1 and count <= far.iterations
            is_in_step = source.data.is_varied and count == far.iterations
            if (within := _whole_passes(source, count)) < count:
                bounds[taken], count, has_changed = plain(source.taken) + within, within, True
            on_beats = self._beats(place, far, source, taken, read)
            on_beats = replace(on_beats, run=source.data.scores[phase])
            if on_beats.lags and self.trains(place):
                self._passes[recorder.names.of(name, "position")] = source.data, plain(source.total), on_beats.lags
            read |= {name: source} if is_in_step and isinstance(source, Feed) else {}
            with extents.looking_up(
                place.snapshot.dictionaries, place.snapshot.tables.values() if place.loop.is_users else ()
            ):
                counters = self._counters(place, far, source, taken)
                skippable = source.skippable(count + 1, (phase, place.arrival), self.trains(place), on_beats, counters)
            if skippable <= count:
                bounds[taken], has_changed = plain(source.taken) + skippable, True
            if plain(source.total) != place.values[total]:  # reading ahead has found its end
                place.snapshot.readings[total].value = place.values[total] = plain(source.total)
                left = plain(source.total) - plain(source.position)
                bounds[taken], has_changed = plain(source.taken) + min(skippable, left), True
        return has_changed
