"""The paths that a script has shown so far, and whether each can still be trusted."""

import collections
import itertools
from collections.abc import Hashable
from typing import Any

from oomless.child.fastforward import paths, state
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.entries import entries
from oomless.child.fastforward.flushes import Flushes
from oomless.child.fastforward.paths import Change, Path, Quantity, Run
from oomless.child.fastforward.state import Flags, Kind
from oomless.child.fastforward.traced import Site, Test, plain, tape

_FEWEST_VALUES, _MOST_VALUES = 8, 32
_REMEMBERED_FLAGS = 16  # sets of them, for each path
_QUANTITY_LAUNCHES = 20_000  # to spend on running each value of a quantity


class Repertoire:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks  # the variable that counts those in use on the card
        self.known: dict[Hashable, dict[Hashable, Path]] = collections.defaultdict(dict)  # by head, and by their tests
        self.quantities: dict[Site, Quantity] = collections.defaultdict(Quantity)
        self.era = 0  # a path is trusted only once it has run since the last change that no path explains
        self.arrival: Path | None = None  # that led to the latest head, in the run or in a jump
        self._siblings: dict[Hashable, set[Path]] = collections.defaultdict(set)
        self._flags: dict[Path, collections.deque[Flags]] = {}  # that it has ended with
        self._flushes = Flushes(blocks)
        self._answers: set[tuple[Hashable, bool]] = set()  # that the user's tests have had
        self._restless: set[Hashable] = set()  # the tests whose constants change within a pass
        self._flips: dict[Hashable, int] = {}  # the era that each began

    def take_in(self, run: Run, head: Hashable, new: Path, flags: Flags) -> Path:
        """Return the path from this head that the run belongs to. `new` leads where it led, in case there is none."""
        is_a_miss = False
        for site, number in run.quantities.items():
            is_a_miss |= self.quantities[site].is_a_miss(plain(number), run.tests, run.kept_blocks)
        general = path = self._general_path(run, head, new, is_a_miss)
        if (constants := general.variant_for(run)) is not None:
            path = self.known[head].setdefault((general, constants), Path(new.target, new.depth, new.ends_turn_of))
            general.variants[constants], general.era, path.is_ambiguous = path, -1, True
        path.follows.add(self.arrival)
        for other in self.known[head].values():
            if other.runs and not other.excludes(run.tests):
                other.passed_over += 1
                if (other.target, other.depth) != (path.target, path.depth):
                    other.is_ambiguous = path.is_ambiguous = True
        is_surprise = self._note_run(run, path)
        self._note_quantities(run, path)
        draws.note_work(run.work_bytes)
        erratic = path.erratic_conditions
        self.era += draws.count_erratic(set[int]().union(*map(paths.names_in, erratic)) & run.draws.keys())
        self.era += entries.count_erratic(erratic) if len(path.runs) > 1 and path.runs[-2].loop is run.loop else 0
        flipped = self._newly_flipped(path, flags)
        has_changed = bool(flipped), self._is_novel(run.tests), path.has_other_constants
        self.era += any(has_changed) or (is_surprise and not path.is_drifting)
        changes_weights = any(type(flag) is tuple for flag in flipped)  # which no forecast does for it
        if path.era != self.era:
            path.tops = {}
        path.note_factors()
        path.era, path.is_settled = self.era, path.is_settled and not (tape.is_full or is_a_miss or changes_weights)
        for one, other in itertools.permutations(filter(None, general.variants.values()), 2):
            one.is_settled &= other.is_disused or one.follows.isdisjoint(other.follows)
        return path

    def _note_run(self, run: Run, path: Path) -> bool:
        """What a rare step keeps of a variable shows only when the next replaces that. It is no rule of the next."""
        path.kept_after[self.arrival] = run.kept_blocks
        if (usual := path.kept_after.get(path, run.kept_blocks)) != run.kept_blocks:
            run.changes[self._blocks] = Change(Kind.METER, run.values[self._blocks] - usual, run.values[self._blocks])
            if not usual:
                del run.changes[self._blocks]
        earlier, is_surprise = path.formulas, path.note(run, {self._blocks}, self._restless)
        self._flushes.note(path)
        if self.arrival is not path and path.is_usual:  # it may have begun a tensor that later runs add to
            joined = (name for each in list(path.runs)[-2:-1] for name, c in each.changes.items() if c.is_joined)
            path.is_settled &= all(name in path.formulas for name in earlier.keys() & joined)
        return is_surprise

    def _general_path(self, run: Run, head: Hashable, new: Path, is_a_miss: bool) -> Path:
        """Steps that test alike may take from other loaders, as in a mix of tasks. Their quantities tell them apart."""
        key = new.target, new.depth, is_a_miss, tuple(dict.fromkeys((test.site, test.answer) for test in run.tests))
        path, siblings = self.known[head].setdefault((key, run.sources), new), self._siblings[head, key]
        siblings.add(path)
        for each in siblings:
            each.has_siblings = len(siblings) > 1
        return path

    def _note_quantities(self, run: Run, path: Path) -> None:
        run.quantities |= run.unlikely_sizes if path.is_drifting else {}
        for site, number in run.quantities.items():
            self.quantities[site].seen.add(plain(number))
            is_drawn = not paths.names_in(number.formula).isdisjoint(run.draws)  # its extremes are run in any case
            # One of a path that drifts is a size, and not an index.
            affordable = 0 if is_drawn or path.is_drifting else _QUANTITY_LAUNCHES // max(run.launches, 1)
            most = min(max(affordable, _FEWEST_VALUES + is_drawn), _MOST_VALUES)
            self.quantities[site].most_values = 0 if number.formula.startswith("row_entry") else most

    def usual_twin(self, arrival: Path, depth: int, flags: Flags) -> Path:
        """Return the loop's usual path if it leaves things as this one has, and else this one.

        A jump lands after the path that it starts from. From a twin it can start at once, after a first or rare turn.
        """
        level = arrival.runs[-1].level
        if arrival.is_usual or not (arrival.is_settled or arrival.depth <= depth):
            return arrival
        for path in self.known[arrival.target].values():
            is_usual = path.is_usual and path.is_settled and path.era == self.era and path.depth > depth
            may_follow = arrival in path.follows or not path.is_ambiguous
            if is_usual and may_follow and not (path.is_drifting or path.is_local or path.is_disused):
                own = path.runs[-1].level
                is_level = own.blocks == level.blocks and own.requested_bytes >= level.requested_bytes
                if is_level and any(not state.flips(each, flags) for each in self._flags[path]):
                    for later in self.known[arrival.target].values():  # the jump leaves no run that would show this
                        later.follows.update([arrival] if path in later.follows else [])
                    return path
        return arrival

    def _is_novel(self, tests: list[Test]) -> bool:
        """A branch of the user's that is taken for the first time may change anything, such as a phase's name."""
        answers = {(test.site, test.answer) for test in tests if test.is_users} - self._answers
        is_novel = any((site, not answer) in self._answers for site, answer in answers)
        self._answers |= answers
        return is_novel

    def _newly_flipped(self, path: Path, flags: Flags) -> list[Any]:
        """Return the flags that differ from the path's earlier runs, if no other path has shown that since."""
        seen = self._flags.setdefault(path, collections.deque(maxlen=_REMEMBERED_FLAGS))
        if any(not state.flips(each, flags) for each in reversed(seen)):
            return []
        flips = state.flips(seen[-1], flags) if seen else set()
        seen.append(flags)
        news = [flip for flip in flips if self._flips.get(flip, -1) <= path.era]
        self._flips |= dict.fromkeys(news, self.era + 1)
        return [flag for _, _, flag in news]
