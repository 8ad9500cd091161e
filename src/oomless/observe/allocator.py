"""Readings from PyTorch's allocator. We reset its peaks at each phase; the script still sees the ones it expects."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from oomless.child.patching import around

_read_stats = torch._C._cuda_memoryStats
_reset_peaks = torch._C._cuda_resetPeakMemoryStats
_HISTORY_ENTRIES = 300_000
_script_peaks: dict[tuple[str, str], int] = {}  # since the script's own last reset
_our_peaks = [0, 0]  # allocated and reserved bytes that the script's reset would have hidden from us
is_probing = False  # an allocation of ours may fail, and that is no news


@dataclass(frozen=True)
class Level:
    allocated_bytes: int
    reserved_bytes: int
    requested_bytes: int  # free of the allocator's rounding, which depends on what lay in its cache
    blocks: int


def level() -> Level:
    if not torch.cuda.is_initialized():
        return Level(0, 0, 0, 0)
    stats = _read_stats(0)
    return Level(
        *(
            stats[key]["all"]["current"]
            for key in ("allocated_bytes", "reserved_bytes", "requested_bytes", "allocation")
        )
    )


def _peaks(stats: dict[str, Any]) -> Iterator[tuple[tuple[str, str], dict[str, int]]]:
    for name, pools in stats.items():
        if isinstance(pools, dict):
            yield from (((name, pool), figures) for pool, figures in pools.items() if isinstance(figures, dict))


def take_peaks() -> tuple[int, int]:
    """The most bytes allocated and reserved since the last call."""
    stats = _read_stats(0)
    for key, figures in _peaks(stats):
        if figures["peak"] > _script_peaks.get(key, 0):
            _script_peaks[key] = figures["peak"]
    _reset_peaks(0)
    allocated, reserved = _our_peaks
    _our_peaks[:] = 0, 0
    return max(allocated, stats["allocated_bytes"]["all"]["peak"]), max(
        reserved, stats["reserved_bytes"]["all"]["peak"]
    )


def restart_history() -> None:
    torch.cuda.memory._record_memory_history("all", context=None, max_entries=_HISTORY_ENTRIES, clear_history=True)


def snapshot() -> tuple[dict[int, int], list[dict[str, Any]]]:
    """The size of each live block by its address, and the allocator's history since it was last restarted."""
    state = torch.cuda.memory._snapshot()
    blocks = (block for segment in state["segments"] for block in segment["blocks"])
    live = {block["address"]: block["size"] for block in blocks if block["state"] == "active_allocated"}
    return live, state["device_traces"][0]


@contextlib.contextmanager
def probing() -> Iterator[None]:
    global is_probing
    is_probing = True
    try:
        yield
    finally:
        is_probing = False


def install() -> None:
    def reset(stock: Any, device: Any) -> None:
        if torch.cuda.is_initialized():
            _our_peaks[:] = take_peaks()
        _script_peaks.clear()
        stock(device)

    def read(stock: Any, device: Any) -> Any:
        stats = stock(device)
        for key, figures in _peaks(stats):
            figures["peak"] = max(figures["peak"], _script_peaks.get(key, 0))
        return stats

    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
        around(torch._C, name)(reset)
    for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
        around(torch._C, name)(read)
