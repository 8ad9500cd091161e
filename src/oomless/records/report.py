"""The report. Its JSON form is these records, field for field; docs/reference/reports.md describes them."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from oomless.common.source_line import SourceLine
from oomless.records.coverage import Coverage
from oomless.records.timing import Timing

if TYPE_CHECKING:  # `explain` is quick, and has no history
    from oomless.records.history import History

SCHEMA_VERSION = 1
TIGHT_MARGIN = 0.10  # a real reserve above the rehearsed one


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Verdict(_Word):
    FITS = "fits"
    TIGHT = "tight"
    OUT_OF_MEMORY = "out_of_memory"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {"out_of_memory": 1, "error": 2, "inconclusive": 3}.get(self.value, 0)


class Phase(_Word):
    LOAD = "load"
    RESUME = "resume"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    EVALUATE = "evaluate"
    GENERATE = "generate"
    SAVE = "save"


class Confidence(_Word):
    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Cause(_Word):
    OTHER_PROCESS = "other-process"
    WEIGHTS_TOO_LARGE = "weights-too-large"
    OPTIMIZER_STATE = "optimizer-state"
    ACTIVATIONS = "activations"
    ATTENTION_SCORES = "attention-scores"
    VOCAB_LOGITS = "vocab-logits"
    EVAL_ACCUMULATION = "eval-accumulation"
    EVAL_BATCH = "eval-batch"
    MISSING_NO_GRAD = "missing-no-grad"
    GRAPH_RETAINED = "graph-retained"
    LONG_BATCH = "long-batch"
    FRAGMENTATION = "fragmentation"
    RESUME_DUPLICATE = "resume-duplicate"
    SEARCH_LEFTOVER = "search-leftover"
    KV_CACHE = "kv-cache"
    ABSURD_ALLOCATION = "absurd-allocation"
    HOST_MEMORY = "host-memory"
    MEMORY_CAP = "memory-cap"
    ALL_RANKS_ON_ONE_GPU = "all-ranks-on-one-gpu"
    DATAPARALLEL_IMBALANCE = "dataparallel-imbalance"
    SAVE_GATHER = "save-gather"
    WRONG_DEVICE = "wrong-device"
    NOT_MEMORY = "not-memory"


@dataclass(frozen=True)
class Gpu:
    name: str
    capacity_bytes: int
    context_bytes: int
    occupied_bytes: int = 0


@dataclass(frozen=True)
class Peak:
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    host_bytes: int | None = None


@dataclass(frozen=True)
class Margin:
    """By how much the real run may need more than its rehearsal."""

    share: float = TIGHT_MARGIN
    # An estimated block that is a little larger in truth misses the segment that it found here, and takes a new one.
    block_bytes: int = 0
    # Batches of varied size have filled the card with cache. Where the skipped ones would leave gaps is then chance.
    is_reserve_unsure: bool = False


@dataclass(frozen=True)
class PhasePeak:
    phase: Phase
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class CardPeak:
    """One card at its fullest, over all the processes on it."""

    index: int
    allocated_bytes: int
    reserved_bytes: int
    used_bytes: int  # as nvidia-smi would show it: with every context, and what libraries take for themselves
    processes: int


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The allocation that the card refused."""

    phase: Phase | None  # a log may not show it
    step: int | None  # the batch in evaluation, otherwise the optimizer step; from 1
    requested_bytes: int | None
    file: str | None
    line: int | None
    cell: int | None = None
    total_steps: int | None = None
    steps_trained: int | None = 0
    epoch: int | None = None
    allocated_bytes: int | None = None
    free_bytes: int | None = None
    card: int | None = None  # where there are several
    process: str | None = None  # such as "rank 1" or "trial 2", where there are several


@dataclass(frozen=True)
class Fix:
    change: str
    changes_results: bool
    verified: bool = False  # a rehearsal with it fitted
    settings: dict[str, Any] = field(default_factory=dict)  # the same change, as --set takes it
    rehearsal: str | None = None  # what came of rehearsing it
    frees_the_card: bool = field(default=False, metadata={"in_json": False})  # it is rehearsed without --occupied


@dataclass(frozen=True)
class Finding:
    cause: Cause
    confidence: Confidence
    evidence: str
    fixes: list[Fix]
    site: SourceLine | None = None
    to_confirm: str | None = None  # what would tell this cause from the other candidates


@dataclass(frozen=True)
class ScriptError:
    message: str
    traceback: str


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    gpu: Gpu
    peak: Peak = Peak()
    phases: list[PhasePeak] = field(default_factory=list)
    failure: Failure | None = None
    findings: list[Finding] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    reason: str | None = None  # why it is inconclusive, or tight
    error: ScriptError | None = None
    owners: dict[str, int] = field(default_factory=dict)  # bytes at the peak, or at the failure
    activations_by_module: dict[str, int] = field(default_factory=dict)
    steps_run: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    cards: list[CardPeak] = field(default_factory=list)
    coverage: Coverage | None = None  # None in the report on a log
    time: Timing | None = None  # of a run that fits, on a card whose rates are known
    margin: Margin = field(default=Margin(), repr=False, compare=False, metadata={"in_json": False})
    history: "History | None" = field(default=None, repr=False, compare=False, metadata={"in_json": False})

    @property
    def fits(self) -> bool:
        """Also if it is tight, as with the exit status. An inconclusive run is not known to fit."""
        return self.verdict in (Verdict.FITS, Verdict.TIGHT)

    def _repr_html_(self) -> str:
        from oomless.host.render import notebook

        return notebook.as_html(self)

    def _repr_mimebundle_(self, **unused: object) -> dict[str, str]:
        from oomless.host.render import notebook

        return {"text/html": notebook.as_html(self), "text/plain": notebook.as_text(self)}


@dataclass(frozen=True)
class LoggedGpu:
    """A card, as far as a log shows it."""

    name: str | None = None
    capacity_bytes: int | None = None
    context_bytes: int | None = None
    occupied_bytes: int | None = None


@dataclass(frozen=True)
class Portion:
    """One figure of an error message, or one that follows from them."""

    name: str
    size_bytes: int
    meaning: str


@dataclass(frozen=True)
class Explanation(Report):
    """The report on a run that has already failed."""

    gpu: LoggedGpu  # type: ignore[assignment]  # the same fields, each of which may be unknown
    message: str | None = None  # the error, as the log words it
    meaning: str | None = None
    memory: list[Portion] = field(default_factory=list)
    hint_applies: bool | None = None  # PyTorch's own, about fragmentation
    hint: str | None = None
    commands: list[str] = field(default_factory=list)  # that would settle the question
