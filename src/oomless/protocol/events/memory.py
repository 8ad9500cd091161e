"""Events about a card's memory: where the run stands, who owns the bytes, and the allocation that failed."""

import math
from dataclasses import dataclass
from typing import Any

from oomless.common.source_line import SourceLine
from oomless.protocol.events.base import Event


@dataclass(kw_only=True)
class Position:
    """In the real run, that is with all that was skipped counted in."""

    phase: str = "load"
    updates: int = 0  # optimizer steps finished
    total_updates: int | None = None
    epoch: int | None = None  # from 1
    batch: int | None = None  # from 1, in the loop that is running
    total_batches: int | None = None
    stands_for_update: int | None = None  # a batch run ahead of its turn belongs to this step


@dataclass(kw_only=True)
class Progress(Event):
    position: Position
    peak_bytes: int
    has_skipped: bool = False


@dataclass(frozen=True, kw_only=True)
class MemoryBreakdown:
    owners: dict[str, int]  # bytes
    by_module: dict[str, int]  # of the activations
    idle_bytes: int  # of models that are no longer used, with their gradients and optimizer state
    score_bytes: int
    score_tensors: int = 0
    score_shape: list[int] | None  # of the largest matrix
    logit_bytes: int
    logit_tensors: int = 0
    logit_shape: list[int] | None


def is_scores(size_bytes: int, shape: list[int]) -> bool:
    """Return whether this is the size of such a matrix: from a mask of bytes to a padded copy in float32."""
    return math.prod(shape) <= size_bytes <= 8 * math.prod(shape)


def is_logits(size_bytes: int, shape: list[int], rounding_bytes: int = 0) -> bool:
    """Return whether this is the size of such logits in half or full precision, less any tokens that a loss shifts."""
    rows, vocabulary = shape
    row_sizes = (2 * vocabulary, 4 * vocabulary)
    return any(
        size_bytes % row <= rounding_bytes
        and 0.85 * rows <= size_bytes // row
        and size_bytes <= rows * row + rounding_bytes
        for row in row_sizes
    )


@dataclass(frozen=True, kw_only=True)
class Referrer:
    """A variable of the user's that holds memory on the card."""

    name: str
    site: SourceLine | None
    size_bytes: int
    graph_nodes: int  # of autograd's graph, that it keeps alive
    accumulates: bool  # a loop adds to it
    is_idle_model: bool
    is_checkpoint: bool
    is_from_earlier_trial: bool


@dataclass(frozen=True, kw_only=True)
class NeedlessGraph:
    """Of a call within a training step."""

    site: SourceLine | None
    size_bytes: int
    is_untrained: bool  # no optimizer has its model's weights; or else the model was put in eval mode for it


@dataclass(frozen=True, kw_only=True)
class RowLengths:
    """How the longest row of the data in use compares with the others."""

    longest: int
    longest_row: int
    usual: int


@dataclass(frozen=True, kw_only=True)
class SearchTrial:
    """The trial of a hyper-parameter search that a process is running."""

    backend: str
    number: int  # from 1
    site: SourceLine | None  # where the search is started
    is_trainers: bool
    copies: int = 1  # the trials on the card at once, with this one
    gpus: float | None = None  # that it asks Ray for
    driver_bytes: int | None = None  # that Ray's driver has reserved; None if it has no context
    left_bytes: int = 0  # on the card, from earlier trials


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What the script was doing when an allocation failed."""

    site: SourceLine | None
    call_site: SourceLine | None  # where the running model was called; `site` may lie within it
    operation: str | None
    operand_shapes: list[list[int]]
    modules: list[str]  # the classes that were running, from the outermost in
    referrers: list[Referrer]

    gathered_bytes: int  # on this card, by DataParallel's latest call
    gathered_cards: int
    assembling: str | None  # the call that is putting a sharded state together

    parameters: int
    trained_parameters: int
    trained_before: int  # at the first step, if fewer than now
    gradient_bytes: int = 0  # that the weights which an optimizer trains on this card will have
    adam_bytes: int = 0  # the two moments of those that Adam trains, whether or not it has made them yet
    is_moving_a_model: bool
    is_pretrained: bool = False  # a model is one of transformers'
    dtype: str | None
    attention: str | None  # of a transformers model: "longformer", "eager" if it could have used SDPA, or "fixed"
    input_shapes: list[list[int]]
    listed_inputs: int  # if the batch is a list of tensors, as a detector's is
    input_length: int
    earlier_lengths: list[int]
    rows: RowLengths | None
    output_bytes: dict[str, int]
    is_recording_in_evaluation: bool
    needless_graph: NeedlessGraph | None
    is_in_trainers_evaluation: bool

    settings: dict[str, Any] | None  # None without a Trainer
    checkpoint_settings: dict[str, Any] | None
    checkpoint_site: SourceLine | None
    setting_sites: dict[str, SourceLine]
    search: SearchTrial | None


@dataclass(kw_only=True)
class OutOfMemory(Event):
    card: int
    neighbours: list[tuple[int, int]]  # the other processes on it: their ids and bytes
    requested_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    free_bytes: int
    allowed_bytes: int  # less than the capacity if the script set a memory fraction
    position: Position
    breakdown: MemoryBreakdown
    facts: RunFacts


class GotOver(Event):
    """The guard has got over this process's out-of-memory errors so far."""


@dataclass(frozen=True, kw_only=True)
class CardUse:
    """Of one process."""

    index: int
    peaks: dict[str, tuple[int, int]]  # allocated and reserved bytes, by phase
    breakdown: MemoryBreakdown | None  # at the highest point

    @property
    def highest(self) -> tuple[int, int]:
        """Return the most that was allocated, and reserved, in any phase."""
        peaks = self.peaks.values()
        return max((peak[0] for peak in peaks), default=0), max((peak[1] for peak in peaks), default=0)


@dataclass(kw_only=True)
class Summary(Event):
    """A process may send several. Its last one counts."""

    cards: list[CardUse]
    updates_run: int
    backwards: int
    launches: int
    skipped: dict[str, int]
    ooms: int
    backwards_since_oom: int
    host_bytes: int
    retries: int = 0  # requests that the card refused, after which the allocator gave its cache back
