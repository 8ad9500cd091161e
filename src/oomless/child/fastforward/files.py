"""A script may list, remove or load checkpoints that skipped steps would have written. They are made from real ones."""

import collections
import contextlib
import functools
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from oomless.child.fastforward.traced import is_bystander
from oomless.child.script import user_code
from oomless.child.tracking.tracker import timeline
from oomless.runtime.hooks.patching import around

_MOST_FILES = 2000  # of one series


def _series(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"\d+", "0", path.name)


def _duplicate(real: Path, missing: Path) -> None:
    if real.is_dir():
        shutil.copytree(real, missing, copy_function=os.link)
    else:
        os.link(real, missing)


def _is_users_call() -> bool:
    """It may come through `glob` or `pathlib`."""
    frames = (frame for frame in user_code.stack() if frame.f_globals is not globals())
    caller = next((frame for frame in frames if not is_bystander(frame.f_globals.get("__name__"))), None)
    return caller is not None and user_code.is_users(caller)


class Checkpoints:
    def __init__(self) -> None:
        self._since = time.time() - 1
        self._pruned: set[tuple[Path, str]] = set()  # series of which the script has removed one
        self._is_busy = False

    def _written(self, folder: Path) -> list[Path]:
        """Return what this run has written there, with a number in its name."""
        paths = (folder / name for name in os.listdir(folder) if re.search(r"\d", name))
        return [path for path in paths if path.lstat().st_mtime >= self._since]

    def supply(self, path: Path) -> None:
        if not os.path.lexists(path):
            missing = next(part for part in (path, *path.parents) if part.parent.exists())
            if alike := [each for each in self._written(missing.parent) if _series(each) == _series(missing)]:
                _duplicate(max(alike, key=os.path.getmtime), missing)

    def fill_gaps(self, folder: Path) -> None:
        """Each series goes on as its first two do, since a step that saves is run twice before one is skipped."""
        series: dict[tuple[str, str], dict[int, Path]] = collections.defaultdict(dict)
        for path in (path for path in self._written(folder) if _series(path) not in self._pruned):
            for match in re.finditer(r"\d+", path.name):
                series[path.name[: match.start()], path.name[match.end() :]][int(match[0])] = path
        for (start, end), paths in series.items():
            first, *later = sorted(paths)
            numbers, real = range(first, max(paths), later[0] - first) if len(later) > 1 else range(0), paths[first]
            for number in numbers if not numbers[_MOST_FILES:] else ():
                if (real := paths.get(number, real)) is not paths.get(number):
                    _duplicate(real, folder / f"{start}{number:0{len(paths[first].name) - len(start + end)}}{end}")

    def before(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        is_listing = name in ("listdir", "scandir")
        target = args[0] if args else "." if is_listing else None
        if isinstance(target, (str, Path)) and not kwargs.get("dir_fd") and not self._is_busy:
            path, self._is_busy = Path(target).absolute(), True
            with contextlib.suppress(OSError):  # the script's own call says what is wrong
                if timeline.tally.skipped and not is_listing:
                    self.supply(path)
                elif timeline.tally.skipped and _is_users_call():
                    self.fill_gaps(path)
            self._pruned.update([_series(path)] if name in ("remove", "unlink", "rmtree") else [])
            self._is_busy = False
        return original(*args, **kwargs)


def install() -> None:
    checkpoints = Checkpoints()
    calls = {
        os: "remove unlink rename replace listdir scandir",
        shutil: "rmtree copyfile",
        torch: "load",
        Path: "unlink",
    }
    for owner, names in calls.items():
        for name in names.split():
            around(owner, name)(functools.partial(checkpoints.before, name))
