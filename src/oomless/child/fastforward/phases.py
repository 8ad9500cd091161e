"""Settings that come and go. Each of their values has paths of its own, so a rare step is run in each phase."""

import collections
import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from oomless.child.fastforward.traced import plain

_MOST_VALUES = 4


def switch_of(value: Any) -> Hashable:
    """Return what tells a phase by this value. Of most objects, that is only that they are there."""
    kind = type(value := plain(value))
    if value is None or kind in (bool, int, str) or issubclass(kind, enum.Enum):
        return value  # type: ignore[no-any-return]
    return id(value) if callable(value) and kind.__name__ != "method" else object


@dataclass
class _History:
    values: list[Hashable]  # the latest last
    has_just_changed = has_come_back = False
    is_restless = False  # it counts, or it goes with the step

    def note(self, value: Hashable) -> None:
        has_changed = value != self.values[-1]
        self.has_come_back |= has_changed and value in self.values
        self.values = [*(each for each in self.values if each != value), value]
        self.is_restless = (has_changed and self.has_just_changed) or len(self.values) > _MOST_VALUES
        self.has_just_changed = has_changed


class Phases:
    def __init__(self) -> None:
        self._histories: dict[Hashable, dict[int, _History]] = collections.defaultdict(dict)  # by head, and by name

    def note_jump(self) -> None:
        """It may pass a whole phase, so a change before it and one after it are not two in a row."""
        for history in (each for histories in self._histories.values() for each in histories.values()):
            history.has_just_changed = False

    def at(self, head: Hashable, switches: dict[int, Hashable]) -> frozenset[tuple[int, Hashable]]:
        """Return the switches that stay for a while and have come back to an earlier value, each as it is now."""
        histories, found = self._histories[head], []
        for name, value in switches.items():
            history = histories.get(name) or histories.setdefault(name, _History([value]))
            if not history.is_restless and (history.has_just_changed or value != history.values[-1]):
                history.note(value)
            if history.has_come_back and not history.is_restless:
                found.append((name, value))
        return frozenset(found)
