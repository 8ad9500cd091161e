"""Comparisons such as `score > 0.9` that steer the user's code, and the outcomes that may lead it to more memory."""

import ast
import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeGuard

from oomless.child.script import flags, syntax, unknown_flow, user_code
from oomless.child.script.selections import Position

Comparison = ast.Compare | ast.Call  # such as `is_better(score, best)`
_Ways = tuple[bool, ...]
_NO_READ = re.compile("time|monotonic|perf_counter|random")
_METRIC = re.compile(r"loss|(eval|val|train)_\w+")
_STOPPING = re.compile("stop|terminat|exit|abort|halt|quit|prune|kill|finish|done", re.IGNORECASE)
_LEAVES = (ast.Name, ast.Constant, ast.expr_context, ast.arguments)
_COUNTING = (ast.BinOp, ast.AugAssign)  # with a truth value, as in `stage += score > 0.9`
_COLLECTING = ("append", "appendleft", "extend", "add", "put")


class Purpose(enum.Enum):
    CHOOSES = enum.auto()  # each of its outcomes is tried
    SELECTS = enum.auto()  # its one outcome keeps an item
    TRAINS = enum.auto()  # only that one does
    IMPROVES = enum.auto()  # only that one keeps a count of bad turns from rising
    LAGS = enum.auto()  # that count has reached a number, and the run goes on in another way
    GOES_ON = enum.auto()  # the other ends the run
    REPEATS = enum.auto()  # of a `while`


@dataclass(frozen=True)
class Ranking:
    comparison: Comparison
    outcomes: _Ways  # that leave nothing and stop nothing. The likeliest to work comes first.
    purpose: Purpose
    around: tuple[ast.AST, ...]  # the comparison, from the outermost in
    test: tuple[ast.AST, ...]  # the same for the statement or clause that it decides, which comes last
    helps: bool  # the outcome that helps that test to hold

    def is_of(self, twin: Comparison) -> bool:
        """Of the nodes that begin where it does, in another parse of its file."""
        own = self.comparison
        return (syntax.called_name(twin), twin.end_col_offset) == (syntax.called_name(own), own.end_col_offset)

    @functools.cached_property
    def has_a_float(self) -> bool:
        return float in _kinds_of_constants(self.comparison)

    @functools.cached_property
    def is_kept(self) -> bool:
        """Its value goes elsewhere than into a test, so it may be an array."""
        pairs = itertools.pairwise((self.comparison, *reversed(self.around)))
        part, holder = next(pair for pair in pairs if not isinstance(pair[1], (ast.BoolOp, ast.UnaryOp)))
        is_tested = isinstance(holder, (ast.comprehension, ast.Lambda)) or part is getattr(holder, "test", None)
        return not is_tested

    @functools.cached_property
    def may_rank_a_count(self) -> bool:
        """An object that was handed a loss still knows its settings, as in `accelerator.num_processes > 1`."""
        is_of_an_object = isinstance(sides(self.comparison)[0], ast.Attribute)
        is_whole_test = isinstance(statement := self.around[-1], ast.If) and statement.test is self.comparison
        return is_whole_test and not (is_of_an_object and int in _kinds_of_constants(self.comparison))


def sides(comparison: Comparison) -> list[ast.expr]:
    return comparison.args if isinstance(comparison, ast.Call) else [comparison.left, *comparison.comparators]


def _kinds_of_constants(comparison: Comparison) -> set[type]:
    return {type(each.value) for each in sides(comparison) if isinstance(each, ast.Constant)}


def _has_two_sides(test: Comparison) -> bool:
    if isinstance(test, ast.Call):
        return len(test.args) == 2 and ast.Starred not in map(type, test.args)
    return syntax.is_ranking(test) and "len" not in map(syntax.called_name, sides(test))


def _comparisons(test: ast.expr, holds: bool = True) -> Iterator[tuple[Comparison, bool]]:
    """Yield each with the outcome that helps the test to hold."""
    if isinstance(test, ast.BoolOp):
        yield from (found for value in test.values for found in _comparisons(value, holds))
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _comparisons(test.operand, not holds)
    elif isinstance(test, Comparison) and _has_two_sides(test):
        yield test, holds


def _needed(test: ast.expr, holds: bool = True) -> Iterator[ast.Compare]:
    """Yield the rankings of which each alone can keep the test from holding."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        yield from (found for value in test.values for found in _needed(value, holds))
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _needed(test.operand, not holds)
    elif syntax.is_ranking(test):
        yield test


def _has_a_target(test: ast.expr) -> bool:
    return any(_kinds_of_constants(comparison) for comparison, _ in _comparisons(test))


def _places(node: ast.AST) -> set[str]:
    return {ast.unparse(each) for each in ast.walk(node) if syntax.is_place(each)}


def _changes(body: list[ast.stmt]) -> list[tuple[str, ast.expr]]:
    flows = (flow for each in body for node in ast.walk(each) for flow in syntax.flows(node))
    return [(ast.unparse(target), value) for target, value in flows]


def _is_zero(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and value.value == 0


@functools.cache
def _loop_flags(tree: ast.Module) -> set[object]:
    tests = (node.test for node in syntax.nodes_of(tree) if isinstance(node, ast.While))
    return set[object]().union(*map(syntax.words, tests))


def _is_for_stopping(target: ast.expr) -> bool:
    return "stop" in (flags.name_of(target) or "")


def _is_a_flag(node: ast.AST) -> TypeGuard[ast.Assign]:
    return isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and type(node.value.value) is bool


def _stops(body: list[ast.stmt], tree: ast.Module) -> bool:
    targets = [flag.targets[0] for flag in filter(_is_a_flag, body)]
    names = {word for target in targets for word in syntax.words(target) - {"self"} if type(word) is str}
    working = [each for each in body if not (isinstance(each, ast.Return) and _trains([each], tree))]
    return syntax.leaves(working) or any(map(_is_for_stopping, targets)) or not names.isdisjoint(_loop_flags(tree))


def _ends_the_run(body: list[ast.stmt], tree: ast.Module) -> bool:
    """By an exit, or by a flag that is also set for another reason."""
    settings = [ast.unparse(node) for node in syntax.nodes_of(tree) if _is_a_flag(node)]
    is_shared = any(settings.count(ast.unparse(each)) > 1 for each in body if _is_a_flag(each))
    return is_shared or syntax.leaves([each for each in body if isinstance(each, (ast.Raise, ast.Expr))])


def _trains(body: list[ast.stmt], tree: ast.Module) -> bool:
    return any(syntax.trains(each, tree) for each in body)


def _collects(body: list[ast.stmt], test: ast.expr) -> bool:
    calls = {syntax.called_name(each.value) for each in body if isinstance(each, ast.Expr)}
    return not calls.isdisjoint(_COLLECTING) and _places(test).isdisjoint(place for place, _ in _changes(body))


def _improves(body: list[ast.stmt], statement: ast.If, test: ast.expr) -> bool:
    """It keeps the best score so far, or sets back a count of bad turns. One assignment alone may be a clamp."""
    if len(_changes([statement])) < 2 or _has_a_target(test):
        return False
    tested = _places(test)
    counted = {ast.unparse(node.target) for node in ast.walk(statement) if isinstance(node, ast.AugAssign)}
    return any(
        (place in counted and _is_zero(value)) or (place in tested and ast.unparse(value) in tested - {place})
        for place, value in _changes(body)
    )


def _gives_a_result(body: list[ast.stmt]) -> bool:
    """A constant may be an order to stop."""
    return bool(body) and isinstance(last := body[-1], ast.Return) and not isinstance(last.value, ast.Constant | None)


def _of_an_if(statement: ast.If, test: ast.expr, outer: ast.AST, tree: ast.Module) -> tuple[_Ways, Purpose]:
    bodies = {True: statement.body, False: statement.orelse}
    if isinstance(outer, syntax.Loop) and isinstance(statement.body[-1], (ast.Break, ast.Return)):
        return (), Purpose.CHOOSES  # only the loop's limit tells whether it may go on
    if syntax.leaves(statement.body) and not statement.orelse:  # it guards what follows
        block = next(value for _, value in ast.iter_fields(outer) if isinstance(value, list) and statement in value)
        bodies[False] = block[block.index(statement) + 1 :]
    if all(map(_gives_a_result, bodies.values())) and not _trains([*bodies[True], *bodies[False]], tree):
        bodies = {way: bodies[way][:-1] for way in (bool(statement.orelse), not statement.orelse)}  # the guarded first
    elif not statement.orelse and bodies[False]:
        is_result = isinstance(getattr(bodies[False][-1], "value", None), (ast.Name, ast.Tuple))
        bodies[False] = bodies[False][:-1] if is_result else bodies[False]
    bodies = {way: body for way, body in bodies.items() if not _stops(body, tree)}
    marks: dict[Purpose, Callable[[list[ast.stmt]], bool]] = {
        Purpose.IMPROVES: lambda body: _improves(body, statement, test),
        Purpose.TRAINS: lambda body: _trains(body, tree),
        Purpose.SELECTS: lambda body: _collects(body, test),
    }
    for purpose, is_marked in marks.items():
        if len(ways := tuple(way for way, body in bodies.items() if is_marked(body))) == 1:
            return ways, purpose
    ends = len(bodies) == 1 and _ends_the_run(statement.orelse if True in bodies else statement.body, tree)
    return tuple(bodies), Purpose.GOES_ON if ends else Purpose.CHOOSES


def _of_an_expression(node: ast.IfExp, test: ast.expr) -> tuple[_Ways, Purpose]:
    for way, own, other in ((True, node.body, node.orelse), (False, node.orelse, node.body)):
        if _is_zero(own) and isinstance(getattr(other, "op", None), ast.Add) and not _has_a_target(test):
            return (way,), Purpose.IMPROVES
    return (True, False), Purpose.CHOOSES


def _tests(node: ast.AST, outer: ast.AST, tree: ast.Module) -> list[tuple[ast.expr, _Ways, Purpose]]:
    """Return each of its own, with the outcomes to try."""
    if isinstance(node, ast.comprehension):
        return [(flags.spelt_out(test, tree), (True,), Purpose.SELECTS) for test in node.ifs]
    if isinstance(node, ast.Lambda) and syntax.called_name(outer) == "filter":
        return [(flags.spelt_out(node.body, tree), (True,), Purpose.SELECTS)]
    if isinstance(node, ast.Compare) and (isinstance(outer, _COUNTING) or syntax.called_name(outer) == "int"):
        return [(node, (True, False), Purpose.CHOOSES)]
    if isinstance(node, ast.Assign) and _is_for_stopping(node.targets[0]):  # a library may be the one to test it
        return [(flags.spelt_out(node.value, tree), (False,), Purpose.GOES_ON)]
    if not isinstance(node, (ast.If, ast.IfExp, ast.While, ast.Assert)):
        return []
    test = flags.spelt_out(node.test, tree)
    kinds = {type(each) for each, _ in _comparisons(test)}
    if ast.Compare not in kinds and not (kinds and isinstance(node, ast.If) and _improves([node], node, test)):
        return []  # such as `isinstance`
    if isinstance(node, (ast.While, ast.Assert)):
        return [(test, (True,), Purpose.REPEATS if isinstance(node, ast.While) else Purpose.GOES_ON)]
    return [
        (test, *(_of_an_if(node, test, outer, tree) if isinstance(node, ast.If) else _of_an_expression(node, test)))
    ]


def _surroundings(tree: ast.Module) -> dict[ast.AST, tuple[ast.AST, ...]]:
    """A `forward` is left out: checkpointing runs it again, and it has to go the same way."""
    found: dict[ast.AST, tuple[ast.AST, ...]] = {}
    waiting: list[tuple[ast.AST, ...]] = [(tree,)]
    while waiting:
        around = waiting.pop()
        for child in ast.iter_child_nodes(around[-1]):
            if not isinstance(child, _LEAVES) and getattr(child, "name", None) != "forward":
                found[child] = around
                waiting.append((*around, child))
    return found


@functools.cache
def _bad_turns(tree: ast.Module) -> set[str]:
    """Return the places that count the turns in which a score has not improved."""
    tests = (node for node in syntax.nodes_of(tree) if isinstance(node, ast.If))
    counts = (each for node in tests if _improves([node], node, node.test) for each in ast.walk(node))
    return {ast.unparse(each.target) for each in counts if isinstance(each, ast.AugAssign)}


def _may_stop(body: list[ast.stmt]) -> bool:
    nodes = [node for each in body for node in ast.walk(each)]
    is_said = any(_STOPPING.search(str(word)) for each in body for word in syntax.words(each))
    return is_said or any(isinstance(node, (ast.Break, ast.Return, ast.Raise)) or _is_a_flag(node) for node in nodes)


def _plateaus(surroundings: dict[ast.AST, tuple[ast.AST, ...]], tree: ast.Module) -> Iterator[Ranking]:
    """As in `if bad_epochs == 3: unfreeze()`, which a score that always improves would never bring about."""
    for node, around in surroundings.items():
        if isinstance(node, ast.If) and isinstance(test := node.test, ast.Compare) and not _may_stop(node.body):
            is_reached = isinstance(test.ops[0], (ast.Eq, ast.Gt, ast.GtE)) and not _is_zero(test.comparators[0])
            if is_reached and ast.unparse(test.left) in _bad_turns(tree):
                yield Ranking(test, (True,), Purpose.LAGS, surroundings[test], (*around, node), True)


@functools.cache
def of(tree: ast.Module) -> dict[Position, Ranking]:
    """Of several tests that a flag decides, one that allows only one outcome has the say."""
    surroundings = _surroundings(tree)
    found: dict[Position, Ranking] = {}
    tests = [(node, *test) for node, around in surroundings.items() for test in _tests(node, around[-1], tree)]
    for node, test, ways, purpose in sorted(tests, key=lambda each: -len(each[2])):
        for comparison, holds in _comparisons(test) if ways else ():
            if comparison in surroundings and (isinstance(comparison, ast.Compare) or purpose is Purpose.IMPROVES):
                outcomes, tested = tuple(way == holds for way in ways), (*surroundings[node], node)
                ranking = Ranking(comparison, outcomes, purpose, surroundings[comparison], tested, holds)
                found[comparison.lineno, comparison.col_offset] = ranking
    return found | {
        (each.comparison.lineno, each.comparison.col_offset): each for each in _plateaus(surroundings, tree)
    }


def _given_unknown_values(function: ast.FunctionDef, is_method: bool, names: frozenset[str]) -> set[str]:
    """Return those of its parameters. `names` hold one too."""
    parameters, found = [each.arg for each in function.args.args[is_method and not function.decorator_list :]], set()
    for filename in unknown_flow.tainted.lines.keys() & user_code.trees.keys():
        flow, nodes = unknown_flow.flow(filename, names), syntax.nodes_of(user_code.trees[filename])
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            is_of_an_object = function.name == "__call__" and ast.unparse(call.func) in flow.holders
            if is_of_an_object or syntax.called_name(call) == function.name:
                given = [*zip(parameters, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
                found |= {str(name) for name, value in given if flow.reaches(value)}
    return found


def _local_names(filename: str, ranking: Ranking) -> frozenset[str]:
    """Return the parameters and items around it that hold an unknown value. They may be as common as `x`."""
    names: set[str] = set()
    for outer, node in itertools.pairwise((*ranking.test, *ranking.around)):
        flow = unknown_flow.flow(filename, frozenset(names))
        if isinstance(node, ast.FunctionDef):
            names |= _given_unknown_values(node, isinstance(outer, ast.ClassDef), frozenset(names))
            keys = syntax.words(node) if node.name.startswith("on_") else ()  # a library calls it with its metrics
            names |= {repr(key) for key in keys if _METRIC.fullmatch(str(key))}
        sources = [(each.target, each.iter) for each in getattr(node, "generators", ())]
        if isinstance(node, ast.Lambda) and isinstance(outer, ast.Call):
            sources = [(node.args, items) for items in outer.args[1:]]
        for target, items in sources:
            names |= {word for word in syntax.words(target) if type(word) is str and flow.reaches(items)}
    return frozenset(names)


def leads_to_a_plateau(tree: ast.Module, ranking: Ranking) -> bool:
    """Return whether a test of the count of bad turns stands in one of its branches."""
    plateaus = (each for each in of(tree).values() if each.purpose is Purpose.LAGS)
    return any(ranking.test[-1] in each.test for each in plateaus)


def has_a_limit(filename: str, ranking: Ranking) -> bool:
    """Of a `while` that is in no other loop, as with `done = epoch >= 100 or loss < 0.1`."""
    *around, loop = ranking.test
    if not isinstance(loop, ast.While) or any(isinstance(each, syntax.Loop) for each in around):
        return False
    limits = _needed(flags.spelt_out(loop.test, user_code.trees[filename]))
    return any(each is not ranking.comparison and not unknown_flow.flow(filename).names_one(each) for each in limits)


def is_unknown(filename: str, ranking: Ranking, is_of_floats: bool) -> bool:
    flow = unknown_flow.flow(filename, _local_names(filename, ranking) if is_of_floats else frozenset())
    if ranking.purpose is Purpose.LAGS:
        return flow.steers(ranking.comparison)
    calls = (ast.unparse(node.func) for node in ast.walk(ranking.comparison) if isinstance(node, ast.Call))
    may_read = not all(map(_NO_READ.search, calls))  # or else another part of its line has
    return flow.reaches(ranking.comparison) if may_read else flow.names_one(ranking.comparison)
