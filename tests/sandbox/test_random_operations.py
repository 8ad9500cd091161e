import itertools
import os
import random
from pathlib import Path

SEEDS = int(os.environ.get("SANDBOX_SEEDS", 40))


def plant(folder: Path, chance: random.Random, files: list[Path] | None, depth: int = 0) -> None:
    folder.mkdir()
    for path in (folder / name for name in "abc"):
        kind = chance.choice(["folder"] * (6 - 2 * depth) + ["file", "file", "symlink", "link", "nothing"])
        if kind == "folder":
            plant(path, chance, files, depth + 1)
        elif kind == "symlink":
            path.symlink_to(chance.choice(["a", "b/c", "../b" if depth else "c"]))
        elif kind == "link" and files:
            os.link(chance.choice(files), path)
        elif kind != "nothing":
            path.write_text(f"old {chance.random()}")
            os.setxattr(path, "user.old", b"old")
            os.utime(path, (100, 100))
            if files is not None:
                files.append(path)
    os.utime(folder, (200, 200))


def test_random_operations_behave_as_on_real_files(bench, make_bench):
    # An overlay parts hard links on the first write, and has its own rules for renaming folders.
    exact = bench.mode == "redirect"
    transcripts = []
    for side in (bench, make_bench("off", bench.user)):
        for seed in range(SEEDS):
            plant(side.work / str(seed), random.Random(seed), [] if exact else None)
        side.hand_over(side.work)
        command = (side.python, side.tools / "random_operations.py", SEEDS, "exact" if exact else "loose")
        transcripts.append(side.succeed(*command).splitlines())
    assert len(transcripts[1]) > 100 * SEEDS
    for number, (sandboxed, real) in enumerate(itertools.zip_longest(*transcripts)):
        assert sandboxed == real, "\n".join(transcripts[1][max(number - 10, 0) : number])
