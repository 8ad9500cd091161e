"""Re-enact memory measurements from real GPUs through `oomless check`, and put the outcomes in results.json.

Exits 1 if the results miss a target. docs/benchmarks.md explains them.
"""

import argparse
import fnmatch
import sys
from pathlib import Path

import scores
import setups
import stacks


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="ids or patterns, such as 'liger-*'. Default: all")
    parser.add_argument("--grade", choices=["A", "B"], default="AB", help="only the rows of this grade")
    parser.add_argument("--stack", choices=[*stacks.STACKS, stacks.CURRENT], help="in place of each row's own versions")
    parser.add_argument("--show", action="store_true", help="rehearse nothing: print what results.json holds")
    parser.add_argument("--work", type=Path, default=stacks.WORK, help="for environments and outcomes (%(default)s)")
    return parser.parse_args()


def chosen_rows(patterns: list[str], grade: str) -> list[dict]:
    rows = {row["id"]: row for row in scores.ROWS if row["protocol"] in setups.SCRIPTS and row["grade"] in grade}
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(rows, pattern)]:
        sys.exit(f"No row that can be re-enacted matches {', '.join(unknown)}. The ids are in measurements.json.")
    return [row for name, row in rows.items() if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def describe(pair: scores.Pair) -> str:
    words = [f"{pair.row['id']:22}{pair.outcome['verdict']:14}", "(the real run ran out)" * pair.ran_out]
    for figure in ("allocated", "reserved"):
        if (error := pair.error(figure)) is not None:
            rehearsed, measured = pair.rehearsed_mib(figure), pair.measured_mib(figure)
            words.append(f"  {figure} {rehearsed:9,.1f} for {measured:9,.1f} MiB {error:+7.2%}")
    return "".join(words)


def main() -> int:
    options = arguments()
    for row in chosen_rows(options.rows, options.grade):
        stack, results = options.stack or stacks.own_to(row), scores.read_results()
        if not options.show:
            results[row["id"], stack] = setups.outcome_of(setups.setup_of(row, stack), options.work.resolve())
            scores.write_results(results)
        if outcome := results.get((row["id"], stack)):
            print(describe(scores.Pair(row, outcome)), flush=True)
    for title, table in scores.tables().items():
        print(f"\n{title}\n\n{table}")
    missed = scores.missed_targets()
    print(f"\nMissed: {'; '.join(missed)}." if missed else "\nAll targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
