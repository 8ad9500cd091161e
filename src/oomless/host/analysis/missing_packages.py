"""A script that stopped for want of a package: rehearse it again with a stand-in, or name the way out."""

import re
from dataclasses import replace

from oomless.host.analysis.inconclusive import crash_of
from oomless.host.analysis.transcript import Transcript
from oomless.host.request.request import Request
from oomless.protocol import stand_ins
from oomless.protocol.events.process import Crash

_NAMED = re.compile(r"No module named '([\w.]+)'|No package metadata was found for ([\w.-]+)")
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError", "PackageNotFoundError")


def _wanted(crash: Crash) -> list[str]:
    """Return those with a stand-in that the error names. Scripts raise any class of error for a missing one."""
    words = re.findall(r"\w+", crash.message.lower().replace("-", "_"))
    is_about_installing = crash.type in _IMPORT_ERRORS or any(word.startswith(("install", "availab")) for word in words)
    return [name for name in stand_ins.PACKAGES if name in words and is_about_installing]


def with_stand_ins(request: Request, transcript: Transcript) -> Request | None:
    """Return the request that may get further. Without a sandbox, a script must not be run twice unasked."""
    crash, before = crash_of(request, transcript), stand_ins.asked_for(request.variables)
    more = [name for name in (_wanted(crash) if crash else []) if name not in before]
    if not more or request.sandbox == "off":
        return None
    return replace(request, variables={**request.variables, stand_ins.VARIABLE: ",".join(before + more)})


def way_out(request: Request, transcript: Transcript) -> str | None:
    """Return what to do, if the script's error is that a package is missing."""
    crash = crash_of(request, transcript)
    if crash is None:
        return None
    named = _NAMED.search(crash.message) if crash.type in _IMPORT_ERRORS else None
    if wanted := _wanted(crash):
        if request.sandbox == "off":
            return f"{wanted[0]} is not installed. To use its stand-in, set {stand_ins.VARIABLE}={wanted[0]}."
        return (
            f"The stand-in for {wanted[0]} has only a part of that package, and the script needs more. "
            f"Install it in {request.python}, or name a Python that has it with --python."
        )
    if named is None and not (crash.type in _IMPORT_ERRORS and "install" in crash.message.lower()):
        return None
    what = (named[1] or named[2]) if named else "the package that the error names"
    return (
        f"{request.python} lacks {what}, and a rehearsal has no stand-in for it. Install it there, or name your "
        "project's Python with --python. A package with CUDA code builds without a GPU, given nvcc and "
        "TORCH_CUDA_ARCH_LIST."
    )
