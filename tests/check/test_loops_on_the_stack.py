"""Which loops a running frame is found to be in. From Python 3.12 on, handlers lie at the end of the code."""

import contextlib
import sys

from oomless.child.fastforward import stack


def loops():
    return ["while" if loop.slot is None else "for" for loop in stack.loops_around(sys._getframe(1))]


def test_handler_in_a_for_loop_makes_no_while_loop():
    for _ in range(2):
        with contextlib.suppress(KeyError):
            raise KeyError
        assert loops() == ["for"]
    assert loops() == []


def test_while_loop_holds_its_handlers_and_not_the_code_after_it():
    turns = 0
    while turns < 3:
        turns += 1
        try:
            raise KeyError
        except KeyError:
            assert loops() == ["while"]
            continue
    assert loops() == []


def test_code_after_a_loop_that_only_a_handler_leaves_is_outside_it():
    items = iter(range(2))
    while True:
        try:
            next(items)
        except StopIteration:
            break
        for _ in range(2):
            assert loops() == ["while", "for"]
    assert loops() == []
