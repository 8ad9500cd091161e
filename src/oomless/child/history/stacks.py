"""The stack of each allocation, as the real run would have it: with the user's frames, and none of ours."""

import bisect
import linecache
import os
import sys

from oomless.child.history.replay import Block, Entry
from oomless.child.script import user_code
from oomless.child.tracking.breakdown import now_us
from oomless.common.user_code import is_ours

Frame = tuple[str, int, str]  # file, line and function
Stack = tuple[Frame, ...]  # from the innermost out

_TORCH = os.sep + "torch" + os.sep
_LONGEST_TEXT = 160

# Autograd and loading allocate in threads of their own, while the script waits where the phase began.
_callers: list[tuple[int, Stack]] = []  # microseconds, and the script's stack from then on
_lent: dict[tuple[int, int], Stack] = {}  # by address and size, for such blocks of earlier steps


def note_caller() -> None:
    if user_code.is_in_the_scripts_thread():
        frames, frame = [], sys._getframe().f_back
        while frame is not None:
            frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        _callers.append((now_us(), tuple(frames)))


def begin_step() -> None:
    del _callers[:-1]


def _has_users_frame(frames: list[Entry]) -> bool:
    return any(frame["filename"] in user_code.trees for frame in reversed(frames))


def _caller_at(time_us: int) -> Stack:
    at = bisect.bisect_right(_callers, (time_us, ()))
    return _callers[at - 1][1] if at else ()


def remember(blocks: list[Block]) -> None:
    for block in blocks:
        if block.born_us is not None and block.until == float("inf") and not _has_users_frame(block.frames):
            _lent[block.address, block.requested_bytes] = _caller_at(block.born_us)


def _whole(frames: list[Entry], caller: Stack) -> Stack:
    own = ((frame["filename"], frame["line"], frame["name"]) for frame in frames)
    stack = (*own, *(() if _has_users_frame(frames) else caller))
    return tuple(frame for frame in stack if not is_ours(frame[0]))


def of_entry(entry: Entry) -> Stack:
    return _whole(entry.get("frames", []), _caller_at(entry["time_us"]))


def of_block(block: Block) -> Stack:
    if block.born_us is None:
        return _whole(block.frames, _lent.get((block.address, block.requested_bytes), ()))
    return _whole(block.frames, _caller_at(block.born_us))


def _source(frame: Frame | None) -> tuple[str, str] | None:
    if frame is None:
        return None
    filename, line, function = frame
    _, is_installed, within = filename.rpartition("-packages" + os.sep)
    place = f"{within}:{line}" if is_installed else str(user_code.site(filename, line))
    text = linecache.getline(filename, line).strip()[:_LONGEST_TEXT]
    return place if function == "<module>" else f"{place}, in {function}", text


def sources(stack: Stack) -> tuple[tuple[str, str] | None, tuple[str, str] | None]:
    """The place and text of the user's innermost line, and of the library's line within it that chose the operation."""
    at = next((at for at, frame in enumerate(stack) if frame[0] in user_code.trees), len(stack))
    inner = [frame for frame in stack[:at] if frame[2] not in ("_call_impl", "_wrapped_call_impl")]
    chooser = next((frame for frame in inner if _TORCH not in frame[0] and "threading" not in frame[0]), None)
    return _source(stack[at] if at < len(stack) else None), _source(chooser or next(iter(inner), None))
