"""Sizes that rise evenly may hang on what no jump moves, such as an array's elements. A short jump finds out."""

import math

from oomless.child.fastforward.paths import Path

_FEWEST_RISES = 3
_FEWEST_LEFT = 24  # turns. Of fewer, the few that the test may lose would be too large a share.


class Rises:
    """Of what each path allocates in each turn of one loop, where neither data nor a counter explains that."""

    def __init__(self) -> None:
        self._works: dict[Path, int] = {}  # the most bytes, in the turn that is under way
        self._latest: tuple[int, dict[Path, int]] = 0, {}  # a position, and the same there
        self._rises: list[int] = []  # in a row, each from one turn to the next
        self._moves_with_a_jump: bool | None = None

    def note(self, path: Path) -> None:
        self._works[path] = max(self._works.get(path, 0), path.runs[-1].work_bytes)

    def end_turn(self, position: int) -> None:
        (before, earlier), works = self._latest, self._works
        self._latest, self._works = (position, works), {}
        rise_bytes = max((works[path] - earlier[path] for path in works.keys() & earlier.keys()), default=0)
        is_like_the_last = not self._rises or math.isclose(rise_bytes, self._rises[-1], rel_tol=1 / 3)
        if position > before + 1 and len(self._rises) == _FEWEST_RISES:
            self._moves_with_a_jump = not is_like_the_last
        if rise_bytes > 0 and is_like_the_last:
            self._rises = [*self._rises, rise_bytes][-_FEWEST_RISES:]
        else:
            self._rises, self._moves_with_a_jump = [], self._moves_with_a_jump or None

    def limit(self, left: float, shortest_jump: int, lead: int) -> float:
        """Return how many turns a forecast may cover."""
        if not self._rises or self._moves_with_a_jump:
            return math.inf
        is_testable = self._moves_with_a_jump is None and len(self._rises) == _FEWEST_RISES and left >= _FEWEST_LEFT
        return max(shortest_jump + lead, 2) if is_testable else 0
