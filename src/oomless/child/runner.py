"""Run a script, module or notebook as Python would: `python -m oomless.child.runner KIND TARGET [ARGUMENTS]`."""

import atexit
import contextlib
import os
import runpy
import sys
import threading
import types
import weakref
from importlib.machinery import SourceFileLoader

from oomless.child import forking, notebook
from oomless.child.fastforward import rewrite
from oomless.child.process import ending
from oomless.protocol import variables
from oomless.protocol.plan import PLAN
from oomless.runtime.hooks.patching import relay


def _new_main() -> types.ModuleType:
    main = types.ModuleType("__main__")
    sys.modules[variables.RUNNER_MODULE], sys.modules["__main__"] = sys.modules["__main__"], main
    return main


@relay
def _run_script(path: str) -> None:
    filename = os.path.abspath(path)
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    names = vars(_new_main())
    names.update(__file__=filename, __cached__=None, __loader__=SourceFileLoader("__main__", filename))
    with open(filename, "rb") as file:
        source = file.read()
    exec(rewrite.compile_users(source, filename), names)


def _run_module(name: str) -> None:
    _new_main()
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_notebook(path: str) -> None:
    filename = os.path.abspath(path)
    os.chdir(os.path.dirname(filename))  # as Jupyter does
    sys.path[0] = os.getcwd()
    notebook.run(filename, _new_main())


def _exit_status(kind: str, target: str) -> int:
    try:
        {"script": _run_script, "module": _run_module, "notebook": _run_notebook}[kind](target)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        ending.note_crash(error)
        return 1
    return 0


def main() -> None:
    kind, sys.argv = sys.argv[1], forking.watched(sys.argv[2:])
    status = _exit_status(kind, sys.argv[0])
    if forking.is_the_scripts_process() and not status:
        threading._shutdown()  # type: ignore[attr-defined]  # the script's work may go on in threads
    for finalizer, entry in weakref.finalize._registry.copy().items():  # type: ignore[attr-defined]
        if getattr(entry.func, "__module__", None) == "torch.library":  # it would unregister each op, one by one
            finalizer.atexit = False
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    # A later command may read a file that the script left open; beyond that, tearing torch down is a second lost.
    if PLAN.is_command:
        sys.exit(status)
    os._exit(status)


if __name__ == "__main__":
    main()
