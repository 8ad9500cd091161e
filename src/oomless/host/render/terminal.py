"""The report for a terminal: the verdict, then the place, the reason and the fix."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from oomless.common.source_line import SourceLine
from oomless.common.units import size
from oomless.host.render import coverage, timing
from oomless.records.report import Confidence, Failure, Finding, Phase, Report, Verdict

Row = tuple[str, RenderableType]  # a label, and what stands beside it

_BAR_CELLS = 24
_SMALLEST_SHARE = 0.01  # of the memory, for an owner to be listed
_MOST_FINDINGS = 3
_MOST_MODULES = 3
OWNERS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "kept_outputs": "kept outputs",
    "cache": "key-value cache",
    "checkpoint": "loaded checkpoint",
    "data": "data",
    "workspace": "cuBLAS workspace",
    "unused_reserve": "reserved but unallocated",
}
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Text that may be the user's: never read as markup, and with no control character left for the terminal."""
    return Text(_ESCAPES.sub("", text), style)


def place(failure: Failure) -> str:
    of = f" of {failure.total_steps:,}" if failure.total_steps else ""
    if failure.phase in (Phase.EVALUATE, Phase.GENERATE):
        parts = ["evaluation" if failure.phase is Phase.EVALUATE else "generation"]
        parts += [f"batch {failure.step:,}{of}"] if failure.step else []
        parts += [f"after step {failure.steps_trained:,}"] if failure.steps_trained else []
    elif failure.phase in (Phase.LOAD, Phase.RESUME, Phase.SAVE):
        parts = [{"load": "loading", "resume": "resuming", "save": "saving"}[failure.phase.value]]
        parts += [f"after step {failure.steps_trained:,}"] if failure.steps_trained else []
    else:
        parts = ["the optimizer" if failure.phase is Phase.OPTIMIZER else f"{failure.phase} pass"] * bool(failure.phase)
        parts += [f"step {failure.step:,}{of}"] if failure.step is not None else []
    parts += [failure.process] if failure.process else []
    parts += [f"card {failure.card}"] if failure.card is not None else []
    return ", ".join(parts) + (f" (epoch {failure.epoch})" if failure.epoch and failure.steps_trained else "")


def headline(report: Report) -> Text:
    card = f"{report.gpu.name} ({size(report.gpu.capacity_bytes)})"
    peak = f"peak {size(report.peak.allocated_bytes or 0)} allocated, {size(report.peak.reserved_bytes or 0)} reserved"
    if report.failure is not None:
        return plain(f"✗ Out of memory on {card}: {place(report.failure)}", "bold red")
    return {
        Verdict.FITS: plain(f"✓ Fits on {card}: {peak}", "bold green"),
        Verdict.TIGHT: plain(f"! Tight on {card}: {peak}", "bold yellow"),
        Verdict.OUT_OF_MEMORY: plain(f"✗ Out of host memory, although it fits on {card}", "bold red"),
        Verdict.INCONCLUSIVE: plain(f"? Inconclusive on {card}", "bold yellow"),
        Verdict.ERROR: plain(
            "✗ The script cannot run here" if report.reason else "✗ The script failed for a reason of its own",
            "bold red",
        ),
    }[report.verdict]


def bar(share: float) -> str:
    whole, eighths = divmod(max(round(min(share, 1) * _BAR_CELLS * 8), 1), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def grid(*justify: str) -> Table:
    table = Table.grid(padding=(0, 2))
    for side in justify:
        table.add_column(justify=side, overflow="fold")  # type: ignore[arg-type]
    return table


def _phases(report: Report) -> Table:
    table, failure = grid("left", "left", "left"), report.failure
    for phase in report.phases:
        if failure is not None and phase.phase is failure.phase:
            asked = f"{size(failure.allocated_bytes or 0)}, then asks for {size(failure.requested_bytes or 0)}"
            table.add_row(phase.phase.value, Text("█" * _BAR_CELLS + "▶", "red"), asked)
        else:
            drawn = bar(phase.allocated_bytes / report.gpu.capacity_bytes).ljust(_BAR_CELLS)
            table.add_row(phase.phase.value, Text(drawn, "cyan"), size(phase.allocated_bytes))
    return table


def _owners(report: Report) -> Table:
    table, least_bytes = grid("left", "right"), _SMALLEST_SHARE * sum(report.owners.values())
    for owner, size_bytes in sorted(report.owners.items(), key=lambda item: -item[1]):
        if size_bytes >= least_bytes:
            table.add_row(OWNERS.get(owner, owner), size(size_bytes))
        for module, part_bytes in list(report.activations_by_module.items())[:_MOST_MODULES]:
            if owner == "activations" and part_bytes >= least_bytes:
                table.add_row(plain(f"  {module}", "dim"), Text(size(part_bytes), "dim"))
    if report.gpu.occupied_bytes:
        table.add_row("other processes", size(report.gpu.occupied_bytes))
    return table


def _cards(report: Report) -> Table:
    """Neighbours that are alike share a row."""
    table = grid("left", "left", "left")
    for (used_bytes, processes), alike in groupby(report.cards, lambda card: (card.used_bytes, card.processes)):
        first, *others = (card.index for card in alike)
        name = f"cards {first}-{others[-1]}" if others else f"card {first}"
        drawn = Text(bar(used_bytes / report.gpu.capacity_bytes).ljust(_BAR_CELLS), "cyan")
        users = f" by {processes} processes" if processes > 1 else ""
        table.add_row(name, drawn, f"{size(used_bytes)} in use{users}")
    return table


def finding_rows(finding: Finding, is_first: bool) -> Iterator[Row]:
    doubt = "" if finding.confidence is Confidence.CERTAIN else f", {finding.confidence}"
    yield "Why" if is_first else "Also", plain(finding.evidence).append(f" [{finding.cause}{doubt}]", "dim")
    for at, fix in enumerate(finding.fixes if is_first else []):
        text = plain(fix.change, "bold" if fix.verified else "")
        notes = [fix.rehearsal or "", "This changes the results." if fix.changes_results else ""]
        if any(notes):
            text.append_text(plain("\n" + " ".join(filter(None, notes)), "green" if fix.verified else "dim"))
        yield "Or" if at else "Fix", text


def _rows(report: Report) -> Iterator[Row]:
    failure = report.failure
    if failure is not None and failure.file and failure.line:
        yield "Where", plain(str(SourceLine(failure.file, failure.line, failure.cell)))
    if report.reason:
        yield "Why", plain(report.reason)
    for at, finding in enumerate(report.findings[:_MOST_FINDINGS]):
        yield from finding_rows(finding, is_first=not at)
    if report.time:
        yield "Time", plain(timing.sentence(report.time)).append(f"\n{timing.LEFT_OUT}", "dim")


def labelled(rows: Iterable[Row]) -> list[RenderableType]:
    """A section, or none if there are no rows."""
    table = grid("left", "left")
    for label, content in rows:
        table.add_row(Text(label.ljust(5), "bold"), content)
    return [table] if table.row_count else []


def page(title: Text, sections: list[RenderableType]) -> RenderableType:
    return Group(title, *(Padding(section, (1, 0, 0, 2), expand=False) for section in sections))


def render(report: Report) -> RenderableType:
    sections: list[RenderableType] = [_phases(report)] if report.phases and report.verdict is not Verdict.ERROR else []
    if len(report.cards) > 1 or any(card.processes > 1 for card in report.cards):
        sections.append(_cards(report))
    notes = [("Ran", plain("\n".join(lines), "dim"))] if (lines := coverage.lines(report)) else []
    notes += [("Note", plain(caveat, "dim")) for caveat in report.caveats if caveat != report.reason]
    owners = [("Held", _owners(report))] if report.owners and report.verdict is not Verdict.ERROR else []
    return page(headline(report), [*sections, *labelled(_rows(report)), *labelled(owners), *labelled(notes)])


def show(content: Report | RenderableType) -> None:
    """Print it, without the spaces that pad a table's lines."""
    console = Console()
    for line in console.render_lines(render(content) if isinstance(content, Report) else content, pad=False):
        while line and not line[-1].text.strip():
            line.pop()
        ending = [Segment(last.text.rstrip(), last.style) for last in line[-1:]]
        console.print(Segments([*line[:-1], *ending, Segment.line()]), end="", crop=False)
