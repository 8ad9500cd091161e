"""Turn what happens between two heads of loops into a run of a path."""

import collections
import functools
import itertools
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import driver, kernels, ram
from oomless.child.fastforward import cursors, paths, stack, state, threads
from oomless.child.fastforward.clock import clock
from oomless.child.fastforward.containers import card_bytes
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.ends import KINDS, Ends
from oomless.child.fastforward.growth import Fillers
from oomless.child.fastforward.hidden import hidden_counters
from oomless.child.fastforward.identities import Identities
from oomless.child.fastforward.item_sizes import ItemSizes
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.paths import Change, Path, Run, Values
from oomless.child.fastforward.pulls import pulls
from oomless.child.fastforward.repertoire import Repertoire
from oomless.child.fastforward.rings import Rings
from oomless.child.fastforward.rises import rises
from oomless.child.fastforward.scalars import length, scalars
from oomless.child.fastforward.shelves import ALL
from oomless.child.fastforward.snapshot import Globals, Snapshot
from oomless.child.fastforward.sources import Source
from oomless.child.fastforward.stamps import Stamps
from oomless.child.fastforward.state import Kind, Reading
from oomless.child.fastforward.strays import Strays
from oomless.child.fastforward.tallies import Tallies
from oomless.child.fastforward.totals import Totals
from oomless.child.fastforward.traced import Test, TracedInt, is_bystander, plain, tape, traced
from oomless.child.fastforward.trims import trims
from oomless.child.script import syntax, user_code
from oomless.child.tracking.allocator import block_bytes
from oomless.child.tracking.tensors import block_of
from oomless.child.tracking.tracker import allocator, inventory, timeline
from oomless.common.user_code import is_ours

# The clock moves as on a fast card. It only has to bring what the script does by the time of day.
_LAUNCH_SECONDS, _BYTES_PER_SECOND, _LEAST_SECONDS = 1e-5, 3e11, 5e-3
_FEWEST_SHELVES = 3
_MOST_MODELS = 64  # in a turn, that are told apart


@dataclass(kw_only=True)
class _Turn:
    """How things stood at the latest head."""

    head: Hashable
    loops: list[object]
    values: Values
    limits: dict[int, int]  # of each length or count that has one
    ends: dict[int, Ends]  # of each list
    lengths: dict[int, int]  # the variable that each container's is, by its id
    launches: int
    work_bytes: int
    kept_bytes: int


def _gradients() -> list[Tensor]:
    """The first micro-batch of a step makes them, along the same path as the others."""
    weights = (weight for module in inventory.modules for weight in module._parameters.values() if weight is not None)
    return list({id(w): w.grad for w in weights if w.is_leaf and w.grad is not None and w.is_cuda}.values())


def _ends(snapshot: Snapshot) -> dict[int, Ends]:
    return {name: Ends.of(each.subject) for name, each in snapshot.readings.items() if type(each.subject) in KINDS}


def _drives(iterator: int, running: list[Loop]) -> bool:
    """Return whether one of these loops takes its items from the iterator with this id."""
    return any(id(leaf) == iterator for loop in running if loop.cursor for leaf in cursors.leaves(loop.cursor.items))


def _may_be_tested(reading: Reading, keys: list[str]) -> bool:
    """Return whether paths may have tested this unseen. A library's losses, rates and logs steer no step."""
    is_counter = type(plain(reading.value)) is int and reading.kind is not Kind.LENGTH
    return reading.kind not in (Kind.AXIS, Kind.STAMP, Kind.TALLY) and (is_counter or syntax.is_named(keys[-1:]))


class Recorder:
    def __init__(self, fillers: Fillers) -> None:
        self._fillers = fillers
        self.names = state.Names()
        self.meters = {key: self.names.of(0, ("meter", key)) for key in ("clock", "blocks", "updates", "passes", "ram")}
        self.repertoire = Repertoire(self.meters["blocks"])
        self.variables: set[int] = set(self.meters.values())
        self.growing: set[int] = set()
        self.emptied: dict[int, bool] = {}  # the lists that steps take items from, and whether at the front
        self.banks: set[int] = set()  # the full ones, from which each new item drives the oldest
        self.replaced: set[int] = set()  # the lists in whose place a longer one with other items has come
        self.rings, self.item_sizes, self.tallies = Rings(), ItemSizes(), Tallies(self.names)
        self.kept_bytes = 0  # on the card at the latest head, without gradients
        self.models: set[int] = set()  # called in this turn
        self._identities, self._strays, self._totals = Identities(), Strays(), Totals(self.names)
        self._latest: Values = {}  # of all that was ever read
        self._in_reach: set[int] = set()  # at the latest head
        # In this turn: an axis and its size before and after `cat`, with the addresses of the results.
        self._joins: dict[tuple[int, int, int], set[int]] = {}
        self.joined: set[int] = set()  # the variables that are the first axis of such a tensor
        # The lengths that have grown in one turn, by its way through the code and their holder.
        self._grown: dict[Hashable, list[frozenset[int]]] = collections.defaultdict(list)
        self._turn: _Turn | None = None
        self._countdowns: dict[int, int] = {}  # the id of each built-in iterator, by its variable
        draws.name_of = lambda site: self.names.of(0, ("draw", site))

    def install(self) -> None:
        def join(original: Any, keys: Any, parts: Any, axis: int = 0) -> Any:
            joined = original(keys, parts, axis)
            if tape.turn and len(parts) <= 4:
                axis, block = axis % joined.dim(), block_of(joined)
                for part in (each for each in parts if each.dim() == joined.dim()):
                    sizes = axis, part.shape[axis], joined.shape[axis]
                    self._joins.setdefault(sizes, set()).add(block)
            return joined

        for key in ("CPU", "CUDA"):
            kernels.in_front_of("cat", key)(join)

    def note_model(self, model: Any) -> None:
        if len(self.models) < _MOST_MODELS:
            self.models.add(self._identities.of(model))

    def snapshot(self, running: list[Loop], frames: list[FrameType]) -> Snapshot:
        in_use = [loop.cursor for loop in running if loop.cursor]
        snapshot = Snapshot(self.names, self.growing, pulls.cursors | {id(cursor.items): cursor for cursor in in_use})
        for loop in running:
            snapshot.add(loop.site, loop.cursor) if loop.cursor else None
        for depth, frame in enumerate(frames):
            module = frame.f_globals.get("__name__")
            if not user_code.is_users(frame) and (
                is_bystander(module) or str(module).startswith("torch.") or is_ours(frame.f_code.co_filename)
            ):
                continue
            if user_code.is_users(frame):
                frame.f_globals.setdefault("len", length)
                frame.f_globals.setdefault("next", pulls.next)
            snapshot.add_frame(depth, frame)
            for loop in running:
                if loop.statement.collects and loop.frame_id == id(frame):
                    snapshot.add((loop.site, "result"), stack.read(frame, (loop.statement.slot or 0) - 1))
        for name, module in list(sys.modules.items()) if len(user_code.trees) > 1 else ():
            if state.attributes(module).get("__file__") in user_code.trees:
                snapshot.add(("globals", name), Globals(vars(module), is_running=False))
                vars(module).setdefault("len", length)
        self._strays.add_to(snapshot, running[0].site, running[0].token)
        self.tallies.add_to(snapshot)
        self._totals.add_to(snapshot.readings, snapshot.attached)
        snapshot.add("hidden", hidden_counters)
        threads.leave_out_of(snapshot)
        for data in (each.data for each in snapshot.followed.values() if isinstance(each, Source)):
            data.state.sift(snapshot, data.variables)
        self.read_meters(snapshot)
        return snapshot

    def read_meters(self, snapshot: Snapshot, worked_seconds: float = 0.0) -> None:
        level, gradients = allocator.level(), _gradients()
        dense = (each for each in gradients if type(each) is Tensor and each.layout is torch.strided)
        gradient_bytes = sum(block_bytes(each.nbytes) for each in dense)
        self.kept_bytes = level.requested_bytes + level.rounding_bytes - gradient_bytes
        values = {
            "clock": clock.now(worked_seconds),
            "blocks": level.blocks + self._fillers.missing_blocks(snapshot.readings) - len(gradients),
            "updates": timeline.position.updates,
            "passes": timeline.tally.backwards,
            "ram": ram.followed_bytes,
        }
        snapshot.readings.update({self.meters[key]: Reading(Kind.METER, value) for key, value in values.items()})

    def end_turn(self, head: Hashable, running: list[Loop], depth: int, snapshot: Snapshot, number: int) -> Path | None:
        """Return the path that has led here, in the tape's turn of this number."""
        turn, path, found = self._turn, None, self._find_variables(snapshot)
        if turn is not None:
            self.rings.note(turn.ends, ends := _ends(snapshot))
            launches, work_bytes = driver.launches() - turn.launches, allocator.work_bytes() - turn.work_bytes
            seconds = launches * _LAUNCH_SECONDS + work_bytes / _BYTES_PER_SECOND
            snapshot.readings[self.meters["clock"]].value = clock.now(round(max(seconds, _LEAST_SECONDS), 3))
            changes = self._changes(turn, found, snapshot, ends, number)
            run = self._run(turn, changes, running, snapshot, launches=launches, work_bytes=work_bytes)
            run.tests += trims.tests(number, functools.partial(self._lengths_of_banks, turn, snapshot))
            self.repertoire.era += cursors.turn.has_left_a_line
            kept = sum(before is now.token for before, now in zip(turn.loops, running, strict=False))
            path = self.repertoire.take_in(run, turn.head, Path(head, kept, depth), snapshot.flags)
            rises.note(path)
            for name, change in run.changes.items() if len(path.runs) > 1 else ():
                if change.kind is Kind.LENGTH and path.formulas.get(name, "").startswith("v[") and change.stride > 0:
                    self.growing.add(name)
            self.item_sizes.note(
                path, {name: snapshot.readings[name] for name in self.growing & snapshot.readings.keys()}
            )
            self._find_shelves((turn.head, head), run)
        # The paths so far were run without a new variable's tests being seen.
        self.repertoire.era += any(_may_be_tested(snapshot.readings[name], self.names.keys(name)) for name in found)
        self._in_reach, self.repertoire.arrival = set(snapshot.readings), path
        return path

    def _find_shelves(self, heads: Hashable, run: Run) -> None:
        """Lists in one container that the same code adds to by turns have no rule each, but one together."""
        grown = [name for name, change in run.changes.items() if change.kind is Kind.LENGTH and change.stride > 0]
        way = heads, frozenset((test.site, test.answer) for test in run.tests if test.is_users)
        for outer in set(map(self.names.outer, grown)):
            groups, group = self._grown[way, outer], frozenset(n for n in grown if self.names.outer(n) == outer)
            if group not in groups:
                groups.append(group)
            elif group != groups[-1] and len(groups) >= _FEWEST_SHELVES and not frozenset.intersection(*groups):
                self.growing.add(self.names.of(outer, ALL))

    def _run(
        self,
        turn: _Turn,
        changes: dict[int, Change],
        running: list[Loop],
        snapshot: Snapshot,
        *,
        launches: int,
        work_bytes: int,
    ) -> Run:
        values, sources = turn.values | draws.values, snapshot.followed.items()
        tests = [test for test in tape.tests if paths.is_opaque(test) or paths.holds(test, values)]
        stepped = {s: n for s, n in tape.steps if type(n) is TracedInt and (n.is_an_argument or not n.is_used)}
        stepped = {s: n for s, n in stepped.items() if paths.holds(Test(s, n.formula, True, {plain(n)}), values)}
        clock_name = self.meters["clock"]  # as in an estimate of the time left
        unlikely = {s: n for s, n in stepped.items() if n.is_ranked and not n.is_an_argument}
        unlikely |= {s: n for s, n in stepped.items() if clock_name in paths.names_in(n.formula)}
        return Run(
            loop=turn.loops[-1],
            tests=tests + self._limits(turn, changes, running),
            changes=changes,
            values=self.values(snapshot),
            quantities={site: number for site, number in stepped.items() if site not in unlikely},
            parts={site: number for site, number in tape.steps if number.is_used},
            unlikely_sizes=unlikely,
            draws=draws.samplers(),
            drawn=draws.values,
            sources=frozenset(name for name, _ in sources if self.names.of(name, "taken") in changes),
            models=self.models,
            work_bytes=work_bytes,
            kept_blocks=changes[self.meters["blocks"]].stride if self.meters["blocks"] in changes else 0,
            kept_bytes=self.kept_bytes - turn.kept_bytes,
            launches=launches,
            level=allocator.level(),
            is_picked=draws.has_forced or any(isinstance(each, Source) and each.is_probing for _, each in sources),
            is_data_varied=any(isinstance(each, Source) and each.data.is_varied for _, each in sources)
            or any(loop.reads_a_store and loop.input_rises for loop in running),
        )

    def _lengths_of_banks(self, turn: _Turn, snapshot: Snapshot) -> dict[int, int]:
        """At the turn's start, of the joined tensors, and the growing lists that hold memory on the card."""
        lists = (
            (name, snapshot.readings[name].subject)
            for name in self.growing & turn.ends.keys() & snapshot.readings.keys()
        )
        names = self.joined.union(name for name, items in lists if any(map(card_bytes, itertools.islice(items, 1))))
        return {name: turn.values[name] for name in names & turn.values.keys()}

    def _find_variables(self, snapshot: Snapshot) -> Values:
        """Return those that were taken for constants, each with its value at the last head if it was in reach there."""
        found, latest = {}, self._latest
        own = {id(vars(holder)) for holder in snapshot.followed.values()}
        for name, reading in snapshot.readings.items():
            if name not in self.variables and not (type(reading.value) is int and latest.get(name) == reading.value):
                value = plain(reading.value)
                is_own = reading.place is not None and id(reading.place.holder) in own
                is_traced = value is not reading.value
                if is_own or reading.kind in (Kind.LEFT, Kind.COUNT) or (is_traced and name not in latest):
                    self.variables.add(name)
                elif is_traced or (latest.get(name, value) != value and value == value):
                    self.variables.add(name)
                    found[name] = latest[name] if name in self._in_reach else None
                    for path in (path for some in self.repertoire.known.values() for path in some.values()):
                        path.runs[-1].values[name] = latest[name]
                latest[name] = value
        return found

    def _changes(
        self, turn: _Turn, found: Values, snapshot: Snapshot, ends: dict[int, Ends], number: int
    ) -> dict[int, Change]:
        # A joined tensor that is dropped begins again from nothing.
        dropped = self.joined & turn.values.keys() - snapshot.readings.keys()
        changes = {name: Change(Kind.AXIS, turn.values[name], 0, "0") for name in dropped}
        changes |= {name: Change(Kind.LENGTH, turn.values[name], 0, "0") for name in self._gone(turn, snapshot)}
        for name in self.variables & snapshot.readings.keys():
            reading = snapshot.readings[name]
            before = turn.values.get(name, 0 if name in self.joined else found.get(name))
            after = plain(reading.value)
            value = scalars.last_stored(reading.subject, after) if reading.kind is Kind.SCALAR else reading.value
            formula = value.formula if getattr(value, "turn", None) == number else None
            if formula is not None and reading.place is not None and not reading.place.is_a_name:
                value.is_handed_on = value.is_an_argument = True  # a library may read it there
            if before is None and reading.kind is Kind.LENGTH and (alias := turn.lengths.get(id(reading.subject))):
                formula = f"v[{alias}] + {after - turn.values[alias]}"  # as when an inner loop's dataset holds it too
                before = turn.values[alias] if after != turn.values[alias] else None
            if formula is not None and not paths.names_in(formula) <= turn.values.keys() | draws.values.keys():
                formula = None
            if formula is not None and paths.has_an_entry(formula) and name in paths.names_in(formula):
                formula = None  # a sum of entries moves by their mean, so that a forecast can leap
            is_list = name in turn.values and name in turn.ends and name in ends
            has_new_front = is_list and ends[name].first != turn.ends[name].first
            may_be_a_bank = type(reading.subject) is not tuple or name in self.growing  # most tuples are records
            if has_new_front and after == before and may_be_a_bank:
                self.banks.add(name)
            if formula == f"v[{name}]" or (reading.kind is not Kind.NUMBER and after == before):
                continue
            if is_list and may_be_a_bank and 0 < after < before and syntax.is_named(self.names.keys(name)[-1:]):
                self.emptied[name] = has_new_front
            is_joined = self._was_joined(reading, before, snapshot) or (name in self.joined and after < before)
            is_replaced = is_list and not turn.ends[name].has_grown_to(ends[name], reading.subject)
            changes[name] = Change(reading.kind, before, after, formula, is_joined, reading.axis, is_replaced)
        self.replaced.update(name for name, change in changes.items() if change.is_replaced)
        self.joined.update(name for name, change in changes.items() if change.is_joined and not change.axis)
        return changes

    def _was_joined(self, reading: Reading, before: Any, snapshot: Snapshot) -> bool:
        """It may be a copy of the result. But where batches vary, the next may be as long as the last was padded to."""
        if (results := self._joins.get((reading.axis, before, plain(reading.value)))) is None:
            return False
        is_varied = any(isinstance(each, Source) and each.data.is_varied for each in snapshot.followed.values())
        return not (reading.axis and is_varied) or (
            type(reading.subject) is Tensor and block_of(reading.subject) in results
        )

    def _gone(self, turn: _Turn, snapshot: Snapshot) -> set[int]:
        """Return the growing lists that the turn has deleted, as from a `defaultdict`."""
        lost = self.growing & turn.ends.keys() & turn.values.keys() - snapshot.readings.keys()
        renamed = {id(reading.subject) for reading in snapshot.readings.values()} if lost else ()
        return {name for name in lost if turn.ends[name].whole not in renamed}

    def _limits(self, turn: _Turn, changes: dict[int, Change], running: list[Loop]) -> list[Test]:
        """Return the tests that built-in iterators and containers make for themselves."""
        tests = [Test(name, f"(v[{name}] >= {most})", turn.values[name] >= most) for name, most in turn.limits.items()]
        tests = [test for test in tests if test.site in changes or test.answer]
        for name, iterator in self._countdowns.items():
            before, change = turn.values[name], changes.get(name)
            if change is not None and change.stride > 0:
                tests.append(Test(name, f"(v[{name}] < {-change.stride})", before < -change.stride))
                tests.append(Test((name, "left"), f"(v[{name}] <= {-change.stride})", True))
            elif before == 0 and (change is not None or (cursors.turn.has_run_out and not _drives(iterator, running))):
                tests.append(Test((name, "end"), f"(v[{name}] == 0)", True))
        return tests

    def values(self, snapshot: Snapshot) -> Values:
        return {name: plain(snapshot.readings[name].value) for name in self.variables & snapshot.readings.keys()}

    def begin_turn(self, head: Hashable, running: list[Loop], snapshot: Snapshot) -> None:
        tape.begin()
        scalars.begin_turn()
        draws.begin_turn(traces_choices=sum(isinstance(each, Source) for each in snapshot.followed.values()) > 1)
        values, limits, self._countdowns = self.values(snapshot), {}, {}
        for name, value in values.items():
            reading, number = snapshot.readings[name], traced(value, f"v[{name}]")
            if reading.kind is Kind.NUMBER and reading.place is not None:
                number.box = reading.subject
                reading.place.write(number)
            elif reading.kind is Kind.SCALAR and (
                type(value) is int or reading.subject.is_cuda
            ):  # not Adam's many steps
                scalars.follow_tensor(reading.subject, number)
                scalars.counters.add(id(reading.subject))
            elif reading.kind is Kind.AMOUNT and reading.place is not None:
                scalars.amounts.append((reading.place, number))
            elif reading.kind is Kind.LEFT:
                self._countdowns[name] = id(reading.subject)
            elif reading.kind is Kind.LENGTH and type(reading.subject) is not state.Slots:
                scalars.follow_length(reading.subject, number)
            if reading.most is not None:
                limits[name] = reading.most
        for stamps in (each.subject for each in snapshot.readings.values() if type(each.subject) is Stamps):
            stamps.trace(values)
        clock.set(values[self.meters["clock"]], f"v[{self.meters['clock']}]")
        clock.readers.update(loop.package for loop in running)
        self.models, self._joins = set(), {}
        self._turn = _Turn(
            head=head,
            loops=[loop.token for loop in running],
            values=values,
            limits=limits,
            ends=_ends(snapshot),
            lengths={
                id(each.subject): name for name in values if (each := snapshot.readings[name]).kind is Kind.LENGTH
            },
            launches=driver.launches(),
            work_bytes=allocator.work_bytes(),
            kept_bytes=self.kept_bytes,
        )

    def rest(self) -> None:
        """No loop is running any more."""
        clock.set(clock.now(), None)
        tape.turn, self._turn, scalars.amounts = 0, None, []
