"""Run a script on the real card, and print what it took: `probe.py ROOM_MIB SCRIPT [ITS ARGUMENTS]`.

PyTorch's allocator gets ROOM_MIB, or with 0 the whole card. That stands for a smaller card, and lets runs share one.
"""

import json
import os
import resource
import runpy
import sys
import time

import pynvml
import torch

MIB = 1 << 20


def held_mib() -> float:
    """All that the driver counts for this process."""
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory for process in processes if process.pid == os.getpid()) / MIB


if room_mib := int(sys.argv[1]):
    torch.cuda.set_per_process_memory_fraction(room_mib * MIB / torch.cuda.mem_get_info()[1])
sys.argv = sys.argv[2:]
sys.path[0] = os.path.dirname(sys.argv[0])
readings, started = {"ran_out": False}, time.perf_counter()
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except torch.OutOfMemoryError as error:
    readings = {"ran_out": True, "request": str(error).partition("allocate ")[2].partition("iB")[0] + "iB"}
    raise
except BaseException as error:
    readings["error"] = repr(error)[:200]
    raise
finally:
    readings |= {
        "allocated_mib": round(torch.cuda.max_memory_allocated() / MIB, 1),
        "reserved_mib": torch.cuda.max_memory_reserved() // MIB,
        "context_mib": round(held_mib() - torch.cuda.memory_reserved() / MIB),
        "ram_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "seconds": round(time.perf_counter() - started, 1),
    }
    print("\nREADINGS", json.dumps({"run": readings}), flush=True)
