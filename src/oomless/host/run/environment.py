"""The environment in which a process finds the virtual GPU in place of a real one."""

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

import oomless
from oomless.common.errors import OomlessError
from oomless.host.gpus import Card
from oomless.host.request.request import Request
from oomless.protocol import ledger, variables
from oomless.protocol.plan import Plan

_DRIVER_NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")
_SITECUSTOMIZE = f"""\
import sys

if sys.version_info >= (3, 10):  # a job also starts the system's own Python
    from {variables.BOOT_MODULE} import start

    start()
"""


def require_platform() -> None:
    if sys.platform != "linux":
        raise OomlessError(
            "A rehearsal runs the CUDA build of PyTorch over a preloaded library, which takes Linux. "
            "Use WSL, a container or a login node; none of them needs a GPU."
        )
    if not variables.VIRTUAL_GPU_LIBRARY.exists():
        raise OomlessError(
            "The virtual GPU's native library is missing. Install oomless again, with a C compiler at hand."
        )


def before(entry: Path, variable: str, base: Mapping[str, str]) -> str:
    return os.pathsep.join(filter(None, [str(entry), base.get(variable)]))


def _of_card(card: Card, gpus: int, occupied_bytes: int) -> dict[str, str]:
    return {
        "OOMLESS_GPU_NAME": card.name,
        "OOMLESS_GPU_COUNT": str(gpus),
        "OOMLESS_GPU_CAPACITY_BYTES": str(card.capacity_bytes),
        "OOMLESS_GPU_CONTEXT_BYTES": str(card.context_bytes),
        "OOMLESS_GPU_OCCUPIED_BYTES": str(occupied_bytes),
        "OOMLESS_GPU_SM": str(card.sm),
        "OOMLESS_GPU_PROCESSORS": str(card.processors),
    }


def virtual_machine(
    card: Card, folder: Path, gpus: int = 1, occupied_bytes: int = 0, base: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """`base`, changed so that all processes which are started in it share these cards. Their books lie in `folder`.

    This is the driver, NVML and nvidia-smi alone: no sandbox, no values and no observer.
    """
    drivers = folder / "drivers"
    drivers.mkdir()
    for name in _DRIVER_NAMES:
        (drivers / name).symlink_to(variables.VIRTUAL_GPU_LIBRARY)
    root = str(Path(oomless.__file__).parents[1])
    start = f"import sys; sys.path.append({root!r}); from {variables.SMI_MODULE} import main; main()"
    (drivers / "nvidia-smi").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-ISB", "-c", start])} "$@"\n')
    (drivers / "nvidia-smi").chmod(0o755)
    environment = {
        **base,
        "LD_PRELOAD": before(drivers / _DRIVER_NAMES[0], "LD_PRELOAD", base),
        "LD_LIBRARY_PATH": before(drivers, "LD_LIBRARY_PATH", base),
        "PATH": before(drivers, "PATH", {"PATH": os.defpath, **base}),
        "TRITON_LIBCUDA_PATH": str(drivers),
        # It would compile kernels that are never run. PyTorch's original kernels allocate the same results.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        **_of_card(card, gpus, occupied_bytes),
        variables.LEDGER: str(folder / ledger.FILE_NAME),
    }
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # it speaks of this machine, not of the one that is rehearsed
    return environment


def of_rehearsal(request: Request) -> dict[str, str]:
    """The part that can differ between two forks of one process."""
    target = request.target
    plan = Plan(
        full=request.full,
        careful=request.careful,
        runs_all_but_steps=request.runs_all_but_steps,
        runs_rises=request.runs_rises,
        settings=request.settings,
        is_command=target.kind == "command",
        package=target.package,
        gpus=request.gpus,
        ranks=request.ranks,
        guard=request.guard,
        keeps_history=request.keeps_history,
    )
    return {**_of_card(request.card, request.gpus, request.occupied_bytes), variables.PLAN: plan.encode()}


def prepare(request: Request, scratch: Path, events: Path) -> dict[str, str]:
    # Links, so that the child sees our package but not the packages beside it, which may not suit its Python.
    boot = scratch / "boot"
    boot.mkdir()
    (boot / "oomless").symlink_to(Path(oomless.__file__).parent)
    (boot / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    base = activated(request.python, {**os.environ, **request.environment})
    return {
        **virtual_machine(request.card, scratch, request.gpus, request.occupied_bytes, base),
        "PYTHONPATH": before(boot, "PYTHONPATH", base),
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        "PYTHONUNBUFFERED": "1",
        # Values are computed in short bursts. Threads that spin between them take the cores of a shared machine.
        "OMP_WAIT_POLICY": base.get("OMP_WAIT_POLICY", "PASSIVE"),
        "MPLBACKEND": "Agg",  # a plot must not wait for its window to be closed
        "USE_HUB_KERNELS": base.get("USE_HUB_KERNELS", "NO"),
        "OOMLESS_GPU_HAS_ANY_NUMBER": str(int(request.gpus == 1)),
        variables.EVENTS: str(events),
        **of_rehearsal(request),
    }


def activated(python: str, base: Mapping[str, str]) -> dict[str, str]:
    """If that Python is an environment's, a command finds the environment's `python` and launchers."""
    activated_base = {"PATH": os.defpath, **base}
    if any((Path(python).parent.parent / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
        activated_base["PATH"] = before(Path(python).parent, "PATH", activated_base)
    return activated_base
