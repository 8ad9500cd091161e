"""What a loop's source says about it."""

import ast
import functools
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import TypeGuard, TypeVar

from oomless.child.script import user_code

Loop = ast.For | ast.While
_Node = TypeVar("_Node", bound=ast.AST)
_RANKS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_SWITCHES = ("requires_grad_", "train", "eval")
_TRAINING_CALL = re.compile(r"^(backward|step)$|train_|_train|^train\w|training_step|_epoch")


def called_name(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", None)


def copied(node: _Node) -> _Node:
    twin: _Node = pickle.loads(pickle.dumps(node))  # several times as fast as `deepcopy`
    return twin


@functools.cache
def nodes_of(tree: ast.AST) -> list[ast.AST]:
    return list(ast.walk(tree))


@functools.cache
def functions(tree: ast.Module) -> dict[str, list[ast.FunctionDef]]:
    found: dict[str, list[ast.FunctionDef]] = {}
    for node in nodes_of(tree):
        if isinstance(node, ast.FunctionDef):
            found.setdefault(node.name, []).append(node)
    return found


@functools.cache
def reach(loop: ast.stmt, tree: ast.Module) -> list[ast.AST]:
    """The loop's nodes, and those of the functions in its file that it may call."""
    nodes: list[ast.AST] = []
    waiting: list[ast.AST] = [loop]
    seen = set()
    while waiting:
        for node in ast.walk(waiting.pop()):
            nodes.append(node)
            name = called_name(node)
            if name is not None and name not in seen:
                seen.add(name)
                waiting += functions(tree).get(name, [])
    return nodes


@functools.cache
def trains(loop: ast.stmt, tree: ast.Module) -> bool:
    def is_training_call(node: ast.AST) -> bool:
        name = called_name(node) or ""
        return bool(_TRAINING_CALL.search(name)) or (name in ("train", "fit") and bool(getattr(node, "args", None)))

    return any(map(is_training_call, reach(loop, tree)))


def may_use_the_gpu(loop: Loop, tree: ast.Module) -> bool:
    if trains(loop, tree):
        return True
    header = ast.unparse(loop.target) + ast.unparse(loop.iter) if isinstance(loop, ast.For) else ""
    calls = {called_name(node) for node in ast.walk(loop)}
    return bool(re.search("loader|epoch", header, re.IGNORECASE) or calls & {"model", "net", "cuda", "argmax"})


@functools.cache
def loops_around(filename: str, line: int) -> list[Loop]:
    """The loops that hold a line, from the innermost out, within its own function."""
    found: list[Loop] = []
    for node in _holding(user_code.trees[filename], line):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            found.clear()
        elif isinstance(node, (ast.For, ast.While)):
            found.insert(0, node)
    return found


@functools.cache
def is_summed(code: CodeType) -> bool:
    """Return whether this is a generator expression of the user's that `sum`, `min` or `max` is called on."""
    calls = (node for node in ast.walk(user_code.trees[code.co_filename]) if isinstance(node, ast.Call) and node.args)
    folded = (call.args[0] for call in calls if called_name(call) in ("sum", "min", "max"))
    lines = {each.lineno for each in folded if isinstance(each, ast.GeneratorExp)}
    return code.co_name == "<genexpr>" and code.co_firstlineno in lines


def _is_a_switch(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) in _SWITCHES
    return is_stored(node) and getattr(node, "attr", None) == "requires_grad"


@functools.cache
def switches_training(code: CodeType) -> bool:
    """Return whether this function of the user's, or one that it calls in its file, freezes weights or sets a mode."""
    tree = user_code.trees[code.co_filename]
    nodes = (node for function in functions(tree).get(code.co_name, ()) for node in reach(function, tree))
    return any(map(_is_a_switch, nodes))


def codes_in(code: CodeType) -> list[CodeType]:
    """Return it, and that of each function and class within."""
    return [code, *(inner for each in code.co_consts if type(each) is CodeType for inner in codes_in(each))]


def statements_around(filename: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, from the outermost in."""
    return [node for node in _holding(user_code.trees[filename], line) if isinstance(node, ast.stmt)]


def _holding(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", 0) <= line <= (getattr(child, "end_lineno", 0) or 0):
            yield child
            yield from _holding(child, line)


def is_place(node: ast.AST) -> bool:
    """A name, or an attribute or fixed key of one: something that can be read without running the user's code."""
    if isinstance(node, ast.Attribute):
        return is_place(node.value)
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_place(node.value)
    return isinstance(node, ast.Name)


def is_ranking(node: ast.AST) -> TypeGuard[ast.Compare]:
    return isinstance(node, ast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], _RANKS)


def leaves(body: list[ast.stmt]) -> bool:
    return any(
        isinstance(statement, (ast.Break, ast.Continue, ast.Return, ast.Raise))
        or (isinstance(statement, ast.Expr) and called_name(statement.value) in ("exit", "quit"))
        for statement in body
    )


def is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def own_expressions(statement: ast.stmt) -> list[ast.expr]:
    """What a statement reads itself, without the statements that it holds."""
    children = ast.iter_child_nodes(statement)
    parts = [child.context_expr if isinstance(child, ast.withitem) else child for child in children]
    return [part for part in parts if isinstance(part, ast.expr) and not is_stored(part)]


def flows(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each target that this node gives a value, with that value."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            elif isinstance(node.value, ast.Dict):
                items = zip(node.value.keys, node.value.values, strict=True)
                yield from ((ast.Subscript(target, key) if key else target, value) for key, value in items)
            else:
                yield target, node.value
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value is not None:
        yield node.target, node.value
    elif isinstance(node, (ast.For, ast.comprehension)):
        yield node.target, node.iter
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("append", "extend"):
        yield from ((node.func.value, argument) for argument in node.args)


def accumulations(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Each place that builds on its last value, with the node that does it: `x += …`, `x = f(x)`, `x.append(…)`."""
    for node in nodes:
        if isinstance(node, ast.AugAssign) and is_place(node.target):
            yield node.target, node
        elif isinstance(node, ast.Assign):
            read = {ast.unparse(part) for part in ast.walk(node.value) if is_place(part)}
            for target in node.targets:
                for place in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if is_place(place) and ast.unparse(place) in read:
                        yield place, node
        elif called_name(node) in ("append", "extend") and is_place(holder := getattr(node.func, "value", node)):  # type: ignore[attr-defined]
            yield holder, node  # type: ignore[misc]


@functools.cache
def words(tree: ast.AST) -> set[object]:
    return {getattr(node, key, None) for node in nodes_of(tree) for key in ("attr", "id", "arg")} | {
        node.value for node in nodes_of(tree) if isinstance(node, ast.Constant)
    }


@functools.cache
def imported(tree: ast.Module) -> set[str]:
    """Return the packages."""
    names = [alias.name for node in nodes_of(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes_of(tree) if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@functools.cache
def words_in_functions(tree: ast.Module) -> set[object]:
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
    return set[object]().union(*(words(node) for node in nodes_of(tree) if isinstance(node, kinds)))


def _attributes_of_imports(tree: ast.Module) -> Iterator[str]:
    bound = {(node.asname or node.name).partition(".")[0] for node in nodes_of(tree) if isinstance(node, ast.alias)}
    for node in (each for each in nodes_of(tree) if isinstance(each, ast.Attribute)):
        root = node.value
        while isinstance(root, ast.Attribute):
            root = root.value
        if getattr(root, "id", None) in bound:
            yield node.attr


class InAnyFile:
    """What a function finds in all of the user's files. A project may have hundreds, and each is read once."""

    def __init__(self, find: Callable[[ast.Module], Iterable[object]]) -> None:
        self._find, self._files = find, 0
        self._found: set[object] = set()

    def __call__(self, names: Iterable[object]) -> bool:
        if self._files < len(user_code.trees):
            new, self._files = list(user_code.trees.values())[self._files :], len(user_code.trees)
            self._found.update(*map(self._find, new))
        return not self._found.isdisjoint(names)


is_named = InAnyFile(words)  # one of these, as a name, an attribute or a key
is_named_in_a_function = InAnyFile(words_in_functions)  # the same, for the part that a library can call
is_taken_from_a_module = InAnyFile(_attributes_of_imports)  # as in `utils.counter`
is_imported = InAnyFile(imported)
