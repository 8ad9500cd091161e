"""Which queues the script's own thread fills. Those are banks or lists of work, and no stream from a producer."""

import queue
import weakref
from typing import Any

from oomless.child.script import user_code
from oomless.runtime.hooks.patching import around

_own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_own(source: Any) -> bool:
    return id(source) in _own or type(source) is queue.SimpleQueue  # whose `put` takes no patch


def install() -> None:
    @around(queue.Queue, "put")
    def put(original: Any, target: Any, *args: Any, **options: Any) -> Any:
        if user_code.is_in_the_scripts_thread():
            _own[id(target)] = target
        return original(target, *args, **options)
