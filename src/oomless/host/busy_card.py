"""For `check`: a run that fits an empty card may not fit this machine's card as it is now."""

from dataclasses import replace

from oomless.common.errors import OomlessError
from oomless.common.units import size
from oomless.host.analysis import margin
from oomless.host.doctor.examine import examine
from oomless.host.doctor.terminal import describe
from oomless.host.gpus import find_card
from oomless.host.gpus.own import card_for
from oomless.records.doctor import CardState
from oomless.records.report import CardPeak, Cause, Confidence, Finding, Fix, Peak, Report, Verdict

_MOST_HOLDERS = 3


def _is_the_rehearsed(card: CardState, report: Report) -> bool:
    try:
        is_as_large = 0.9 < report.gpu.capacity_bytes / (card.total_bytes or 1) < 1.05
        return is_as_large and (report.gpu.name == card_for(card).name or report.gpu.name == find_card(card.name).name)
    except OomlessError:
        return False


def _needs(report: Report) -> list[CardPeak]:
    allocated_bytes, reserved_bytes = report.peak.allocated_bytes or 0, report.peak.reserved_bytes or 0
    alone = CardPeak(0, allocated_bytes, reserved_bytes, reserved_bytes + report.gpu.context_bytes, 1)
    return [replace(card, used_bytes=card.used_bytes - report.gpu.occupied_bytes) for card in report.cards] or [alone]


def _finding(card: CardState, is_certain: bool) -> Finding:
    holders = card.holders[:_MOST_HOLDERS]
    held = [
        f"Process {holder.pid} ({describe(holder)}) holds {size(holder.used_bytes) if holder.used_bytes else 'some'}."
        for holder in holders
    ]
    if card.unlisted_bytes:
        held.append(f"{size(card.unlisted_bytes)} is held by processes that the driver does not list.")
    fixes = [Fix(f"Process {holder.pid}: {holder.advice}", False) for holder in holders if holder.advice]
    fixes.append(Fix("Use another card. `oomless doctor` shows them all.", False))
    return Finding(
        Cause.OTHER_PROCESS, Confidence.CERTAIN if is_certain else Confidence.POSSIBLE, " ".join(held), fixes
    )


def against_the_card_now(report: Report, is_named: bool) -> Report:
    """The verdict stays, as it is about the script. `is_named`: --gpu was given, and may mean another machine."""
    if report.verdict not in (Verdict.FITS, Verdict.TIGHT):
        return report
    cards = {
        card.cuda_index: card for card in examine().cards if card.holders or card.unlisted_bytes or card.is_unified
    }
    for need in _needs(report):
        card = cards.get(need.index)
        if card is not None and card.is_unified:  # the script's RAM comes out of the same memory
            need = replace(need, used_bytes=need.used_bytes + (report.peak.host_bytes or 0))
        # A run with room to spare holds cache that it can do without.
        peak = Peak(need.allocated_bytes, need.reserved_bytes)
        wanted_bytes = need.used_bytes - max(need.reserved_bytes - margin.room_needed_bytes(peak, report.margin), 0)
        if card is None or card.free_bytes is None or card.free_bytes >= wanted_bytes:
            continue
        if is_named and not _is_the_rehearsed(card, report):
            continue
        # Short of room, the allocator gives back what is reserved but unallocated.
        is_certain = card.free_bytes < need.used_bytes - (need.reserved_bytes - need.allocated_bytes)
        reason = (
            f"It fits an empty card, but {'not' if is_certain else 'perhaps not'} {card.label} as it is now: "
            f"the run takes {size(wanted_bytes)}, and {size(card.free_bytes)} is free."
        )
        findings = [_finding(card, is_certain)] if card.holders or card.unlisted_bytes else []
        caveats = list(dict.fromkeys(filter(None, [reason, report.reason, *report.caveats])))
        return replace(report, reason=reason, caveats=caveats, findings=[*findings, *report.findings])
    return report
