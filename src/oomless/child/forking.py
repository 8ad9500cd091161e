"""Import once, rehearse many times: the script's process waits after its imports, and each rehearsal is a fork of it.

It waits before the first statement that could depend on its arguments, its settings or the card, or else where a
library reads the arguments or starts CUDA. A process that cannot be forked by then goes on, and is the one rehearsal.
"""

import ast
import contextlib
import gc
import json
import os
import sys
import threading
import warnings
from typing import Any

from oomless.child.process import fork_safety
from oomless.child.process.lifecycle import lifecycle
from oomless.protocol import variables
from oomless.protocol.plan import PLAN
from oomless.runtime.hooks.patching import around

# Calls that people put between their imports.
_HARMLESS = (
    *("os.environ.", "os.getenv", "os.getcwd", "os.path.", "sys.path.", "warnings.", "logging.", "matplotlib.use"),
    *("load_dotenv", "dotenv.load_dotenv", "check_min_version", "require_version", "print", "str", "Path"),
)


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        return all(map(_is_harmless, [node.args, *getattr(node, "decorator_list", [])]))
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        if name not in _HARMLESS and not name.startswith(tuple(start for start in _HARMLESS if "." in start)):
            return False
    if "argv" in (getattr(node, field, None) for field in ("attr", "id", "name")):
        return False
    return not isinstance(node, (ast.For, ast.While, ast.With)) and all(map(_is_harmless, ast.iter_child_nodes(node)))


class _Arguments(list[str]):
    """`sys.argv` until the moment has passed. A library that reads more than the script's name brings it on."""

    def __getitem__(self, at: Any) -> Any:
        if at != 0:
            wait()
        return super().__getitem__(at)


def _after_waiting(method: Any) -> Any:
    def call(*args: Any) -> Any:
        wait()
        return method(*args)

    return call


for _name in ("__iter__", "__len__", "__contains__", "__add__", "__iadd__", "index", "copy", "append", "extend", "pop"):
    setattr(_Arguments, _name, _after_waiting(getattr(list, _name)))


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the idle threads of OpenBLAS and Arrow, which expect a fork
        return os.fork()


def _can_fork() -> bool:
    if not lifecycle.is_observing or threading.active_count() > 1:
        return False
    from oomless.child.device import driver

    torch = sys.modules["torch"]
    if (pid := _fork()) == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    if os.waitpid(pid, 0)[1] != 0 or driver.devices():
        return False
    return not (fork_safety.has_threads() or fork_safety.has_children() or fork_safety.has_open_files())


def _next_order(folder: str) -> dict[str, Any]:
    """Fork for each order, and return it in the fork."""
    with (
        open(os.path.join(folder, variables.ORDERS), "rb") as orders,
        open(os.path.join(folder, variables.ANSWERS), "wb", 0) as answers,
    ):
        answers.write(b"%d\n" % os.getpid())
        for line in orders:
            if (pid := _fork()) == 0:
                return dict(json.loads(line))
            answers.write(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


class ForkServer:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder  # None once the moment has passed, and in the script's own children
        self._has_counted_devices = self._has_imported = False
        self._pid = os.getpid()
        self._frozen = 0

    def frozen_objects(self) -> int:
        return self._frozen

    def is_the_scripts_process(self) -> bool:
        """Return False in a fork that the script has made itself."""
        return os.getpid() == self._pid

    def with_waiting_point(self, module: ast.Module) -> ast.Module:
        """Put a call of `after_imports` after those of a user's file. The first that is reached counts."""
        at = next((at for at, statement in enumerate(module.body) if not _is_harmless(statement)), None)
        if not self._has_imported and at is not None:
            call = ast.parse(f"__import__('sys').modules[{__name__!r}].after_imports()").body[0]
            for node in ast.walk(call):
                ast.copy_location(node, module.body[at])
            module.body.insert(at, call)
        return module

    def watched(self, arguments: list[str]) -> list[str]:
        return arguments if self._folder is None else _Arguments(arguments)

    def _become_a_rehearsal(self, folder: str) -> None:
        """Return once for each order, in a fork that has taken it on."""
        from oomless.child.device import driver, ram

        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        resident_bytes = ram.resident_bytes()
        order = _next_order(folder)
        self._pid = os.getpid()
        os.setsid()  # so that a signal to the script's process group does not reach the one that waits
        ram.count_unmapped(resident_bytes)
        os.environ.update(order["variables"])
        PLAN.read()
        driver.read_card()
        sys.argv[1:] = order["arguments"]
        if order["output"]:
            output = os.open(order["output"], os.O_WRONLY | os.O_APPEND)
            for descriptor in (1, 2):
                os.dup2(output, descriptor)
            os.close(output)

    def after_imports(self) -> None:
        """What they made is no garbage. Frozen, it costs a `gc.collect()` no time, and a fork no copied pages."""
        if not self._has_imported:
            self._frozen = gc.get_count()[0]  # imports run with no collection. To count the frozen takes 60 ms.
            gc.freeze()
        self._has_imported = True
        self.wait()

    def wait(self) -> None:
        folder, self._folder = self._folder, None
        if folder is None:
            return
        if self.is_the_scripts_process() and _can_fork():
            self._become_a_rehearsal(folder)
        if isinstance(sys.argv, _Arguments):
            sys.argv = list(sys.argv)
        if self._has_counted_devices:
            sys.modules["torch"]._C._cuda_getDeviceCount()

    def _follow_cuda(self) -> None:
        from oomless.child.device import driver

        torch = sys.modules["torch"]

        @around(torch._C, "_cuda_getDeviceCount")
        def count(original: Any) -> Any:
            """PyTorch would bar CUDA in every later fork. That is put off until ours is made."""
            self._has_counted_devices = True
            return original() if self._folder is None else driver.count_devices()

        @around(torch.cuda, "_lazy_init")
        def start(original: Any) -> None:
            self.wait()
            original()

    def install(self) -> None:
        if self._folder is not None:
            lifecycle.when_observing(self._follow_cuda)


_server = ForkServer(os.environ.pop(variables.FORKS, None))
install, wait, watched, with_waiting_point = _server.install, _server.wait, _server.watched, _server.with_waiting_point
is_the_scripts_process, after_imports = _server.is_the_scripts_process, _server.after_imports
frozen_objects = _server.frozen_objects
