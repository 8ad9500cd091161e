"""Code that reports its operations must do just what it did: the same results, and each operand once and in order."""

import ast
import copy

import pytest

from oomless.child.fastforward import operations

EXPRESSIONS = [
    "seen(1) < seen(0) < unbound",
    "seen(0) < seen(1) <= seen(2) != seen(3)",
    "seen(0) and unbound or not seen(2)",
    "f'{seen(1.5)!r:>{seen(9)}} {{}} {seen(2)=}'",
    "seen(max)(*seen([1, 2]), **seen({'key': None}))",
    "seen([0, 1, 2, 3])[seen(1) : -seen(1)][::-1]",
    "seen({(1, 2): 3})[seen(1), seen(2)]",
    "(n := seen(2)) * n + (seen(3) if seen(0) else seen(4))",
    "[seen(a) + 1 for a in seen(range(3)) if seen(a)][0].real",
    "(lambda a=seen(1): a + seen(2))()",
]


def run(node):
    log, parts = [], {}

    def result(value, form, key, *operands):
        assert form.count("{}") == len(operands)
        parts[key] = value
        return value

    names = {"seen": lambda value: log.append(value) or value, "__oomless_is_tracing__": lambda: True}
    names |= {"__oomless_result__": result, "__oomless_part__": lambda key: parts.pop(key, None)}
    return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "test", "eval"), names), log, bool(parts)


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_reported_expression_runs_as_it_was_written(source):
    written = ast.parse(source, mode="eval").body
    value, log, _ = run(written)
    assert run(operations.reported(copy.deepcopy(written))) == (value, log, True)
