"""Which code is the user's own, and where in it the script stands."""

import ast
import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from oomless.common import user_code as files
from oomless.common.source_line import SourceLine
from oomless.protocol.plan import PLAN

# The parsed source of each of the user's files and notebook cells that has run.
trees: dict[str, ast.Module] = {}
# For a notebook cell, by its name in tracebacks: the notebook, and the cell's number.
cells: dict[str, tuple[str, int]] = {}
script_thread = threading.main_thread()  # a search's worker runs the script's function in another


def run_script_in(thread: threading.Thread) -> None:
    global script_thread
    script_thread = thread


def is_in_the_scripts_thread() -> bool:
    return threading.current_thread() is script_thread


def may_take_the_card(is_training: bool) -> bool:
    """A thread that trains while the main one waits becomes that, until the main one uses the card again."""
    thread, main = threading.current_thread(), threading.main_thread()
    if thread is main:
        run_script_in(main)
    elif is_training and (script_thread is main or not script_thread.is_alive()):
        frame = sys._current_frames().get(main.ident or 0)
        if frame is not None and frame.f_globals is vars(threading):
            run_script_in(thread)
    return thread is script_thread


def is_users_module(name: str, filename: str) -> bool:
    package = name.partition(".")[0]
    return (package == PLAN.package and package not in files.LIBRARIES) or files.is_users(filename, name)


def is_users(frame: FrameType) -> bool:
    return frame.f_code.co_filename in trees


def stack() -> Iterator[FrameType]:
    """Frames from the innermost out. Backward and loading run in other threads, on behalf of the script."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
    frame = None if is_in_the_scripts_thread() else sys._current_frames().get(script_thread.ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames() -> list[FrameType]:
    return [frame for frame in stack() if is_users(frame)]


def site(filename: str, line: int) -> SourceLine:
    path, cell = cells.get(filename, (filename, None))
    return SourceLine(path, line, cell)


def here() -> SourceLine | None:
    """The innermost line of the user's that is running."""
    return next((site(f.f_code.co_filename, f.f_lineno) for f in stack() if is_users(f)), None)


def place() -> str:
    """Return `here` for a sentence."""
    return str(here() or "library code")


@contextlib.contextmanager
def variables(frame: FrameType) -> Iterator[Any]:
    """A frame's own variables. Before Python 3.13 they are a copy, which must not keep their tensors alive."""
    names = frame.f_locals
    try:
        yield names
    finally:
        if _has_copied_variables(frame):
            names.clear()


def assign(frame: FrameType, name: str, value: object) -> None:
    with variables(frame) as names:
        if name not in names:
            frame.f_globals[name] = value
            return
        names[name] = value
        if _has_copied_variables(frame):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _has_copied_variables(frame: FrameType) -> bool:
    is_function = frame.f_code.co_flags & 1  # CO_OPTIMIZED
    return bool(is_function) and sys.version_info < (3, 13)


def lines_that_set(names: set[str]) -> dict[str, SourceLine]:
    """Where the user's source gives each of these settings a value: as a keyword, attribute, call or flag."""
    found = {}
    for filename, tree in trees.items():
        for node in ast.walk(tree):
            name = None
            if isinstance(node, ast.keyword):
                name = node.arg
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                name = node.attr
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                name = node.func.attr.rstrip("_")
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                name = node.value.removeprefix("--").replace("-", "_")
            is_default = isinstance(node, ast.Constant)
            if name in names and (name not in found or not is_default):
                found[name] = site(filename, node.lineno)  # type: ignore[attr-defined]
    return found
