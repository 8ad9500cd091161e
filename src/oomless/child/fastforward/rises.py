"""Sizes that rise may hang on what no jump moves, such as an array's elements or a file.

A jump shows whether they do. If so, the script is rehearsed again, and the paths that bring a rise are not skipped.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from oomless.child.fastforward import growth
from oomless.child.fastforward.paths import Path
from oomless.protocol.plan import PLAN

_FEWEST_RISES = 2
_MORE_THAN_ONE = 1.5  # rises


@dataclass(frozen=True)
class _Streak:
    """One path has allocated more than ever each time that all of these had run."""

    causes: set[Path]
    rises: list[int]  # the latest, in bytes
    passed: set[Path] = field(default_factory=set)  # the causes that a jump passed on the way to the first rise

    def bytes_after(self, runs: int) -> float:
        """Return the rise that so many more runs of its causes bring in the last."""
        return self.rises[-1] * math.exp(min(math.log(max(self.rises[-1] / self.rises[0], 1)) * runs, 50))


class Rises:
    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._ran: dict[Path, int] = {}  # the latest turn of each
        self._passed: dict[Path, int] = {}  # the same, of a jump over it
        self._streaks: dict[Path, _Streak] = {}
        self._skipped: dict[Path, _Streak] = {}  # whose causes a jump has passed, with no rise so far
        self._material: set[Path] = set()  # those of them whose rises would add up to much
        self._followed: set[Path] = set()  # causes whose rises a jump has made too
        self._has_lost_one = False

    @property
    def were_skipped(self) -> bool:
        return self._has_lost_one or any(self._skipped[p].causes.isdisjoint(self._followed) for p in self._material)

    @property
    def unproven(self) -> set[Path]:
        """The paths that rise, and have to run after a jump to show that they do so in it."""
        streaks = ((path, streak) for path, streak in self._streaks.items() if len(streak.rises) >= _FEWEST_RISES)
        return {path for path, streak in streaks if streak.causes.isdisjoint(self._followed)}

    @property
    def held(self) -> set[Path]:
        """The paths that must be run. One rise may be chance, above all where the data varies."""
        return {
            cause
            for path, streak in self._streaks.items()
            if PLAN.runs_rises or not (len(streak.rises) >= _FEWEST_RISES or path.has_a_reason_to_vary)
            for cause in streak.causes - self._followed
            if PLAN.runs_rises or cause is path or cause not in streak.passed
        }

    def note(self, path: Path) -> None:
        last = self._ran.get(path, math.inf)
        since, passed = ({each for each, turn in turns.items() if turn >= last} for turns in (self._ran, self._passed))
        self._ran[path] = next(self._turns)
        if (skipped := self._skipped.get(path)) is not None and skipped.causes.isdisjoint(self._followed):
            has_come = not since.isdisjoint(skipped.causes)
            if path.rise_bytes > has_come * skipped.bytes_after(1) * _MORE_THAN_ONE:
                self._followed |= skipped.causes
            else:
                self._has_lost_one |= has_come and path in self._material
        self._follow(path, since, passed)

    def _follow(self, path: Path, since: set[Path], passed: set[Path]) -> None:
        causes = {each for each in since if not each.is_usual} or {path}
        if path.has_a_reason_to_vary and path in causes:
            causes = set()
        streak = self._streaks.pop(path, None)
        if streak is not None and not path.rise_bytes:
            streak = replace(streak, causes=streak.causes - since)
        elif streak is not None and streak.causes & since:
            streak = _Streak(streak.causes & since, [streak.rises[-1], path.rise_bytes])
        elif path.rise_bytes:
            streak = _Streak(causes, [path.rise_bytes], passed)
        if streak is not None and streak.causes:
            self._streaks[path] = streak

    def note_jump(self, runs: Mapping[Path, int]) -> None:
        self._passed |= dict.fromkeys(runs, next(self._turns))
        for path in self.unproven:
            streak = self._streaks[path]
            if count := min(runs.get(cause, 0) for cause in streak.causes):
                self._skipped[path] = streak
            if growth.is_material(streak.bytes_after(count) * count):
                self._material.add(path)


rises = Rises()
