"""What the command asks of the script's process, passed in the environment so that every descendant has it."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from oomless.protocol import variables


@dataclass(kw_only=True)
class Plan:
    full: bool = False  # skip nothing
    careful: bool = False  # skip only long stretches
    runs_all_but_steps: bool = False  # skip training steps, and only very long stretches of other loops
    runs_rises: bool = False  # skip no step after which a size rises
    settings: dict[str, Any] = field(default_factory=dict)  # --set
    is_command: bool = False  # the target is `-- COMMAND`
    package: str | None = None  # of a `-m` target: the user's own code, wherever it is installed
    gpus: int = 1  # cards in the machine
    ranks: str = "auto"  # --ranks
    guard: bool = False  # --guard
    keeps_history: bool = False  # for --html and --snapshot

    def encode(self) -> str:
        return json.dumps(asdict(self))

    def read(self) -> None:
        """Take on the environment's plan. A fork gets one of its own, so keep no part of it from before CUDA starts."""
        vars(self).update(vars(Plan(**json.loads(os.environ.get(variables.PLAN, "{}")))))


PLAN = Plan()
PLAN.read()
