"""Stand in front of every collective: the ranks meet, small values travel, and all else becomes unknown.

NCCL's process group still runs, for what it allocates and keeps alive. gloo's runs for tensors on the host. For those
on the card it would only move bytes that are not there, and the fake one would make values up.
"""

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import driver, kernels, placeholders
from oomless.child.device.kernels import Kernel
from oomless.child.fastforward import lockstep
from oomless.child.integrations.distributed import nccl, payloads, reductions, routes, short_cut
from oomless.child.integrations.distributed.messages import Messages, job
from oomless.child.process import ranks, representatives
from oomless.child.script import user_code
from oomless.protocol.channel import channel
from oomless.protocol.events.ranks import DuplicateGpu

_BETWEEN_TWO = ("send", "recv_", "recv_any_source_")
_OF_ONE_SIZE = ("allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_")  # on every rank
_messages: Counter[tuple[Any, ...]] = Counter()  # so far, by direction, rank, group and tag
_shared_cards: set[int] = set()


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: dict[str, Any]
    group: Any
    members: list[int]  # as the whole job numbers them
    backend: str  # the one that the script asked for
    tensors: list[Tensor]  # of the first argument

    @property
    def title(self) -> str:
        return self.name.strip("_").removesuffix("_base")

    @property
    def other(self) -> int | None:
        """The rank that a message goes to or comes from."""
        at = self.arguments.get("dst", self.arguments.get("src"))
        return None if at is None else self.members[at]

    @property
    def is_real(self) -> bool:
        """Whether the back end itself moves the values."""
        return self.backend == "gloo" and not self.tensors[0].is_cuda and not representatives.present()


def _finished(tensors: list[Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _meet(call: _Call, messages: Messages, given: list[payloads.Payload]) -> dict[int, list[payloads.Payload]]:
    elements = f" of {call.tensors[0].numel():,} elements" if call.name in _OF_ONE_SIZE else ""
    has_card = call.backend == "nccl" and call.name != "barrier"  # which picks a card by itself
    card = driver.card_of(call.tensors[0].get_device()) if has_card else None
    own = call.title + elements, user_code.place(), card, given
    brought = messages.exchange(call.members, call.group.group_name, own, call.title)
    if len(brought) > 1:
        lockstep.peers.meet()
    for rank, (what, where, other_card, _) in brought.items():
        if what != own[0]:
            ranks.give_up(
                f"The ranks are out of step: rank {messages.rank} calls {own[0]} at {own[1]}, "
                f"and rank {rank} calls {what} at {where}.",
                is_out_of_step=True,
            )
        if card is not None and other_card == card and rank < messages.rank and card not in _shared_cards:
            _shared_cards.add(card)
            channel.emit(DuplicateGpu(ranks=[rank, messages.rank], card=card, site=user_code.here()))
    return {rank: letter[-1] for rank, letter in brought.items()}


def _results(call: _Call, route: routes.Route, brought: dict[int, list[payloads.Payload]]) -> list[Tensor | None]:
    def pick(rank: int, at: int) -> Tensor:
        # A rank that is left out is taken to be like the last that is not.
        given = brought.get(call.members[rank], brought[max(brought)])
        values = payloads.unpack(given[at]) if at < len(given) else None
        if values is None:
            raise reductions.Unknown
        return values

    def result(at: int, target: Tensor) -> Tensor | None:
        try:
            return route.make(pick, at) if payloads.can_hold_values(target) else None
        except (reductions.Unknown, RuntimeError):  # or the host has no kernel for this type
            return None

    return [result(at, target) for at, target in enumerate(route.targets)]


def _among_all(call: _Call, messages: Messages) -> tuple[list[Tensor], list[Tensor | None]]:
    route = routes.route(call.name, call.arguments, call.group.rank(), len(call.members))
    if route is None:
        channel.doubt(f"The collective `{call.title}` is not rehearsed.")
        return call.tensors, [None] * len(call.tensors)
    brought = _meet(call, messages, [] if call.is_real else list(map(payloads.pack, route.given)))
    if call.is_real:
        return [], []
    values = _results(call, route, brought)
    # A tensor on the host cannot be marked as unknown.
    if any(v is None and t.is_cpu and not placeholders.is_large(t) for t, v in zip(route.targets, values, strict=True)):
        short_cut.ranks_differ(f"{user_code.place()} needs the values of another")
    return route.targets, values


def _between_two(call: _Call, messages: Messages) -> tuple[list[Tensor], list[Tensor | None]]:
    lockstep.peers.meet()
    if representatives.present():
        ranks.give_up(short_cut.ranks_differ(f"{user_code.place()} sends from one rank to another"))
    other = call.other
    if call.is_real:
        return [], []
    key = call.name == "send", other, call.group.group_name, call.arguments["tag"]
    _messages[key] += 1
    route = *key[2:], _messages[key]
    if call.name == "send":
        messages.post([other] if other is not None else [], route, list(map(payloads.pack, call.tensors)))
        return [], []
    # An `irecv` must not wait: the other rank may be about to call one too.
    waits = any(frame.f_code.co_name == "recv" and not user_code.is_users(frame) for frame in user_code.stack())
    if waits and other in messages.peers and other is not None:
        return call.tensors, list(map(payloads.unpack, messages.take(other, route, "recv")))
    return call.tensors, [None] * len(call.tensors)


def _without_the_back_end(call: _Call, results: int) -> Any:
    first, second = list(call.arguments.values())[:2]
    if call.backend == "nccl" and call.name in ("allgather_", "reduce_scatter_"):  # NCCL takes a list as one buffer
        listed = routes.flat(first if call.name == "allgather_" else second)
        listed[0].new_empty(sum(map(Tensor.numel, listed)))
    return (None, _finished(call.tensors), (first, _finished(call.tensors)))[results]


def _connecting(call: _Call, messages: Messages) -> contextlib.AbstractContextManager[None]:
    if call.is_real:
        return contextlib.nullcontext()
    members = call.members if call.other is None else [messages.rank, call.other]
    # The other ranks may need the later messages of a batch first.
    is_batched = call.group in torch.distributed.distributed_c10d._world.pg_coalesce_state
    return nccl.connecting(messages, call.group.group_name, members, may_wait=not is_batched)


def _collective(name: str, schema: Any, original: Kernel, keys: Any, *args: Any) -> Any:
    arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
    group = torch.distributed.ProcessGroup.unbox(arguments["process_group"])
    tensors = routes.flat(args[0]) or routes.flat(args[1])
    backends = dict(part.split(":") for part in torch.distributed.get_backend_config(group).split(","))
    members = torch.distributed.get_process_group_ranks(group)
    call = _Call(name, arguments, group, members, backends.get(tensors[0].device.type, ""), tensors)
    if not call.backend or job.messages is None:  # PyTorch has an error for that
        return original(keys, *args)
    if call.backend == "nccl" and len(members) > 1 and name != "barrier":
        nccl.take_buffers(group.group_name, tensors[0].get_device())
    with torch.no_grad():
        targets, values = (_between_two if name in _BETWEEN_TWO else _among_all)(call, job.messages)
    if call.is_real or (call.backend == "nccl" and not representatives.present()):
        with _connecting(call, job.messages), nccl.followed():
            result = original(keys, *args)
        # DDP never waits, so when NCCL's watchdog lets go of a bucket would depend on this machine's speed.
        if name == "allreduce_" and arguments.get("async_op", True) and not call.is_real:
            torch.distributed.Work.unbox(result[1]).wait()
    else:
        result = _without_the_back_end(call, len(schema.returns))
    payloads.deliver(targets, values)
    return result


@functools.cache
def install() -> None:
    payloads.keep_objects_known()
    reductions.install()
    for op in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        schema = torch._C._get_schema(op, "") if op.startswith("c10d::") else None
        if schema is not None and any(argument.name == "process_group" for argument in schema.arguments):
            kernels.above(op, functools.partial(_collective, op.removeprefix("c10d::"), schema))
