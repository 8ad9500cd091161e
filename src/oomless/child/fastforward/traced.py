"""Numbers that remember how they were computed from the loop's variables, and the tape of what was decided by them."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from oomless.child.script import syntax, user_code
from oomless.common.user_code import LIBRARIES
from oomless.runtime.hooks.patching import relay, tracing

_LONGEST_FORMULA = 600  # characters; a longer one is forgotten, and its variable is then judged by its values
_MOST_TESTS = 2000
# These watch a run and never steer it. Their state is not followed, and their tests lead to no other path.
_BYSTANDERS = {*sys.stdlib_module_names, "tqdm", "rich", "IPython", "ipykernel", "ray", "optuna", "wandb", "mlflow"}
_BYSTANDERS |= {"tensorboard", "numpy", "pandas", "pyarrow", "datasets", "tokenizers", "huggingface_hub", "matplotlib"}
_BYSTANDERS |= {"scipy", "sklearn"}
_BYSTANDING_PARTS: tuple[str, ...] = (
    "oomless.child",
    "oomless.protocol",
    "oomless.runtime.hooks",
    "torch._dynamo",
    "torch._inductor",
)
_BYSTANDING_PARTS += (
    "torch.fx",
    "torch.distributed",
    "transformers.utils",
    "oomless.runtime.guard.outputs",
    "torch.utils.tensorboard",
)
_BYSTANDING_PARTS += tuple(
    f"{package}.{part}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for part in ("callbacks.progress", "loggers")
)
_BYSTANDING_PARTS += ("lightning.fabric.loggers", "lightning_fabric.loggers")

Site = tuple[int, int]  # the id of a code object, and an offset in it
_test_sites: dict[Site, Hashable] = {}


@functools.cache
def is_bystander(module: object) -> bool:
    if not isinstance(module, str) or module.startswith("oomless.child.fastforward"):
        return False
    if getattr(sys.modules.get(module), "__file__", None) in user_code.trees:  # it may be named like one of Python's
        return False
    return module != "__main__" and (module.partition(".")[0] in _BYSTANDERS or module.startswith(_BYSTANDING_PARTS))


def is_users_package(module: object) -> bool:
    """Return whether the user's code imports it to run or to steer its steps, and no integration knows it."""
    package = str(module).partition(".")[0]
    return syntax.is_imported([package]) and package not in LIBRARIES and not is_bystander(module)


def is_watched(frame: FrameType) -> bool:
    """Return whether its draws and quotients may set a size."""
    return user_code.is_users(frame) or is_users_package(frame.f_globals.get("__name__"))


def site_of(frame: FrameType) -> Site:
    return id(frame.f_code), frame.f_lasti


def _test_site(frame: FrameType) -> Hashable:
    """By its place in the source, since Python may compile one test twice. Before 3.11 that is only a line."""
    if (site := site_of(frame)) not in _test_sites:
        positions = itertools.islice(getattr(frame.f_code, "co_positions", tuple)(), frame.f_lasti // 2, None)
        _test_sites[site] = site[0], frame.f_lineno, *next(positions, ())[2:]
    return _test_sites[site]


class Cut(BaseException):
    """Ends a step that is only skimmed."""


@dataclass
class Test:
    site: Hashable
    formula: str
    answer: bool
    others: set[Any] | None = None  # if given, the test is whether the formula's value is among these
    is_users: bool = False


class Tape:
    """What happened to traced numbers since the last head of a loop."""

    def __init__(self) -> None:
        self.turn = 0  # numbers of another turn are plain ones; so are all while this is 0
        self._turns = 0
        self._noted: set[Hashable] = set()
        self.tests: list[Test] = []
        self.modules: set[object] = set()  # the names of those that traced numbers have ever reached
        self.steps: list[tuple[Site, Any]] = []  # quotients, remainders and what the user's code made of them
        self.operands: list[str] | None = None  # the formulas of those that the user's code uses, while that is noted
        self.touched: set[int] | None = None  # the same: the ids of all that it uses

    @property
    def has_begun(self) -> bool:
        return self._turns > 0

    def begin(self) -> None:
        self._turns += 1
        self.turn, self.tests, self.steps, self._noted = self._turns, [], [], set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        turn, self.turn = self.turn, 0
        try:
            yield
        finally:  # a thread that fetches batches may do this while another turn begins
            self.turn = turn if turn == self._turns else self.turn

    @property
    def is_full(self) -> bool:
        return len(self.tests) >= _MOST_TESTS

    def note(self, frame: FrameType, formula: str, answer: bool, others: set[Any] | None = None) -> None:
        if self.is_full or is_bystander(frame.f_globals.get("__name__")):
            return
        test, last = (
            Test(_test_site(frame), formula, answer, others, user_code.is_users(frame)),
            self.tests[-1] if self.tests else None,
        )
        is_repeat = last is not None and (last.site, last.formula, last.answer) == (test.site, formula, False)
        if others and not answer and last and last.others and is_repeat:  # `step in milestones`
            last.others = last.others | others
            return
        if (key := (test.site, formula, answer, *(others or ()))) not in self._noted:
            self._noted.add(key)
            self.tests.append(test)


tape = Tape()


def is_tracing() -> object:
    return not tracing.is_under_way() and tape.turn and user_code.is_in_the_scripts_thread()


class Traced:
    """An int or a float with the formula that gives it."""

    formula: str
    turn = -1  # of one that the script has made, as by `type(rate)(0.1)`
    is_stepped = False  # it moves in steps, as a quotient does, so it may pick a size or an entry
    looked_up_at: Site | None = None  # in a dict or a set, which then compares it with the key that it finds
    is_used = False  # by another traced operation
    is_ranked = False  # against another number, after which `max` or the script may still hand it on
    is_handed_on = False  # to what may take it for a size, and does not only show it
    is_an_argument = False  # the same, and seen to be, so that it counts whatever else is done with it
    is_drawn = False  # at random, just as it is
    is_an_index = False  # of a table whose entries are followed
    box: Any = None  # the scalar of NumPy's that it stands for
    __array_priority__ = -1.0  # such a scalar leaves arithmetic to us, and an array does not

    def __getattr__(self, name: str) -> Any:
        return getattr(plain(self) if self.box is None or name.startswith("_") else self.box, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain, (plain(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __hash__(self) -> int:
        self.looked_up_at = site_of(sys._getframe(1))
        return hash(plain(self))


class TracedInt(Traced, int):
    pass


class TracedFloat(Traced, float):
    pass


NUMBERS = (int, float, TracedInt, TracedFloat)


def plain(number: Any) -> Any:
    kind = type(number)
    return int.__int__(number) if kind is TracedInt else float.__float__(number) if kind is TracedFloat else number


def unboxed(number: Any) -> Any:
    """Return a scalar of NumPy's as Python's own, and anything else as it is."""
    numpy = sys.modules.get("numpy")
    is_boxed = numpy is not None and issubclass(type(number), (numpy.integer, numpy.floating, numpy.bool_))
    return number.item() if is_boxed else number


def is_live(number: object) -> bool:
    return type(number) in (TracedInt, TracedFloat) and number.turn == tape.turn  # type: ignore[attr-defined]


def traced(value: Any, formula: str) -> Any:
    if type(value) not in (int, float) or len(formula) > _LONGEST_FORMULA:
        return value
    number = TracedInt(value) if type(value) is int else TracedFloat(value)
    number.formula, number.turn = formula, tape.turn
    return number


def text(number: Any) -> str:
    if is_live(number):
        return str(number.formula)
    number = unboxed(number)
    return f"({int.__repr__(number) if isinstance(number, int) else float.__repr__(number)})"


@relay
def apply(frame: FrameType, function: Callable[..., Any], form: str, *operands: Any, is_stepping: bool = False) -> Any:
    """Return `function(*operands)`, traced if an operand is. A truth value is noted on the tape instead."""
    result = function(*(plain(each) if getattr(each, "box", None) is None else each.box for each in operands))
    if not any(map(is_live, operands)):
        return result
    if function is operator.eq and any(getattr(each, "looked_up_at", None) == site_of(frame) for each in operands):
        return result
    texts = list(map(text, operands))
    tape.modules.add(frame.f_globals.get("__name__"))
    if function not in (operator.eq, operator.ne):
        return conclude(frame, result, form.format(*texts), operands, is_stepping)
    is_equal = bool(result) is (function is operator.eq)  # the same answer, whether or not the other is yet followed
    if is_live(operands[1]):
        conclude(frame, is_equal, "({} == {})".format(*texts), operands, is_stepping)
    else:
        operands[0].is_used = True
        tape.note(frame, texts[0], is_equal, {plain(unboxed(operands[1]))})
    return result


def conclude(frame: FrameType, result: Any, formula: str, operands: Sequence[Any], is_stepping: bool) -> Any:
    """Return a number with its formula, or note a truth value on the tape."""
    is_test = type(value := unboxed(result)) is bool
    is_unseen = is_bystander(frame.f_globals.get("__name__"))  # as when pandas checks an index. It may still be one.
    for operand in () if is_unseen else filter(is_live, operands):
        setattr(operand, "is_ranked" if is_test else "is_used", True)
    if is_test:
        tape.note(frame, formula, value)
    elif is_live(number := traced(value, formula)):
        number.box = None if result is value else result
        number.is_stepped = is_stepping or any(each.is_stepped for each in operands if isinstance(each, Traced))
        if number.is_stepped and is_watched(frame) and len(tape.steps) < _MOST_TESTS:
            tape.steps.append((site_of(frame), number))
            number.is_handed_on = not user_code.is_users(frame)  # elsewhere that would not be seen
        return number
    return result


def _method(function: Callable[..., Any], form: str, is_swapped: bool = False) -> Callable[..., Any]:
    @relay
    def method(*operands: Any) -> Any:
        if not all(issubclass(type(each), (int, float)) or unboxed(each) is not each for each in operands):
            return NotImplemented
        frame, operands = sys._getframe(1), operands[::-1] if is_swapped else operands
        if len(operands) > form.count("{}"):  # round(x, 2), pow(x, 2, 7)
            fields = ", ".join(["{}"] * len(operands))
            return apply(frame, function, f"{function.__name__}({fields})", *operands, is_stepping=True)
        if function is divmod:
            parts = (operator.floordiv, "({} // {})"), (operator.mod, "({} % {})")
            return tuple(apply(frame, *part, *operands, is_stepping=True) for part in parts)
        value = apply(frame, function, form, *operands, is_stepping=function in _STEPPING)
        return plain(value) if function is int else value  # Python takes nothing else from `__int__`

    return method


_STEPPING = (operator.floordiv, operator.mod, operator.rshift, operator.and_, abs, int, round, math.floor, math.ceil)
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ARITHMETIC |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    _function = pow if _name == "pow" else getattr(operator, f"__{_name}__")
    setattr(Traced, f"__{_name}__", _method(_function, f"({{}} {_sign} {{}})"))
    if _name in _ARITHMETIC:
        setattr(Traced, f"__r{_name}__", _method(_function, f"({{}} {_sign} {{}})", is_swapped=True))
for _prefix, _function in (("", abs), ("", round), ("math.", math.floor), ("math.", math.ceil)):
    setattr(Traced, f"__{_function.__name__}__", _method(_function, f"{_prefix}{_function.__name__}({{}})"))
Traced.__divmod__ = _method(divmod, "{}{}")  # type: ignore[operator]
Traced.__neg__ = _method(operator.neg, "(-{})")  # type: ignore[operator]
Traced.__bool__ = _method(bool, "({} != 0)")  # type: ignore[attr-defined]
TracedInt.bit_length = _method(int.bit_length, "int({}).bit_length()")  # type: ignore[method-assign]
TracedFloat.is_integer = _method(float.is_integer, "({} % 1 == 0)")  # type: ignore[method-assign]
TracedFloat.__int__ = _method(int, "int({})")  # type: ignore[method-assign]
