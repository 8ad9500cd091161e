"""Which of the user's variables may hold a tainted value, judged from the source and the lines that read one."""

import ast
import functools
import re
from dataclasses import dataclass
from types import CodeType, FrameType

from oomless.child.script import reading, syntax, user_code

# These errors are about which statements ran, never about a number.
_NOT_ABOUT_VALUES = (NameError, AttributeError, TypeError, ImportError, OSError)
_ABOUT_SHAPES = re.compile("could not be broadcast|must match the size|cannot be multiplied|size mismatch")


@dataclass(frozen=True)
class Flow:
    lines: frozenset[int]
    computed: frozenset[str]  # from an unknown value
    holders: frozenset[str]  # those of them that were only handed one. How many items they hold is known.
    chosen: frozenset[str]  # set, or spelt out, only under a test of one

    def reaches(self, node: ast.AST) -> bool:
        return _holds(node, self.lines) or self.names_one(node)

    def gives_one(self, node: ast.AST) -> bool:
        """The same, of a part of a line. Only a call reads one."""
        return self.reaches(node) if ast.Call in map(type, ast.walk(node)) else self.names_one(node)

    def names_one(self, node: ast.AST) -> bool:
        named = _words(node) & self.computed
        if not named or (named <= self.holders and syntax.called_name(node) == "len"):
            return False
        return _word(node) in named or any(map(self.names_one, ast.iter_child_nodes(node)))

    def steers(self, test: ast.AST) -> bool:
        return self.reaches(test) or not _words(test).isdisjoint(self.chosen)


class Tainted:
    """Where this process was handed values that stand in for unknown ones."""

    def __init__(self) -> None:
        self.lines: dict[str, frozenset[int]] = {}  # by file: the user's lines that were running
        self.line_count = 0
        self.library_readers: set[CodeType] = set()
        self.has_library_integer = False  # where a library takes it, the user's source cannot show
        self.has_shape = False

    def note_read(self, reader: FrameType, is_integer: bool) -> None:
        if not user_code.is_users(reader):
            self.library_readers.add(reader.f_code)
            self.has_library_integer |= is_integer
        for frame in user_code.frames():
            filename = frame.f_code.co_filename
            lines = self.lines.get(filename, frozenset())
            if frame.f_lineno not in lines:
                self.lines[filename] = lines | {frame.f_lineno}
                self.line_count += 1

    def note_guessed_shape(self) -> None:
        self.has_shape = True


tainted = Tainted()


def flow(filename: str, names: frozenset[str] = frozenset()) -> Flow:
    """`names` are taken to hold one too."""
    return _flow(filename, tainted.lines.get(filename, frozenset()), names)


def is_given_one(frame: FrameType) -> bool:
    """Return whether the call that this frame is making has an unknown value as its last argument."""
    if not (tainted.line_count and user_code.is_users(frame)):
        return False
    calls = (
        node
        for node in reading.running_nodes(frame.f_code, frame.f_lasti, frame.f_lineno)
        if isinstance(node, ast.Call)
    )
    arguments = (each for call in calls for each in [*call.args, *call.keywords][1:][-1:])
    return any(map(flow(frame.f_code.co_filename).names_one, arguments))


def _follows_unseen(error: BaseException) -> bool:
    """Return whether the crash may come from a tainted value by a way that the user's source does not show."""
    if isinstance(error, _NOT_ABOUT_VALUES) or _is_missing_name(error) or (trace := error.__traceback__) is None:
        return False
    while trace.tb_next is not None:
        trace = trace.tb_next
    if isinstance(error, (RuntimeError, IndexError, ValueError, AssertionError)) and tainted.has_shape:
        return True
    is_in_library = not user_code.is_users(trace.tb_frame)
    return is_in_library and (tainted.has_library_integer or trace.tb_frame.f_code in tainted.library_readers)


def explains(error: BaseException, places: list[tuple[str, int]], was_just_read: bool) -> bool:
    """Whether a crash at these lines of the user's, innermost first, may come from a tainted value."""
    if _follows_unseen(error):
        return True
    for depth, (filename, line) in enumerate(places):
        found = flow(filename)
        statements = syntax.statements_around(filename, line)
        if not statements:
            continue
        beside = (each for each in statements if each.lineno == statements[-1].lineno)  # after a colon or a semicolon
        own = [part for each in beside for part in syntax.own_expressions(each)]
        if any(not _words(part).isdisjoint(found.chosen) for part in own) and depth == 0:
            return True
        if isinstance(error, _NOT_ABOUT_VALUES) or _is_missing_name(error) or _ABOUT_SHAPES.search(str(error)):
            return False
        if isinstance(statements[-1], ast.Raise):  # its message may quote a value, but only a test brought it about
            own = []
        tests = [node.test for node in statements[:-1] if isinstance(node, (ast.If, ast.While))]
        if any(map(found.steers, tests)) or any(not _words(part).isdisjoint(found.computed) for part in own):
            return True
        if depth == 0 and was_just_read and any(_holds(part, found.lines) for part in own):
            return True
    return False


def _is_missing_name(error: BaseException) -> bool:
    """A metric may be missing because compute_metrics was passed over."""
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    return isinstance(key, str) and not key.startswith(("eval_", "test_"))


def _holds(node: ast.AST, lines: frozenset[int]) -> bool:
    return any(node.lineno <= line <= node.end_lineno for line in lines)  # type: ignore[attr-defined]


def _word(node: ast.AST) -> str | None:
    """Return the place or the string that this node is."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return repr(node.value)
    return ast.unparse(node) if syntax.is_place(node) else None


@functools.cache
def _words(node: ast.AST) -> frozenset[str]:
    return frozenset(filter(None, map(_word, ast.walk(node))))


def _written(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.Assign):
        targets = [part for t in statement.targets for part in (t.elts if isinstance(t, ast.Tuple) else [t])]
    elif isinstance(statement, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
        targets = [statement.target]
    elif isinstance(statement, ast.For):
        targets = statement.target.elts if isinstance(statement.target, ast.Tuple) else [statement.target]
    else:
        return set()
    return {ast.unparse(t if syntax.is_place(t) else getattr(t, "value", t)) for t in targets}


def _receiver(statement: ast.AST, found: Flow) -> set[str]:
    """The object that is handed an unknown value, as in `scores.append(score)` or `stopper(loss)`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return set()
    collects = syntax.called_name(call) in ("append", "extend", "add", "update", "add_batch")
    reads = (each for each in call.args if collects or syntax.called_name(each) in ("item", "float"))
    if not any(map(found.reaches, reads)) and all(_words(each).isdisjoint(found.computed) for each in call.args):
        return set()
    name = ast.unparse(call.func.value if isinstance(call.func, ast.Attribute) else call.func)
    return set() if name in ("print", "self", "torch", "logger", "logging", "os") else {name}


def _paths(statement: ast.AST) -> set[str]:
    """What a statement saves to, as in `torch.save(state, "best.pt")`."""
    calls = [node for node in ast.walk(statement) if "save" in (syntax.called_name(node) or "")]
    return {ast.unparse(call.args[-1]) for call in calls if isinstance(call, ast.Call) and call.args}


def _depends_on_its_arguments(result: ast.expr, function: ast.FunctionDef, is_method: bool) -> bool:
    parameters = [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]
    nodes, names, count = syntax.nodes_of(function), set(parameters[is_method:]), 0
    while count != (count := len(names)):
        flows = (flow for node in nodes for flow in syntax.flows(node))
        names |= {word for target, value in flows if not names.isdisjoint(_words(value)) for word in _words(target)}
        names.difference_update(parameters[:is_method])
    tests = (node.test for node in nodes if isinstance(node, (ast.If, ast.While)))
    return any(not names.isdisjoint(_words(each)) for each in (result, *tests))


def _computed_by(statement: ast.AST, found: Flow, tree: ast.Module) -> set[str]:
    """A function of the same file may return a count of steps beside a loss."""
    call = getattr(statement, "value", None)
    if call is None or isinstance(call, ast.Constant) or not found.reaches(call):
        return set()
    if isinstance(call, ast.Tuple) and len(pairs := list(syntax.flows(statement))) == len(call.elts):
        given = (ast.Assign([target], value) for target, value in pairs if found.gives_one(value))
        return set[str]().union(*map(_written, given))
    functions = syntax.functions(tree).get(syntax.called_name(call) or "", [])
    if not isinstance(statement, ast.Assign) or len(functions) != 1 or found.names_one(call.func):
        return _written(statement)
    target, function = statement.targets[0], functions[0]
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    results = [node.value for node in syntax.nodes_of(function) if isinstance(node, ast.Return) and node.value]
    rows = [getattr(each, "elts", []) if targets[1:] else [each] for each in results]
    if {*map(len, rows)} != {len(targets)} or not all(map(syntax.is_place, targets)):
        return _written(statement)
    is_given_one = any(map(found.gives_one, (*call.args, *(each.value for each in call.keywords))))
    return {
        ast.unparse(place)
        for row in rows
        for place, result in zip(targets, row, strict=True)
        if found.gives_one(result)
        or not _words(result).isdisjoint(found.chosen)
        or (is_given_one and _depends_on_its_arguments(result, function, isinstance(call.func, ast.Attribute)))
    }


def _past(block: list[ast.stmt], lines: frozenset[int], tree: ast.Module) -> set[ast.AST]:
    """Return what has run once and for all before the first of these lines, in a block that runs only once."""
    found: set[ast.AST] = set()
    for statement in (each for each in block if not isinstance(each, (ast.FunctionDef, ast.ClassDef))):
        if not _holds(statement, lines):
            nodes = list(ast.walk(statement))
            found.update(() if ast.FunctionDef in map(type, nodes) else nodes)
            continue
        if isinstance(statement, (ast.If, ast.With, ast.Try)):
            return found | _past(statement.body, lines, tree)
        name = syntax.called_name(getattr(statement, "value", statement))
        functions = syntax.functions(tree).get(name or "", [])
        is_once = len(functions) == [*map(syntax.called_name, syntax.nodes_of(tree))].count(name) == 1
        return found | _past(functions[0].body, lines, tree) if is_once else found
    return set()


@functools.cache
def _flow(filename: str, lines: frozenset[int], names: frozenset[str]) -> Flow:
    if lines and "ReduceLROnPlateau" in syntax.words(user_code.trees[filename]):
        names |= {repr("lr")}
    found, before = Flow(lines, names, frozenset(), frozenset()), None
    tree = user_code.trees[filename]
    past = _past(tree.body, lines, tree)
    statements = [node for node in ast.walk(tree) if isinstance(node, (ast.stmt, ast.NamedExpr)) and node not in past]
    while (lines or names) and found != before:
        before, holders, chosen = found, set(found.holders), set(found.chosen)
        assigned = set(found.computed - found.holders)
        for statement in statements:
            is_over_values = isinstance(statement, ast.For) and not _words(statement.iter).isdisjoint(found.computed)
            assigned |= _written(statement) if is_over_values else _computed_by(statement, found, tree)
            holders |= _receiver(statement, found)
            if isinstance(statement, ast.If) and found.steers(statement.test):
                chosen |= _paths(statement).union(*map(_written, ast.walk(statement)))
        found = Flow(lines, frozenset(assigned | holders), frozenset(holders - assigned), frozenset(chosen))
    return found
