"""From a transcript to the report."""

from collections import Counter
from dataclasses import replace

from oomless.common.units import GIB, size
from oomless.host import timing
from oomless.host.analysis import (
    coverage,
    device_usage,
    history,
    inconclusive,
    margin,
    missing_packages,
    network,
    oom_event,
    ranks,
)
from oomless.host.analysis.transcript import Transcript
from oomless.host.diagnosis import from_rehearsal
from oomless.host.diagnosis.from_rehearsal.card import host_is_too_small
from oomless.host.diagnosis.from_rehearsal.sharing import nccl_finds_ranks_on_one_card
from oomless.host.request.request import Request
from oomless.protocol.events.memory import GotOver, MemoryBreakdown, OutOfMemory, Summary
from oomless.protocol.events.process import Caveat, Crash, Doubt, PassedOver, Unmodelled
from oomless.protocol.events.ranks import DuplicateGpu
from oomless.records.report import CardPeak, Peak, Phase, PhasePeak, Report, ScriptError, Verdict

_NOTABLE_HOST_BYTES = 12 * GIB  # what a free Colab machine has


def _measured(request: Request, transcript: Transcript, usages: list[device_usage.DeviceUsage]) -> Report:
    """The figures, whatever the verdict will be."""
    summaries = transcript.summaries
    report = Report(Verdict.INCONCLUSIVE, request.gpu, cards=[usage.peak for usage in usages])
    # Where one has run out, the others stopped wherever they happened to be.
    refused = _fatal_oom(request, transcript)
    everywhere = [share for summary in summaries for share in summary.cards]
    observed = [report.cards[index] for index in sorted({share.index for share in everywhere})]
    fullest = max(observed, key=lambda c: (bool(refused and refused.card == c.index), c.used_bytes), default=None)
    shares = [share for share in everywhere if fullest and share.index == fullest.index]
    phases = [
        PhasePeak(phase, max(peak[0] for peak in peaks), max(peak[1] for peak in peaks))
        for phase in Phase
        if (peaks := [share.peaks[phase.value] for share in shares if phase.value in share.peaks])
    ]
    if fullest is None or not phases:
        return report
    peak = Peak(fullest.allocated_bytes, fullest.reserved_bytes, device_usage.host_bytes(transcript))
    # All ranks take the same steps.
    numbers = ranks.numbers(transcript)
    summaries = [summary for summary in summaries if not numbers.get(summary.pid)]
    skipped = sum((Counter(summary.skipped) for summary in summaries), Counter[str]())
    # A script may update its weights by hand.
    steps_run = sum(each.updates_run or each.backwards * ("training steps" in each.skipped) for each in summaries)
    report = replace(report, peak=peak, phases=phases, skipped=dict(skipped), steps_run=steps_run)
    largest = max(shares, key=lambda share: share.highest)
    return _with_owners(report, largest.breakdown, largest.highest[1])


def _with_owners(report: Report, breakdown: MemoryBreakdown | None, reserved_bytes: int) -> Report:
    if breakdown is None:
        return report
    owners = {**breakdown.owners, "unused_reserve": max(reserved_bytes - sum(breakdown.owners.values()), 0)}
    return replace(report, owners=owners, activations_by_module=breakdown.by_module)


def _caveats(request: Request, transcript: Transcript, report: Report) -> list[str]:
    caveats = [*transcript.caveats, *transcript.texts(Doubt), *transcript.texts(Caveat)]
    caveats += network.caveats(transcript)
    if passed := transcript.of(PassedOver):
        lines = ", ".join(f"`{event.text}` (cell {event.cell})" for event in passed[:6])
        more = f", and {len(passed) - 6} more" if len(passed) > 6 else ""
        caveats.append(f"Passed over in the notebook: {lines}{more}.")
    if request.ram_bytes is None and (report.peak.host_bytes or 0) > _NOTABLE_HOST_BYTES:
        caveats.append(
            f"The real run needs an estimated {size(report.peak.host_bytes or 0)} of RAM. --ram checks that."
        )
    return [*caveats, *request.card.caveats]


def _fatal_oom(request: Request, transcript: Transcript) -> OutOfMemory | None:
    """A script may catch the error. It has got over it only if it goes on to train."""
    crash, summaries = inconclusive.crash_of(request, transcript), transcript.latest(Summary)
    got_over = {pid: event.time for pid, event in transcript.latest(GotOver).items()}  # by the guard
    ooms = [e for pid, e in transcript.latest(OutOfMemory).items() if e.time > got_over.get(pid, 0)]
    for event in ooms:
        has_crashed = crash is not None and crash.is_out_of_memory and crash.pid == event.pid
        if has_crashed or not (event.pid in summaries and summaries[event.pid].backwards_since_oom):
            return event
    return ooms[-1] if ooms and crash is not None and crash.is_out_of_memory else None


def _out_of_memory(request: Request, transcript: Transcript, report: Report, event: OutOfMemory) -> Report:
    failure = replace(
        oom_event.failure_of(event),
        card=event.card if request.gpus > 1 else None,
        process=transcript.name_of(event.pid, event.time),
    )
    spelling = oom_event.spelling_of(request, transcript)
    evidence = oom_event.evidence_of(event, failure, report.gpu, ranks.numbers(transcript), spelling)
    findings = from_rehearsal.diagnose(evidence)
    report = replace(report, verdict=Verdict.OUT_OF_MEMORY, failure=failure, findings=findings)
    return _with_owners(report, event.breakdown, event.reserved_bytes)


def _seen_from(card: CardPeak, report: Report) -> Report:
    """As if all tensors on this card were one process's, and the rest were held by others."""
    beside_bytes = max(card.used_bytes - card.reserved_bytes - report.gpu.context_bytes, report.gpu.occupied_bytes)
    peak = replace(report.peak, allocated_bytes=card.allocated_bytes, reserved_bytes=card.reserved_bytes)
    return replace(report, gpu=replace(report.gpu, occupied_bytes=beside_bytes), peak=peak)


def _why_tight(transcript: Transcript, report: Report) -> str | None:
    if ooms := sum(summary.ooms for summary in transcript.summaries):
        times = "once" if ooms == 1 else f"{ooms} times"
        return f"The card ran out of memory {times}. The script caught that and went on."
    if transcript.last(GotOver):  # the ledger's peak is then that of an attempt which failed
        is_alone = len(transcript.summaries) == 1
        return margin.why_too_small(report) if is_alone else "A card ran out of memory, and the guard got over that."
    return next(filter(None, (margin.why_too_small(_seen_from(card, report)) for card in report.cards)), None)


def _judged(request: Request, transcript: Transcript, report: Report, usages: list[device_usage.DeviceUsage]) -> Report:
    obstacle, error = (
        inconclusive.what_we_cannot_rehearse(request, transcript),
        inconclusive.script_error(request, transcript),
    )
    if event := _fatal_oom(request, transcript):
        doubts = [obstacle] if obstacle and transcript.last(Unmodelled) else []
        report = _out_of_memory(request, transcript, report, event)
        return replace(report, caveats=doubts + report.caveats)
    if duplicate := transcript.last(DuplicateGpu):
        finding = nccl_finds_ranks_on_one_card(duplicate.ranks, duplicate.card, duplicate.site)
        error = ScriptError(f"Duplicate GPU detected. {finding.evidence}", "")
        return replace(report, verdict=Verdict.ERROR, error=error, findings=[finding])
    if obstacle is None and error is not None:
        return replace(report, verdict=Verdict.ERROR, error=error, reason=missing_packages.way_out(request, transcript))
    if reason := obstacle or inconclusive.why_no_fit_is_proved(transcript) or device_usage.why_luck(usages, report.gpu):
        caveats = list(dict.fromkeys([reason, *report.caveats]))
        return replace(report, reason=reason, caveats=caveats, error=error if transcript.last(Crash) else None)
    if request.ram_bytes is not None and (report.peak.host_bytes or 0) > request.ram_bytes:
        finding = host_is_too_small(report.peak.host_bytes or 0, request.ram_bytes)
        return replace(report, verdict=Verdict.OUT_OF_MEMORY, findings=[finding])
    if not any(summary.backwards for summary in transcript.summaries):
        report = replace(report, caveats=["The script ended without a single training step.", *report.caveats])
    reason = _why_tight(transcript, report)
    return replace(report, verdict=Verdict.TIGHT if reason else Verdict.FITS, reason=reason)


def judge(request: Request, transcript: Transcript) -> Report:
    inconclusive.raise_for_usage_error(request, transcript)
    usages = device_usage.of_each_card(request, transcript)
    report = _measured(request, transcript, usages)
    report = replace(report, coverage=coverage.of(transcript, report), margin=margin.of(transcript))
    if request.keeps_history:
        report = replace(report, history=history.of(request, transcript, report, _fatal_oom(request, transcript)))
    report = _judged(request, transcript, replace(report, caveats=_caveats(request, transcript, report)), usages)
    return timing.with_time(report, request.card, transcript.events, request.gpus)
