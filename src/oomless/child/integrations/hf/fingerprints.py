"""`datasets` knows a cached `map` by its function's bytecode. It is shown the user's as written, not as rewritten."""

import ast
import collections
import functools
from types import CodeType
from typing import Any

from oomless.child.script import syntax, user_code
from oomless.runtime.hooks.patching import around


def _key(code: CodeType) -> tuple[object, ...]:
    return (
        code.co_name,
        code.co_firstlineno,
        code.co_varnames,
        frozenset(n for n in code.co_names if "oomless" not in n),
    )


@functools.cache
def _codes(tree: ast.Module, filename: str) -> dict[object, list[CodeType]]:
    found: dict[object, list[CodeType]] = collections.defaultdict(list)
    whole = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)  # it may be a cell
    for code in syntax.codes_in(whole):
        found[_key(code)].append(code)
    return found


def _as_written(value: Any) -> Any:
    """Lambdas on one line that cannot be told apart stay as they are, and so only miss the cache."""
    if type(value) is not CodeType or value.co_filename not in user_code.trees:
        return value
    alike = _codes(user_code.trees[value.co_filename], value.co_filename)[_key(value)]
    return alike[0] if len(alike) == 1 else value


def install(module: Any) -> None:
    @around(module.dill.detect, "nestedglobals")
    def names_used(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_as_written(code), *args, **kwargs)

    @around(module.Pickler, "save")
    def save(original: Any, pickler: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return original(pickler, _as_written(value), *args, **kwargs)
