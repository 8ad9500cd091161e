"""Compare the fast-forward with `--full` on generated training scripts.

python benchmarks/fast_forward.py [--keepers] [COUNT [FIRST_SEED]]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import generated_keepers
import generated_loops
from warm import TORCH, WarmCommand


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keepers", action="store_true", help="scripts that keep several things at once")
    parser.add_argument("count", type=int, nargs="?", default=500)
    parser.add_argument("first", type=int, nargs="?", default=0)
    options = parser.parse_args()
    count, first, generator = options.count, options.first, generated_keepers if options.keepers else generated_loops
    tally = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "project").mkdir()
        command = WarmCommand(Path(scratch), TORCH)
        for seed in range(first, first + count):
            fast, full = generated_loops.reports(command.run, folder, script := generator.script(seed))
            if fast["verdict"] != full["verdict"]:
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
    return 1 if tally["wrong verdict"] or tally["inconclusive"] > count / 50 else 0


if __name__ == "__main__":
    sys.exit(main())
