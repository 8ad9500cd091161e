"""From what operators ask for to seconds on one card: a roofline for each kernel, and the host's time to launch it."""

import json
from dataclasses import dataclass
from pathlib import Path

from oomless.host.gpus import Card
from oomless.host.gpus.rates import Rates
from oomless.host.timing.demand import Demand, Kind
from oomless.protocol.events.operators import Mix

# Fitted by benchmarks/time/fit.py.
CONSTANTS: dict[str, float] = json.loads(Path(__file__).with_name("constants.json").read_text(encoding="utf-8"))

_PCIE_GB_S = {3: 12.0, 4: 24.0, 5: 48.0}  # 16 lanes, at three quarters of their peak
_LINK_SHARE = 0.75
# These cards need newer tensor-core instructions for their peak than FlashAttention 2 and the efficient kernel use.
_OLDER_INSTRUCTIONS = {90: 0.62, 100: 0.3}
_EFFICIENT_SHARE = 0.5  # of FlashAttention 2's speed, where both run: an estimate
_FLOAT64_SHARE = 1 / 2  # of the float32 rate on the 100 series, and 1 / 32 or less on all others


@dataclass(frozen=True, kw_only=True)
class Call:
    demand: Demand
    launches: int
    tensors: int  # that the host goes through


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The three work side by side."""

    card_seconds: float
    host_seconds: float
    link_seconds: float
    seconds: float


def _overlapped(sharpness: float, *seconds: float) -> float:
    """The longest, and somewhat more where others come near it, since no overlap is perfect."""
    return float(sum(part**sharpness for part in seconds) ** (1 / sharpness))


class Pricing:
    def __init__(self, card: Card, rates: Rates, ranks: int = 1, constants: dict[str, float] = CONSTANTS) -> None:
        self._sm, self._rates, self._ranks, self._constants = card.sm, rates, ranks, constants
        self._pcie_gb_s = _PCIE_GB_S[3 if card.sm < 80 else 4 if card.sm < 90 else 5]
        # Without NVLink, each byte crosses PCIe twice, by way of the host.
        self._link_gb_s = card.nvlink_gb_s * _LINK_SHARE if card.nvlink_gb_s else self._pcie_gb_s / 2
        # Later cards doubled their float32 lanes, but not those that compute addresses.
        self._lane_tflops = rates.float32_tflops / (1 if card.sm in (60, 70, 75, 80) else 2)

    def _tflops(self, demand: Demand, mix: Mix) -> float:
        rates, dtype = self._rates, demand.dtype
        if dtype == "float32":
            is_cudnns = demand.kind is Kind.CONVOLUTION or demand.is_recurrent  # which has a switch of its own
            allows_tf32 = mix.conv_tf32 if is_cudnns else mix.matmul_tf32
            if demand.kind is Kind.EFFICIENT_ATTENTION:  # three TF32 products stand for one of float32
                return max(rates.tf32_tflops / 3, rates.float32_tflops)
            return rates.tf32_tflops if allows_tf32 else rates.float32_tflops
        if dtype == "bfloat16" and self._sm < 80:
            return rates.float32_tflops
        if dtype in ("float16", "bfloat16"):
            is_older = demand.kind in (Kind.FLASH_ATTENTION, Kind.EFFICIENT_ATTENTION)
            return rates.half_tflops * (_OLDER_INSTRUCTIONS.get(self._sm, 1) if is_older else 1)
        if dtype.startswith(("int8", "float8")):
            return 2 * rates.half_tflops
        return rates.float32_tflops * (_FLOAT64_SHARE if self._sm in (60, 70, 80, 90, 100) else 1 / 32)

    def _arithmetic_seconds(self, demand: Demand, mix: Mix) -> float:
        kind, constants = demand.kind.value, self._constants
        if not demand.flops:
            return demand.elements * constants.get(f"{kind}.flops_each", 0) / (self._lane_tflops * 1e12)
        tflops = self._tflops(demand, mix)
        if demand.kind is Kind.MISALIGNED_MATMUL:  # it loads element by element, which leaves the tensor cores waiting
            return demand.flops / (min(tflops, self._lane_tflops * constants[f"{kind}.times_lanes"]) * 1e12)
        if demand.kind is Kind.EFFICIENT_ATTENTION and self._sm >= 80:  # its own constant is fitted on a T4
            return demand.flops / (tflops * constants["flash_attention.arithmetic"] * _EFFICIENT_SHARE * 1e12)
        return demand.flops / (tflops * constants[f"{kind}.arithmetic"] * 1e12)

    def kernel_seconds(self, call: Call, mix: Mix) -> float:
        demand, constants = call.demand, self._constants
        if demand.kind is Kind.HOST_COPY:
            return constants["kernel_seconds"] + demand.size_bytes / (self._pcie_gb_s * 1e9)
        arithmetic = self._arithmetic_seconds(demand, mix)
        share = constants.get(f"{demand.kind.value}.bandwidth", 1)
        memory = demand.size_bytes / (self._rates.memory_gb_s * 1e9 * share)
        fixed = max(call.launches, 1) * constants["kernel_seconds"]
        return fixed + _overlapped(constants["kernel_overlap"], arithmetic, memory)

    def _link_seconds(self, demand: Demand) -> float:
        return demand.size_bytes * (1 - 1 / self._ranks) / (self._link_gb_s * 1e9)

    def cost(self, mix: Mix, calls: list[Call]) -> Cost:
        """`calls` has one entry for each operator of the trace."""
        constants = self._constants
        card_seconds, link_seconds = mix.other_launches * constants["kernel_seconds"], 0.0
        launches, tensors = mix.other_launches, 0
        for index, count in mix.calls:
            call = calls[index]
            launches, tensors = launches + count * max(call.launches, 1), tensors + count * call.tensors
            if call.demand.kind is Kind.COLLECTIVE:
                link_seconds += count * self._link_seconds(call.demand)
            else:
                card_seconds += count * self.kernel_seconds(call, mix) / mix.cards
        host_seconds = constants["launch_seconds"] * (launches + tensors * constants["launches_per_listed_tensor"])
        return Cost(
            card_seconds=card_seconds,
            host_seconds=host_seconds,
            link_seconds=link_seconds,
            seconds=self.side_by_side(card_seconds, host_seconds, link_seconds),
        )

    def side_by_side(self, *seconds: float) -> float:
        return _overlapped(self._constants["host_overlap"], *seconds)
