"""What the rewritten code calls."""

import datetime
import functools
import sys
from typing import Any

from oomless.child.fastforward import calls, generators
from oomless.child.fastforward.branches import branches
from oomless.child.fastforward.clock import clock
from oomless.child.fastforward.traced import tape
from oomless.child.script import user_code
from oomless.runtime.hooks.patching import relay

__all__ = ["branch", "callee", "members", "now", "operand", "table"]


@relay
def branch(test: object, line: int) -> object:
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return test
    frame = sys._getframe(1)
    return branches.decide(frame.f_code.co_filename, line, bool(test)) if user_code.is_users(frame) else test


def _is_compiling() -> bool:
    return bool(getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)())


def _is_following() -> bool:
    return not _is_compiling() and clock.has_started


def callee(function: Any) -> Any:
    if _is_compiling():
        return function
    if isinstance(function, type) and function in generators.followed_kinds:
        return generators.followed_kinds[function]
    if not tape.turn:
        return function
    from oomless.child.fastforward import moments

    return moments.span if function is datetime.timedelta else functools.partial(calls.call, function)


def members(container: Any) -> Any:
    is_array = _is_following() and type(container).__module__ == "numpy"
    return calls.Members(container) if is_array else container


def table(value: object) -> object:
    if not _is_following():
        return value
    from oomless.child.fastforward import tables

    return tables.watched(value)


@relay
def operand(value: object, site: str) -> object:
    if not _is_following():
        return value
    from oomless.child.fastforward.hidden import hidden_counters

    return hidden_counters.read(value, site)


def now(value: object) -> object:
    if type(value) is not datetime.datetime or not _is_following():
        return value
    from oomless.child.fastforward import moments

    return moments.on_the_loops_clock(value)
