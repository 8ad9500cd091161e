"""Run a loop's paths without the script, up to the first iteration that they do not cover."""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from oomless.child.fastforward import paths
from oomless.child.fastforward.paths import Path, Quantity, Values
from oomless.child.fastforward.state import Kind
from oomless.child.fastforward.traced import Site

_SHORTEST_WINDOW, _LONGEST_WINDOW = 32, 16_384  # of paths, in which a cycle is looked for
_OTHER_DRAWS = 32
_SHORTEST_LEAP, _LONGEST_LEAP = 600, 1 << 18


@dataclass
class Landing:
    iterations: int
    values: Values


@dataclass
class Outlook:
    landings: collections.deque[Landing] = field(default_factory=lambda: collections.deque(maxlen=4))  # the last ones
    covered: int = 0  # iterations
    runs: collections.Counter[Path] = field(default_factory=collections.Counter)
    crest: int = 0  # the last of them with the most blocks in use
    is_at_end: bool = False  # of the loop
    last_turns: dict[Path, int] = field(default_factory=dict)  # the last iteration in which each path is taken
    records: dict[Site, tuple[Any, int]] = field(default_factory=dict)  # each quantity's largest value, and when
    draws: Values = field(default_factory=dict)  # that no path covers


@functools.cache
def _for_arrays() -> dict[str, Any]:
    import numpy

    def each(value: Any, *variables: Any) -> Any:
        if numpy.shape(value) != numpy.broadcast_shapes(*map(numpy.shape, variables)):
            raise ValueError("it is not one value for each step")
        return value

    names = paths.FUNCTIONS | {"math": numpy, "float": numpy.float64, "each": each}
    return names | {"int": numpy.trunc, "round": numpy.round, "among": lambda v, others: numpy.isin(v, list(others))}


def _followed(path: Path, live: set[int]) -> dict[int, str]:
    """What no test reads matters only if it counts. A rate or a mean is made anew in the next real step."""
    return {
        name: formula
        for name, formula in path.formulas.items()
        if name in live or not any(sign in formula for sign in (" / ", "**", "math.", "each("))
    }


class _Program:
    """A path as a function that changes the variables if its tests hold, and says whether they did."""

    def __init__(self, path: Path, live: set[int], quantities: dict[Site, Quantity], bounds: Values) -> None:
        self.path, sizes = path, path.quantities(quantities)
        self.letter = ""
        choices = {site: formula for site, formula in sizes.items() if quantities[site].is_choice}
        self.amounts = [(s, paths.compiled(f)) for s, f in sizes.items() if s not in choices]
        seen = {site: path.seen[site] if path.has_siblings else quantities[site].seen for site in choices}
        self._tests = [*path.conditions, *(f"among({formula}, {seen[site]!r})" for site, formula in choices.items())]
        self.formulas = _followed(path, live)
        self._tests += [
            f"({self.formulas[name]}) <= {most!r}" for name, most in bounds.items() if name in self.formulas
        ]
        self.step = self._function(
            f"if not ({' and '.join(self._tests) or True}): return False", "True", paths.FUNCTIONS
        )

    def _function(self, tests: str, result: str, functions: dict[str, Any]) -> Callable[[Values], Any]:
        targets, formulas = "".join(f"v[{name}], " for name in self.formulas), ", ".join(self.formulas.values())
        names = dict(functions)
        changes = f"{targets} = {formulas}," if targets else "pass"
        exec(paths.compiled(f"def step(v):\n {tests}\n {changes}\n return {result}"), names)
        return names["step"]  # type: ignore[no-any-return]

    @functools.cached_property
    def step_arrays(self) -> Callable[[Values], Any]:
        return self._function(f"ok = {' & '.join(f'({test})' for test in self._tests) or True}", "ok", _for_arrays())


def _cycles(recent: list[_Program]) -> Iterator[list[_Program]]:
    """Yield each run of paths that the latest ones repeat, the longest first."""
    for window in (_LONGEST_WINDOW, 2048, 512, 128, _SHORTEST_WINDOW):
        text = "".join([program.letter for program in recent[-window:]]) if len(recent) >= window else ""
        period = text.find(text[: window // 2], 1)
        if 0 < period <= window // 3 and text[period:] == text[:-period]:
            yield recent[-period:]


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
        self._blocks = blocks  # the variable that counts those in use on the card
        self._vector: set[int] = set()  # the variables that a leap follows
        self.live = paths.live_names((path for some in known.values() for path in some), quantities)

        # Those of inner frames may be missing at the start. If no test reads them, their last values will do.
        seen = (path.runs[-1].values for some in known.values() for path in some)
        self._idle = {name: value for values in seen for name, value in values.items() if name not in self.live}

    def left_stale(self, path: Path) -> set[int]:
        """Return the numbers that the path changes, and a jump does not or only by a guess."""
        followed = _followed(path, self.live)
        numbers = {name: change for name, change in path.runs[-1].changes.items() if change.kind is Kind.NUMBER}
        return {name for name, change in numbers.items() if name not in followed or change.formula is None}

    def run(self, start: Values, bounds: Values, most: float = math.inf, steady: bool = False) -> Outlook:
        """Go on for `most` iterations, with no variable above its bound. If `steady`, land with no more blocks."""
        programs = {
            head: [_Program(path, self.live, self._quantities, bounds) for path in some]
            for head, some in self._known.items()
        }
        for number, each in enumerate(each for some in programs.values() for each in some):
            each.letter = chr(number)
        draws = {head: {n: d for p in some for n, d in p.runs[-1].draws.items()} for head, some in self._known.items()}
        values, head, depth = self._idle | start, self._head, self._arrival.ends_turn_of
        outlook, path, recent, pause = Outlook(), self._arrival, list[_Program](), _SHORTEST_WINDOW
        deadline, self._vector = time.process_time() + self.seconds, self.live | bounds.keys()
        most_blocks = start[self._blocks]
        while outlook.covered < most:
            for name, draw in draws.get(head, {}).items():
                if name in self.live or name not in values:
                    values[name] = draw()
            program = self._take(programs.get(head, []), values, outlook, path)
            if program is None or program.path.depth <= depth:
                outlook.is_at_end = program is not None
                if program is None and self._is_stopped_by_draws(
                    programs.get(head, []), values, draws.get(head, {}), path
                ):
                    outlook.draws = {name: values[name] for name in draws[head].keys() & self.live}
                break
            path, head = program.path, program.path.target
            outlook.last_turns[path] = outlook.covered
            outlook.runs[path] += 1
            outlook.covered += path.ends_turn_of == depth
            if path is self._arrival:
                if steady and values[self._blocks] > start[self._blocks]:
                    break
                if values[self._blocks] >= most_blocks:
                    most_blocks, outlook.crest = values[self._blocks], outlook.covered
                if most == math.inf and all(values.get(name) == start.get(name) for name in self.live):
                    return Outlook()  # nothing that is followed will end this loop
                outlook.landings.append(Landing(outlook.covered, dict(values)))
            recent.append(program)
            if len(recent) % pause == 0:
                if time.process_time() > deadline:
                    break
                if any(self._leap(cycle, values, outlook, most, steady) for cycle in _cycles(recent)):
                    recent, pause = [], _SHORTEST_WINDOW
                elif len(recent) >= 8 * pause:
                    recent, pause = recent[-_LONGEST_WINDOW:], min(2 * pause, _LONGEST_WINDOW // 16)
        return outlook

    def _is_stopped_by_draws(
        self, programs: list[_Program], values: Values, draws: dict[int, Any], after: Path
    ) -> bool:
        """If others would not get it further, the stop is left to the draws that needed most."""
        others = (values | {name: draw() for name, draw in draws.items()} for _ in range(_OTHER_DRAWS if draws else 0))
        return any(self._take(programs, each, Outlook(), after) for each in others)

    def _take(self, programs: list[_Program], values: Values, outlook: Outlook, after: Path) -> _Program | None:
        for program in programs:
            if program.path.is_ambiguous and after not in program.path.follows:
                continue
            try:
                before = dict(values) if program.amounts else values
                if not program.step(values):
                    continue
                for site, formula in program.amounts:
                    amount = eval(formula, paths.FUNCTIONS | {"v": before})
                    if amount > self._record(site, outlook):
                        outlook.records[site] = amount, outlook.covered
            except Exception:  # a variable is missing, or out of range
                continue
            values[self._blocks] += program.path.returns.get(after, 0)
            return program
        return None

    def _record(self, site: Site, outlook: Outlook) -> Any:
        return outlook.records[site][0] if site in outlook.records else max(self._quantities[site].seen)

    def _leap(self, cycle: list[_Program], values: Values, outlook: Outlook, most: float, steady: bool) -> bool:
        """If a cycle of paths moves each variable evenly, test its later rounds all at once."""
        if any(self.live & program.path.runs[-1].draws.keys() for program in cycle):
            return False
        after = dict(values)
        if not all(
            self._take([now], after, Outlook(), then.path) for then, now in itertools.pairwise(cycle[-1:] + cycle)
        ):
            return False
        strides = {name: value - values[name] for name, value in after.items() if value != values.get(name, value)}
        turns = sum(program.path.ends_turn_of == self._arrival.ends_turn_of for program in cycle)
        if turns and steady and self._blocks in strides:
            return False
        rounds, size = 0, 256
        while size <= _LONGEST_LEAP * 8:
            passed = self._even_rounds(
                cycle, values, strides, range(rounds, rounds + min(size, _LONGEST_LEAP)), outlook
            )
            rounds += passed
            size = size * 2 if passed == min(size, _LONGEST_LEAP) else 1 << 60
        # The last rounds are left to be taken one by one, which notes the landings among them.
        rounds = int(min(rounds, (most - outlook.covered) / turns if turns else rounds)) - 5
        # A short leap would keep a longer cycle around it from being seen.
        if rounds * len(cycle) < _SHORTEST_LEAP:
            return False
        values.update({name: values[name] + stride * rounds for name, stride in strides.items()})
        outlook.covered += turns * rounds
        for program in cycle:
            outlook.runs[program.path] += rounds
        return True

    def _even_rounds(
        self, cycle: list[_Program], values: Values, strides: Values, span: range, outlook: Outlook
    ) -> int:
        import numpy

        rounds, count = numpy.arange(span.start, span.stop), len(span)
        with numpy.errstate(all="ignore"):
            try:
                arrays = values | {n: values[n] + stride * rounds for n, stride in strides.items() if n in self._vector}
                expected = {name: arrays[name] + strides.get(name, 0) for name in self.live & values.keys()}
                ok = numpy.ones(count, dtype=bool)
                for program in cycle:
                    for site, formula in program.amounts:  # where one falls, it may just have had its largest value
                        amounts = eval(formula, _for_arrays() | {"v": arrays}) + 0 * rounds
                        ok[1:] &= (numpy.diff(amounts) >= 0) | (amounts[:-1] <= self._record(site, outlook))
                    ok &= program.step_arrays(arrays)
                for name, value in expected.items():
                    ok &= abs(arrays[name] - value) <= abs(value) * 1e-12
            except Exception:  # a function that takes no arrays
                return 0
        return count if ok.all() else int(ok.argmin())
