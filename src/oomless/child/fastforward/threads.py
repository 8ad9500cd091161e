"""The numbers that another thread keeps, such as a prefetcher's place in its data. No jump may move those."""

import dis
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType

from oomless.child.fastforward import state
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.script import user_code


@functools.cache
def _stored_by(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_ATTR", "STORE_GLOBAL")}


def _places() -> Iterator[tuple[int, str]]:
    """Yield the id of each dict and the key in it that their running functions may set."""
    own = threading.get_ident(), threading.main_thread().ident
    stacks = (traceback.walk_stack(top) for thread, top in sys._current_frames().items() if thread not in own)
    for frame in (frame for stack in stacks for frame, _ in stack if user_code.is_users(frame)):
        with user_code.variables(frame) as names:
            holders = [frame.f_globals, *map(state.attributes, names.values())]
        yield from ((id(holder), key) for holder in holders for key in _stored_by(frame.f_code))


def leave_out_of(snapshot: Snapshot) -> None:
    if theirs := set(_places()):
        for name, place in [*snapshot.settings.items(), *((n, r.place) for n, r in snapshot.readings.items())]:
            if place is not None and type(place.key) is str and (id(place.holder), place.key) in theirs:
                snapshot.readings.pop(name, None)
                snapshot.settings.pop(name, None)
