"""Keep what an import works out from installed files, so that the next rehearsal starts sooner."""

import _imp
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash
from pathlib import Path
from typing import Any

from oomless.child.process.lifecycle import lifecycle
from oomless.child.stubs import folders
from oomless.common.user_code import is_installed, is_ours
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around, relay

_FEWEST_NEW_METHODS, _MOST_METHODS = 50, 10_000


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


@functools.cache
def _shelf() -> Path:
    return folders.used(folders.kept(f"imports/{_digest((sys.prefix, sys.version, sys.flags.optimize))}"))


def _load(name: object) -> Any:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
        return marshal.loads((_shelf() / _digest(name)).read_bytes())
    return None


def _store(name: object, value: Any) -> None:
    with contextlib.suppress(OSError, ValueError):
        partial = _shelf() / os.urandom(8).hex()
        partial.write_bytes(marshal.dumps(value))
        partial.replace(_shelf() / _digest(name))


def _remembered(name: object, version: str | bytes, make: Callable[[], Any]) -> Any:
    """A new version replaces the one before."""
    if not (kept := _load(name)) or kept[0] != version:
        _store(name, kept := (version, make()))
    return kept[1]


def _compile(original: Any, loader: Any, source: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """uv installs no bytecode, and what Python would write beside the source goes with the rehearsal."""
    make = functools.partial(original, loader, source, path, *args, **kwargs)
    is_plain = type(source) is bytes and type(path) is str and not args and not kwargs
    if not is_plain or not (is_installed(path) or is_ours(path)):
        return make()
    code = _remembered(os.path.realpath(path), source_hash(source), make)
    _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]  # our package's path differs each time
    return code


def _sources(folder: str) -> Iterator[tuple[str, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                yield entry.path, entry.stat().st_mtime_ns, entry.stat().st_size
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _sources(entry.path)


def _keep_the_list_of_models(import_utils: Any) -> None:
    """transformers reads the source of all its models for their names, twice in each import."""
    version_of = functools.cache(lambda folder: _digest([*_sources(folder), os.path.getmtime(import_utils.__file__)]))

    @around(import_utils, "define_import_structure", optional=True)
    def define(original: Any, module_path: Any, prefix: str | None = None) -> Any:
        folder = os.path.dirname(module_path) if os.path.isfile(module_path) else os.fspath(module_path)
        return _remembered((folder, prefix), version_of(folder), lambda: original(module_path, prefix))


def _keep_the_methods_of_dataclasses() -> None:
    """Each is compiled from text, and torch and transformers have some 3,000."""
    kept, new = functools.cache(lambda: _load("dataclasses") or {}), {}

    def run(source: str, *namespaces: Any) -> None:
        if source not in kept():
            kept()[source] = new[source] = marshal.dumps(compile(source, "<string>", "exec"))
        exec(marshal.loads(kept()[source]), *namespaces)

    def store() -> None:
        if len(new) > _FEWEST_NEW_METHODS:
            _store("dataclasses", dict(list(kept().items())[-_MOST_METHODS:]))

    dataclasses.exec = relay(run)  # type: ignore[attr-defined]
    lifecycle.at_cuda_start.append(store)


def _module_of(original: Any, subject: Any, *rest: Any, **options: Any) -> Any:
    """torch asks for that of each frame that registers an op, and `inspect` would resolve the path of every module."""
    module = sys.modules.get(subject.f_globals.get("__name__", "")) if inspect.isframe(subject) else None
    is_found = module is not None and vars(module).get("__file__") == subject.f_code.co_filename
    return module if is_found else original(subject, *rest, **options)


def install() -> None:
    _keep_the_methods_of_dataclasses()
    around(inspect, "getmodule")(_module_of)
    around(SourceFileLoader, "source_to_code")(_compile)
    when_imported("transformers.utils.import_utils", _keep_the_list_of_models)
