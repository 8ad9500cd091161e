"""Run the cases on a real card (`measure`), rehearse them (`rehearse`), or print the two side by side (`show`).

Rehearse first, and in the versions that are measured: the predicted peaks decide which cases share the card.
"""

import argparse
import concurrent.futures
import fnmatch
import sys
import tempfile
import threading
from pathlib import Path

import comparison
import running
from cases import CASES, HERE, Case

from oomless.common.units import MIB
from oomless.host.gpus.lookup import find_card

_BESIDE_MIB = 2000  # for a process's context, and for workspaces that were not predicted


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "rehearse", "show"])
    parser.add_argument("cases", nargs="*", default=["*"], help="patterns for names or groups. Default: all")
    parser.add_argument("--gpu", default="h100-80gb-sxm", help="the card that is rehearsed (%(default)s)")
    parser.add_argument("--python", default=sys.executable, help="for rehearsals")
    parser.add_argument(
        "--jobs", type=int, default=1, help="cases at a time; those that are timed or crowded run alone"
    )
    parser.add_argument("--logs", type=Path, help="a folder to keep each case's output in")
    parser.add_argument("--results", type=Path, help="the folder of the readings. Default: the card's, in results/")
    options = parser.parse_intermixed_args()
    options.results = options.results or HERE / "results" / find_card(options.gpu).key
    return options


class SharedCard:
    """Lets cases run beside each other for as long as their predicted peaks fit."""

    def __init__(self, gpu: str, predicted: dict[str, running.Readings]) -> None:
        self._whole_mib = self._free_mib = find_card(gpu).capacity_bytes // MIB
        self._changed = threading.Condition()
        self._gpu, self._predicted = gpu, predicted

    def measured(self, case: Case, log: Path) -> running.Readings:
        needed_mib = self._whole_mib
        if not case.runs_alone and case.name in self._predicted:
            peak_mib = case.room_mib or 1.1 * self._predicted[case.name]["run"]["reserved_mib"]
            needed_mib = min(int(peak_mib) + _BESIDE_MIB, needed_mib)
        with self._changed:
            self._changed.wait_for(lambda: needed_mib <= self._free_mib)
            self._free_mib -= needed_mib
        try:
            return running.measured(case, log, self._gpu)
        finally:
            with self._changed:
                self._free_mib += needed_mib
                self._changed.notify_all()


def run(cases: list[Case], options: argparse.Namespace, logs: Path) -> None:
    card = SharedCard(options.gpu, comparison.read(options.results / comparison.REHEARSED))
    path = options.results / (comparison.MEASURED if options.action == "measure" else comparison.REHEARSED)

    def readings_of(case: Case) -> running.Readings:
        log = logs / f"{''.join(letter if letter.isalnum() else '-' for letter in case.name)}.log"
        if options.action == "measure":
            return card.measured(case, log)
        return running.rehearsed(case, log, options.gpu, options.python)

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        started = {pool.submit(readings_of, case): case for case in cases}
        for done in concurrent.futures.as_completed(started):
            print(started[done].name, done.result().get("run"), flush=True)
            comparison.write(path, comparison.read(path) | {started[done].name: done.result()})


def main() -> None:
    options = arguments()
    if options.action == "show":
        tables = comparison.tables(comparison.pairs(options.results), with_each_run=True)
        print("\n\n".join(tables) or "No case has both readings.")
        return
    chosen = [case for case in CASES if any(fnmatch.filter([case.name, case.group], word) for word in options.cases)]
    if not chosen:
        sys.exit(f"No case or group matches {', '.join(options.cases)}. They are in cases.py.")
    with tempfile.TemporaryDirectory() as scratch:
        logs = (options.logs or Path(scratch)).resolve()
        for folder in (logs, options.results):
            folder.mkdir(parents=True, exist_ok=True)
        run(chosen, options, logs)


if __name__ == "__main__":
    main()
