"""What the rewritten code calls."""

import collections
import datetime
import sys
import threading
from collections.abc import Hashable
from typing import Any

from oomless.child.fastforward import generators
from oomless.child.fastforward.branches import branches
from oomless.child.fastforward.clock import clock
from oomless.child.fastforward.traced import tape
from oomless.child.script import user_code
from oomless.runtime.hooks.patching import relay, tracing

__all__ = ["branch", "is_tracing", "made", "operand", "part", "result", "truth"]


@relay
def branch(test: object, line: int) -> object:
    if tracing.is_under_way() or not user_code.is_users(frame := sys._getframe(1)):
        return test
    return branches.decide(frame.f_code.co_filename, line, bool(test))


def is_tracing() -> object:
    return not tracing.is_under_way() and tape.turn and threading.current_thread() is user_code.script_thread


def result(value: object, form: str, key: Hashable, *operands: object) -> object:
    from oomless.child.fastforward.expressions import expressions

    return expressions.follow(sys._getframe(1), value, form, key, operands)


def part(key: Hashable) -> object:
    from oomless.child.fastforward.expressions import expressions

    return expressions.part(key)


@relay
def operand(value: object, site: str) -> object:
    if not is_tracing():
        return value
    from oomless.child.fastforward.hidden import hidden_counters

    return hidden_counters.read(value, site)


def truth(value: Any) -> object:
    """Whether a list is empty is a test of its length."""
    if not is_tracing() or not isinstance(value, (list, collections.deque)):
        return value
    from oomless.child.fastforward import scalars

    return scalars.length(value)


def made(value: Any) -> object:
    """Return a date or a random generator that can be followed in place of one of native code's."""
    if tracing.is_under_way():
        return value
    if type(value) is datetime.datetime and clock.has_started:
        from oomless.child.fastforward import moments

        return moments.on_the_loops_clock(value)
    return generators.followed(value)
