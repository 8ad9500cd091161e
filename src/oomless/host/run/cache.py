"""The folder that outlives a rehearsal. Its size is bounded by dropping the entries that were used longest ago."""

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from oomless.common.errors import OomlessError
from oomless.host.request.request import Request
from oomless.protocol import variables
from oomless.protocol.stubs import FROZEN_AT, PARTIAL

LIMIT_VARIABLE = "OOMLESS_CACHE_GIB"
DEFAULT_LIMIT_GIB = 20.0
INTERVAL_S = 3600  # measuring walks every file, which is too slow for each check
IN_USE_S = 6 * 3600  # a check that still runs may need what it opened this long ago
_SHELVES = ("hub", "prepared", "mapped", "imports")
_UNPROTECTED = "unprotected"


def folder() -> Path:
    if chosen := os.environ.get(variables.CACHE):
        return Path(chosen).expanduser().resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "oomless").resolve()


class MappedRows:
    """The results of `Dataset.map`, for one command: no key can hold all that a function might read."""

    def __init__(self) -> None:
        self._name = os.urandom(8).hex()

    def variables(self, request: Request) -> dict[str, str]:
        """Rehearsals share a folder if the script is given the same arguments and variables."""
        given = repr((request.target.words, request.python, request.variables, request.gpus, os.getcwd()))
        return {variables.MAPPED: f"{self._name}/{hashlib.sha256(ascii(given).encode()).hexdigest()[:16]}"}

    def remove(self) -> None:
        shutil.rmtree(folder() / "mapped" / self._name, ignore_errors=True)


def note_unprotected_use(cache: Path) -> None:
    """For a sandbox that cannot keep the script from editing a download."""
    (cache / _UNPROTECTED).touch()


def drop_edited_downloads(cache: Path) -> None:
    if not (cache / _UNPROTECTED).exists():
        return
    (cache / _UNPROTECTED).unlink(missing_ok=True)
    for blob in cache.glob("hub/*/blobs/*"):
        with suppress(FileNotFoundError):
            status = blob.lstat()
            if status.st_mode & stat.S_ISVTX and status.st_mtime != FROZEN_AT:
                blob.unlink()


def prune(cache: Path, env: Mapping[str, str]) -> None:
    limit_bytes = _limit_bytes(env)
    stamp = cache / "pruned"
    # Another check may be pruning too, and a cache that stays too large is no reason to stop this one.
    with suppress(OSError):
        if stamp.exists() and time.time() - stamp.stat().st_mtime < INTERVAL_S:
            return
        stamp.touch()
        entries = [entry for shelf in _SHELVES for entry in (cache / shelf).glob("[!.]*") if entry.is_dir()]
        measured = sorted((entry.stat().st_mtime, _disk_bytes(entry), entry) for entry in entries)
        total_bytes = sum(size_bytes for _, size_bytes, _ in measured)
        for used_at, size_bytes, entry in measured:
            if time.time() - used_at > IN_USE_S and (total_bytes > limit_bytes or _is_left_over(entry)):
                # Renamed first, so that a kill never leaves half an entry under its own name.
                shutil.rmtree(entry.rename(entry.with_name(f"{os.urandom(8).hex()}{PARTIAL}")))
                total_bytes -= size_bytes


def _is_left_over(entry: Path) -> bool:
    return entry.suffix == PARTIAL or entry.parent.name == "mapped"


def _limit_bytes(env: Mapping[str, str]) -> float:
    try:
        return float(env.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GIB) * 2**30
    except ValueError:
        raise OomlessError(f"{LIMIT_VARIABLE} must be a number of GiB, not {env[LIMIT_VARIABLE]!r}.") from None


def _disk_bytes(entry: Path) -> int:
    """Blocks, not lengths: placeholder files and links to the user's cache take next to no room."""
    total_bytes = 0
    for parent, _, names in os.walk(entry):
        for name in names:
            with suppress(FileNotFoundError):
                total_bytes += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total_bytes
