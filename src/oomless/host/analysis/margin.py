"""How much room a run must leave on the card to be called a fit.

The bytes in tensors are predicted all but exactly, but they do not decide. When the card refuses, the allocator gives
back only the segments that hold no tensor at all, and tries again. So a run needs something between its allocated and
its reserved peak, and often the latter. Either of two bounds on the real reserve therefore proves a fit.

Each figure is the worst among the rows of its kind in benchmarks/accuracy, rounded up. A test holds them to those.
"""

from oomless.common.units import size
from oomless.host.analysis.transcript import Transcript
from oomless.protocol.events.coverage import Covered
from oomless.protocol.events.process import EstimatedWorkspace, LoadingRace, RoutedToExperts
from oomless.records.report import TIGHT_MARGIN, Margin, Peak, Report

RACE_MARGIN = 0.18  # in place of TIGHT_MARGIN, where threads race to load a model that is being quantised
EXPERTS_MARGIN = 0.24  # the same, where a router sends tokens to experts
MOST_OVERHEAD = 0.43  # a real reserve above the bytes in tensors. What a rehearsal holds beyond that is taken for cache


def of(transcript: Transcript) -> Margin:
    block_bytes = max((event.size_bytes for event in transcript.of(EstimatedWorkspace)), default=0)
    share = RACE_MARGIN if transcript.last(LoadingRace) else TIGHT_MARGIN
    is_varied = any(data.is_varied for covered in transcript.of(Covered) for data in covered.data)
    is_unsure = is_varied and any(summary.retries and summary.skipped for summary in transcript.summaries)
    return Margin(EXPERTS_MARGIN if transcript.last(RoutedToExperts) else share, block_bytes, is_unsure)


def room_needed_bytes(peak: Peak, margin: Margin) -> int:
    allocated_bytes = peak.allocated_bytes or 0
    bounds = [allocated_bytes * (1 + MOST_OVERHEAD)]
    if not margin.is_reserve_unsure:
        bounds.append((peak.reserved_bytes or allocated_bytes) * (1 + margin.share))
    return round(min(bounds)) + margin.block_bytes


def why_too_small(report: Report) -> str | None:
    gpu, margin = report.gpu, report.margin
    room_bytes = gpu.capacity_bytes - gpu.context_bytes - gpu.occupied_bytes
    if room_needed_bytes(report.peak, margin) <= room_bytes:
        return None
    if margin.is_reserve_unsure:
        return (
            "Batches of varied size fill the card with PyTorch's cache, and the run goes on only by giving it back. "
            "Steps that were skipped may leave gaps that it cannot give back."
        )
    reserved_bytes = report.peak.reserved_bytes or report.peak.allocated_bytes or 0
    block = f" An RNN's workspace of about {size(margin.block_bytes)} may need new room." if margin.block_bytes else ""
    return (
        f"Only {size(max(room_bytes - reserved_bytes, 0))} is to spare beside the {size(reserved_bytes)} that PyTorch "
        f"reserves. Real runs have reserved up to {margin.share:.0%} more than their rehearsals.{block}"
    )
