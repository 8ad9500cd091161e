"""Many lists in one container that steps add to, as with a bank for each class. They grow as one."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from oomless.child.fastforward.thresholds import thresholds

_KINDS = {list, collections.deque}
_FIRST_LOOKED_AT, _LAST_LOOKED_AT = 16, 8
ALL = ("all",)  # the key of their length, in their container's name


def _is_on_the_card(item: Any) -> bool:
    return any(type(part) is Tensor and part.is_cuda for part in (item[:8] if type(item) is tuple else [item]))


class Shelves:
    """Its length leaves out the first item of each list, which comes with a new entry of the container."""

    def __init__(self, lists: Callable[[], Iterable[Any]]) -> None:
        self._find = lists
        self.look_again()

    def look_again(self) -> None:
        """A list that a jump has repeated counts once, until its repeats are copies."""
        self._lists = list({id(each): each for each in self._find() if each}.values())

    @classmethod
    def among(cls, values: Callable[[], Iterable[Any]]) -> "Shelves | None":
        first = (each for each in itertools.islice(values(), _FIRST_LOOKED_AT) if type(each) in _KINDS and each)
        return cls(values) if _is_on_the_card(next(first, [None])[-1]) and {*map(type, values())} <= _KINDS else None

    def __len__(self) -> int:
        return sum(map(len, self._lists)) - len(self._lists)

    def come_whole(self, more: float, more_lists: float) -> bool:
        """Return whether new lists bring most of so many new items, as records or each step's layers do."""
        latest = self._lists[-_LAST_LOOKED_AT:]
        return more_lists * (sum(map(len, latest)) / len(latest) - 1) > more / 2 > 0

    def _limits(self) -> list[float]:
        """A list may have one in the script's tests, as in `if len(bank[label]) < 500`."""
        tested = thresholds.limit_from(max(map(len, self._lists)))
        return [getattr(each, "maxlen", None) or tested for each in self._lists]

    @property
    def most(self) -> int | None:
        return None if (total := sum(self._limits())) == math.inf else int(total) - len(self._lists)

    def values(self) -> Iterable[Any]:
        return itertools.chain.from_iterable(self._lists)

    def items(self) -> Iterable[tuple[tuple[int, int], Any]]:
        return (((shelf, at), item) for shelf, items in enumerate(self._lists) for at, item in enumerate(items))

    def __getitem__(self, key: tuple[int, int]) -> Any:
        return self._lists[key[0]][key[1]]

    def __setitem__(self, key: tuple[int, int], item: Any) -> None:
        self._lists[key[0]][key[1]] = item

    def fill(self, more: int) -> list[Any]:
        """Repeat each list's last item, as often as its share of all so far. Return those."""
        limits = list(zip(self._lists, self._limits(), strict=True))
        while more > 0 and (open_lists := [(each, limit) for each, limit in limits if len(each) < limit]):
            factor = more / sum(len(each) for each, _ in open_lists)
            for each, limit in open_lists:
                each.extend([each[-1]] * (count := int(min(math.ceil(len(each) * factor), limit - len(each), more))))
                more -= count
        return [each[-1] for each in self._lists]
