"""The environment in which a process finds the virtual GPU in place of a real one."""

import os
import sys
from pathlib import Path

import oomless
from oomless import virtual_gpu
from oomless.child.events import EVENTS_VARIABLE
from oomless.child.plan import PLAN_VARIABLE, Plan
from oomless.errors import OomlessError
from oomless.rehearsal.request import Request

_DRIVER_NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")
_SITECUSTOMIZE = "from oomless.child import boot\n\nboot.start()\n"


def require_platform() -> None:
    if sys.platform != "linux":
        raise OomlessError(
            "A rehearsal runs the CUDA build of PyTorch over a preloaded library, which takes Linux. "
            "Use WSL, a container or a login node; none of them needs a GPU."
        )
    if not virtual_gpu.LIBRARY.exists():
        raise OomlessError(
            "The virtual GPU's native library is missing. Install oomless again, with a C compiler at hand."
        )


def _before(entry: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


def prepare(request: Request, scratch: Path, events: Path) -> dict[str, str]:
    # Links, so that the child sees our package but not the packages beside it, which may not suit its Python.
    boot, drivers = scratch / "boot", scratch / "drivers"
    for folder in (boot, drivers):
        folder.mkdir()
    (boot / "oomless").symlink_to(Path(oomless.__file__).parent)
    (boot / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    for name in _DRIVER_NAMES:
        (drivers / name).symlink_to(virtual_gpu.LIBRARY)
    card, target = request.card, request.target
    plan = Plan(request.full, request.careful, request.settings, target.kind == "command", target.package)
    environment = {
        **os.environ,
        "LD_PRELOAD": _before(drivers / _DRIVER_NAMES[0], "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _before(drivers, "LD_LIBRARY_PATH"),
        "PYTHONPATH": _before(boot, "PYTHONPATH"),
        "PATH": _before(Path(request.python).parent, "PATH")
        if _is_in_an_environment(request.python)
        else os.environ.get("PATH", os.defpath),
        "PYTHONUNBUFFERED": "1",
        "MPLBACKEND": "Agg",  # a plot must not wait for its window to be closed
        "TRITON_LIBCUDA_PATH": str(drivers),
        # Both would compile kernels that are never run. PyTorch's stock kernels allocate the same results.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "NO"),
        "OOMLESS_GPU_NAME": card.name,
        "OOMLESS_GPU_CAPACITY_BYTES": str(card.capacity_bytes),
        "OOMLESS_GPU_CONTEXT_BYTES": str(card.context_bytes),
        "OOMLESS_GPU_OCCUPIED_BYTES": str(request.occupied_bytes),
        "OOMLESS_GPU_SM": str(card.sm),
        "OOMLESS_GPU_PROCESSORS": str(card.processors),
        EVENTS_VARIABLE: str(events),
        PLAN_VARIABLE: plan.encode(),
    }
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # it speaks of this machine, not of the one that is rehearsed
    return environment


def _is_in_an_environment(python: str) -> bool:
    """Then a command finds that environment's `python` and launchers, as if it were activated."""
    return (Path(python).parent.parent / "pyvenv.cfg").exists()
