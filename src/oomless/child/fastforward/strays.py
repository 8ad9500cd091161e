"""The user's objects and closures that no frame leads to, as when only a hook, a logger or a cache holds them."""

import collections
import gc
import itertools
import weakref
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from oomless.child.fastforward.snapshot import Snapshot, is_users_class
from oomless.child.script import user_code

_MOST_OF_A_KIND = 8  # more are data


def _users_objects() -> list[Any]:
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if kind.__weakrefoffset__ and is_users_class(kind)}
    by_kind = collections.defaultdict(list)
    for each in itertools.compress(everything, map((kinds | {FunctionType}).__contains__, map(type, everything))):
        if type(each) is not FunctionType:
            by_kind[id(type(each))].append(each)
        elif each.__closure__ and each.__code__.co_filename in user_code.trees:
            by_kind[id(each.__code__)].append(each)
    return [each for some in by_kind.values() if len(some) <= _MOST_OF_A_KIND for each in some]


class Strays:
    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._sites: set[Hashable] = set()
        self._token: object = None

    def add_to(self, snapshot: Snapshot, site: Hashable, token: object) -> None:
        """Of the outermost loop and its pass. A look at the heap is slow, so it is repeated only if one has gone."""
        if token is not self._token and (site not in self._sites or any(each() is None for each in self._found)):
            self._found = [weakref.ref(each) for each in _users_objects() if not snapshot.has_seen(each)]
        self._sites.add(site)
        self._token = token
        for each in (reference() for reference in self._found):
            if each is not None:
                snapshot.add(("stray", id(each)), each)
