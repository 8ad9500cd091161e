"""Replace a function or method with one that is handed the original."""

import functools
from collections.abc import Callable
from typing import Any

Replacement = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Replacement], Replacement]:
    """Decorator: `owner.name(*args)` now calls `decorated(original, *args)`. Does nothing if there is no such name."""

    def install(replacement: Replacement) -> Replacement:
        original = getattr(owner, name, None)
        if original is not None:

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            setattr(owner, name, patched)
        return replacement

    return install
