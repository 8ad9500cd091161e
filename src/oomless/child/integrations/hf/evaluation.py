"""Trainer's evaluation on tainted predictions: its metrics may fail, and its outputs take no RAM."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from oomless.child.device import placeholders, shadows
from oomless.child.fastforward.state import Followed
from oomless.child.fastforward.traced import plain
from oomless.child.tracking.tracker import timeline
from oomless.protocol.channel import channel
from oomless.runtime.hooks.patching import around

# Mistakes in the code, which no value of ours can have brought about.
_OWN_MISTAKES = (NameError, AttributeError, ImportError, TypeError, OSError, torch.cuda.OutOfMemoryError)


def _placeholder_array(shape: tuple[int, ...], like: Any) -> Any:
    return placeholders.new(shape, torch.from_numpy(np.empty(0, like.dtype)).dtype).numpy()


def _is_large(shape: tuple[int, ...], like: Any) -> bool:
    return bool(like.dtype.kind == "f" and np.prod(shape) > 16 * shadows.SMALL_FLOATS)


def _forgiving(compute_metrics: Callable[..., Any], best: str | None) -> Callable[..., Any]:
    @functools.wraps(compute_metrics, updated=())  # so that what it keeps stays within the loop's reach
    def compute(*args: Any, **kwargs: Any) -> Any:
        try:
            return compute_metrics(*args, **kwargs)
        except _OWN_MISTAKES:
            raise
        except Exception as error:
            channel.caveat(
                f"compute_metrics failed on the rehearsal's made-up predictions ({type(error).__name__}: "
                f"{str(error)[:120]}) and was passed over. If it fails on real ones too, that is not seen here."
            )
            # The script may look its metrics up later. Their names are among the function's constants.
            constants = getattr(getattr(compute_metrics, "__code__", None), "co_consts", ())
            names = [name for part in (*constants, best) for name in (part if isinstance(part, tuple) else [part])]
            return {name.removeprefix("eval_"): 0.5 for name in names if isinstance(name, str) and len(name) < 40}

    return compute


@contextlib.contextmanager
def forgiving(trainer: Any) -> Iterator[None]:
    position, compute_metrics = timeline.position, trainer.compute_metrics
    before = position.batch, position.total_batches
    if compute_metrics is not None:
        trainer.compute_metrics = _forgiving(compute_metrics, trainer.args.metric_for_best_model)
    try:
        yield
    finally:
        trainer.compute_metrics = compute_metrics
        timeline.at_batch(*before)


class _Batches(Followed):
    """The guard packs its arrays into buffers, so a jump moves this count, and the last batch is repeated."""

    def __init__(self) -> None:
        self.due = 0
        self._added, self._latest = 0, None

    def catch_up(self, add: Callable[[Any], None], arrays: Any = None) -> None:
        for _ in range(plain(self.due) - self._added):
            add(self._latest)
        self.due += arrays is not None
        self._added, self._latest = plain(self.due), arrays


def follow_the_guard(container_class: Any) -> None:
    add_arrays = container_class.add_arrays

    def catch_up(original: Any, container: Any, *arrays: Any) -> Any:
        vars(container).setdefault("batches", _Batches()).catch_up(functools.partial(add_arrays, container), *arrays)
        return original(container, *arrays)

    for name in ("add_arrays", "get_arrays"):
        around(container_class, name)(catch_up)


def install(utilities: Any) -> None:
    @around(utilities, "numpy_pad_and_concatenate")
    def join_on_host(original: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        if min(first.ndim, second.ndim) < 2:
            return original(first, second, *args, **kwargs)
        shape = (len(first) + len(second), max(first.shape[1], second.shape[1]), *first.shape[2:])
        return _placeholder_array(shape, first) if _is_large(shape, first) else original(first, second, *args, **kwargs)
