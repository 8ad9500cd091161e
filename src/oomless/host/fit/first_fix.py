"""For `check`: rehearse the first finding's fixes, and search on if none of them is enough, or the run is tight."""

import os
from dataclasses import replace

from oomless.common.units import size
from oomless.host.analysis import margin
from oomless.host.diagnosis.remedies import SMALLER_BATCH
from oomless.host.fit.pool import RunnerPool, roomy
from oomless.host.fit.search import Search
from oomless.host.fit.space import Choice, Space, changed
from oomless.host.fit.trials import Obstacle, Trial, room_bytes
from oomless.host.fit.wording import Wording
from oomless.host.render import terminal
from oomless.host.request import allocator
from oomless.host.request.request import Request
from oomless.records.report import Cause, Confidence, Finding, Fix, Phase, Report, Verdict

# What fills the card in each phase, and the phase in a sentence.
_AT_THE_PEAK = {
    Phase.LOAD: (Cause.WEIGHTS_TOO_LARGE, "loading"),
    Phase.RESUME: (Cause.RESUME_DUPLICATE, "resuming"),
    Phase.FORWARD: (Cause.ACTIVATIONS, "the forward pass"),
    Phase.BACKWARD: (Cause.ACTIVATIONS, "the backward pass"),
    Phase.OPTIMIZER: (Cause.OPTIMIZER_STATE, "the optimizer's step"),
    Phase.EVALUATE: (Cause.EVAL_BATCH, "evaluation"),
    Phase.GENERATE: (Cause.KV_CACHE, "generation"),
    Phase.SAVE: (Cause.SAVE_GATHER, "saving"),
}


def _judged(fix: Fix, report: Report) -> Fix:
    if report.fits:
        tight = ", which is tight" if report.verdict is Verdict.TIGHT else ""
        return replace(
            fix, verified=True, rehearsal=f"Rehearsed: peak {size(report.peak.allocated_bytes or 0)}{tight}."
        )
    if report.verdict is Verdict.OUT_OF_MEMORY:
        place = terminal.place(report.failure) if report.failure else "the host's RAM"
        return replace(fix, rehearsal=f"Rehearsed: not enough by itself. It then runs out in {place}.")
    return fix


def _tried(pool: RunnerPool, request: Request, fix: Fix) -> Fix:
    request = replace(request, occupied_bytes=0) if fix.frees_the_card else request
    return _judged(fix, pool.one(changed(request, fix.settings)).report)


def _searched(pool: RunnerPool, request: Request, origin: Trial) -> list[Fix]:
    """Return the quickest change that leaves a safe margin, if the search finds one."""
    survey = origin if origin.has_ended or origin.obstacle is Obstacle.LOAD else pool.one(roomy(request))
    if not survey.has_ended or not (survey.trainings or survey.profile):
        return []
    search = Search(pool, Space(request, survey, allowed=()), origin)
    search.run(alternatives=0, refinements=1 if origin.has_ended else 0)
    return [Wording(request, survey).fix(search.choice(point), with_notes=True) for point in search.ranked()[:1]]


def _with_fixes_tried(pool: RunnerPool, request: Request, origin: Trial) -> Report:
    first, *others = origin.report.findings
    fixes = list(first.fixes)
    candidates = [at for at, fix in enumerate(fixes) if fix.settings or fix.frees_the_card][:2]
    for at in candidates:
        fixes[at] = _tried(pool, request, fixes[at])
        if fixes[at].verified:
            break
    are_too_weak = bool(candidates) and all(fixes[at].rehearsal and not fixes[at].verified for at in candidates)
    if are_too_weak and len(candidates) == 2:
        one, other = (fixes[at] for at in candidates)
        settings, before = one.settings | other.settings, origin.trainings[0].settings if origin.trainings else {}
        both = Fix(
            origin.spelling.of(settings, before), one.changes_results or other.changes_results, settings=settings
        )
        both = _tried(pool, request, both)
        fixes += [both] if both.verified else []
    if are_too_weak and not any(fix.verified for fix in fixes):
        fixes += _searched(pool, request, origin)
    fixes.sort(key=lambda fix: not fix.verified)
    return replace(origin.report, findings=[replace(first, fixes=fixes), *others])


def _allocator_fixes() -> list[Fix]:
    fixes = []
    for cure in (cure for cure in allocator.CURES if not allocator.is_set(cure, os.environ)):
        ((variable, value),) = allocator.variables({allocator.KEY: cure}, os.environ).items()
        change = f"Start the script with {variable}={value} in its environment."
        fixes.append(Fix(change, False, settings={allocator.KEY: cure}))
    return fixes


def _with_allocator_tried(pool: RunnerPool, request: Request, report: Report, verify: bool) -> Report:
    """PyTorch's own message always suggests a setting. We do only if a rehearsal with it fits."""
    finding = next((finding for finding in report.findings if finding.cause is Cause.FRAGMENTATION), None)
    if finding is None:
        return report
    is_wanted = verify and not any(fix.verified for fix in report.findings[0].fixes)
    for fix in _allocator_fixes() if is_wanted else []:
        if (tried := _tried(pool, request, fix)).verified:
            others = [other for other in report.findings if other is not finding]
            return replace(report, findings=[replace(finding, fixes=[tried, SMALLER_BATCH]), *others])
    plain = replace(finding, fixes=[SMALLER_BATCH])
    return replace(report, findings=[plain if other is finding else other for other in report.findings])


def _with_safe_margin(pool: RunnerPool, request: Request, origin: Trial, verify: bool) -> Report:
    """Return a tight run's report with the cheapest change that is no longer tight."""
    report = origin.report
    cause, place = _AT_THE_PEAK[origin.phase or Phase.FORWARD]
    cause = Cause.EVAL_ACCUMULATION if cause is Cause.EVAL_BATCH and origin.keeps_outputs else cause
    fixes = _searched(pool, request, origin) if verify else []
    if verify and not fixes and origin.is_fragmented and origin.profile is None:
        for cure in (Choice(fix.settings, pool.one(changed(request, fix.settings))) for fix in _allocator_fixes()[:1]):
            fixes = [Wording(request, origin).fix(cure)] if cure.trial.fits else []
    lacking_bytes = max(margin.room_needed_bytes(report.peak, report.margin) - room_bytes(request), 0)
    lack = f", and a safe margin takes {size(lacking_bytes)} more room" if lacking_bytes else ""
    wider = Fix(
        f"oomless fit{' --allow all' if verify else ''} searches for settings that leave a safe margin.", verify
    )
    finding = Finding(cause, Confidence.LIKELY, f"The peak comes in {place}{lack}.", fixes or [wider])
    return replace(report, findings=[finding, *report.findings])


def with_first_fix(pool: RunnerPool, origin: Trial, verify: bool) -> Report:
    request = replace(origin.request, full=False, log=None, keeps_history=False)
    if origin.report.verdict is Verdict.TIGHT:
        return _with_safe_margin(pool, request, origin, verify)
    verify = verify and origin.report.failure is not None
    report = _with_fixes_tried(pool, request, origin) if verify else origin.report
    return _with_allocator_tried(pool, request, report, verify)
