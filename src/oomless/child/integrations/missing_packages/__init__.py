"""Stand-ins for packages that take a GPU machine to install, where this one lacks them.

A stand-in is offered only to a script that cannot do without the package. One that falls back on other code does so
in the real run too, unless the package is installed there, and the fallback mostly needs more memory.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oomless.protocol import stand_ins
from oomless.protocol.channel import channel


@dataclass(frozen=True, kw_only=True)
class _Package:
    distribution: str
    version: str  # whose source the stand-in follows
    submodules: tuple[str, ...]  # each has all of the stand-in's names


_PACKAGES = {
    "flash_attn": _Package(
        distribution="flash-attn",
        version="2.8.3",
        submodules=(
            "flash_attn_interface",
            "bert_padding",
            "layers",
            "layers.rotary",
            "ops",
            "ops.triton",
            "ops.triton.rotary",
        ),
    ),
    "xformers": _Package(
        distribution="xformers", version="0.0.32", submodules=("ops", "ops.fmha", "ops.fmha.attn_bias")
    ),
}


class _Finder:
    """Serves one package's modules, and the metadata by which libraries read its version."""

    def __init__(self, name: str) -> None:
        self._name, self._package = name, _PACKAGES[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != self._name or rest not in ("", *self._package.submodules):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        stand_in = importlib.import_module(f"{__name__}.{self._name}")
        vars(module).update({name: getattr(stand_in, name) for name in stand_in.__all__})
        vars(module)["__version__"] = self._package.version
        for submodule in self._package.submodules if module.__name__ == self._name else ():
            importlib.import_module(f"{self._name}.{submodule}")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        from importlib.metadata import Distribution

        package = self._package
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {package.distribution}\nVersion: {package.version}\n",
            "top_level.txt": self._name,
        }

        class Described(Distribution):
            def read_text(self, filename: str) -> str | None:
                return files.get(filename)

            def locate_file(self, path: Any) -> Any:
                return path

        if (getattr(context, "name", None) or self._name).lower().replace("-", "_") == self._name:
            yield Described()


def provide(name: str) -> bool:
    """Make a package importable if it is missing. Return whether it was."""
    if importlib.util.find_spec(name) is not None:
        return False
    sys.meta_path.append(_Finder(name))
    channel.caveat(
        f"{_PACKAGES[name].distribution} is not installed here, so a stand-in allocated what version "
        f"{_PACKAGES[name].version} does. The real run needs the package."
    )
    return True


def install() -> None:
    for name in stand_ins.asked_for(os.environ):
        provide(name)
