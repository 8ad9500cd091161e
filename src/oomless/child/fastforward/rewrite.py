"""Compile the user's code so that the tests in its training loops, and calls that would lose a trace, use `steering`.

Lines stay as they are. So does what may prepare data: `datasets` knows a cached `map` by its function's bytecode.
"""

import ast
import builtins
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from oomless.child import forking
from oomless.child.fastforward import generators, steering
from oomless.child.fastforward.clock import clock
from oomless.child.script import syntax, user_code

_NEVER_STEERED = {"forward", "__getitem__", "__iter__"}  # their loops are part of a step
_HOOK = re.compile(r"^on_|step|loss|lr|^forward$|^__(getitem|iter)__$")


def _through(name: str, value: ast.expr, *constants: int | str) -> ast.expr:
    function = ast.Name(f"__oomless_{name}__", ast.Load())
    return ast.copy_location(ast.Call(function, [value, *map(ast.Constant, constants)], []), value)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str) -> None:
        self._filename, original = filename, user_code.trees[filename]
        nodes = list(ast.walk(original))
        loops = [n for n in nodes if isinstance(n, (ast.For, ast.While)) and syntax.may_use_the_gpu(n, original)]
        self._steered = {(loop.lineno, loop.col_offset) for loop in loops}
        self._depth = 0
        self._numeric = {"int", "float", "math", "np", "numpy"}
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "math")
        self._numeric |= {alias.asname or alias.name for node in imports for alias in node.names}
        # In a file that maps data, only these functions are taken to run in a step: those it calls, and hooks.
        self._may_map = self._maps = any(isinstance(n, ast.Attribute) and n.attr in ("map", "filter") for n in nodes)
        self._in_steps = {syntax.called_name(node) for loop in loops for node in syntax.reach(loop, original)}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_scripted = any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        if node.name in _NEVER_STEERED:
            self._steered -= {(each.lineno, each.col_offset) for each in ast.walk(node) if isinstance(each, ast.stmt)}
        if not is_scripted:
            outside, self._depth = (self._depth, self._may_map), 0
            self._may_map = self._maps and node.name not in self._in_steps and not _HOOK.search(node.name)
            self.generic_visit(node)
            self._depth, self._may_map = outside
        return node

    def _visit_loop(self, node: syntax.Loop) -> ast.AST:
        is_steered = (node.lineno, node.col_offset) in self._steered
        self._depth += is_steered
        self.generic_visit(node)
        if isinstance(node, ast.While):
            self._watch_operands(node.test)
        self._depth -= is_steered
        return node

    visit_For = visit_While = _visit_loop

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        self._watch_operands(node.test)
        if self._depth:
            node.test = _through("branch", node.test, node.lineno)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        self._watch_operands(node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        owner = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        name, is_in_a_step = syntax.called_name(node), self._depth or not self._may_map
        is_numeric = getattr(owner, "id", None) in self._numeric and node.args
        if is_in_a_step and (is_numeric or name in ("timedelta", "RandomState")):
            node.func = _through("callee", node.func)
        if (
            is_in_a_step
            and name in ("list", "tuple")
            and node.args
            and isinstance(items := node.args[0], ast.GeneratorExp)
        ):
            node.args[0] = ast.copy_location(ast.ListComp(items.elt, items.generators), items)  # which is within reach
        return _through("now", node) if getattr(node.func, "attr", None) in ("now", "utcnow") else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if self._depth and isinstance(node.ctx, ast.Load) and isinstance(node.slice, (ast.Name, ast.BinOp)):
            node.value = _through("table", node.value)
        return node

    def _watch_operands(self, test: ast.expr) -> None:
        if not self._depth:
            return
        if isinstance(test, ast.Compare) and not any(isinstance(op, (ast.Is, ast.IsNot)) for op in test.ops):
            test.left, *test.comparators = map(self._watched, (test.left, *test.comparators))
            if isinstance(test.ops[-1], (ast.In, ast.NotIn)):
                test.comparators[-1] = _through("members", test.comparators[-1])
        elif isinstance(test, ast.BinOp):
            self._watched(test)
        elif isinstance(test, (ast.BoolOp, ast.UnaryOp)):
            for part in test.values if isinstance(test, ast.BoolOp) else [test.operand]:
                self._watch_operands(part)

    def _watched(self, part: ast.expr) -> ast.expr:
        if isinstance(part, ast.BinOp):
            part.left, part.right = self._watched(part.left), self._watched(part.right)
        elif isinstance(part, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)):
            return _through("operand", part, f"{self._filename}:{part.lineno}:{part.col_offset}")
        return part


def rewritten(tree: ast.Module, filename: str) -> ast.Module:
    """Return the tree to compile in place of this one, which is changed. `user_code.trees` must have the original."""
    return ast.fix_missing_locations(forking.with_waiting_point(_Rewriter(filename).visit(tree)))


def compile_users(source: str | bytes, filename: str) -> CodeType:
    user_code.trees[filename] = ast.parse(source, filename)
    code: CodeType = compile(rewritten(ast.parse(source, filename), filename), filename, "exec", dont_inherit=True)
    return code


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Neither reads nor writes cached bytecode: the user's own runs must never find ours.
        return compile_users(self.get_data(self.path), self.path)


class _Finder(PathFinder):
    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and type(spec.loader) is SourceFileLoader and user_code.is_users_module(fullname, spec.loader.path):
            spec.loader = _Loader(fullname, spec.loader.path)
        return spec


def install() -> None:
    clock.install()  # before the script can say `from time import time`
    generators.install()
    for name in steering.__all__:  # functions, since torch.compile takes no other object among the builtins
        setattr(builtins, f"__oomless_{name}__", getattr(steering, name))
    sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
