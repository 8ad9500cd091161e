"""Nobody is at the keyboard in a rehearsal. The parent notices other reads of standard input by itself."""

import builtins
import os
import stat
from typing import Any

from oomless.child import events
from oomless.child.imports import when_imported
from oomless.child.patching import around
from oomless.observe import user_code

STDIN_VARIABLE = "OOMLESS_STDIN_INODE"


def _ask(stock: Any, *args: Any, **kwargs: Any) -> Any:
    status = os.fstat(0)
    if not stat.S_ISFIFO(status.st_mode) or str(status.st_ino) != os.environ.get(STDIN_VARIABLE):
        return stock(*args, **kwargs)  # a command that pipes its own answers in
    events.emit("waits_for_input", place=user_code.describe(user_code.here()))
    os._exit(3)


def _on_getpass(module: Any) -> None:
    around(module, "getpass")(_ask)


def install() -> None:
    around(builtins, "input")(_ask)
    when_imported("getpass", _on_getpass)
