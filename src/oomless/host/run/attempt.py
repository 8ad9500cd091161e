"""One verdict on one request: the rehearsal, and a second one where skipping or sampling leaves a question."""

import re
from dataclasses import replace

from oomless.host.analysis import coverage, verdict
from oomless.host.analysis.transcript import Transcript
from oomless.host.request.request import Request
from oomless.host.run.launch import Runner
from oomless.host.run.listening import Activity, Listener
from oomless.protocol.events.coverage import STRETCH_VARIABLE, Covered, LengthFits
from oomless.records.report import Report, Verdict

# A skip leaves an entry out, and so a lookup may give None. It changes no call and no name.
_NEVER_FROM_SKIPPING = re.compile(r"(Name|Import|ModuleNotFound|Syntax|Attribute)Error(?!.*NoneType)")
_NOT_ABOUT_VALUES = re.compile(r"(Type|UnboundLocal|OS|Permission|File\w+|\w+Directory)Error(?!.*NoneType)")


def _with_longest_fit(
    runner: Runner, request: Request, listener: Listener, report: Report, transcript: Transcript
) -> Report:
    """A sample of the rows is no proof, so say how long a row that was not read could be."""
    if report.verdict not in (Verdict.FITS, Verdict.TIGHT) or report.coverage is None or request.stops_at_failure:
        return report
    for at, data in enumerate(coverage.data_read(transcript)):
        if data.is_sampled and data.is_varied and data.largest_batch:
            listener(Activity("Rehearsing longer rows than were read"))
            variables = {**request.variables, STRETCH_VARIABLE: f"{data.number} {max(data.largest_batch)}"}
            stretched = replace(request, variables=variables, log=None, keeps_history=False, stops_at_failure=True)
            lengths = [event.length for event in runner.rehearse(stretched, listener).of(LengthFits)]
            return (
                replace(report, coverage=coverage.with_longest(report.coverage, at, max(lengths)))
                if lengths
                else report
            )
    return report


def _in_doubt(report: Report) -> Report:
    """Even the careful rehearsal has skipped steps, and the script may fail on a number that it left behind."""
    if report.verdict is not Verdict.ERROR or report.error is None or _NOT_ABOUT_VALUES.match(report.error.message):
        return report
    reason = "The script failed after steps were skipped, which may be the cause. --full shows whether it is its own."
    return replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason, caveats=[reason, *report.caveats])


def _again(runner: Runner, request: Request, listener: Listener, why: str) -> tuple[Report, Transcript]:
    listener(Activity("Rehearsing again, with less skipped"))
    report, transcript = attempt(runner, request, listener)
    if report.verdict is Verdict.INCONCLUSIVE and report.error is None:
        report = replace(report, caveats=[*report.caveats, f"Less was skipped, since {why}"])
    return report, transcript


def attempt(runner: Runner, request: Request, listener: Listener) -> tuple[Report, Transcript]:
    transcript = runner.rehearse(request, listener)
    report = verdict.judge(request, transcript)
    covered = transcript.latest(Covered).values() if report.verdict in (Verdict.FITS, Verdict.TIGHT) else ()
    if any(event.lacks_results for event in covered) and not request.runs_all_but_steps:
        why = "an evaluation's results came back to the card without those of its skipped batches."
        return _again(runner, replace(request, runs_all_but_steps=True), listener, why)
    if any(event.has_skipped_rises for event in covered) and not request.runs_rises:
        why = "a size that rises from step to step did not rise over a skip. A plain number would."
        return _again(runner, replace(request, runs_rises=True), listener, why)
    has_skipped = report.skipped or any(event.has_stand_ins for event in transcript.latest(Covered).values())
    if report.error is None or not has_skipped or _NEVER_FROM_SKIPPING.match(report.error.message):
        return _with_longest_fit(runner, request, listener, report, transcript), transcript
    if request.careful and not request.runs_all_but_steps and report.skipped.keys() & {"epochs", "evaluation batches"}:
        listener(Activity("Rehearsing again, with each epoch and evaluation"))
        last = attempt(runner, replace(request, runs_all_but_steps=True), listener)
        if last[0].verdict is not Verdict.INCONCLUSIVE:
            return last
    if request.careful:
        return _in_doubt(report), transcript
    # The script may count on every prediction, epoch or checkpoint being there.
    why = f"a first rehearsal failed after a skip with {report.error.message}"
    return _again(runner, replace(request, careful=True), listener, why)
