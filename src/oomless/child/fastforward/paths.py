"""A path is one way from the head of a loop to the next head: the tests that lead along it, and what it changes.

The paths that were run make a small program over the loop's variables, which can be run without the script.
"""

import collections
import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from oomless.child.fastforward import products
from oomless.child.fastforward.curves import Curve
from oomless.child.fastforward.state import Kind
from oomless.child.fastforward.traced import Site, Test, TracedInt, plain
from oomless.child.tracking.allocator import Level

Values = dict[int, Any]  # by the variable's name
FUNCTIONS: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "among": lambda value, others: value in others}
FUNCTIONS |= {"math": math, "each": lambda value, *variables: value, "factor": products.factor}
TABLES: dict[int, Any] = {}  # arrays, in which formulas look entries up
OPAQUE = "opaque()"  # stands in a formula for a function that a forecast does not have
_REMEMBERED_RUNS = 6
_DRIFTING_RUNS, _STEADY_RUNS = 3, 24  # so many surprises among so many runs
_DISUSED_TURNS = 32
_MOST_VARIANTS = 6
_TOP_RUNS = 3
_REMEMBERED_STRIDES, _FEWEST_TURNS = 64, 2
_MORE_LAUNCHES = 1.2
_FEWEST_MISSES = 2
_MEANS = (Kind.LENGTH, Kind.METER, Kind.TALLY)  # whole numbers that may move by a fraction


def entry(table: int, index: int) -> Any:
    return TABLES[table].item(index % len(TABLES[table]))


FUNCTIONS |= {"entry": entry, "row_entry": entry}


@functools.lru_cache(maxsize=4096)
def compiled(source: str) -> Any:
    return compile(source, "<path>", "exec" if source.startswith("def ") else "eval")


@functools.lru_cache(maxsize=4096)
def names_in(formula: str) -> frozenset[int]:
    return frozenset(map(int, re.findall(r"v\[(\d+)\]", formula)))


def checked(formula: str) -> str:
    """Mark one that a forecast may not be able to work out for many steps at once."""
    return f"each({formula}, {', '.join(f'v[{name}]' for name in sorted(names_in(formula)))})"


def is_checked(formula: str) -> bool:
    return formula.startswith("each(")


def has_an_entry(formula: str) -> bool:
    return "entry(" in formula


def is_opaque(test: Test) -> bool:
    """No forecast can work it out, so the path that makes it is never skipped."""
    return OPAQUE in test.formula


def condition(test: Test) -> str:
    if test.others is None:
        return f"({test.formula}) == {test.answer}"
    if len(test.others) == 1:
        return f"({test.formula}) {'==' if test.answer else '!='} {next(iter(test.others))!r}"
    return f"among({test.formula}, {test.others or ()!r}) == {test.answer}"


def holds(test: Test, values: Values) -> bool:
    try:
        return bool(eval(compiled(condition(test)), FUNCTIONS | {"v": values}))
    except Exception:  # a formula that the variables at the head do not explain
        return False


@dataclass(slots=True)
class Change:
    """Of one variable, in one run of a path."""

    kind: Kind
    before: Any  # None if it was not there
    after: Any
    formula: str | None = None
    is_joined: bool = False  # a tensor that `cat` made of the one before, or with which such joining begins anew
    axis: int = 0
    is_replaced: bool = False  # a list, by a longer one with other items

    @property
    def stride(self) -> Any:
        return 0 if self.before is None else self.after - self.before

    @property
    def direction(self) -> int:
        return int(self.stride > 0) - int(self.stride < 0)


class Strides(collections.deque[Any]):
    """Of one variable along one path."""

    @property
    def mean(self) -> float | None:
        """If they differ in no order, as the tokens of a batch do."""
        rises = [later > sooner for sooner, later in itertools.pairwise(self) if later != sooner]
        if not _FEWEST_TURNS <= sum(rises) <= len(rises) - _FEWEST_TURNS or min(self) <= 0:
            return None
        return statistics.fmean(self)


def _formula(name: int, changes: list[Change], past: Strides) -> str | None:
    """Return what a path makes of a variable, judged by its runs. None if it is left alone, or shows no rule."""
    last, before = changes[-1], changes[max(len(changes) - 2, 0)]
    # It is traced only once it has changed, so its first formula is missing or takes it for a constant.
    was_unknown = len(changes) == 2 and names_in(before.formula or "") < names_in(last.formula or "")
    if last.formula is not None and (last.formula == before.formula or was_unknown):
        return last.formula
    is_same = last.after == before.after
    if last.before is None:
        return repr(last.after)
    strides = [change.stride for change in changes if change.direction == last.direction]
    is_smooth = last.kind is Kind.NUMBER and type(last.after) is float  # a curve is followed along its tangent
    is_even = math.isclose(last.stride, before.stride, rel_tol=0.01 if is_smooth else 1e-9)
    is_replaced = last.stride >= 0 and any(change.is_replaced for change in changes)
    is_new = is_replaced or (last.kind is Kind.AXIS and not last.is_joined)
    if is_new and (is_same or not is_even or last.axis or any(change.stride < 0 for change in changes)):
        return None
    if is_same and (last.kind is Kind.NUMBER or (last.stride < 0 and last.kind is not Kind.METER)):
        return repr(last.after)
    if last.kind is Kind.NUMBER and last.formula is None and not is_even:
        if len(strides) < len(changes):
            return None  # it is replaced in each step
    elif last.direction != before.direction:
        is_now_and_then = last.kind is not Kind.NUMBER and all(change.stride >= 0 for change in changes)
        return f"v[{name}] + {statistics.fmean(c.stride for c in changes)!r}" if is_now_and_then else last.formula
    elif last.stride < 0 and not is_even and last.kind is not Kind.METER:
        return last.formula or repr(last.after)
    stride = past.mean or (last.stride if is_even else statistics.median_low(strides))
    stride = round(stride) if type(last.after) is int and last.kind not in _MEANS else stride
    return f"v[{name}] + {stride!r}" if stride else None


def _may_rise_by_chance(changes: list[Change]) -> bool:
    """As a size may that is drawn where no draw is followed. It would be counted on past its range."""
    last = changes[-1]
    is_untraced = last.kind is Kind.NUMBER and last.formula is None and type(last.after) is int
    is_uneven = len({change.stride for change in changes[-2:]}) > 1
    return is_untraced and is_uneven and len(changes) < _REMEMBERED_RUNS and all(c.stride > 0 for c in changes)


def _is_multiplied(changes: list[Change]) -> bool:
    """As a buffer is that doubles when it is full."""
    if len(changes) < 2 or not changes[-2].before or changes[-1].before != changes[-2].after:
        return False
    factors = [change.after / change.before for change in changes[-2:] if change.before]
    is_faster = changes[-1].stride > changes[-2].stride
    return is_faster and len(factors) == 2 and factors[0] > 1.1 and math.isclose(*factors, rel_tol=0.01)


@dataclass
class Quantity:
    """A number that moves in steps and leaves the traced arithmetic, perhaps as a size or an index."""

    seen: set[Any] = field(default_factory=set)
    most_values: int = 32  # each of so many is run; of more, only the largest
    _usual_blocks: dict[Hashable, int] = field(default_factory=dict)  # that a step keeps, by its tests
    _misses: int = 0  # in a row. Only running each value fills such a cache.

    @property
    def is_choice(self) -> bool:
        return len(self.seen) < self.most_values or self._misses >= _FEWEST_MISSES

    def is_a_miss(self, value: Any, tests: list[Test], kept_blocks: int) -> bool:
        """Return whether a step with a new value has kept more than others do, as with a cache by length."""
        key = frozenset((test.site, test.answer) for test in tests if not is_checked(test.formula))
        if value in self.seen:
            self._usual_blocks[key] = max(kept_blocks, 0)
        elif key in self._usual_blocks:
            self._misses = self._misses + 1 if kept_blocks > self._usual_blocks[key] else 0
            return self._misses > 0
        return False


@dataclass(kw_only=True)
class Run:
    """What was seen between two heads."""

    loop: object  # the token of the pass in which it began
    tests: list[Test]
    changes: dict[int, Change]
    values: Values  # at its end
    quantities: dict[Site, Any]  # traced numbers
    parts: dict[Site, Any]  # from which those were computed
    unlikely_sizes: dict[Site, Any]  # that were tested, or come from the clock. They count only if the path drifts.
    draws: dict[int, Callable[[], Any]]  # by variable: a way to draw it again
    drawn: Values
    sources: frozenset[int]  # of data, that it took from
    models: set[int]  # that were called
    work_bytes: int  # all that was allocated
    kept_blocks: int
    kept_bytes: int
    launches: int
    is_data_varied: bool
    is_picked: bool  # for the size of its batch or a draw, so that it is no sample of the others
    level: Level  # at its end
    returned: Values = field(default_factory=dict)  # the variables that have come back, as they were before

    def stride(self, name: int) -> int:
        """Of a length."""
        return int(self.changes[name].stride) if name in self.changes else 0


def _leave_out_returns(run: Run, last: Run, watched: set[int]) -> None:
    """What another path has cleared away comes back, as a function's variables do in its first step. It is no rule."""
    for name, change in list(run.changes.items()):
        if (change.kind is Kind.LENGTH and change.stride >= 0) or name in watched:
            if name not in last.changes and change.after == last.values.get(name):
                del run.changes[name]
                run.returned[name] = change.after
            elif change.before is None and name in last.changes and last.changes[name].before is not None:
                run.changes[name] = last.changes[name]


def _keep_cuts(run: Run, last: Run) -> None:
    """A step that empties a list may find it empty already. The rule still holds."""
    for name, change in last.changes.items():
        is_a_cut = change.kind is Kind.LENGTH and (change.stride < 0 or change.formula == "0")
        if is_a_cut and name not in run.changes and run.values.get(name) == change.after == 0:
            run.changes[name] = Change(Kind.LENGTH, 0, 0, "0")


def _are_alike(earlier: list[Test], later: list[Test]) -> bool:
    """A later test may name a variable that was taken for a constant before."""
    pairs = zip(map(condition, earlier), map(condition, later), strict=False)
    return len(earlier) == len(later) and all(one == other or names_in(one) < names_in(other) for one, other in pairs)


def _is_a_size(number: Any) -> bool:
    return type(number) is TracedInt and not number.is_an_index


class Path:
    def __init__(self, target: Hashable, depth: int, ends_turn_of: int) -> None:
        self.target = target  # the head that it leads to
        self.depth = depth  # how many of the loops at its start go on
        self.ends_turn_of = ends_turn_of  # the depth of the target's loop
        self.runs: collections.deque[Run] = collections.deque(maxlen=_REMEMBERED_RUNS)
        self.era = -1  # of its latest run
        self.is_drifting = False  # its sizes change from run to run, for a reason that is not in the data
        self.formulas: dict[int, str] = {}
        self.kept_after: dict[Path | None, int] = {}  # blocks in its latest run, by the path that it followed
        self.is_settled = False
        self.is_local = False  # the constants in its tests have changed since the run before
        self.is_of_one_pass = False  # and not only such as change all the time, like the tokens in a batch
        self.work_bytes = self._launches = 0  # the most of any run
        self.rise_bytes = 0  # that its latest run has allocated more than any before
        self._models: set[int] = set()  # that any run has called
        self._strides: dict[int, Strides] = collections.defaultdict(lambda: Strides(maxlen=_REMEMBERED_STRIDES))
        self._top_runs = 0  # that have done as much work as that
        self.follows: set[Path | None] = set()
        # No test tells it from another path, as when a loop ends a step after its data. What came before it does.
        self.is_ambiguous = False
        self.has_siblings = False  # with the same tests, which take from other loaders
        self.seen: dict[Hashable, set[Any]] = collections.defaultdict(set)  # of each quantity, along this one
        self.factors: dict[Any, str] = {}  # by site: the formulas that may be sizes, and that a forecast knows
        self.tops: dict[Hashable, Any] = {}  # of each quantity, factor and product: the largest run in this era
        self.latest_sizes: dict[Hashable, Any] = {}  # the same, in its latest run
        self._unsteady: set[Site] = set()  # whose formulas change within a pass
        self.curves: dict[int, Curve] = collections.defaultdict(Curve)  # by variable
        self.passed_over = 0  # turns since its latest run that went another way, with no test to say why
        self.variants: dict[Hashable, Path | None] = {}  # by the constants in their tests
        self._surprises: collections.deque[bool] = collections.deque(maxlen=_STEADY_RUNS)
        self._has_changed_within_a_pass = False
        self._is_steady_in_a_pass = True

    def drifts_in(self, depth: int) -> bool:
        """Return whether its sizes change within a pass of the loop at this depth, and not only from pass to pass."""
        return self.is_drifting and not (self._is_steady_in_a_pass and self.ends_turn_of == depth)

    def variant_for(self, run: Run) -> Hashable | None:
        """Return the run's constants if a few take turns, as when one loop goes through several loaders.

        Each then gets a path of its own, which is known by the path before it.
        """
        if not self.runs or len(self.variants) > _MOST_VARIANTS:
            return None
        last = self.runs[-1]
        before, now = (tuple(map(condition, each.tests)) for each in (last, run))
        is_back = now in self.variants and (before != now or any(self.variants.values()))
        if not _are_alike(last.tests, run.tests):
            self._has_changed_within_a_pass |= run.loop is last.loop
            self.variants = dict.fromkeys((before, now)) | self.variants
        return now if is_back and self._has_changed_within_a_pass else None

    def note(self, run: Run, watched: set[int], restless: set[Hashable]) -> bool:
        """Take in a run. Return whether it did more work than any before, and the data does not explain that."""
        last = self.runs[-1] if self.runs else None
        self.runs.append(run)
        self.passed_over = 0
        if last is not None:
            _leave_out_returns(run, last, watched)
            _keep_cuts(run, last)
        self.rise_bytes = max(run.work_bytes - self.work_bytes, 0) if last else 0
        is_larger = run.work_bytes > self.work_bytes * 1.01 and not run.is_data_varied
        launches = [each.launches for each in self.runs][:-1]  # which may go with the data, as in a loop over tokens
        are_even = not run.is_data_varied or (len(launches) > 1 and min(launches) * _MORE_LAUNCHES >= self._launches)
        is_surprise = last is not None and (is_larger or (are_even and run.launches > self._launches * _MORE_LAUNCHES))
        if run.work_bytes > self.work_bytes * 1.01:
            self._top_runs = 0
        self._top_runs += run.work_bytes >= self.work_bytes * 0.99
        self.work_bytes, self._launches = max(self.work_bytes, run.work_bytes), max(self._launches, run.launches)
        self._surprises.append(is_surprise)
        self._is_steady_in_a_pass &= not (is_surprise and last is not None and last.loop is run.loop)
        self.is_drifting = sum(self._surprises) >= _DRIFTING_RUNS
        self.is_settled = last is not None and run.models <= self._models and (self.is_drifting or not is_surprise)
        self._models |= run.models
        self.is_settled &= not self._may_be_erratic
        self._note_constants(run, last or run, restless)
        self.formulas = {}
        for name in {*run.changes, *(last.changes if last else ())}:
            kind = (run.changes.get(name) or last.changes[name]).kind  # type: ignore[union-attr]
            changes = [each.changes.get(name) or Change(kind, 0, 0, f"v[{name}]") for each in self.runs]
            self._strides[name] += [] if run.is_picked else [changes[-1].stride]
            if (formula := _formula(name, changes, self._strides[name])) is not None and formula != f"v[{name}]":
                self.formulas[name] = formula
            turns = [a.direction != b.direction for a, b in itertools.pairwise(changes)]
            has_only_risen = not changes[-1].axis and all(change.stride >= 0 for change in changes)
            may_grow = kind is Kind.AXIS and changes[-1].stride > 0 and (changes[-1].is_joined or has_only_risen)
            may_grow |= kind is Kind.LENGTH and not any(change.is_replaced for change in changes)
            if (may_grow or name in watched) and turns and turns[-1] and sum(turns) < 3:
                self.is_settled = False
            if kind in (Kind.AXIS, Kind.LENGTH) and _is_multiplied(changes):
                self.is_settled = False
            if name in self.formulas and _may_rise_by_chance(changes):
                self.is_settled = False
            if kind is Kind.LEFT and changes[-1].before is None and len({c.after for c in changes}) > 1:
                self.is_local = self.is_of_one_pass = True
        self._note_curves(run)
        return is_surprise

    def _note_constants(self, run: Run, last: Run, restless: set[Hashable]) -> None:
        changed = [now for then, now in zip(last.tests, run.tests, strict=False) if not _are_alike([then], [now])]
        restless.update(test.site for test in changed if run.loop is last.loop and test.others is None)
        has_other_tests = len(last.tests) != len(run.tests)
        self.is_local = has_other_tests or bool(changed)
        self.is_of_one_pass = has_other_tests or any(test.site not in restless for test in changed)

    def _note_curves(self, run: Run) -> None:
        tested = set[int]().union(*(names_in(test.formula) for test in run.tests if test.is_users))
        for name, change in ((name, run.changes[name]) for name in tested & run.changes.keys()):
            changes = [each.changes[name] for each in self.runs if name in each.changes]
            is_next = len(changes) > 1 and (changes[-2].after == change.before or name in self.curves)
            if is_next and change.kind is Kind.NUMBER and type(change.after) is float and not change.formula:
                self.curves[name].note(change.after, [each.stride for each in changes])
                self.is_settled &= not self.curves[name].is_unclear

    @property
    def has_other_constants(self) -> bool:
        """In this pass of its loop than in the last, as with `enumerate(loader, start)`. Other paths have them too."""
        return self.is_of_one_pass and self.runs[-1].loop is not self.runs[-2].loop

    @property
    def is_usual(self) -> bool:
        """It has come twice in a row."""
        return self in self.follows

    @property
    def has_a_reason_to_vary(self) -> bool:
        looks_up = any(has_an_entry(test.formula) for test in self.runs[-1].tests)
        return looks_up or any(run.is_data_varied or run.draws or run.quantities for run in self.runs)

    def _unexplained_rises(self) -> list[bool]:
        if self.has_a_reason_to_vary:
            return []
        joins = any(change.is_joined for change in self.runs[-1].changes.values())  # and so starts small in each pass
        pairs = ((a, b) for a, b in itertools.pairwise(self.runs) if a.loop is b.loop or not joins)
        return [
            b.work_bytes > a.work_bytes for a, b in pairs if not math.isclose(a.work_bytes, b.work_bytes, rel_tol=0.05)
        ]

    @property
    def _may_be_erratic(self) -> bool:
        return len(self._unexplained_rises()) == len(self.runs) - 1 < 4

    @property
    def is_erratic(self) -> bool:
        """Its sizes go up and down."""
        return len(rises := self._unexplained_rises()) > 2 and len(set(rises)) == 2

    @property
    def has_shown_its_top(self) -> bool:
        """Sizes that have a limit come back to it."""
        return self._top_runs >= _TOP_RUNS

    @property
    def may_follow(self) -> set["Path | None"]:
        """What has followed a loop's usual path may also come in its place, as a log does in an epoch's second step."""
        return self.follows.union(*(each.follows for each in self.follows if each and each.is_usual))

    @property
    def is_disused(self) -> bool:
        """As the miss of a cache is, once that has filled."""
        return self.passed_over >= _DISUSED_TURNS

    @property
    def conditions(self) -> list[str]:
        """Those of the latest run, but for a check that a counter equals a number which moves with it, untraced."""
        tests = self.runs[-1].tests
        if self.is_local and self.is_usual and self.runs[-1].loop is self.runs[-2].loop:
            before = {(test.site, test.formula): test.others for test in self.runs[-2].tests if test.answer}
            moved = (t for t in tests if t.answer and len(t.others or ()) == 1 and (t.site, t.formula) in before)
            sites = {t.site for t in moved if before[t.site, t.formula] != t.others}
            tests = [test for test in tests if not (test.answer and test.site in sites)]
        return list(dict.fromkeys(condition(test) for test in tests if not self._is_of_a_sentinel(test)))

    def _is_of_a_sentinel(self, test: Test) -> bool:
        """As `mean == -1`, of a moving average. That never hits a given float, and its wobble would hide any cycle."""
        if test.answer or not test.others or not (match := re.fullmatch(r"v\[(\d+)\]", test.formula)):
            return False
        change, formula = self.runs[-1].changes.get(int(match[1])), self.formulas.get(int(match[1]), "")
        is_scaled = f"* {test.formula}" in formula or f"{test.formula} *" in formula
        return is_scaled and change is not None and type(change.after) is float and " + " in formula

    def quantities(self, known: dict[Site, Quantity]) -> dict[Site, str]:
        """Of one that is drawn and has many values, the extremes have been run."""
        run = self.runs[-1]
        formulas = {site: number.formula for site, number in run.quantities.items()}
        return {s: f for s, f in formulas.items() if known[s].is_choice or names_in(f).isdisjoint(run.draws)}

    def note_factors(self) -> None:
        """A quantity may take a constant from its batch, as `length * level // 8` does. Then `level` is the factor."""
        before, run = self.runs[max(len(self.runs) - 2, 0)], self.runs[-1]
        numbers, earlier = run.parts | run.quantities, before.parts | before.quantities
        changed = (site for site in numbers.keys() & earlier.keys() if numbers[site].formula != earlier[site].formula)
        self._unsteady.update(changed if before.loop is run.loop and len(self.runs) > 2 else ())
        steady = [site for site in numbers if site not in self._unsteady]
        found = {}
        for site, number in run.quantities.items():
            within = [each for each in steady if numbers[each].formula in number.formula and _is_a_size(numbers[each])]
            if _is_a_size(number) and number.is_handed_on and names_in(number.formula).isdisjoint(run.draws):
                longest = max(within, key=lambda each: len(numbers[each].formula), default=site)
                found[longest] = numbers[longest]
        self.factors = {site: number.formula for site, number in found.items()}
        sizes: dict[Hashable, Any] = {site: plain(number) for site, number in (run.quantities | found).items()}
        sizes |= {each: products.value(sizes[site] for site in each) for each in products.among(self.factors)}
        self.latest_sizes = sizes
        for key, size in sizes.items():
            self.tops[key] = max(size, self.tops.get(key, size))
            self.seen[key].update([size] if key in numbers else ())

    @property
    def erratic_conditions(self) -> set[str]:
        """Those that compare with other numbers each time, such as earlier draws. No formula follows that."""
        if not self.is_local:
            return set()
        earlier, later = (set(map(condition, run.tests)) for run in list(self.runs)[-2:])
        return later - earlier

    def shortens(self, name: int) -> bool:
        """A container, unless that is empty already."""
        return self.runs[-1].stride(name) < 0 or self.formulas.get(name) == "0"

    def excludes(self, tests: list[Test]) -> bool:
        """Return whether one of these tests has an answer that it never has along this path."""
        own = {(test.site, test.answer) for test in self.runs[-1].tests}
        return any((test.site, not test.answer) in own and (test.site, test.answer) not in own for test in tests)


def live_names(paths: list[Path], quantities: dict[Site, Quantity]) -> set[int]:
    """Return the variables that some test depends on, now or later."""
    formulas = [formula for path in paths for formula in (*path.conditions, *path.quantities(quantities).values())]
    return with_sources(set[int]().union(*map(names_in, formulas)), paths)


def unforeseeable(names: set[int], paths: list[Path]) -> set[int]:
    """Return those that go by chance, or by no rule that a forecast has."""
    unknown = set[int]().union(*(path.runs[-1].draws for path in paths))
    for formulas, run in ((path.formulas, run) for path in paths for run in path.runs):
        unknown.update(name for name in run.changes if OPAQUE in formulas.get(name, OPAQUE))
        unknown.update(name for name, change in run.changes.items() if run.draws and change.formula is None)
    return {name for name in names if not unknown.isdisjoint(with_sources({name}, paths))}


def go_by_means(names: set[int], paths: list[Path]) -> bool:
    """Return whether one is computed from a sum of uneven terms, such as the tokens seen."""
    names = with_sources(names, paths)
    changes = ((path, name, change) for path in paths for name, change in path.runs[-1].changes.items())
    return any(
        name in names and change.formula not in (None, path.formulas.get(name)) for path, name, change in changes
    )


def with_sources(names: set[int], paths: list[Path]) -> set[int]:
    """Return these variables, and all from which they are computed."""
    more = names.union(*(names_in(f) for path in paths for name, f in path.formulas.items() if name in names))
    return names if more == names else with_sources(more, paths)
