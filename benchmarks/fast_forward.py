"""Compare the fast-forward with `--full` on generated training scripts.

python benchmarks/fast_forward.py [--keepers | --pairs] [COUNT [FIRST_SEED]]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import generated_keepers
import generated_loops
import generated_pairs
from warm import TORCH, WarmCommand


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, module, text in (
        ("--keepers", generated_keepers, "scripts that keep several things at once"),
        ("--pairs", generated_pairs, "scripts in which two things vary and meet"),
    ):
        parser.add_argument(flag, dest="generator", action="store_const", const=module, help=text)
    parser.add_argument("count", type=int, nargs="?", default=500)
    parser.add_argument("first", type=int, nargs="?", default=0)
    options = parser.parse_args()
    count, first, generator = options.count, options.first, options.generator or generated_loops
    tally = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "project").mkdir()
        command = WarmCommand(Path(scratch), TORCH)
        for seed in range(first, first + count):
            fast, full = generated_loops.reports(command.run, folder, script := generator.script(seed))
            if not generated_loops.is_decided(full):
                outcome, detail = "no oracle", f"--full gave {full['verdict']}: {full['reason'] or full['error']}"
            elif fast["verdict"] != full["verdict"]:
                outcome = "inconclusive" if fast["verdict"] == "inconclusive" else "wrong verdict"
                detail = f"{fast['verdict']}, not {full['verdict']}: {fast['reason'] or fast['error']}"
            else:
                error = generated_loops.peak_error(fast, full)
                outcome, detail = "right" if abs(error) <= 0.01 else "peak off by over 1%", f"{error:+.1%}"
            tally.update({outcome: 1, "steps run": fast["steps_run"], "steps of --full": full["steps_run"]})
            kinds = ", ".join(script.kinds.values())
            print(f"{seed}: {outcome} ({detail}); ran {fast['steps_run']} of {full['steps_run']}; {kinds}", flush=True)
        command.close()
    print(", ".join(f"{name}: {number:,}" for name, number in tally.items()))
    return 1 if tally["wrong verdict"] or tally["no oracle"] or tally["inconclusive"] > count / 50 else 0


if __name__ == "__main__":
    sys.exit(main())
