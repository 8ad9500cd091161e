"""What is known of one pass through a loop, and of the head that is being decided."""

import collections
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from oomless.child.device import driver
from oomless.child.fastforward import growth
from oomless.child.fastforward.beats import Beats, Scores
from oomless.child.fastforward.blanks import Filling
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.holding import Held
from oomless.child.fastforward.loops import Loop
from oomless.child.fastforward.paths import Path, Values
from oomless.child.fastforward.proportions import Proportion, Trend
from oomless.child.fastforward.snapshot import Snapshot
from oomless.child.fastforward.sources import Source
from oomless.child.fastforward.tables import Lookups
from oomless.protocol.plan import PLAN

# Measured in kernel launches, of which a BERT step has about 900 and a second of rehearsal up to 25,000.
_WORTH_LAUNCHES = 300  # less is run sooner than it is skipped
_CAREFUL_LAUNCHES = 300_000  # the same, after a crash that skipping may have caused
_LAST_TRY_LAUNCHES = 3_000_000  # of an evaluation or of epochs, after a second one


@dataclass
class Notes:
    """Of one pass through a loop."""

    filling: Filling
    lookups: Lookups = field(default_factory=Lookups)
    leak: growth.Leak | None = None
    leak_phase: Path | None = None  # it is measured after this path only: gradients outlive a micro-batch too
    leak_waits: int = 0  # turns that have ended along another
    leak_era: int = 0  # in which it is measured: a step that needs more leaves no gaps by that
    leak_turn: int = 0  # in which it was last looked at
    leak_tries: int = 0  # to measure it anew, since the latest jump
    reset_waits: int = 0  # turns in a row without a jump, since it would have shortened a running total
    items: dict[int, list[list[int]]] = field(default_factory=dict)  # a sample by container, which all loops share
    weights: dict[int, float] = field(default_factory=dict)  # by variable: the bytes that go with one more of it
    banks: dict[int, float] = field(default_factory=dict)  # see `Forecast`
    proportion: Proportion = field(default_factory=Proportion)
    trend: Trend = field(default_factory=Trend)
    garbage: list[Any] | None = None  # filler for what the steps leave in reference cycles, if they do
    cache_rooms: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=8))  # at its heads
    is_near_failure: bool = False
    was_seen_whole: bool = True  # and did not begin in a skim
    beats: dict[tuple[Hashable, ...], Beats] = field(default_factory=dict)  # by their source and their paths
    # By their data, phase and paths: the position up to which later passes were looked through, and the stops there.
    replayed: dict[Hashable, tuple[int, list[tuple[int, Scores]]]] = field(default_factory=dict)
    span: int = 0  # the most iterations that a forecast has covered
    launches: int = field(default_factory=driver.launches)  # at the latest head
    turn_launches: int = 0
    seconds: float = field(default_factory=time.process_time)  # the same
    turn_seconds: float = 0.0
    backwards: int = 0  # the same, skipped ones too
    turn_backwards: int = 0
    is_of_steps: bool = False  # its turns train, and are no epochs
    passes: range = range(0)  # over datasets, in its latest turn
    heads: int = 0  # of this loop and those within, since its latest
    turn_heads: int = 1
    resting_until: int = 0  # a position

    @property
    def shortest_jump(self) -> int:
        launches = _CAREFUL_LAUNCHES if PLAN.careful else _WORTH_LAUNCHES
        if PLAN.runs_all_but_steps:
            launches = _WORTH_LAUNCHES if self.is_of_steps else _LAST_TRY_LAUNCHES
        return math.ceil(launches / max(self.turn_launches, 10))


@dataclass(kw_only=True)
class Place:
    """The head that is being decided."""

    loop: Loop
    notes: Notes
    depth: int
    head: Hashable
    arrival: Path
    snapshot: Snapshot
    values: Values
    held: Held | None = None
    item_bytes: Callable[[int, Landing], float | None] = lambda name, landing: None  # the mean of new ones, if known

    @property
    def sources(self) -> dict[int, Source]:
        return {name: each for name, each in self.snapshot.followed.items() if isinstance(each, Source)}
