"""A user with some files, and a way to run commands on them in a sandbox."""

import json
import os
import stat
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

PROGRAMS = Path(__file__).with_name("programs")
PLAIN_USER = 54321
FILES = {
    "work/notes.txt": "notes\n",
    "work/tool.sh": "#!/bin/sh\necho tool\n",
    "work/run/checkpoint-1/weights": "first\n",
    "work/run/checkpoint-2/weights": "second\n",
    "home/.profile": "profile\n",
    "home/data/rows.csv": "1,2\n",
}


@dataclass(frozen=True)
class Outcome:
    output: str
    status: int | None = None
    mode: str = ""
    caveats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: str = ""


def snapshot(folder: Path) -> dict[Path, object]:
    """All that a user could notice about the files. The change time gives away even a change that was undone."""
    found: dict[Path, object] = {}
    for path in (folder, *folder.rglob("*")):
        status = path.lstat()
        small = stat.S_ISREG(status.st_mode) and status.st_size < 1 << 20 and os.access(path, os.R_OK)
        facts = (status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        found[path] = facts, small and path.read_bytes()
    return found


class Bench:
    _overlays: ClassVar[dict[str, bool]] = {}

    def __init__(self, folder: Path, tools: Path, mode: str, user: str) -> None:
        self.tools, self.mode, self.user = tools, mode, user
        self.drops = user != "root" and os.geteuid() == 0
        # The tests' own Python may lie where another user cannot reach it.
        self.python = "/usr/bin/python3" if self.drops else sys.executable
        self.files, self.tmp, self.keep = folder / "files", folder / "tmp", folder / "keep"
        self.work, self.home = self.files / "work", self.files / "home"
        for name, text in FILES.items():
            (self.files / name).parent.mkdir(parents=True, exist_ok=True)
            (self.files / name).write_text(text)
        (self.work / "tool.sh").chmod(0o755)
        (self.work / "data").symlink_to("../home/data")
        self.tmp.mkdir()
        self.keep.mkdir()
        self.hand_over(folder)

    def hand_over(self, folder: Path) -> None:
        if self.drops:
            subprocess.run(["chown", "-hR", f"{PLAIN_USER}:{PLAIN_USER}", folder], check=True)

    def has_overlays(self) -> bool:
        """Asks the kernel by other means than ours, so that a fault of ours cannot skip the tests."""
        if self.user not in self._overlays:
            mount = "mount -t tmpfs none . && cd $PWD && mkdir l u w && "
            mount += "mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none l"
            command = ["unshare", "-m" if self.user == "root" else "-Urm", "sh", "-c", mount]
            self._overlays[self.user] = subprocess.run(command, **self._options()).returncode == 0
        return self._overlays[self.user]

    def _options(self, groups: tuple[int, ...] = ()) -> dict[str, Any]:
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "TMPDIR": str(self.tmp)}
        identity = {"user": PLAIN_USER, "group": PLAIN_USER, "extra_groups": groups} if self.drops else {}
        if self.drops:
            env["PATH"] = "/usr/bin:/bin"
        return {"cwd": self.work, "env": env, "stdin": subprocess.DEVNULL, "text": True, **identity}

    def start(
        self, *command: object, without: str = "", under: tuple[str, ...] = (), groups: tuple[int, ...] = ()
    ) -> "subprocess.Popen[str]":
        kernel = (self.tools / "without", without) if without else ()
        words = (*under, *kernel, self.python, "-ES", self.tools / "driver.py", self.mode, self.keep, *command)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, words)), **pipes, **self._options(groups), start_new_session=True)

    def run(self, *command: object, **how: Any) -> Outcome:
        """Runs a command, and checks that the user's files are as before and that nothing is left behind."""
        before = snapshot(self.files)
        output, report = self.start(*command, **how).communicate(timeout=55)
        assert report.startswith("{"), report
        assert self.mode == "off" or snapshot(self.files) == before
        assert not list(self.tmp.iterdir())
        return Outcome(output, **json.loads(report))

    def succeed(self, *command: object, **how: Any) -> str:
        outcome = self.run(*command, **how)
        assert outcome.status == 0, outcome.error or outcome.output
        return outcome.output

    def shell(self, script: str, **how: Any) -> list[str]:
        return self.succeed("bash", "-euc", script, **how).split()

    def script(self, source: str, **how: Any) -> list[str]:
        return self.succeed(self.python, "-c", textwrap.dedent(source), **how).split()
