"""Flags and names that come and go. Each value has paths of its own, so a rare step is run in each phase."""

from collections.abc import Hashable

_MOST_VALUES = 4  # a text with more is a message or a row's name


class Phases:
    def __init__(self) -> None:
        self._values: dict[tuple[Hashable, int], list[Hashable]] = {}  # by head and name, the latest last
        self._recurring: set[tuple[Hashable, int]] = set()

    def at(self, head: Hashable, switches: dict[int, Hashable]) -> frozenset[tuple[int, Hashable]]:
        """Return the switches that have come back to an earlier value at this head, each with its value now."""
        for name, value in switches.items():
            values = self._values.setdefault((head, name), [value])
            if value == values[-1] or len(values) > _MOST_VALUES:
                continue
            if value in values:
                values.remove(value)
                self._recurring.add((head, name))
            values.append(value)
            if len(values) > _MOST_VALUES:
                self._recurring.discard((head, name))
        return frozenset(switch for switch in switches.items() if (head, switch[0]) in self._recurring)
