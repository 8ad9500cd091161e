"""Compile the user's code so that its training loops' tests, and what may be computed from a counter, use `steering`.

Lines stay as they are.
"""

import ast
import builtins
import copy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, TypeGuard

from oomless.child import forking
from oomless.child.fastforward import generators, operations, queues, steering
from oomless.child.fastforward.clock import clock
from oomless.child.fastforward.operations import through
from oomless.child.fastforward.timers import timers
from oomless.child.fastforward.traced import is_users_package
from oomless.child.script import maps, patience, rankings, selections, syntax, user_code

_NEVER_STEERED = {"forward", "__getitem__", "__iter__"}  # their loops are part of a step
_MAKERS = ("now", "utcnow", "default_rng", "Generator", "RandomState", "Timer")
_PULLS = ("__next__", "get", "readline", "fetchone", "fetchmany", "seek")
_EXPRESSIONS = ("value", "test", "iter", "subject", "body", "elt", "key")  # the fields that may hold one to follow
_DEEPEST_SKIMMED = 4  # of loops within loops; Python compiles no more than 20 nested blocks
_HOLDERS = (ast.stmt, *operations.SCOPES)
_REPEATING = (ast.For, ast.While, ast.FunctionDef, ast.AsyncFunctionDef, *operations.SCOPES)


def _catches_all(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in ast.unparse(handler.type)


def _handler(name: str, statement: ast.stmt, at: ast.AST) -> ast.ExceptHandler:
    return ast.copy_location(ast.ExceptHandler(through(name, at=at), None, [ast.copy_location(statement, at)]), at)


def _skimmable(loop: syntax.Loop) -> ast.stmt:
    """Tell `skimming` of each turn and of the end, and go on after a step that it cuts off."""
    loop.body = [ast.copy_location(ast.Try(loop.body, [_handler("cut", ast.Continue(), at=loop)], [], []), loop)]
    if isinstance(loop, ast.While):
        loop.test = ast.copy_location(ast.BoolOp(ast.And(), [through("top", at=loop), loop.test]), loop)
    else:
        loop.body.insert(0, ast.copy_location(ast.Expr(through("top", at=loop)), loop))
    end = ast.copy_location(ast.Expr(through("left", at=loop)), loop)
    return ast.copy_location(ast.Try([loop], [], [], [end]), loop)


def _divides_a_count(node: ast.AST) -> TypeGuard[ast.BinOp]:
    """A tensor's size must stay that of the tensor, and what is tested is watched already."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, (ast.FloorDiv, ast.Mod)):
        return False
    words = (getattr(each, "attr", getattr(each, "id", None)) for each in ast.walk(node.left))
    return {"shape", "size", "numel", "len", "__oomless_operand__"}.isdisjoint(words)


def _summed(items: ast.expr) -> ast.expr | None:
    """Return a copy of the place that they are made from one by one, as in `len(each) for each in bank.values()`."""
    if isinstance(items, (ast.GeneratorExp, ast.ListComp)) and len(items.generators) == 1:
        return None if items.generators[0].ifs else _summed(items.generators[0].iter)
    if isinstance(items, ast.Call) and (name := syntax.called_name(items)) in ("map", "values", "items"):
        return _summed(items.args[-1] if name == "map" and items.args else getattr(items.func, "value", items.func))
    return copy.deepcopy(items) if syntax.is_place(items) else None


def _yields_by_number(loop: ast.For) -> bool:
    is_counted = isinstance(loop.target, ast.Name) and syntax.called_name(loop.iter) == "range"
    return is_counted and any(isinstance(node, ast.Yield) for node in ast.walk(loop))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str, original: ast.Module) -> None:
        self._filename, self._masks = filename, selections.masks(original)
        is_users = original is user_code.trees.get(filename)
        self._rankings = rankings.of(original) if is_users else {}
        self._tests_of_patience = set() if is_users else patience.tests_in(original)
        loops = (node for node in syntax.nodes_of(original) if isinstance(node, syntax.Loop))
        self._steered = {(loop.lineno, loop.col_offset) for loop in loops if syntax.may_use_the_gpu(loop, original)}
        self._depth = 0  # in those loops
        self._is_in_a_function = False
        self._nesting = 0  # in anything that can run more than once
        self._imports_numba = "numba" in syntax.imported(original)  # which compiles a function's bytecode

    def visit(self, node: ast.AST) -> Any:
        may_repeat = isinstance(node, _REPEATING)
        self._nesting += may_repeat
        visited = super().visit(node)
        if isinstance(node, _HOLDERS) and (self._depth or (self._nesting and not self._imports_numba)):
            for name in _EXPRESSIONS:
                if isinstance(expression := getattr(node, name, None), ast.expr):
                    setattr(node, name, self._reported(expression, is_a_test=name == "test"))
            for clause in getattr(node, "generators", ()):
                clause.iter, *clause.ifs = map(self._reported, (clause.iter, *clause.ifs))
        self._nesting -= may_repeat
        return visited

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if node.name in _NEVER_STEERED:
            self._steered -= {(each.lineno, each.col_offset) for each in ast.walk(node) if isinstance(each, ast.stmt)}
        if not any("jit" in ast.unparse(decorator) for decorator in node.decorator_list):
            outside = self._depth, self._is_in_a_function
            self._depth, self._is_in_a_function = 0, True
            self.generic_visit(node)
            self._depth, self._is_in_a_function = outside
        return node

    def _visit_loop(self, node: syntax.Loop) -> ast.AST:
        is_steered = (node.lineno, node.col_offset) in self._steered
        self._depth += is_steered
        if isinstance(node, ast.While):
            node.test = self._watched_test(node.test)
            if is_steered and isinstance(test := node.test, ast.BoolOp) and isinstance(test.op, ast.And):
                test.values = [through("term", each, node.lineno, at, at=each) for at, each in enumerate(test.values)]
        self.generic_visit(node)
        self._depth -= is_steered
        if isinstance(node, ast.For) and not is_steered and not self._imports_numba and _yields_by_number(node):
            counter = self._watched(ast.copy_location(ast.Name(ast.unparse(node.target), ast.Load()), node.target))
            node.body.insert(0, ast.copy_location(ast.Assign([node.target], counter), node))
        return _skimmable(node) if is_steered and self._depth < _DEEPEST_SKIMMED and not self._imports_numba else node

    visit_For = visit_While = _visit_loop

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if not self._imports_numba and any(_catches_all(handler) for handler in node.handlers):
            node.handlers.insert(0, _handler("any_cut", ast.Raise(), at=node.handlers[0]))
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        node.test = self._watched_test(node.test)
        self.generic_visit(node)
        if self._depth:
            node.test = through("branch", node.test, node.lineno, at=node.test)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        node.test = self._watched_test(node.test)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        at, ranked = (node.lineno, node.col_offset), self._ranked(node)
        if at in self._tests_of_patience and not self._imports_numba:
            return through("impatient", ranked, at=node)
        return through("mask", ranked, at, at=node) if at in self._masks and not self._imports_numba else ranked

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if self._depth and isinstance(node.target, ast.Name):
            node.value = through("widened", node.value, ast.Name(node.target.id, ast.Load()), at=node.value)
        return node

    def visit_Delete(self, node: ast.Delete) -> ast.AST:
        self.generic_visit(node)
        for part in (getattr(target, "slice", None) for target in node.targets if not self._imports_numba):
            if isinstance(part, ast.Slice):
                part.lower, part.upper = (
                    each and through("trimmed", each, at=each) for each in (part.lower, part.upper)
                )
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = syntax.called_name(node)
        is_a_sum = getattr(node.func, "id", None) == "sum" and not self._imports_numba
        bank = _summed(node.args[0]) if is_a_sum and node.args else None
        self.generic_visit(node)
        if bank is not None:
            return through("total", node, bank, at=node)
        if name in ("list", "tuple") and node.args and isinstance(items := node.args[0], ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(items.elt, items.generators), items)  # which is within reach
        if name == "islice" and node.args and syntax.is_place(node.args[0]):
            node.args[0] = through("sliced", node.args[0], at=node)
        if name in _PULLS and isinstance(node.func, ast.Attribute) and (name != "get" or not node.args):
            node.func = through("puller", node.func, at=node)
        return through("made", node, at=node) if name in _MAKERS else self._ranked(node)

    def _ranked(self, test: rankings.Comparison) -> ast.expr:
        at = test.lineno, test.col_offset
        ranking = None if self._imports_numba else self._rankings.get(at)
        if ranking is None or not ranking.is_of(test):
            return test
        if not ranking.has_a_float:
            sides = [through("side", each, at=each) for each in rankings.sides(test)]
            if isinstance(test, ast.Call):
                test.args = sides
            else:
                test.left, *test.comparators = sides
        return through("ranked", test, at, self._depth > 0, at=test)

    def _reported(self, expression: ast.expr, is_a_test: bool = False) -> ast.expr:
        def with_hidden_counters(twin: ast.expr) -> ast.expr:
            """What is tested or divided in a training loop, or in a function that a step may call."""
            if not (self._depth or self._is_in_a_function):
                return twin
            twin = self._with_operands(twin) if is_a_test and not self._depth else twin  # a loop's tests have theirs
            for node in operations.outside_scopes(twin):
                if isinstance(node, ast.IfExp) and not self._depth:
                    node.test = self._with_operands(node.test)
                elif _divides_a_count(node):
                    node.left = self._watched(node.left, is_tested=False)
            return twin

        return operations.reported(expression, with_hidden_counters)

    def _watched_test(self, test: ast.expr) -> ast.expr:
        return self._with_operands(test) if self._depth else test

    def _with_operands(self, test: ast.expr) -> ast.expr:
        """Each may be a counter that is out of reach."""
        if isinstance(test, ast.Compare) and not any(isinstance(op, (ast.Is, ast.IsNot)) for op in test.ops):
            test.left, *test.comparators = map(self._watched, (test.left, *test.comparators))
        elif isinstance(test, ast.Call) and syntax.called_name(test) == "__oomless_ranked__":
            test.args[0] = self._with_operands(test.args[0])
        elif isinstance(test, ast.BoolOp):
            test.values = list(map(self._with_operands, test.values))
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self._with_operands(test.operand)
        elif isinstance(test, (ast.Name, ast.Attribute)):
            return through("truth", test, at=test)
        return self._watched(test) if isinstance(test, ast.BinOp) else test

    def _watched(self, part: ast.expr, is_tested: bool = True) -> ast.expr:
        if isinstance(part, ast.BinOp):
            part.left, part.right = self._watched(part.left, is_tested), self._watched(part.right, is_tested)
        elif isinstance(part, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)):
            return through("operand", part, f"{self._filename}:{part.lineno}:{part.col_offset}", is_tested, at=part)
        return part


def rewritten(tree: ast.Module, filename: str) -> ast.Module:
    """Return the tree to compile in place of this one, which is changed. `user_code.trees` must have the original."""
    if (original := maps.spelled_out(user_code.trees[filename])) is not user_code.trees[filename]:
        user_code.trees[filename], tree = original, syntax.copied(original)
    return ast.fix_missing_locations(forking.with_waiting_point(_Rewriter(filename, original).visit(tree)))


def compile_users(source: str | bytes, filename: str) -> CodeType:
    user_code.trees[filename] = ast.parse(source, filename)
    code: CodeType = compile(rewritten(ast.parse(source, filename), filename), filename, "exec", dont_inherit=True)
    return code


def compile_packages(source: str | bytes, filename: str, original: ast.Module) -> CodeType:
    tree = _Rewriter(filename, original).visit(ast.parse(source, filename))
    code: CodeType = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
    return code


def is_rewritten(code: CodeType) -> bool:
    return any(name.startswith("__oomless_") for name in code.co_names)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Neither reads nor writes cached bytecode: the user's own runs must never find ours.
        return compile_users(self.get_data(self.path), self.path)


class _PackageLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """A module with a training loop or early stopping is rewritten too, though it does not become the user's."""
        if b"backward(" in (source := self.get_data(self.path)) or b"patience" in source:
            original = ast.parse(source, self.path)
            loops = (node for node in syntax.nodes_of(original) if isinstance(node, syntax.Loop))
            calls = (syntax.called_name(node) for loop in loops for node in syntax.reach(loop, original))
            if "backward" in calls or patience.tests_in(original):
                return compile_packages(source, self.path, original)
        return super().get_code(fullname)


class _Finder(PathFinder):
    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            if user_code.is_users_module(fullname, spec.loader.path):
                spec.loader = _Loader(fullname, spec.loader.path)
            elif is_users_package(fullname):
                spec.loader = _PackageLoader(fullname, spec.loader.path)
        return spec


def install() -> None:
    clock.install()  # before the script can say `from time import time`
    timers.install()
    generators.install()
    queues.install()
    for name in steering.__all__:  # functions, since torch.compile takes no other object among the builtins
        setattr(builtins, f"__oomless_{name}__", getattr(steering, name))
    sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
