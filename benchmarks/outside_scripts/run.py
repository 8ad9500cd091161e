"""Check other projects' training scripts, unedited, on small local models and data.

Exits 1 if under 95% of those that can run get a verdict, or if a broken one's error is not named.

    python benchmarks/outside_scripts/run.py CHECKOUTS [WORD ...]    # only scripts with one of the words in their path

CHECKOUTS is your folder with clones of huggingface/{transformers,trl,peft,diffusers,pytorch-image-models,evaluate}
and karpathy/nanoGPT. The scripts need the `compat` extra, and timm, evaluate, nltk, rouge-score, sacrebleu and seqeval.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import BROKEN, CASES, METRICS

LEAST_SHARE = 0.95
VERDICTS = ("fits", "tight", "out_of_memory")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def prepare(inputs: Path, checkouts: Path) -> None:
    inputs.mkdir(parents=True)
    subprocess.run([sys.executable, Path(__file__).resolve().with_name("inputs.py")], cwd=inputs, check=True)
    # `evaluate.load` looks in the current folder first, and nanoGPT reads its configurator there.
    for path in (*(checkouts / "evaluate/metrics" / name for name in METRICS), checkouts / "nanoGPT/configurator.py"):
        (inputs / path.name).symlink_to(path)


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def check(script: Path, arguments: str, inputs: Path) -> tuple[str, str]:
    """Return the verdict, and its peak or its cause."""
    command = [sys.executable, "-m", "oomless", "check", "--gpu", "a100-40gb", "--no-verify", "--json", "-", script]
    command += [word.format(inputs=inputs) for word in arguments.split()]
    environment = {**os.environ, **OFFLINE, "NLTK_DATA": str(inputs / "nltk")}
    done = subprocess.run(command, cwd=inputs, env=environment, capture_output=True, text=True)
    report = json.loads(done.stdout or "{}")
    if report.get("verdict") in VERDICTS:
        return report["verdict"], f"{report['peak']['allocated_bytes'] >> 20:,} MiB, {report['steps_run']} steps run"
    return report.get("verdict", "none"), report.get("reason") or done.stderr.strip().rpartition("\n")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", type=lambda name: Path(name).resolve())
    parser.add_argument("words", nargs="*")
    parser.add_argument("--inputs", type=Path, help="keep the models and data in this folder, for the next run")
    options = parser.parse_args()
    chosen = [path for path in CASES if not options.words or any(word in path for word in options.words)]
    if missing := [path for path in (*chosen, "evaluate/metrics") if not (options.checkouts / path).exists()]:
        parser.error(f"{options.checkouts} lacks {missing[0]}")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = (options.inputs or Path(scratch, "inputs")).resolve()
        if not inputs.exists():
            prepare(inputs, options.checkouts)
        judged = named = 0
        for path in chosen:
            before = cpu_seconds()
            verdict, detail = check(options.checkouts / path, CASES[path], inputs)
            judged += verdict in VERDICTS
            named += verdict == "error" and path in BROKEN and BROKEN[path] in detail
            name = f"{path.partition('/')[0]} {Path(path).name}"
            print(f"{name:<52} {verdict:<13} {cpu_seconds() - before:4.0f} s  {detail}", flush=True)
    broken = len(BROKEN.keys() & chosen)
    print(f"{judged} of {len(chosen)} scripts got a verdict. Of {broken} that are broken, {named} got their own error.")
    sys.exit(judged < LEAST_SHARE * (len(chosen) - broken) or named < broken)


if __name__ == "__main__":
    main()
