"""Short loops within a step that take more or fewer turns each time, as over the tokens of a target or a game's moves.

No path tells how many. So they are run whole, as a part of the step, and their length counts like any other size.
"""

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from oomless.child.fastforward.paths import Run, names_in

_FEWEST_LENGTHS = 3  # two may be the usual one and an epoch's last
_MOST_LAUNCHES, _LEAST_TURN_LAUNCHES = 40_000, 100  # of a pass that is run whole


@dataclass
class _Passes:
    """Through one loop."""

    lengths: set[int] = field(default_factory=set)  # in turns, of the short ones
    turns: int = 0  # of the latest, so far
    most_turns: int = 0  # of a short one
    may_be_a_part: bool = True
    counters: dict[int, Any] = field(default_factory=dict)  # that it moves and tests, each with its latest value
    restarting: set[int] = field(default_factory=set)  # those that begin anew. Any other has to be followed exactly.

    @property
    def is_a_part(self) -> bool:
        return len(self.lengths) >= _FEWEST_LENGTHS and self.may_be_a_part and self.counters.keys() <= self.restarting


class Parts:
    def __init__(self) -> None:
        self._passes: dict[Hashable, _Passes] = collections.defaultdict(_Passes)  # by the loop's site
        self._found: dict[Hashable, int] = {}  # the same: its most turns

    def __len__(self) -> int:
        return len(self._found)

    def begin(self, site: Hashable) -> int:
        """Of a pass. Return for how many turns it is a part of the step, after which it is steered."""
        passes = self._passes[site]
        if 0 < passes.turns <= passes.most_turns:
            passes.lengths.add(passes.turns)
        if passes.is_a_part:
            self._found.setdefault(site, passes.most_turns)
        return self._found.get(site, 0)

    def note(self, site: Hashable, turns: int, run: Run, may_be_a_part: bool) -> None:
        """Of a turn that was run."""
        passes = self._passes[site]
        passes.turns, passes.most_turns = turns, _MOST_LAUNCHES // max(run.launches, _LEAST_TURN_LAUNCHES)
        passes.may_be_a_part &= may_be_a_part
        for name in run.changes.keys() & {name for test in run.tests for name in names_in(test.formula)}:
            if (change := run.changes[name]).stride:
                if (change.before - passes.counters.get(name, change.before)) * change.stride < 0:
                    passes.restarting.add(name)
                passes.counters[name] = change.after


parts = Parts()
