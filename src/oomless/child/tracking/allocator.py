"""Readings from PyTorch's allocator. We reset its peaks at each phase; the script still sees the ones it expects."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from oomless.child.device import driver, nvml
from oomless.protocol.plan import PLAN
from oomless.runtime.hooks.patching import around

_read_stats = torch._C._cuda_memoryStats
_reset_peaks = torch._C._cuda_resetPeakMemoryStats
_HISTORY_ENTRIES = 300_000
LEAST_BLOCK_BYTES = 512


def block_bytes(size_bytes: int) -> int:
    """Return the least that the allocator gives for this."""
    return -(-size_bytes // LEAST_BLOCK_BYTES) * LEAST_BLOCK_BYTES


@dataclass(frozen=True)
class Level:
    allocated_bytes: int
    reserved_bytes: int
    requested_bytes: int  # free of the allocator's rounding, which depends on what lay in its cache
    blocks: int
    gap_bytes: int  # free, in segments that are in use
    rounding_bytes: int  # of the small blocks, where it is always the same


def _peaks(stats: dict[str, Any]) -> Iterator[tuple[tuple[str, str], dict[str, int]]]:
    for name, pools in stats.items():
        if isinstance(pools, dict):
            # The figures of private pools lie one level deeper, and are left as they are.
            counters = ((pool, figures) for pool, figures in pools.items() if isinstance(figures, dict))
            yield from (((name, pool), figures) for pool, figures in counters if "peak" in figures)


class Allocator:
    def __init__(self) -> None:
        # By device: the peaks since the script's own last reset, and those that its reset would have hidden from us.
        self._script_peaks: defaultdict[int, dict[tuple[str, str], int]] = defaultdict(dict)
        self._our_peaks: dict[int, tuple[int, int]] = {}
        self.is_probing = False  # an allocation of ours may fail, and that is no news

    def devices(self) -> list[int]:
        return driver.devices() if torch.cuda.is_initialized() else []

    def level(self, device: int | None = None) -> Level:
        """On one device, or on all together."""
        stats = [_read_stats(each) for each in (self.devices() if device is None else [device])]

        def current(key: str, pool: str = "all") -> int:
            return sum(each[key][pool]["current"] for each in stats)

        return Level(
            allocated_bytes=current("allocated_bytes"),
            reserved_bytes=current("reserved_bytes"),
            requested_bytes=current("requested_bytes"),
            blocks=current("allocation"),
            gap_bytes=current("inactive_split_bytes"),
            rounding_bytes=current("allocated_bytes", "small_pool") - current("requested_bytes", "small_pool"),
        )

    def work_bytes(self) -> int:
        """All that was ever asked for."""
        return sum(_read_stats(device)["requested_bytes"]["all"]["allocated"] for device in self.devices())

    def retries(self) -> int:
        return sum(_read_stats(device)["num_alloc_retries"] for device in self.devices())

    def fullest_device(self) -> int:
        return min(self.devices(), key=lambda device: nvml.memory(driver.card_of(device))[1], default=0)

    def free_and_total_bytes(self) -> tuple[int, int]:
        """Of the fullest card in use. Unlike `torch.cuda.mem_get_info`, this opens no context on any other."""
        total_bytes, free_bytes, _ = nvml.memory(driver.card_of(self.fullest_device()))
        return free_bytes, total_bytes

    def room_bytes(self) -> int:
        """What PyTorch holds on the fullest card, and what it could still get."""
        return self.free_and_total_bytes()[0] + self.level(self.fullest_device()).reserved_bytes

    def take_peaks(self, device: int) -> tuple[int, int]:
        """The most bytes allocated and reserved since the last call."""
        stats, seen = _read_stats(device), self._script_peaks[device]
        for key, figures in _peaks(stats):
            if figures["peak"] > seen.get(key, 0):
                seen[key] = figures["peak"]
        _reset_peaks(device)
        allocated, reserved = self._our_peaks.pop(device, (0, 0))
        return max(allocated, stats["allocated_bytes"]["all"]["peak"]), max(
            reserved, stats["reserved_bytes"]["all"]["peak"]
        )

    def restart_history(self) -> None:
        context = "alloc" if PLAN.keeps_history else None
        torch.cuda.memory._record_memory_history("all", context, "python", _HISTORY_ENTRIES, clear_history=True)

    def snapshot(self, device: int | None = None) -> tuple[dict[int, int], list[dict[str, Any]]]:
        """The size of each live block by its address, and the allocator's history since it was last restarted.

        Without a device, the blocks are those of all, and there is no history.
        """
        state = torch.cuda.memory._snapshot()
        segments = (segment for segment in state["segments"] if device in (None, segment["device"]))
        blocks = (block for segment in segments for block in segment["blocks"])
        live = {block["address"]: block["size"] for block in blocks if block["state"] == "active_allocated"}
        return live, [] if device is None else state["device_traces"][device]

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        self.is_probing = True
        try:
            yield
        finally:
            self.is_probing = False

    def install(self) -> None:
        def reset(original: Any, device: Any) -> None:
            if device in self.devices():
                self._our_peaks[device] = self.take_peaks(device)
            self._script_peaks.pop(device, None)
            original(device)

        def read(original: Any, device: Any) -> Any:
            stats = original(device)
            for key, figures in _peaks(stats):
                figures["peak"] = max(figures["peak"], self._script_peaks[device].get(key, 0))
            return stats

        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            around(torch._C, name)(reset)
        for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
            around(torch._C, name)(read)
