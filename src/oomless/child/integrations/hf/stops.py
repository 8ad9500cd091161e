"""Why a callback stops Trainer. A limit on steps or time holds in a rehearsal too, and a test of a metric does not."""

import ast
import re
import sys
from types import FrameType
from typing import Any

from oomless.child.script import syntax, user_code

_PROGRESS = {"global_step", "epoch", "num_input_tokens_seen", "total_flos", "time", "monotonic", "perf_counter", "now"}
_SCORES = re.compile("logs?|metrics?|kwargs|log_history|.*(best|loss|score).*")


def _is_a_limit(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return all(map(_is_a_limit, test.values))
    words = syntax.words(test)
    return not words.isdisjoint(_PROGRESS) and not any(_SCORES.fullmatch(str(word)) for word in words)


def _is_under_limits(frame: FrameType) -> bool:
    around = syntax.statements_around(frame.f_code.co_filename, frame.f_lineno)
    tests = [each.test for each in around if isinstance(each, ast.If)]
    tests += [each.value for each in around[-1:] if isinstance(each, ast.Assign) and not tests]
    return bool(tests) and all(map(_is_a_limit, tests))


class Stops:
    def __init__(self, control_class: Any) -> None:
        self.is_by_a_limit = False  # the latest

        def assign(control: Any, name: str, value: Any) -> None:
            if name == "should_training_stop" and value and not vars(control).get(name):
                self.is_by_a_limit = user_code.is_users(frame := sys._getframe(1)) and _is_under_limits(frame)
            object.__setattr__(control, name, value)

        control_class.__setattr__ = assign
