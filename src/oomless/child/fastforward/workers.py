"""A loader's workers are not started. The user's code that would run in them is told that it is the only one."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import _utils, dataloader

from oomless.child.script import user_code
from oomless.runtime.hooks.patching import around

_worker: contextvars.ContextVar[Any] = contextvars.ContextVar("worker", default=None)


@contextlib.contextmanager
def _as_worker(info: Any) -> Iterator[None]:
    token = _worker.set(info)
    try:
        yield
    finally:
        _worker.reset(token)


def without_workers(loader: Any) -> Any:
    """Return the iterator of a loader, which is a copy that may be changed."""
    info = _utils.worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=loader.dataset) if loader.num_workers else None
    if info is not None and loader.worker_init_fn is not None:
        _utils.worker._worker_info = info  # it may be a library's
        try:
            loader.worker_init_fn(0)
        finally:
            _utils.worker._worker_info = None
    vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
    with _as_worker(info):
        batches = dataloader._SingleProcessDataLoaderIter(loader)
    if info is not None:
        batches._dataset_fetcher.fetch = _as_worker(info)(batches._dataset_fetcher.fetch)
    return batches


def install() -> None:
    @around(data, "get_worker_info")
    def get_worker_info(original: Any) -> Any:
        """PyTorch's own collate function would take shared memory."""
        return original() or (_worker.get() if user_code.is_users(sys._getframe(2)) else None)
