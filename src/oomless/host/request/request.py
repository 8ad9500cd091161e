"""Everything that one rehearsal is asked to do."""

import os
import sys
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from oomless.host.gpus import Card
from oomless.host.request import allocator
from oomless.host.request.target import Target
from oomless.records.report import Gpu

TIME_LIMIT_SECONDS = 300
MOST_GPUS = 64
RANK_MODES = ("auto", "all", "alike")


@dataclass(frozen=True)
class Request:
    target: Target
    card: Card
    _: KW_ONLY
    occupied_bytes: int = 0
    ram_bytes: int | None = None
    full: bool = False
    careful: bool = False
    runs_all_but_steps: bool = False
    runs_rises: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    sandbox: str = "auto"
    time_limit_seconds: float = TIME_LIMIT_SECONDS
    log: Path | None = None
    variables: dict[str, str] = field(default_factory=dict)  # laid over the script's environment
    gpus: int = 1
    ranks: str = "auto"
    guard: bool = False
    allowed_hosts: tuple[str, ...] = ()  # HOST[:PORT], beside the usual ones
    keeps_history: bool = False  # for --html and --snapshot
    stops_at_failure: bool = False  # for a trial of a fix, which is of no use once it has run out

    @property
    def gpu(self) -> Gpu:
        """The card, as the report describes it."""
        return Gpu(self.card.name, self.card.capacity_bytes, self.card.context_bytes, self.occupied_bytes)

    @property
    def environment(self) -> dict[str, str]:
        """All that is laid over the script's environment."""
        return {**self.variables, **allocator.variables(self.settings, {**os.environ, **self.variables})}
