"""Reads the process tree from /proc."""

import os


def _stat_fields(pid: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The command's name comes before these fields, and may hold spaces and brackets.
            return file.read(4096).rpartition(b")")[2].split()
    except OSError:
        return []


def descendants(ancestor: int) -> list[int]:
    """The live processes below one, parents first."""
    children: dict[int, list[int]] = {}
    dead = set()
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat_fields(name)):
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            children.setdefault(parent, []).append(int(name))
            # A process whose main thread has left shows as a zombie while its other threads run on.
            if state in (b"Z", b"X") and threads <= 1:
                dead.add(int(name))
    found = children.pop(ancestor, [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return [pid for pid in found if pid not in dead]
