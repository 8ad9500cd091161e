"""Hand the draws of Python's and NumPy's random generators to `draws`."""

import functools
import random
from collections.abc import Callable
from typing import Any

from oomless.child.fastforward.draws import LONGEST_ARRAY, caller, draws
from oomless.child.fastforward.traced import plain, unboxed
from oomless.child.script import user_code
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around

_NOT_NUMBERS = ("seed", "get", "set", "shuffle", "permut", "spawn", "choice", "sample", "bit_generator")
_MOST_SHUFFLED = 100_000
_followed_kinds: dict[type, type] = {}  # of NumPy's generators, whose own classes take no patch


def followed(generator: Any) -> Any:
    kind = _followed_kinds.get(type(generator))
    return generator if kind is None else kind(generator._bit_generator)


def _follow_numbers(owner: Any, own: Any, sample: Callable[..., list[Any]]) -> None:
    """`owner` is a module or a class that draws as the generator `own` does."""

    def draw(method: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        is_row = getattr(value, "ndim", None) == 1 and 0 < len(value) <= LONGEST_ARRAY and value.dtype.kind in "iuf"
        if not (is_row or type(number := unboxed(plain(value))) in (int, float)) or not draws.is_wanted:
            return value
        given = [unboxed(plain(each)) for each in args[isinstance(owner, type) :]]
        named = {key: unboxed(plain(each)) for key, each in kwargs.items()}
        if not all(type(each) in (int, float, bool, str, type) for each in (*given, *named.values())):
            return value
        if not is_row:
            return draws.follow(number, [*given, *named.values()], functools.partial(sample, method, given, named))

        def sample_rows(count: int) -> list[Any]:
            return [each for _ in range(count // len(value)) for each in method(*given, **named).tolist()]

        value[0] = draws.first_of_many(value[0].item(), [*given, *named.values()], sample_rows)
        return value

    for name in dir(own):
        if callable(method := getattr(own, name)) and not name.startswith(("_", *_NOT_NUMBERS)):
            around(owner, name, optional=True)(functools.partial(draw, method))


def _shuffle(original: Any, *args: Any) -> None:
    """The script may use only the first few, so the largest comes first once."""
    original(*args)
    if draws.is_wanted and isinstance(items := args[-1], list) and 0 < len(items) <= _MOST_SHUFFLED:
        at = draws.pick(items, 0, most_options=1)
        items[0], items[at] = list.__getitem__(items, at), list.__getitem__(items, 0)  # no lookup of the script's


def _follow_python(owner: Any) -> None:
    """`owner` is the module, or the class, whose methods take the generator first."""
    skip = int(isinstance(owner, type))

    def choose(original: Any, *args: Any, **kwargs: Any) -> Any:
        options = args[skip] if len(args) > skip else None
        if not draws.is_wanted or not isinstance(options, (list, tuple, range)) or "cum_weights" in kwargs:
            return original(*args, **kwargs)
        drawn = original(*args[:skip], range(len(options)), *args[skip + 1 :], **kwargs)
        if type(drawn) is not list:
            return options[draws.pick(options, drawn)]
        weights = kwargs.get("weights", args[skip + 1] if original.__name__ == "choices" and args[skip + 1 :] else None)
        if drawn and (first := draws.pick(options, drawn[0], weights)) not in drawn:
            drawn[0] = first
        return [options[at] for at in drawn]

    def sample(method: Any, given: list[Any], named: dict[str, Any], count: int) -> list[Any]:
        return [method(*given, **named) for _ in range(count)]

    _follow_numbers(owner, random.Random(0), sample)
    for name in ("choice", "choices", "sample"):
        around(owner, name)(choose)
    around(owner, "shuffle")(_shuffle)


def _follow_numpy(module: Any) -> None:
    def choose(skip: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        if not draws.is_wanted or len(args) <= skip:
            return value
        if getattr(value, "ndim", None):
            if type(count := plain(unboxed(args[skip]))) is int and value.size and kwargs.get("p") is None:
                first = draws.first_of_many(value.item(0), [count], lambda _: [0, count - 1])
                if first not in value:
                    value.flat[0] = first
            return value
        options = range(args[skip]) if isinstance(unboxed(args[skip]), int) else list(args[skip])
        return options[draws.pick(options, options.index(value), kwargs.get("p"))]

    def sample(method: Any, given: list[Any], named: dict[str, Any], count: int) -> list[Any]:
        takes_size = method.__name__ not in ("rand", "randn")
        values: list[Any] = (method(*given, **named, size=count) if takes_size else method(count)).tolist()
        return values

    _followed_kinds.update({kind: type(kind.__name__, (kind,), {}) for kind in (module.Generator, module.RandomState)})
    for kind, owner in ((module.RandomState, module), *_followed_kinds.items()):
        own = kind(module.PCG64(0))
        _follow_numbers(owner, own, sample)
        around(owner, "choice")(functools.partial(choose, int(owner is not module)))


def install() -> None:
    _follow_python(random)
    when_imported("numpy.random", _follow_numpy)
    own = type("Random", (random.Random,), {})
    _follow_python(own)

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        is_users = kind is random.Random and user_code.is_users(caller())
        return random.Random.__base__.__new__(own if is_users else kind, *args)

    own._randbelow = random.Random._randbelow_with_getrandbits  # type: ignore[attr-defined]
    own.__reduce__ = lambda self: (random.Random, (), self.getstate())  # type: ignore[assignment,method-assign,misc]
    random.Random.__new__ = new  # type: ignore[assignment,method-assign]
