"""Run a loop's paths without the script, up to the first iteration that they do not cover."""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomless.child.fastforward import paths, products
from oomless.child.fastforward.paths import Path, Quantity, Values
from oomless.child.fastforward.state import Kind
from oomless.child.fastforward.traced import Site

_WINDOWS = (16_384, 2048, 512, 128, 32, 12)  # of paths, in which a cycle is looked for
_SHORTEST_PAUSE, _LONGEST_PAUSE = 16, 1024  # between two such looks
_OTHER_DRAWS = 32
_LAST_ROUNDS = 5  # of a leap, which are taken one by one for the landings among them
_WORTH_ROUNDS, _LONGEST_LEAP, _MOST_ROUNDS = 32, 1 << 18, 5 << 18


@dataclass
class Landing:
    iterations: int
    values: Values
    mean_elements: float = 0.0  # of the model's inputs, if the steps were skimmed
    runs: collections.Counter[Path] = field(default_factory=collections.Counter)  # as far as its forecast went


class Top(NamedTuple):
    """The largest value of a size along one path, with the first and the last iteration that has it."""

    value: Any
    first: int
    last: int


class Steps(NamedTuple):
    """Along one path. Each is an array, with a value for every time that it is taken."""

    turns: Any
    counts: Any  # of the variable that was asked for, after the path
    sizes: dict[Site, Any]  # its factors


@dataclass
class Outlook:
    landings: collections.deque[Landing] = field(default_factory=lambda: collections.deque(maxlen=4))  # the last ones
    covered: int = 0  # iterations
    runs: collections.Counter[Path] = field(default_factory=collections.Counter)
    crest: int = 0  # the last of them with the most memory in use
    fullest: tuple[float, int] = 0.0, 0  # how many more bytes the banks hold at most, and the last turn with so many
    is_at_end: bool = False  # of the loop
    last_turns: dict[Path, int] = field(default_factory=dict)  # the last iteration in which each path is taken
    tops: dict[tuple[Path, Hashable], Top] = field(default_factory=dict)  # of each quantity and product
    is_stopped: bool = False  # by a step that no path covers
    draws: Values = field(default_factory=dict)  # that no path covers
    keeping_draws: Values = field(default_factory=dict)  # with which a step keeps more than a steady forecast may

    def note_top(self, key: tuple[Path, Hashable], value: Any, first: int, last: int) -> None:
        if (top := self.tops.get(key)) is None or value >= top.value:
            self.tops[key] = Top(value, top.first if top and value == top.value else first, last)


@functools.cache
def _for_arrays() -> dict[str, Any]:
    import numpy

    def each(value: Any, *variables: Any) -> Any:
        if numpy.shape(value) != numpy.broadcast_shapes(*map(numpy.shape, variables)):
            raise ValueError("it is not one value for each step")
        return value

    def entry(table: int, index: Any) -> Any:
        return paths.TABLES[table].take(numpy.asarray(index, int), mode="wrap")

    names = paths.FUNCTIONS | {"math": numpy, "float": numpy.float64, "each": each, "entry": entry, "row_entry": entry}
    names["factor"] = lambda size: numpy.maximum(size, 1.0)
    return names | {"int": numpy.trunc, "round": numpy.round, "among": lambda v, others: numpy.isin(v, list(others))}


def _followed(path: Path, live: set[int]) -> dict[int, str]:
    """What no test reads matters only if it counts. A rate or a mean is made anew in the next real step."""
    return {
        name: formula
        for name, formula in path.formulas.items()
        if name in live or not any(sign in formula for sign in (" / ", "**", "math.", "each("))
    }


class _Program:
    """A path as a function that changes the variables if its tests hold, and then returns its sizes."""

    def __init__(
        self, path: Path, live: set[int], quantities: dict[Site, Quantity], bounds: Values, is_logged: bool
    ) -> None:
        self.path, sizes = path, path.quantities(quantities)
        choices = {site: formula for site, formula in sizes.items() if quantities[site].is_choice}
        factors = path.factors
        watched: dict[Hashable, str] = {site: formula for site, formula in sizes.items() if site not in choices}
        watched |= factors.items()
        watched |= {each: products.formula([factors[site] for site in each]) for each in products.among(factors)}
        self.keys = [(path, key) for key in watched]  # of the first sizes. The rest are for a log.
        logged = [products.formula([each]) for each in factors.values()] if is_logged else []
        self._amounts = "".join(f"{formula}, " for formula in (*watched.values(), *logged))
        seen = {site: path.seen[site] if path.has_siblings else quantities[site].seen for site in choices}
        self._tests = [*path.conditions, *(f"among({formula}, {seen[site]!r})" for site, formula in choices.items())]
        self.formulas, self.follows = _followed(path, live), path.may_follow
        self.returned = [(name, value) for name, value in path.runs[-1].returned.items() if name in live]
        self._tests += [
            f"({self.formulas[name]}) <= {most!r}" for name, most in bounds.items() if name in self.formulas
        ]
        tests = " and ".join(self._tests) or True
        self.step = self._function(f"if not ({tests}): return None", "amounts", paths.FUNCTIONS)

    def _function(self, tests: str, result: str, functions: dict[str, Any]) -> Callable[[Values], Any]:
        targets, formulas = "".join(f"v[{name}], " for name in self.formulas), ", ".join(self.formulas.values())
        names = dict(functions)
        changes = f"{targets} = {formulas}," if targets else "pass"
        exec(
            paths.compiled(f"def step(v):\n {tests}\n amounts = ({self._amounts})\n {changes}\n return {result}"), names
        )
        return names["step"]  # type: ignore[no-any-return]

    @functools.cached_property
    def step_arrays(self) -> Callable[[Values], Any]:
        tests = " & ".join(f"({test})" for test in self._tests) or True
        return self._function(f"ok = {tests}", "ok, amounts", _for_arrays())


class _Course:
    """The latest paths that a forecast has taken, one letter for each, and the cycles that they repeat."""

    def __init__(self, programs: list[_Program]) -> None:
        self._programs = programs
        self.letters = {program: chr(number) for number, program in enumerate(programs)}
        self.text, self._dropped = "", 0
        self._waits: dict[int, int] = {}  # by period: the length from which such a cycle is tried again

    @property
    def _length(self) -> int:
        return self._dropped + len(self.text)

    def cycles(self) -> Iterator[list[_Program]]:
        """Yield the longest first."""
        self._dropped += max(len(self.text) - _WINDOWS[0], 0)
        text = self.text = self.text[-_WINDOWS[0] :]
        for tail in (text[-window:] for window in _WINDOWS if window <= len(text)):
            period = tail.find(tail[: len(tail) // 2], 1)
            is_due = self._waits.get(period, 0) < self._length
            if 0 < period <= len(tail) // 3 and is_due and tail[period:] == tail[:-period]:
                # Testing a cycle at once costs as much as so many rounds of it, one by one.
                self._waits[period] = self._length + (period * _WORTH_ROUNDS if period > 8 else 0)
                yield [self._programs[ord(letter)] for letter in tail[-period:]]

    def repeat(self, period: int, rounds: int) -> None:
        self.text += self.text[-period:] * min(rounds, _WINDOWS[0] // period + 1)
        self._waits[period] = self._length + period * (_LAST_ROUNDS + 1)


class Forecast:
    def __init__(
        self,
        known: dict[Hashable, list[Path]],
        quantities: dict[Site, Quantity],
        head: Hashable,
        arrival: Path,
        blocks: int,
    ) -> None:
        """`arrival` is the path that has just led to `head`. A jump lands only after the same, so in the same phase."""
        self._known, self._quantities, self._head, self._arrival = known, quantities, head, arrival
        self.seconds = math.inf  # for one run; the loop then lands, and another forecast follows
        self._deadline_seconds = math.inf
        self.weights = {blocks: 1.0}  # by variable: how much memory goes with it
        self.banks: dict[int, float] = {}  # the bytes of an item, by the variable that is their count
        self._blocks = blocks  # the variable that counts those in use on the card
        self._vector: set[int] = set()  # the variables that a leap follows
        self._log: dict[Path, list[Any]] | None = None  # rows of `Steps`, single ones and tables
        self._counter = blocks  # the variable that it has
        self._paths = [path for some in known.values() for path in some]
        self.live = paths.live_names(self._paths, quantities)

        # Those of inner frames may be missing at the start. If no test reads them, their last values will do.
        seen = (path.runs[-1].values for path in self._paths)
        self._idle = {name: value for values in seen for name, value in values.items() if name not in self.live}

    def follow(self, names: set[int]) -> None:
        """Work these out too, though no test reads them."""
        self.live = self.live | paths.with_sources(names, self._paths)

    def follow_rates(self, names: set[int]) -> None:
        """Those behind these that no real step makes anew, as a learning rate that each multiplies by a factor."""
        for name, path in itertools.product(paths.with_sources(names, self._paths), self._paths):
            if name in paths.names_in(path.formulas.get(name, "")) and name not in _followed(path, self.live):
                self.follow({name})

    def left_stale(self, path: Path) -> set[int]:
        """Return the numbers that the path changes, and a jump does not or only by a guess."""
        followed = _followed(path, self.live)
        numbers = {name: change for name, change in path.runs[-1].changes.items() if change.kind is Kind.NUMBER}
        return {name for name, change in numbers.items() if name not in followed or change.formula is None}

    def run(self, start: Values, bounds: Values, most: float = math.inf, steady: bool = False) -> Outlook:
        """Go on for `most` iterations, with no variable above its bound. If `steady`, land with no more blocks."""
        programs, draws = self._programs(bounds), self._draws()
        course = _Course([each for some in programs.values() for each in some])
        values, head, depth = self._idle | start, self._head, self._arrival.ends_turn_of
        outlook, path, taken, pause = Outlook(), self._arrival, 0, _SHORTEST_PAUSE
        self._deadline_seconds, self._vector = time.process_time() + self.seconds, self.live | bounds.keys()
        most_load, banked_bytes = self._load(values), self._banked_bytes(values)
        while outlook.covered < most:
            self._draw(draws.get(head, {}), values)
            program, sizes = self._take(programs.get(head, []), values, path)
            if program is not None and (sizes or self._log is not None):
                self._note_sizes(program, sizes, values, outlook)
            if program is None or program.path.depth <= depth:
                outlook.is_at_end, outlook.is_stopped = program is not None, program is None
                if program is None and self._is_stopped_by_draws(
                    programs.get(head, []), values, draws.get(head, {}), path
                ):
                    outlook.draws = {name: values[name] for name in draws[head].keys() & self.live}
                break
            if steady and not outlook.keeping_draws and values[self._blocks] > start[self._blocks]:
                outlook.keeping_draws = {name: values[name] for name in draws[head].keys() & self.live}
            path, head = program.path, program.path.target
            outlook.last_turns[path] = outlook.covered
            outlook.runs[path] += 1
            if self.banks:
                outlook.fullest = max(outlook.fullest, (self._banked_bytes(values) - banked_bytes, outlook.covered))
            outlook.covered += path.ends_turn_of == depth
            if path.ends_turn_of == depth and (load := self._load(values)) >= most_load:
                most_load, outlook.crest = load, outlook.covered
            if path is self._arrival:
                if steady and values[self._blocks] > start[self._blocks]:
                    break
                if most == math.inf and all(values.get(name) == start.get(name) for name in self._vector):
                    return Outlook()  # nothing that is followed will end this loop
                outlook.landings.append(Landing(outlook.covered, dict(values), runs=outlook.runs))
            course.text += course.letters[program]
            if (taken := taken + 1) >= pause:
                if time.process_time() > self._deadline_seconds:
                    break
                taken, pause = 0, min(pause + pause // 8, _LONGEST_PAUSE)
                for cycle in course.cycles():
                    if rounds := self._leap(cycle, values, outlook, most, steady):
                        course.repeat(len(cycle), rounds)
                        pause = _SHORTEST_PAUSE
                        break
        return outlook

    def _note_sizes(self, program: _Program, sizes: Sequence[Any], values: Values, outlook: Outlook) -> None:
        for key, size in zip(program.keys, sizes, strict=False):
            outlook.note_top(key, size, outlook.covered, outlook.covered)
        if self._log is not None:
            self._log[program.path].append((outlook.covered, values.get(self._counter, 0), *sizes[len(program.keys) :]))

    def _load(self, values: Values) -> Any:
        return sum([values.get(name, 0) * weight for name, weight in self.weights.items()])

    def _banked_bytes(self, values: Values) -> Any:
        return sum([values.get(name, 0) * size_bytes for name, size_bytes in self.banks.items()])

    def turns(self, start: Values) -> Iterator[Values]:
        """Yield the variables after each iteration that is covered."""
        programs, draws = self._programs({}), self._draws()
        values, path, head, depth = self._idle | start, self._arrival, self._head, self._arrival.ends_turn_of
        while True:
            self._draw(draws.get(head, {}), values)
            program = self._take(programs.get(head, []), values, path)[0]
            if program is None or program.path.depth <= depth:
                return
            path, head = program.path, program.path.target
            if path.ends_turn_of == depth:
                yield dict(values)

    def steps(self, start: Values, most: int, counter: int) -> dict[Path, Steps]:
        """Return what so many iterations do."""
        import numpy

        self._log, self._counter = collections.defaultdict(list), counter
        self.run(start, {counter: math.inf}, most)
        log, self._log, found = self._log, None, {}
        for path, rows in log.items():
            single = [row for row in rows if type(row) is tuple]
            table = numpy.concatenate([*(row for row in rows if type(row) is not tuple), *([single] if single else [])])
            turns, counts, *sizes = table.T
            found[path] = Steps(turns.astype(int), counts, dict(zip(path.factors, sizes, strict=True)))
        return found

    def _programs(self, bounds: Values) -> dict[Hashable, list[_Program]]:
        return {
            head: [_Program(path, self.live, self._quantities, bounds, self._log is not None) for path in some]
            for head, some in self._known.items()
        }

    def _draws(self) -> dict[Hashable, dict[int, Any]]:
        return {head: {n: d for p in some for n, d in p.runs[-1].draws.items()} for head, some in self._known.items()}

    def _draw(self, draws: dict[int, Any], values: Values) -> None:
        for name, draw in draws.items():
            if name in self.live or name not in values:
                values[name] = draw()

    def _is_stopped_by_draws(
        self, programs: list[_Program], values: Values, draws: dict[int, Any], after: Path
    ) -> bool:
        """If others would not get it further, the stop is left to the draws that needed most."""
        others = (values | {name: draw() for name, draw in draws.items()} for _ in range(_OTHER_DRAWS if draws else 0))
        return any(self._take(programs, each, after)[0] for each in others)

    def _take(self, programs: list[_Program], values: Values, after: Path) -> tuple[_Program | None, Sequence[Any]]:
        """Return the one that fits, with its sizes."""
        for program in programs:
            if program.path.is_ambiguous and after not in program.follows:
                continue
            blocks = values[self._blocks]
            try:
                if (amounts := program.step(values)) is None:
                    continue
            except Exception:  # a variable is missing, or out of range
                continue
            if after is not program.path and after in program.path.kept_after:
                values[self._blocks] = blocks + program.path.kept_after[after]
            for name, value in program.returned:
                values.setdefault(name, value)
            return program, amounts
        return None, ()

    def _leap(self, cycle: list[_Program], values: Values, outlook: Outlook, most: float, steady: bool) -> int:
        """If a cycle of paths moves each variable evenly, test its later rounds all at once. Return how many hold."""
        if any(self.live & program.path.runs[-1].draws.keys() for program in cycle):
            return 0
        after = dict(values)
        if not all(self._take([now], after, then.path)[0] for then, now in itertools.pairwise(cycle[-1:] + cycle)):
            return 0
        strides = {name: value - values[name] for name, value in after.items() if value != values.get(name, value)}
        turns = sum(program.path.ends_turn_of == self._arrival.ends_turn_of for program in cycle)
        if turns and steady and self._blocks in strides:
            return 0
        rounds, wanted = 0, int(min((most - outlook.covered) / turns if turns else math.inf, _MOST_ROUNDS))
        while span := range(rounds, min(rounds + min(rounds + 1024, _LONGEST_LEAP), wanted)):
            rounds += self._even_rounds(cycle, values, strides, span, outlook)
            if rounds < span.stop or time.process_time() > self._deadline_seconds:
                break
        if (rounds := rounds - _LAST_ROUNDS) <= 0:
            return 0
        values.update({name: values[name] + stride * rounds for name, stride in strides.items()})
        outlook.covered += turns * rounds
        for program in cycle:
            outlook.runs[program.path] += rounds
        return rounds

    def _even_rounds(
        self, cycle: list[_Program], values: Values, strides: Values, span: range, outlook: Outlook
    ) -> int:
        import numpy

        rounds, count = numpy.arange(span.start, span.stop), len(span)
        with numpy.errstate(all="ignore"):
            try:
                arrays = values | {n: values[n] + stride * rounds for n, stride in strides.items() if n in self._vector}
                expected = {name: arrays[name] + strides.get(name, 0) for name in self.live & values.keys()}
                ok, taken = numpy.ones(count, dtype=bool), []
                for program in cycle:
                    holds, sizes = program.step_arrays(arrays)
                    ok &= holds
                    taken.append([each + 0 * rounds for each in (arrays.get(self._counter, 0), *sizes)])
                for name, value in expected.items():
                    ok &= abs(arrays[name] - value) <= abs(value) * 1e-12
            except Exception:  # a function that takes no arrays
                return 0
        count = count if ok.all() else int(ok.argmin())
        ends = [program.path.ends_turn_of == self._arrival.ends_turn_of for program in cycle]
        for program, columns, before in zip(cycle, taken, itertools.accumulate(ends, initial=0), strict=False):
            turns = outlook.covered + before + rounds[:count] * sum(ends)
            self._note_rounds(program, turns, [each[:count] for each in columns], outlook) if count else None
        return count

    def _note_rounds(self, program: _Program, turns: Any, columns: list[Any], outlook: Outlook) -> None:
        import numpy

        counts, *sizes = columns
        for key, size in zip(program.keys, sizes, strict=False):
            first, last = size.argmax(), -1 - size[::-1].argmax()
            outlook.note_top(key, size.item(first), turns.item(first), turns.item(last))
        if self._log is not None:
            self._log[program.path].append(numpy.stack([turns, counts, *sizes[len(program.keys) :]], axis=1))
