"""Events in the life of a process: its start, what it cannot rehearse, and its end."""

from dataclasses import dataclass

from oomless.common.source_line import SourceLine
from oomless.protocol.events.base import Event, Said

WHERE_SIGNAL = 23  # SIGURG, which a process that has no handler ignores


@dataclass
class Named(Event):
    """What this process is from now on, such as "rank 1" or "trial 2"."""

    name: str


@dataclass(kw_only=True)
class CudaStarted(Event):
    since: float  # when the process began
    ancestors: list[int]


class Caveat(Said):
    """A sentence for the report."""


class Doubt(Said):
    """Why this rehearsal cannot be called a fit."""


class UsageError(Said):
    """What is wrong with the user's call."""


class Unmodelled(Said):
    """A call that the virtual GPU does not model. child/device/native/unmodelled.c writes this event too."""


class OwnFault(Said):
    """The traceback of an error of ours that was kept from the script."""


@dataclass(kw_only=True)
class MissedPatch(Event):
    """A library no longer has a name that an observer of ours needs."""

    library: str
    version: str
    name: str

    def describe(self) -> str:
        return (
            f"{self.library} {self.version} has no {self.name}, which oomless follows a run through. "
            f"Upgrade oomless, or use another version of {self.library}."
        )


@dataclass
class StandsAt(Event):
    """The answer to WHERE_SIGNAL, from a process that is running the user's code."""

    site: SourceLine


@dataclass
class WaitsForInput(Event):
    place: str


@dataclass(kw_only=True)
class PassedOver(Event):
    """A line of a notebook that was not run."""

    cell: int
    text: str


@dataclass
class SettingApplied(Event):
    """A key of --set has found what it changes."""

    key: str | None = None  # None for those that a Trainer or a search takes


class LoadingRace(Event):
    """In the real run, threads race to load a model that is being quantised. Its reserved memory then varies."""


class RoutedToExperts(Event):
    """In the real run, the experts' loads change from step to step, and so do the sizes of their blocks."""


@dataclass
class EstimatedWorkspace(Event):
    """The largest block whose size is an estimate, and that the real run cannot do without."""

    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class HubError:
    kind: str  # the name of huggingface_hub's class
    url: str


@dataclass(kw_only=True)
class Crash(Event):
    type: str
    message: str
    traceback: str
    site: SourceLine | None
    is_out_of_memory: bool
    is_from_unknown_value: bool
    own_traceback: str | None  # with our frames, if the fault is ours
    hub_error: HubError | None


class Left(Event):
    """The process ends in good order."""
