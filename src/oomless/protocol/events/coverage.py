"""What a rehearsal has covered of the data and of the script."""

from dataclasses import dataclass

from oomless.common.source_line import SourceLine
from oomless.protocol.events.base import Event

# Names the dataset, by its number, whose batches are to be made longer and longer until one runs out.
STRETCH_VARIABLE = "OOMLESS_STRETCHED_DATA"


@dataclass(frozen=True, kw_only=True)
class DataRead:
    number: int
    name: str
    rows_read: int
    rows: int | None
    is_sampled: bool
    is_varied: bool
    largest_batch: list[int]


@dataclass(kw_only=True)
class Covered(Event):
    data: list[DataRead]
    lines_not_run: list[SourceLine]
    has_skipped_rises: bool  # of a size that no jump moves
    lacks_results: bool  # of skipped evaluation batches, in what came back to the card
    has_stand_ins: bool  # one item of a stream for another that was read ahead


@dataclass
class LengthFits(Event):
    """A whole step has run on a batch that was stretched to this length."""

    length: int
