"""A package's module is rewritten like the user's code once a counter reaches it. At its import, that is too slow."""

import ast
import contextlib
import gc
import inspect
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType

from oomless.child.fastforward import rewrite
from oomless.child.fastforward.traced import is_users_package
from oomless.child.script import syntax

_FRAMEWORKS = ("lightning", "pytorch_lightning")  # whose counters are followed without it
_seen: set[object] = set()


def _key(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars, code.co_varnames


def _rewrite(name: str) -> bool:
    module = sys.modules[name]
    functions = [each for each in gc.get_referrers(vars(module)) if type(each) is FunctionType]
    if any(rewrite.is_rewritten(function.__code__) for function in functions):
        return False
    filename, source = inspect.getfile(module), inspect.getsource(module)
    codes = syntax.codes_in(rewrite.compile_packages(source, filename, ast.parse(source, filename)))
    twins = {_key(code): code for code in codes if code.co_name.isidentifier()}
    for function in (each for each in functions if each.__code__.co_filename == filename):
        function.__code__ = twins.get(_key(function.__code__), function.__code__)
    return True


def rewrite_those_of(names: Iterable[object]) -> bool:
    """Return whether one of these modules is rewritten from now on."""
    new, has_changed = {*names} - _seen, False
    _seen.update(new)
    for name in (each for each in new if is_users_package(each) and not str(each).startswith(_FRAMEWORKS)):
        with contextlib.suppress(KeyError, OSError, TypeError):  # one without a source
            has_changed |= _rewrite(str(name))
    return has_changed
