"""Run a script on the real card, and print what it took: `probe.py ROOM_MIB LEFT_MIB SCRIPT [ITS ARGUMENTS]`.

PyTorch's allocator gets ROOM_MIB, or with 0 the whole card. That stands for a smaller card, and lets runs share one.
Unless LEFT_MIB is 0, all of the card but that is taken from the driver first, as by another process.
"""

import ctypes
import json
import os
import resource
import runpy
import sys
import threading
import time

import psutil
import pynvml
import torch

MIB = 1 << 20


def held_mib() -> float:
    """All that the driver counts for this process."""
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory for process in processes if process.pid == os.getpid()) / MIB


def watch_ram() -> None:
    """The pages of libraries are left out: the system takes those back when RAM is short."""
    while True:
        memory = psutil.Process().memory_info()
        own_ram[0] = max(own_ram[0], memory.rss - memory.shared)
        time.sleep(0.05)


own_ram, taken_bytes = [0], 0
threading.Thread(target=watch_ram, daemon=True).start()
if left_mib := int(sys.argv[2]):
    taken_bytes = torch.cuda.mem_get_info()[1] - left_mib * MIB
    if ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(taken_bytes)):
        sys.exit("The card is in use. This case needs all of it.")
if room_mib := int(sys.argv[1]):
    torch.cuda.set_per_process_memory_fraction(room_mib * MIB / torch.cuda.mem_get_info()[1])
sys.argv = sys.argv[3:]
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
        "context_mib": round(held_mib() - (torch.cuda.memory_reserved() + taken_bytes) / MIB),
        "ram_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "own_ram_mib": own_ram[0] // MIB,
        "seconds": round(time.perf_counter() - started, 1),
    }
    print("\nREADINGS", json.dumps({"run": readings}), flush=True)
