"""The readings of the real card and of the rehearsals. An error is (rehearsed - measured) / measured."""

import json
from collections import defaultdict
from pathlib import Path

from cases import CASES

MEASURED, REHEARSED = "measured.json", "rehearsed.json"
_HEAD_OF_RUNS = ["Case", "The real run", "Verdict", "Allocated, MiB", "Reserved, MiB"]
_HEADS = {
    "Operators": ["Case", "Passes", "Over 1% under", "Over 1% over", "Errors"],
    "Updates": ["Case", "A repeat", "Half the batch, accumulated", "Guarded in a third of the room"],
    "Time": ["Case", "A step, ms"],
}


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


def _error(rehearsed: float, measured: float) -> str:
    return f"{rehearsed:,.0f} for {measured:,.0f} ({rehearsed / measured - 1:+.1%})" if measured else ""


def _run_row(name: str, real: dict, ours: dict) -> list[str]:
    ending = real.get("error") or (f"ran out, asking for {real['request']}" if real["ran_out"] else "ended")
    peaks = [_error(ours[key], real[key]) for key in ("allocated_mib", "reserved_mib")]
    return [f"`{name}`", ending, ours["verdict"], *peaks]


def _operator_row(name: str, real: dict[str, dict], ours: dict[str, dict]) -> list[str]:
    """Of each forward and each backward pass. A rehearsal that takes less is the one that can give a wrong fit."""
    errors = [
        ours[call][key] / size_bytes - 1
        for call in real.keys() & ours.keys()
        for key in ("peak_bytes", "backward_bytes")
        if (size_bytes := real[call].get(key)) and key in ours[call]
    ]
    counts = [len(errors), sum(error < -0.01 for error in errors), sum(error > 0.01 for error in errors)]
    return [f"`{name}`", *map(str, counts), f"{min(errors):+.0%} to {max(errors):+.0%}"]


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def tables(measured: dict[str, dict[str, dict]], rehearsed: dict[str, dict[str, dict]]) -> dict[str, str]:
    """By group, of the cases that have both readings."""
    groups = defaultdict(list)
    for case in (case for case in CASES if "run" in measured.get(case.name, ()) and case.name in rehearsed):
        real, ours = measured[case.name], rehearsed[case.name]
        group = case.group
        if case.group == "Operators":
            row = _operator_row(case.name, real, ours)
        elif case.group == "Updates" and "updates" in real:
            row = [f"`{case.name}`", *map(str, real["updates"].values())]
        elif case.group == "Time" and "step" in real:
            row = [f"`{case.name}`", _error(1000 * ours["run"]["step_seconds"], 1000 * real["step"]["seconds"])]
        else:
            group, row = "Cut short" if group in _HEADS else group, _run_row(case.name, real["run"], ours["run"])
        groups[group].append(row)
    return {group: _table(_HEADS.get(group, _HEAD_OF_RUNS), rows) for group, rows in groups.items()}
