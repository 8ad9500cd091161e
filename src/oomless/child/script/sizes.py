"""Follow a number that was read from the card through the source, to the places where it sets a tensor's size."""

import ast
import enum
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from oomless.child.script import reading, syntax, user_code

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
# Their result grows with their arguments.
_MONOTONE = frozenset(
    {"int", "float", "max", "min", "sum", "round", "ceil", "floor", "sorted", "list", "tuple", "mean", "array"}
    | {"item", "tolist", "numpy", "cpu", "detach", "long", "to", "tensor"}
)
_ABOUT_SHAPE = frozenset({"shape", "size", "len", "numel", "dim", "ndim", "dtype", "device"})
# PyTorch's schemas mark a size as SymInt. These have no such mark, and all their arguments but a tensor are sizes.
_SIZED_BY_ALL = frozenset({"range", "arange", "linspace", "tril_indices", "triu_indices"})
_SIZED_BY_REST = frozenset({"one_hot", "interpolate", "chunk", "unfold"})
# Their result has a size, or counts, by which of the numbers are alike.
_GROUPING = frozenset({"set", "unique", "Counter", "bincount", "groupby", "nonzero", "where", "fromkeys", "setdefault"})
_COLLECTING = frozenset({"append", "extend", "add"})
# These have the mark, and are no sizes.
_PLACES = frozenset({"index", "start", "low", "high", "shifts", "diagonal", "padding_idx", "ignore_index"})
_LENGTH_KEYWORDS = frozenset({"max_length", "max_new_tokens", "batch_size"})


class Trend(enum.Flag):
    """How a value moves when the number that was read grows."""

    NONE = 0
    RISES = 1
    FALLS = 2
    EITHER = 3

    def reversed(self) -> "Trend":
        return {Trend.RISES: Trend.FALLS, Trend.FALLS: Trend.RISES}.get(self, self)

    def unordered(self) -> "Trend":
        return Trend.EITHER if self else self


@dataclass
class Sizes:
    """What one read does to sizes."""

    trend: Trend = Trend.NONE
    lines: set[tuple[str, int]] = field(default_factory=set)  # that work on a tensor of such a size
    choices: set[ast.AST] = field(default_factory=set)  # the tests that it steers, and calls of what it picks
    is_grouped: bool = False  # equal numbers are put together or counted


@dataclass
class _Names:
    """Those of one scope that depend on the read."""

    numbers: dict[str, Trend] = field(default_factory=dict)
    sized: set[str] = field(default_factory=set)  # tensors whose size does


def _union(trends: Iterable[Trend]) -> Trend:
    return functools.reduce(Trend.__or__, trends, Trend.NONE)


@functools.cache
def _size_parameters(name: str) -> tuple[frozenset[int], frozenset[str]]:
    """Return the positions, counted after the tensor, and the names of the sizes that an op of this name takes."""
    positions, names = set(), set()
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name != "kthvalue" else ():
        for at, parameter in enumerate(a for a in schema.arguments if a.name not in ("self", "input")):
            kind = str(parameter.real_type)  # which calls a SymInt an int
            is_marked = re.search(rf"SymInt\S* {parameter.name}\b", str(schema)) and parameter.name not in _PLACES
            if is_marked or ("List[int]" in kind and "size" in parameter.name):
                names.add(parameter.name)
                positions |= set(range(8)) if at == 0 and "List" in kind and "full" not in name else {at}
    return frozenset(positions), frozenset(names)


def _size_arguments(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each expression that gives this subscript, list or call a size, and whether the size grows with it."""
    if isinstance(node, ast.Subscript):
        for part in node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]:
            if not isinstance(part, ast.Slice):
                continue
            low, high = part.lower, part.upper
            if low and isinstance(high, ast.BinOp) and ast.dump(high.left) == ast.dump(low):  # x[at : at + length]
                low, high = None, high.right
            yield from ((bound, grows) for bound, grows in ((low, False), (high, True), (part.step, False)) if bound)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List):
        yield node.right, True
    elif isinstance(node, ast.Call) and (name := syntax.called_name(node)):
        positions, keywords = _size_parameters(name)
        owner = ast.unparse(node.func.value) if isinstance(node.func, ast.Attribute) else "torch"
        is_function = owner in ("torch", "F") or owner.endswith("functional")
        takes_tensor = is_function and (hasattr(torch.Tensor, name) or not hasattr(torch, name)) and name != "range"
        takes_tensor &= name != "one_hot" or len(node.args) + len(node.keywords) > 1  # or else its largest class
        is_all_sizes = name in _SIZED_BY_ALL or name in _SIZED_BY_REST
        for at, argument in enumerate(node.args[1:] if takes_tensor else node.args):
            if is_all_sizes or at in positions:
                yield argument, True
        yield from ((k.value, True) for k in node.keywords if k.arg in keywords or k.arg in _LENGTH_KEYWORDS)


def _grouped_by(node: ast.AST) -> list[ast.expr]:
    """As in `set(classes)`, `rows[kind].append(row)` or `counts[kind] += 1`."""
    if isinstance(node, ast.Call) and syntax.called_name(node) in _GROUPING:
        return node.args
    group = node.target if isinstance(node, ast.AugAssign) else None
    if isinstance(node, ast.Call) and syntax.called_name(node) in _COLLECTING:
        group = getattr(node.func, "value", None)
    return [group.slice] if isinstance(group, ast.Subscript) else []


@functools.cache
def _own_nodes(scope: ast.AST) -> list[ast.AST]:
    """Return the nodes of a scope, with the functions that it defines but not their contents."""
    found: list[ast.AST] = []
    for child in ast.iter_child_nodes(scope):
        found += [child] if isinstance(child, Scope) else [child, *_own_nodes(child)]
    return found


def _places(target: ast.expr) -> list[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return [place for part in target.elts for place in _places(part)]
    return [ast.unparse(target if syntax.is_place(target) else getattr(target, "value", target))]


def _bound_in(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    nodes = _own_nodes(function)
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and syntax.is_stored(node)}
    shared = {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
    return (stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - shared


class _Trace:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.sources: dict[ast.AST, Trend] = {}  # expressions that give the number
        self.sized_sources: set[ast.AST] = set()  # and those that give a tensor of its size
        self.tuples: dict[ast.AST, list[Trend]] = {}  # calls that give it among other results
        self._followed: dict[tuple[object, ...], bool] = {}  # whether it returns a tensor of such a size

    def trend(self, node: ast.AST, names: _Names) -> Trend:
        if node in self.sources:
            return self.sources[node]
        if syntax.is_place(node) and (found := names.numbers.get(ast.unparse(node))):
            return found
        name = node.attr if isinstance(node, ast.Attribute) else syntax.called_name(node)
        if name in _ABOUT_SHAPE or isinstance(node, ast.Compare):
            return Trend.NONE
        if isinstance(node, ast.Subscript):  # another field of a record that holds the number is not that number
            if isinstance(getattr(node.slice, "value", 0), str):
                return Trend.NONE
            is_picked = isinstance(node.slice, (ast.Name, ast.Call))  # as one of several lengths
            return self.trend(node.value, names) | (
                self.trend(node.slice, names).unordered() if is_picked else Trend.NONE
            )
        if isinstance(node, ast.Attribute) and name not in ("values", "data"):
            return Trend.NONE
        if isinstance(node, ast.UnaryOp):
            return self.trend(node.operand, names).reversed()
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Sub, ast.Div, ast.FloorDiv)):
            return self.trend(node.left, names) | self.trend(node.right, names).reversed()
        is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        children = [*ast.iter_child_nodes(node), *([node.func.value] if is_method else [])]  # type: ignore[attr-defined]
        inner = _union(self.trend(child, names) for child in children)
        is_mod = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)
        return inner.unordered() if is_mod or (isinstance(node, ast.Call) and name not in _MONOTONE) else inner

    def size_trend(self, node: ast.AST, names: _Names) -> Trend:
        trends = ((self.trend(argument, names), grows) for argument, grows in _size_arguments(node))
        return _union(trend if grows else trend.reversed() for trend, grows in trends)

    def is_a_choice(self, node: ast.AST, names: _Names) -> bool:
        if isinstance(node, ast.Call):
            return bool(self.trend(node.func, names))
        if isinstance(node, ast.Compare):  # it may be kept as a flag
            return any(self.trend(side, names) for side in (node.left, *node.comparators))
        tests = [node.test] if isinstance(node, (ast.If, ast.IfExp, ast.While)) else getattr(node, "ifs", [])
        tests = [node.subject] if isinstance(node, ast.Match) else tests
        parts = (part for test in tests for part in ast.walk(test))
        return any(self.trend(part, names) for part in parts)

    def is_sized(self, node: ast.AST, names: _Names) -> bool:
        return any(
            part in self.sized_sources
            or self.size_trend(part, names)
            or (names.sized and syntax.is_place(part) and ast.unparse(part) in names.sized)
            for part in ast.walk(node)
        )

    def _spread(self, scope: Scope, names: _Names) -> None:
        flows, before = [flow for node in _own_nodes(scope) for flow in syntax.flows(node)], None
        while before != (now := (dict(names.numbers), set(names.sized))):
            before = now
            for target, value in flows:
                places = _places(target)
                trends = self.tuples.get(value, [])
                trends = trends if len(trends) == len(places) else [self.trend(value, names)] * len(places)
                for place, trend in zip(places, trends, strict=True):
                    if trend:
                        names.numbers[place] = names.numbers.get(place, trend) | trend
                if self.is_sized(value, names):
                    names.sized.update(_places(target))

    def follow(self, filename: str, scope: Scope, names: _Names) -> bool:
        """Note the sizes in this scope and the functions that it holds or calls. Return whether its result has one."""
        key = scope, frozenset(names.numbers.items()), frozenset(names.sized), len(self.sources)
        if key in self._followed:
            return self._followed[key]
        self._followed[key] = False
        self._spread(scope, names)
        calls = (node for node in _own_nodes(scope) if isinstance(node, ast.Call))
        if sized := {call for call in calls if self._follow_call(filename, call, names)}:
            self.sized_sources |= sized
            self._spread(scope, names)
        for node in _own_nodes(scope):
            self.sizes.trend |= self.size_trend(node, names)
            self.sizes.choices.update([node] * self.is_a_choice(node, names))
            self.sizes.is_grouped |= any(self.trend(each, names) for each in _grouped_by(node))
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                self._follow_with(filename, node, names, (set(names.numbers) | names.sized) - _bound_in(node))
            elif isinstance(node, ast.stmt):
                parts = [part for part in syntax.own_expressions(node) if self.is_sized(part, names)]
                # How often a loop turns may be how much it keeps.
                for part in [node] if parts and isinstance(node, ast.For) else parts:
                    self.sizes.lines |= {(filename, line) for line in range(part.lineno, (part.end_lineno or 0) + 1)}
        if not isinstance(scope, ast.Module):
            outliving = (set(names.numbers) | names.sized) - _bound_in(scope)
            self._follow_with(filename, reading.tree_of(filename), names, outliving)
        results = (node.value for node in _own_nodes(scope) if isinstance(node, ast.Return) and node.value)
        self._followed[key] = any(self.is_sized(result, names) for result in results)
        return self._followed[key]

    def _follow_with(self, filename: str, scope: Scope, names: _Names, visible: set[str]) -> None:
        if visible:
            numbers = {name: trend for name, trend in names.numbers.items() if name in visible}
            self.follow(filename, scope, _Names(numbers, names.sized & visible))

    def _follow_call(self, filename: str, call: ast.Call, names: _Names) -> bool:
        is_sized = False
        given = [*enumerate(call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        trends = {key: trend for key, value in given if (trend := self.trend(value, names))}
        for path in {filename, *user_code.trees} if trends else ():
            for function in syntax.functions(reading.tree_of(path)).get(syntax.called_name(call) or "", []):
                parameters = dict(enumerate(a.arg for a in function.args.args if a.arg not in ("self", "cls")))
                numbers = {parameters.get(key, str(key)): trend for key, trend in trends.items()}  # type: ignore[arg-type]
                is_sized |= self.follow(path, function, _Names(numbers))
        return is_sized


def _scope_of(scope: Scope, nodes: frozenset[ast.AST]) -> Scope | None:
    own = _own_nodes(scope)
    if not nodes.isdisjoint(own):
        return scope
    return next(filter(None, (_scope_of(inner, nodes) for inner in own if isinstance(inner, Scope))), None)


@functools.cache
def _sizes_set_by(stack: tuple[tuple[str, frozenset[ast.AST]], ...]) -> Sizes:
    trace, trend, is_sized = _Trace(), Trend.RISES, False
    each: list[Trend] = []  # of the results of the function within, if it returns several
    for depth, (filename, nodes) in enumerate(stack):
        if (scope := _scope_of(reading.tree_of(filename), nodes)) is None or not (trend or is_sized):
            break
        # In `x[:length]` or `torch.zeros(length)`, PyTorch reads a tensor that was given as the size itself.
        direct = [size for node in nodes for size, _ in _size_arguments(node) if depth == 0]
        trace.sources |= dict.fromkeys([size for size in direct if not isinstance(size, ast.Constant)] or nodes, trend)
        trace.sized_sources |= nodes if is_sized else set()
        trace.tuples |= dict.fromkeys(nodes, each)
        trace.follow(filename, scope, names := _Names())
        results = [node.value for node in _own_nodes(scope) if isinstance(node, (ast.Return, ast.Yield)) and node.value]
        trend = _union(trace.trend(result, names) for result in results)
        parts = (getattr(result, "elts", []) for result in results)
        each = [_union(trace.trend(part, names) for part in column) for column in zip(*parts, strict=False)]
        is_sized = any(trace.is_sized(result, names) for result in results)
    return trace.sizes


def set_by_this_read(outcomes: frozenset[ast.AST] = frozenset()) -> Sizes:
    """Return what the value that is now being read does to sizes, as far as the source shows.

    With `outcomes`, what those expressions of the reader's do in its place.
    """
    stack: list[tuple[str, frozenset[ast.AST]]] = []
    for frame in reading.frames():
        if reading.is_core_library(frame):
            break
        if frame.f_code.co_name not in ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>") or not stack:
            nodes = (not stack and outcomes) or reading.running_nodes(frame.f_code, frame.f_lasti, frame.f_lineno)
            stack += [(frame.f_code.co_filename, nodes)] if nodes else []
    return _sizes_set_by(tuple(stack))
