"""The trial that this process is running: what it found on the card, and what it needed itself."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from oomless.child.process.lifecycle import lifecycle
from oomless.protocol.channel import channel
from oomless.protocol.events.memory import SearchTrial
from oomless.protocol.plan import PLAN

_NEVER = 1 << 30  # set as a bit in the oldest generation's threshold, so that the usual one can come back


@dataclass(frozen=True)
class Outcome:
    needed_bytes: int = 0  # at its peak, without what was there before it
    level_bytes: int = 0  # allocated after it
    card_bytes: int = 0
    has_worked: bool = False
    ran_out: bool = False
    is_cut_short: bool = False  # by an exception, such as Optuna's TrialPruned


def _hold_full_collections() -> None:
    """Put them off: our observers make many objects, and would bring on one that the real run does not get."""
    gc.set_threshold(*gc.get_threshold()[:2], gc.get_threshold()[2] | _NEVER)


def _age_at_the_next_step() -> None:
    """The steps that are skipped would bring the trial's model into the oldest generation, where garbage waits."""
    from oomless.child.tracking.tracker import modules

    def age(phase: str) -> None:
        modules.before_each_step = [hook for hook in modules.before_each_step if hook is not age]
        gc.collect(1)

    modules.before_each_step.append(age)


class Trials:
    def __init__(self) -> None:
        self.current: SearchTrial | None = None
        self.trainers_ranks = 0  # while Trainer.hyperparameter_search runs: how many ranks it has
        self.objects: list[int] = []  # that Python's collector tracked, as each trial began
        # The storages that were on the card as the trial began, and whether each is from an earlier trial.
        self._found: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._launches = self._ooms = 0
        self._meter: Any = None

    @contextlib.contextmanager
    def trainers_search(self, ranks: int) -> Iterator[None]:
        self.trainers_ranks = ranks
        try:
            yield
        finally:
            self.trainers_ranks = 0

    def is_on_the_card(self) -> bool:
        return lifecycle.is_observing and sys.modules["torch"].cuda.is_initialized()

    def _peak_meter(self) -> Any:
        from oomless.child.tracking.tracker import timeline

        if self._meter is None:  # a trial that was the first to use the card has had its peak by now
            self._meter = timeline.new_meter()
            highest = (max((peak for peak, _ in phases.values()), default=0) for phases in timeline.peaks.values())
            self._meter.peak_bytes = sum(highest)
        return self._meter

    def _note_storages(self, is_first: bool) -> None:
        from oomless.child.tracking.tensors import block_of, tensors_in

        tracked, tensor_class = gc.get_objects(), sys.modules["torch"].Tensor
        self.objects.append(len(tracked) + gc.get_freeze_count())
        tensors = [candidate for candidate in tracked if issubclass(type(candidate), tensor_class)]
        for tensor in tensors_in([*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)]):
            if block_of(tensor):
                self._found.setdefault(tensor.untyped_storage(), not is_first)

    def begin(self, trial: SearchTrial) -> None:
        is_first, self.current = self.current is None, trial
        channel.name_process(f"trial {trial.number}")
        _hold_full_collections()
        if lifecycle.is_observing and not PLAN.full:
            _age_at_the_next_step()
        if self.is_on_the_card():
            from oomless.child.device import driver
            from oomless.child.tracking.tracker import ooms, timeline

            self._note_storages(is_first)
            timeline.settle()
            self._peak_meter().take()
            self._launches, self._ooms = driver.launches(), ooms.count

    def measure(self, is_cut_short: bool = False) -> Outcome:
        """Return the outcome of the trial so far."""
        _hold_full_collections()
        if not self.is_on_the_card():
            return Outcome(is_cut_short=is_cut_short)
        from oomless.child.device import driver
        from oomless.child.tracking.tracker import allocator, ooms, timeline

        timeline.settle()
        return Outcome(
            max(self._peak_meter().peak_bytes - sum(storage.nbytes() for storage in self._found), 0),
            allocator.level().allocated_bytes,
            allocator.free_and_total_bytes()[1],
            driver.launches() > self._launches,
            ooms.count > self._ooms,
            is_cut_short,
        )

    def finish(self) -> None:
        """The search is over."""
        self.current = None
        channel.name_process("after the search")
        self._found.clear()
        self.objects.clear()
        gc.set_threshold(*gc.get_threshold()[:2], gc.get_threshold()[2] & ~_NEVER)

    def facts(self) -> SearchTrial | None:
        """Describe the running trial, for the evidence."""
        if self.current is None:
            return None
        return replace(
            self.current, left_bytes=sum(storage.nbytes() for storage, is_left in self._found.items() if is_left)
        )

    def is_left_over(self, tensor: Any) -> bool:
        from oomless.child.tracking.tensors import block_of

        return bool(self._found and block_of(tensor) and self._found.get(tensor.untyped_storage()))

    def room_bytes(self) -> int:
        from oomless.child.tracking.tracker import allocator

        return allocator.room_bytes() - allocator.level(allocator.fullest_device()).allocated_bytes

    def stand_in(self, size_bytes: int, is_left_over: bool) -> list[Any]:
        """Take this much of the card for trials that are not run, or as much of it as there is."""
        from oomless.child.tracking.tracker import allocator

        torch, blocks, piece_bytes = sys.modules["torch"], [], size_bytes
        device = allocator.fullest_device()
        with allocator.probing():
            while size_bytes > 0 and piece_bytes >= min(size_bytes, 1 << 20):
                try:
                    blocks.append(torch.empty(min(piece_bytes, size_bytes), dtype=torch.uint8, device=device))
                    size_bytes -= piece_bytes
                except torch.cuda.OutOfMemoryError:
                    piece_bytes //= 2
        self._found.update({block.untyped_storage(): is_left_over for block in blocks})
        return blocks


trials = Trials()
