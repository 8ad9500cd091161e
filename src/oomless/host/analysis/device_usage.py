"""Each card at its fullest, over all the processes on it.

The ledger knows the fullest moment that happened. But a rehearsal is short, so two jobs that would share a card for
hours may miss each other. Processes that were alive side by side are therefore also added up, each at its own peak.
"""

from dataclasses import dataclass, replace

from oomless.common.units import MIB, size
from oomless.host.analysis.transcript import Transcript
from oomless.host.request.request import Request
from oomless.protocol.events.memory import Summary
from oomless.protocol.events.process import CudaStarted, Named
from oomless.protocol.events.ranks import StandsFor
from oomless.protocol.ledger import Account
from oomless.records.report import CardPeak, Gpu

# What the real driver and NVIDIA's libraries keep in RAM. Nine in ten runs on an H100 held at most this much more.
_CUDA_HOST_BYTES = 500 * MIB


@dataclass(frozen=True)
class DeviceUsage:
    peak: CardPeak
    needed_bytes: int  # without what the allocators hold in reserve


@dataclass(frozen=True)
class _Life:
    pid: int
    since: float
    until: float
    ancestors: list[int]

    def is_alive_at(self, time: float) -> bool:
        return self.since <= time <= self.until


def _lives(transcript: Transcript) -> list[_Life]:
    """A worker that waits to be given a task begins when it takes a name."""
    named: dict[int, float] = {event.pid: event.time for event in reversed(transcript.of(Named))}
    ends = transcript.latest(Summary)
    return [
        _Life(pid, named.get(pid, start.since), ends[pid].time, start.ancestors)
        for pid, start in transcript.latest(CudaStarted).items()
        if pid in ends
    ]


def _companies(transcript: Transcript) -> list[list[_Life]]:
    lives = _lives(transcript)
    return [[other for other in lives if other.is_alive_at(life.since)] for life in lives]


def _usage(request: Request, transcript: Transcript, index: int, held: list[tuple[Account, int, int]]) -> DeviceUsage:
    """`held`: accounts, with the bytes in each and how often they count."""
    summaries, context_bytes = transcript.latest(Summary), request.card.context_bytes
    allocated = reserved = 0
    for account, size_bytes, copies in held:
        shares = [
            share
            for share in (summaries[account.pid].cards if account.pid in summaries else [])
            if share.index == index
        ]
        most_allocated, most_reserved = shares[0].highest if shares else (account.peak_bytes,) * 2
        reserved += copies * min(most_reserved, size_bytes - context_bytes)
        allocated += copies * min(most_allocated, size_bytes - context_bytes)
    used = request.occupied_bytes + sum(size_bytes * copies for _, size_bytes, copies in held)
    processes = sum(copies for _, _, copies in held)
    return DeviceUsage(CardPeak(index, allocated, reserved, used, processes), used - reserved + allocated)


def _fullest(request: Request, transcript: Transcript, index: int, companies: list[set[int]]) -> DeviceUsage:
    accounts = [account for account in transcript.accounts if account.card == index]
    met = [(a, a.bytes_at_cards_peak, a.copies_at_cards_peak) for a in accounts if a.bytes_at_cards_peak]
    beside = ([(a, a.peak_bytes, a.copies) for a in accounts if a.pid in company] for company in companies)
    usages = [_usage(request, transcript, index, held) for held in (met, *beside)]
    return max(usages, key=lambda usage: usage.needed_bytes)


def of_each_card(request: Request, transcript: Transcript) -> list[DeviceUsage]:
    # A parent decides when its children run, so what it holds meanwhile is left to the ledger.
    companies = [{account.pid} for account in transcript.accounts] + [
        {life.pid for life in company} - {pid for life in company for pid in life.ancestors}
        for company in _companies(transcript)
    ]
    usages = [_fullest(request, transcript, index, companies) for index in range(request.gpus)]
    for pid, event in transcript.latest(StandsFor).items():
        last = max(
            (account.card for account in transcript.accounts if account.pid == pid and account.copies == 1), default=0
        )
        for index in [index for index in range(last) if not usages[index].peak.processes][: event.copies - 1]:
            usages[index] = replace(usages[last], peak=replace(usages[last].peak, index=index))
    return usages


def host_bytes(transcript: Transcript) -> int:
    summaries = transcript.latest(Summary)
    copies = {account.pid: account.copies for account in transcript.accounts}
    copies |= {pid: event.copies for pid, event in transcript.latest(StandsFor).items()}
    each = {pid: (summary.host_bytes + _CUDA_HOST_BYTES) * copies.get(pid, 1) for pid, summary in summaries.items()}
    return max([*each.values(), *(sum(each[life.pid] for life in company) for company in _companies(transcript))])


def why_luck(usages: list[DeviceUsage], gpu: Gpu) -> str | None:
    """For a run in which nothing was refused."""
    for usage in usages:
        if usage.peak.processes > 1 and usage.needed_bytes > gpu.capacity_bytes:
            return (
                f"{usage.peak.processes} processes that run side by side need {size(usage.needed_bytes)} of card "
                f"{usage.peak.index} together. They got through only because their peaks did not meet."
            )
    return None
