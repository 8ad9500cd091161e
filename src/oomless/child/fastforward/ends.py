"""The ends of a list, which tell what a step has done to it."""

import collections
from typing import Any, NamedTuple

from oomless.child.fastforward.tables import WatchedList

KINDS = (list, WatchedList, collections.deque, tuple)


class Ends(NamedTuple):
    length: int
    whole: int  # each of these is an id
    first: int
    last: int

    @classmethod
    def of(cls, items: Any) -> "Ends":
        return cls(len(items), id(items), id(next(iter(items), None)), id(next(reversed(items), None)))

    def has_turned_to(self, now: "Ends") -> bool:
        """Its first item is now its last."""
        return self.length == now.length > 2 and self.first == now.last and self != now

    def has_grown_to(self, now: "Ends", items: Any) -> bool:
        """Or else another list has taken its place, such as the next row. `now` is of these items."""
        if now.whole == self.whole or not 0 < self.length < now.length:
            return True
        if type(next(iter(items))) is int:  # all ones are the same object
            return False
        own: Any = list if isinstance(items, list) else type(items)
        first, last = (id(own.__getitem__(items, at)) for at in (-self.length, self.length - 1))
        return (self.first, self.last) in ((now.first, last), (first, now.last))
