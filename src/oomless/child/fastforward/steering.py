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
from oomless.child.fastforward.timers import timers
from oomless.child.fastforward.traced import Cut, TracedInt, apply, is_tracing, site_of, tape
from oomless.child.fastforward.trims import trims
from oomless.child.process import taint
from oomless.child.script import selections, user_code
from oomless.child.script.unknown_flow import tainted
from oomless.protocol.channel import channel
from oomless.runtime.hooks.patching import relay, tracing

__all__ = ["branch", "is_tracing", "made", "mask", "operand", "part", "puller", "result", "sliced", "truth", "widened"]
__all__ += ["any_cut", "cut", "impatient", "left", "ranked", "side", "term", "top", "total", "trimmed"]

skimmer: Any = None  # set once torch is imported


def _is_steered() -> bool:
    return not tracing.is_under_way() and tape.has_begun and user_code.is_in_the_scripts_thread()


def top() -> bool:
    if _is_steered():
        skimmer.at_top(sys._getframe(1))
    return True


def any_cut() -> type[BaseException]:
    return Cut


def cut() -> object:
    """Return what a loop's own handler catches."""
    return Cut if _is_steered() and sys.exc_info()[0] is Cut and skimmer.catches(sys._getframe(1)) else ()


def left() -> None:
    if _is_steered():
        skimmer.at_exit(sys._getframe(1))


@relay
def branch(test: object, line: int) -> object:
    if tracing.is_under_way() or not user_code.is_users(frame := sys._getframe(1)):
        return test
    return branches.decide(frame.f_code.co_filename, line, bool(test))


@relay
def term(test: object, line: int, at: int) -> object:
    """One of several that a training loop's `while` asks for."""
    if tracing.is_under_way() or not user_code.is_users(frame := sys._getframe(1)):
        return test
    return branches.decide_term(frame.f_code.co_filename, line, at, bool(test))


def side(value: Any) -> object:
    """Of a comparison that `ranked` is given next."""
    if not tracing.is_under_way() and tainted.line_count:
        branches.note_side(value)
    return value


@relay
def ranked(outcome: object, at: selections.Position, is_in_training: bool) -> object:
    if tracing.is_under_way() or not (tainted.line_count or hasattr(outcome, "is_cuda")):
        return outcome
    return branches.rank(sys._getframe(1).f_code.co_filename, at, outcome, is_in_training)


def impatient(outcome: object) -> object:
    """Of a package's test whether it has waited long enough for a better score."""
    if tracing.is_under_way() or not (taint.is_marked() and outcome):
        return outcome
    package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
    channel.caveat(f"{package} waits for a score to improve, which a rehearsal does not compute. Training went on.")
    return False


def result(value: object, form: str, key: Hashable, *operands: object) -> object:
    from oomless.child.fastforward.expressions import expressions

    return expressions.follow(sys._getframe(1), value, form, key, operands)


def part(key: Hashable) -> object:
    from oomless.child.fastforward.expressions import expressions

    return expressions.part(key)


@relay
def operand(value: object, site: str, is_tested: bool) -> object:
    if not is_tracing():
        return value
    from oomless.child.fastforward.hidden import hidden_counters

    return hidden_counters.read(value, site, is_tested)


def puller(method: Any) -> object:
    if not tape.has_begun or tracing.is_under_way():
        return method
    from oomless.child.fastforward.pulls import pulls

    return pulls.method(method, sys._getframe(1))


def sliced(items: Any) -> object:
    if not tape.has_begun or tracing.is_under_way():
        return items
    from oomless.child.fastforward.pulls import pulls

    return pulls.iterator(items, sys._getframe(1))


def trimmed(bound: Any) -> object:
    """Of a slice that is deleted."""
    if is_tracing():
        trims.note(site_of(sys._getframe(1)), bound)
    return bound


def truth(value: Any) -> object:
    """Whether a list is empty is a test of its length."""
    if not is_tracing() or not isinstance(value, (list, collections.deque)):
        return value
    from oomless.child.fastforward import scalars

    return scalars.length(value)


def total(value: Any, bank: Any) -> object:
    if not is_tracing():
        return value
    from oomless.child.fastforward import scalars

    return scalars.total(value, bank)


def widened(value: object, target: object) -> object:
    """In `size *= step`, a float would take the counter for a plain number."""
    is_lost = type(target) is float and type(value) is TracedInt
    return apply(sys._getframe(1), float, "float({})", value) if is_lost else value


def mask(value: Any, at: selections.Position) -> object:
    is_on_host = getattr(value, "ndim", 0) and getattr(value, "is_cpu", True)
    if not is_on_host or tracing.is_under_way() or not user_code.is_users(frame := sys._getframe(1)):
        return value
    if not selections.is_unknown(frame.f_code.co_filename, at):
        return value
    from oomless.child.device import assumptions

    assumptions.note_largest_shape("nonzero")
    return value | True


def made(value: Any) -> object:
    """Return a date or a random generator that can be followed in place of one of native code's."""
    if tracing.is_under_way():
        return value
    if type(value) is datetime.datetime and clock.has_started:
        from oomless.child.fastforward import moments

        return moments.on_the_loops_clock(value)
    if isinstance(value, threading.Timer):
        timers.events.add(value.finished)
    return generators.followed(value)
