"""The readings of the real card and of the rehearsals. An error is (rehearsed - measured) / measured."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cases import CASES, Case

MEASURED, REHEARSED = "measured.json", "rehearsed.json"
_PEAKS = ("allocated_mib", "reserved_mib")
_UPDATES = ("repeat", "other_batch", "guarded", "float32")
_SLACK_BYTES = 1 << 20  # an operator's difference of less counts as none


def read(path: Path) -> dict[str, dict[str, dict]]:
    """Readings, by case and by the part of it that they are of."""
    cases = defaultdict(dict)
    for row in json.loads(path.read_text()) if path.exists() else []:
        case, part = row.pop("case"), row.pop("of")
        cases[case][part] = row
    return dict(cases)


def write(path: Path, cases: dict[str, dict[str, dict]]) -> None:
    rows = ({"case": case, "of": part, **readings} for case in sorted(cases) for part, readings in cases[case].items())
    path.write_text("[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]\n")


@dataclass(frozen=True)
class Pair:
    case: Case
    real: dict[str, dict]
    ours: dict[str, dict]

    @property
    def ending(self) -> str:
        return self.real["run"].get("error") or ("ran out" if self.real["run"]["ran_out"] else "ended")

    @property
    def has_like_peaks(self) -> bool:
        """A guarded run's real peak is that of the attempt which failed, and scripts of several parts reset theirs."""
        return self.ending == "ended" and not self.case.is_guarded and len(self.real) == 1

    def error(self, key: str) -> float:
        return self.ours["run"][key] / self.real["run"][key] - 1

    def operator_errors(self) -> Iterator[float]:
        """Of each forward and each backward pass."""
        for call in self.real.keys() & self.ours.keys():
            for key in ("peak_bytes", "backward_bytes"):
                if (size_bytes := self.real[call].get(key)) and key in self.ours[call]:
                    difference = self.ours[call][key] - size_bytes
                    yield difference / size_bytes if abs(difference) >= _SLACK_BYTES else 0.0


def pairs(folder: Path) -> list[Pair]:
    measured, rehearsed = read(folder / MEASURED), read(folder / REHEARSED)
    both = (case for case in CASES if "run" in measured.get(case.name, ()) and case.name in rehearsed)
    return [Pair(case, measured[case.name], rehearsed[case.name]) for case in both]


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows)) if rows else ""


def _signed(error: float) -> str:
    return f"{round(error, 3) or 0:+.1%}"


def _beside(rehearsed: float, measured: float) -> str:
    return f"{rehearsed:,.0f} for {measured:,.0f} ({_signed(rehearsed / measured - 1)})" if measured else ""


def _runs(pairs: list[Pair]) -> str:
    rows = []
    for pair in pairs:
        real, ours = pair.real["run"], pair.ours["run"]
        peaks = [_beside(ours[key], real[key]) for key in _PEAKS]
        rows.append([f"`{pair.case.name}`", pair.ending, ours["verdict"], *peaks])
    return _table(["Case", "The real run", "Verdict", "Allocated, MiB", "Reserved, MiB"], rows)


def _peaks(pairs: list[Pair]) -> str:
    groups = defaultdict(list)
    for pair in (pair for pair in pairs if pair.has_like_peaks and pair.case.group != "At the edge"):
        groups[pair.case.group].append(pair)
    rows = []
    for group, members in groups.items():
        rows.append([group, str(len(members))])
        for errors in ([pair.error(key) for pair in members] for key in _PEAKS):
            rows[-1] += [
                f"{statistics.median(map(abs, errors)):.1%}",
                " to ".join(map(_signed, (min(errors), max(errors)))),
            ]
    return _table(
        ["Runs that ended", "Runs", "Allocated: median error", "Extremes", "Reserved: median", "Extremes"], rows
    )


def _verdicts(pairs: list[Pair]) -> str:
    counts = Counter((pair.ours["run"]["verdict"], pair.ending) for pair in pairs if pair.case.room_mib)
    verdicts = sorted({verdict for verdict, _ in counts})
    rows = [[f"`{verdict}`", str(counts[verdict, "ended"]), str(counts[verdict, "ran out"])] for verdict in verdicts]
    return _table(["Verdict", "The real run ended", "It ran out"], rows)


def _operators(pairs: list[Pair]) -> str:
    rows = []
    for pair in (pair for pair in pairs if pair.case.group == "Operators"):
        errors = list(pair.operator_errors())
        counts = [len(errors), sum(error < -0.1 for error in errors), sum(error > 0.1 for error in errors)]
        rows.append([f"`{pair.case.name}`", *map(str, counts), f"{statistics.median(map(abs, errors)):.1%}"])
    return _table(["Operators", "Passes", "Over 10% under", "Over 10% over", "Median error"], rows)


def _updates(pairs: list[Pair]) -> str:
    found = ((pair.case.script.split()[1], pair.real.get("updates")) for pair in pairs if pair.case.group == "Updates")
    rows = [[task, *(str(shares.get(key, "")) for key in _UPDATES)] for task, shares in found if shares]
    return _table(["Task", "A repeat", "Half the batch, accumulated", "Guarded", "In float32"], rows)


def _times(pairs: list[Pair]) -> str:
    rows = [
        [pair.case.script.split()[1], _beside(1000 * pair.ours["run"]["step_seconds"], 1000 * step["seconds"])]
        for pair in pairs
        if (step := pair.real.get("step"))
    ]
    return _table(["Model", "A step in ms, predicted for measured"], rows)


def _lean(pairs: list[Pair]) -> str:
    rows = [
        [form, f"{real['peak_mib']:,}", f"{pair.ours[form]['peak_mib']:,}", str(real["seconds"]), str(real["distance"])]
        for pair in pairs
        for form, real in pair.real.items()
        if "distance" in real
    ]
    return _table(["Longformer", "Peak, MiB", "Rehearsed", "A step, s", "Gradient's distance"], rows)


def tables(pairs: list[Pair], with_each_run: bool = False) -> list[str]:
    makers = [_peaks, _verdicts, _operators, _updates, _times, _lean, *[_runs] * with_each_run]
    return [table for make in makers if (table := make(pairs))]
