"""The RAM that the real run would take: what this process has resident, and what it only pretends to hold."""

import ctypes
import os
import resource
import weakref
from typing import Any

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_pretended_bytes = 0
_peak_bytes = 0
_highest_resident_bytes = 0
# Of tensors on the host that came from the card or are placeholders. Their sum shows a leak without the heap's noise.
followed_bytes = 0
latest: "weakref.ref[Any] | None" = None  # of those storages


def return_large_blocks() -> None:
    """Have glibc map each large block on its own, and so give it back when it is freed.

    On the heap, the records of a batch that stays on the card settle in the block that its host copy has left, and the
    next batch takes a new one. A rehearsal would so come to take RAM in proportion to what is on the card.
    """
    trim_threshold, mmap_threshold = -1, -3  # as malloc.h numbers them
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 20)
    ctypes.CDLL(None).mallopt(trim_threshold, 32 << 20)


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * _PAGE_BYTES


def count_unmapped(parents_bytes: int) -> None:
    """A fork is not charged for the libraries' pages that its parent had read. The real run would be."""
    global _pretended_bytes, _highest_resident_bytes
    _pretended_bytes += max(parents_bytes - resident_bytes(), 0)
    _highest_resident_bytes = 0


def peak_bytes() -> int:
    """Called at each change in what is pretended, so that a new high in the resident size belongs to this stretch."""
    global _peak_bytes, _highest_resident_bytes
    highest_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if highest_bytes > _highest_resident_bytes:
        own_bytes = _highest_resident_bytes = highest_bytes
    else:
        own_bytes = resident_bytes() if highest_bytes + _pretended_bytes > _peak_bytes else 0
    _peak_bytes = max(_peak_bytes, own_bytes + _pretended_bytes)
    return _peak_bytes


def _change(size_bytes: int, is_pretended: bool, is_followed: bool) -> None:
    global _pretended_bytes, followed_bytes
    followed_bytes += size_bytes if is_followed else 0
    if is_pretended:
        peak_bytes()
        _pretended_bytes += size_bytes


def count(size_bytes: int, owner: Any, is_pretended: bool = True, is_followed: bool = True) -> None:
    """These bytes are held for as long as `owner` lives."""
    global latest
    latest = weakref.ref(owner) if is_followed else latest
    _change(size_bytes, is_pretended, is_followed)
    weakref.finalize(owner, _change, -size_bytes, is_pretended, is_followed).atexit = False
