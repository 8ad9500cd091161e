"""Results of an evaluation that come back to the card without those of its skipped batches.

They may have gone a way that no jump follows: through a file, a dict or a set of names. Their count gives
them away, since it is that of the rows that were run. The script is then rehearsed again, with its evaluations whole.
"""

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from oomless.child.fastforward.loaders import loaders
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.traced import plain
from oomless.child.script import reading, user_code
from oomless.protocol.channel import channel
from oomless.protocol.plan import PLAN

_FEWEST_ROWS = 4


@dataclass
class _Rows:
    """That the steps of one loop have given to a model."""

    run: int = 0
    skipped: int = 0

    def may_be_all_of(self, count: int) -> bool:
        """Each may give several results."""
        return self.run >= _FEWEST_ROWS and count % self.run == 0 and 0 < count < self.skipped


class Shortfalls:
    def __init__(self) -> None:
        self.were_found = False
        self._turns: dict[Hashable, tuple[object, int, int]] = {}  # by site: the latest pass, turn and its rows
        self._latest: dict[Hashable, _Rows] = {}  # the same: of that pass
        self._all: dict[Hashable, _Rows] = collections.defaultdict(_Rows)  # of all passes
        self._lengths: set[int] = set()  # of all that has come to the card

    def note_use(self, running: list[Loop], inputs: Sequence[Tensor]) -> None:
        rows = next((len(each) for each in inputs if each.ndim and not each.is_nested), 0)
        for loop in running if rows else ():
            token, turn, _ = self._turns.get(loop.site, (None, 0, 0))
            if token is not loop.token:
                self._latest[loop.site] = _Rows()
            if token is not loop.token or turn != loop.turns:
                self._turns[loop.site] = loop.token, loop.turns, rows
                self._latest[loop.site].run += rows
                self._all[loop.site].run += rows

    def note_jump(self, loop: Loop, iterations: int) -> None:
        """Over steps that train nothing."""
        for rows in (self._latest[loop.site], self._all[loop.site]) if loop.site in self._turns else ():
            rows.skipped += iterations * self._turns[loop.site][2]

    def note_upload(self, tensor: Tensor) -> None:
        if not tensor.ndim or (count := len(tensor)) in self._lengths:
            return
        self._lengths.add(count)
        if not any(rows.may_be_all_of(count) for rows in (*self._latest.values(), *self._all.values())):
            return
        batches = loaders.latest
        is_a_batch = batches is not None and plain(batches.source.position) < plain(batches.source.total)
        if is_a_batch or not user_code.is_users(next(reading.frames())):
            return
        self.were_found = True
        if PLAN.runs_all_but_steps:
            channel.doubt(
                f"{user_code.place()} moves {count:,} rows to the card, which may be only those of the evaluation "
                "batches that were run. --full runs all."
            )


shortfalls = Shortfalls()
