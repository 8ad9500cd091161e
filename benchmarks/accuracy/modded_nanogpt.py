"""Compiled code against real runs: records of modded-nanogpt, each of whose logs holds its script and its peaks.

The scripts are run unedited, on eight H100s and random tokens. Exits 1 if peak allocated is off by over 10% on average.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import stacks

# The records without hand-written kernels that were set on a torch which can be rehearsed, and the stack that has it.
LOGS = {
    "track_1_short/2025-07-13_UpgradeTorch190/692f80e0-*.txt": "4.57.6",
    "track_2_medium/2025-08-28_Medium_NewValemb/036_*.txt": "4.57.6",
    "track_2_medium/2025-09-11_GPT2MediumX01/000_*.txt": "5.0.0",
    "track_2_medium/2025-10-04_GPT2MediumLayerReuse/000_*.txt": "5.0.0",
    "track_2_medium/2025-11-02-Smear-MTP/000_*.txt": "5.0.0",
}
PEAKS = re.compile(r"peak memory allocated: (\d+) MiB reserved: (\d+) MiB")
SHARDS, SHARD_TOKENS, END_OF_TEXT, MAGIC = 40, 100_000_000, 50256, 20240520


def write_shards(folder: Path) -> None:
    tokens = numpy.random.default_rng(0).integers(END_OF_TEXT, size=SHARD_TOKENS, dtype=numpy.uint16)
    tokens[::1000] = END_OF_TEXT
    header = numpy.array([MAGIC, 1, SHARD_TOKENS] + [0] * 253, dtype=numpy.int32)
    folder.mkdir(parents=True)
    (shard := folder / "fineweb_val_000000.bin").write_bytes(header.tobytes() + tokens.tobytes())
    for number in range(1, SHARDS + 1):
        (folder / f"fineweb_train_{number:06}.bin").hardlink_to(shard)


def rehearsed_mib(script: str, python: str, folder: Path) -> list[int]:
    (folder / "train_gpt.py").write_text(script)
    command = [sys.executable, "-m", "oomless", "check", "--no-verify", "--timeout", "1800", "--log", "output.txt"]
    command += ["--gpu", "h100", "--gpus", "8", "--ranks", "alike", "--python", python, "--"]
    command += [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=8", "train_gpt.py"]
    report = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True).stdout
    peaks = PEAKS.search((folder / "output.txt").read_text(errors="replace")) or sys.exit(report)
    return list(map(int, peaks.groups()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of KellerJordan/modded-nanogpt")
    parser.add_argument("words", nargs="?", default="", help="only the records whose path has these")
    parser.add_argument("--work", type=Path, default=stacks.WORK, help="for environments (%(default)s)")
    options, errors = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        write_shards(Path(name, "data", "fineweb10B"))
        (folder := Path(name, "project")).mkdir()
        (folder / "data").symlink_to("../data")  # records look in either place
        for pattern in (pattern for pattern in LOGS if options.words in pattern):
            log = next(options.checkout.glob(f"records/{pattern}")).read_text()
            python = stacks.python_of(LOGS[pattern], options.work.resolve())
            ours = rehearsed_mib(log.partition("\n" + "=" * 100)[0], python, folder)
            pairs = list(zip(ours, map(int, PEAKS.search(log).groups()), strict=True))
            errors.append(abs(pairs[0][0] / pairs[0][1] - 1))
            cells = (f"{rehearsed:,} for {real:,} MiB ({rehearsed / real - 1:+.1%})" for rehearsed, real in pairs)
            print(f"| {Path(pattern).parent.name} | {' | '.join(cells)} |", flush=True)
    print(f"Peak allocated is off by {statistics.mean(errors):.1%} on average.")
    return int(statistics.mean(errors) > 0.1)


if __name__ == "__main__":
    sys.exit(main())
