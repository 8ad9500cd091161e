"""A script may list, test, remove or read files that skipped steps would have written. They are made from real ones."""

import builtins
import collections
import contextlib
import functools
import io
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from oomless.child.fastforward.traced import is_bystander
from oomless.child.script import user_code
from oomless.child.tracking.tracker import timeline
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around

_MOST_FILES = 2000  # of one series
_FIRST_STEP_SECONDS = 1.0  # before a loop is found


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


def _first_missing(path: Path) -> Path | None:
    """Return the file or the folder that it lacks, if that has a number in its name."""
    missing = None if os.path.lexists(path) else next(part for part in (path, *path.parents) if part.parent.exists())
    return missing if missing and re.search(r"\d", missing.name) else None


class Checkpoints:
    def __init__(self) -> None:
        self._since = time.time() - _FIRST_STEP_SECONDS
        self._pruned: set[tuple[Path, str]] = set()  # series of which the script has removed one
        self._read: collections.Counter[tuple[Path, str]] = collections.Counter()  # it may go on until one is missing
        self._is_busy = False

    def _written(self, folder: Path) -> list[Path]:
        """Return what this run has written there, with a number in its name."""
        names = os.listdir(folder) if folder.stat().st_mtime >= self._since else []
        paths = (folder / name for name in names if re.search(r"\d", name))
        return [path for path in paths if path.lstat().st_mtime >= self._since]

    def _gaps(self, folder: Path) -> dict[Path, Path]:
        """Return a real file for each that is missing.

        Each series goes on as its first two do, since a step that saves is run twice before one is skipped.
        """
        gaps = {}
        series: dict[tuple[str, str], dict[int, Path]] = collections.defaultdict(dict)
        for path in (path for path in self._written(folder) if _series(path) not in self._pruned):
            for match in re.finditer(r"\d+", path.name):
                series[path.name[: match.start()], path.name[match.end() :]][int(match[0])] = path
        for (start, end), paths in series.items():
            first, *later = sorted(paths)
            numbers, real = range(first, max(paths), later[0] - first) if len(later) > 1 else range(0), paths[first]
            for number in numbers if not numbers[_MOST_FILES:] else ():
                if (real := paths.get(number, real)) is not paths.get(number):
                    gaps[folder / f"{start}{number:0{len(paths[first].name) - len(start + end)}}{end}"] = real
        return gaps

    def before_listing(self, folder: Path) -> None:
        for missing, real in self._gaps(folder).items() if _is_users_call() else ():
            _duplicate(real, missing)

    def before_test(self, path: Path) -> None:
        """One beyond the last real file may be the next to be written."""
        if (missing := _first_missing(path)) and (real := self._gaps(missing.parent).get(missing)):
            _duplicate(real, missing)

    def before_move(self, path: Path) -> None:
        if timeline.tally.skipped and (missing := _first_missing(path)):
            alike = (each for each in self._written(missing.parent) if _series(each) == _series(missing))
            # Data that the script has made before its loops lacks nothing.
            if (real := max(alike, key=os.path.getmtime, default=None)) and self._is_from_a_loop(real):
                _duplicate(real, missing)

    def _is_from_a_loop(self, path: Path) -> bool:
        return path.stat().st_mtime >= self._since + _FIRST_STEP_SECONDS

    def before_removal(self, path: Path) -> None:
        self._pruned.add(_series(path))
        self.before_move(path)

    def before_reading(self, path: Path) -> None:
        if (missing := _first_missing(path)) and self._read[_series(missing)] < _MOST_FILES:
            self._read[_series(missing)] += 1
            self.before_move(path)

    def call(self, prepare: Callable[[Path], None], original: Any, *args: Any, **kwargs: Any) -> Any:
        target = args[0] if args else "." if prepare == self.before_listing else None
        is_due = timeline.tally.skipped or prepare == self.before_removal
        if is_due and isinstance(target, (str, Path)) and not kwargs.get("dir_fd") and not self._is_busy:
            self._is_busy = True
            with contextlib.suppress(OSError, ValueError):  # the script's own call says what is wrong
                prepare(Path(target).absolute())
            self._is_busy = False
        return original(*args, **kwargs)

    def open(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if "r" not in str(args[1] if args[1:] else kwargs.get("mode", "r")):
            return original(*args, **kwargs)
        return self.call(self.before_reading, original, *args, **kwargs)


def install() -> None:
    checkpoints = Checkpoints()
    calls: dict[Callable[[Path], None], dict[Any, str]] = {
        checkpoints.before_listing: {os: "listdir scandir"},
        checkpoints.before_test: {os.path: "exists isfile isdir", Path: "exists is_file is_dir"},
        checkpoints.before_move: {os: "rename replace"},
        checkpoints.before_removal: {os: "remove unlink", shutil: "rmtree", Path: "unlink"},
        checkpoints.before_reading: {os.path: "getsize getmtime", torch: "load"},
    }
    for prepare, owners in calls.items():
        for owner, name in ((owner, name) for owner, names in owners.items() for name in names.split()):
            around(owner, name)(functools.partial(checkpoints.call, prepare))

    def watch_safetensors(module: Any) -> None:
        around(module, "safe_open")(functools.partial(checkpoints.call, checkpoints.before_reading))

    when_imported("safetensors.torch", watch_safetensors)
    around(io, "open")(checkpoints.open)
    builtins.open = io.open
