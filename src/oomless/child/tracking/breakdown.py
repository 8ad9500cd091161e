"""Who owns each byte on the card, now or at the highest point of the present step.

Weights, gradients and the like are known by identity. Any other block is labelled by when it was allocated: the
allocator keeps a history of the step, and we keep the times at which each phase and module began.
"""

import bisect
import inspect
import math
import re
import time
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from oomless.child.tracking.allocator import Allocator
from oomless.child.tracking.inventory import Inventory
from oomless.protocol.events.memory import MemoryBreakdown, is_logits, is_scores

Mark = tuple[str, int | None]  # a phase, and the id of the module that was running

_time_ns: Callable[[], int] = inspect.unwrap(time.time_ns)  # not the clock that the script reads
_MOST_MODULES = 8
_MOST_MARKS = 200_000
_ROUNDING_BYTES = 1 << 20  # the allocator does not split off less


class Birth(NamedTuple):
    time_us: int | None = None  # None for a time before this step
    requested_bytes: int = 0  # before the allocator rounded it up


def now_us() -> int:
    return _time_ns() // 1000


def _is_weightless(module: Any) -> bool:
    return module is not None and not module._parameters and not module._modules


class Breakdown:
    def __init__(self, allocator: Allocator, inventory: Inventory) -> None:
        self._allocator, self._inventory = allocator, inventory
        # Since the step began: microseconds, phase, and the id of the module that was running.
        self._marks: list[tuple[int, str, int | None]] = []
        # By module: the elements in the largest matrix of attention scores that it made, and that matrix's shape.
        self.scores: dict[int | None, tuple[int, list[int]]] = {}
        # When the model's head began to score the vocabulary, and the shape of its logits.
        self.logits: tuple[int, list[int]] | None = None
        self._data: dict[int, int] = {}  # what was on the card before any model ran
        self._batch: set[int] = set()  # the addresses of what this step's model was called with
        self._cached: dict[int, int] = {}  # sizes by address, of what key-value caches have held in this step
        self._is_resuming = False  # a checkpoint was loaded, and no model has run since
        self._has_begun = False

    def mark(self, phase: str, module: int | None) -> None:
        if module is not None:
            self._is_resuming = False
        elif phase == "generate":  # beam search is about to replace the cache's tensors
            self._cached |= self._inventory.cached_blocks()
        elif phase == "resume" or (self._is_resuming and phase == "forward"):
            phase, self._is_resuming = "resume", True
        if len(self._marks) < _MOST_MARKS:
            self._marks.append((_time_ns() // 1000, phase, module))

    def note_logits(self, rows: int, vocabulary: int) -> None:
        self.logits = now_us(), [rows, vocabulary]

    def note_scores(self, module: int, shape: list[int]) -> None:
        self.scores[module] = max(self.scores.get(module, (0, [])), (math.prod(shape), shape))

    def begin_step(self, batch: set[int]) -> None:
        """Start a step's history. Whatever is alive now, and has no owner, was kept from before."""
        if not self._has_begun:
            self._has_begun = True
            self._data.update(self._allocator.snapshot()[0])
        self._allocator.restart_history()
        self._batch.clear()
        self._batch.update(batch)
        self._cached = self._inventory.cached_blocks()
        self._marks.clear()
        self._is_resuming = False
        self.scores.clear()
        self.logits = None

    def _blocks(self, at_peak: bool, device: int) -> tuple[dict[int, int], dict[int, Birth], set[int]]:
        """Return sizes by address, the births of those that this step allocated, and which have been freed since."""
        live, history = self._allocator.snapshot(device)
        changes = [entry for entry in history if entry["action"] in ("alloc", "free_requested")]
        end, running, highest = len(changes), 0, 0
        if at_peak:
            end = 0
            for at, entry in enumerate(changes, 1):
                running += entry["size"] if entry["action"] == "alloc" else -entry["size"]
                if running >= highest:
                    end, highest = at, running
        freed = set()
        for entry in reversed(changes[end:]):
            if entry["action"] == "alloc":
                live.pop(entry["addr"], None)
            else:
                live[entry["addr"]] = entry["size"]
                freed.add(entry["addr"])
        born = {
            entry["addr"]: Birth(entry["time_us"], entry["size"])
            for entry in changes[:end]
            if entry["action"] == "alloc"
        }
        return live, born, freed

    def _module_names(self) -> tuple[dict[int | None, str], dict[int | None, int]]:
        """Return each module's path with layer numbers folded, and the parent of each that has no weights."""
        names: dict[int | None, str] = {}
        parents: dict[int | None, int] = {}
        for model in self._inventory.models:
            for path, module in model.named_modules():
                name = ".".join(part for part in path.split(".") if part != "_orig_mod")  # torch.compile's wrapper
                if len(name) >= len(names.get(id(module), "")):
                    names[id(module)] = re.sub(r"(?<=\.)\d+(?=\.)", "*", name) or type(module).__name__
                parents |= {id(child): id(module) for child in module._modules.values() if _is_weightless(child)}
        return names, parents

    def mark_at(self, time_us: int | None) -> Mark | None:
        """Return the phase and module at that time; None for a time before this step."""
        at = 0 if time_us is None else bisect.bisect_right(self._marks, time_us, key=itemgetter(0))
        return self._marks[at - 1][1:] if at else None

    def first_phase(self) -> str:
        return self._marks[0][1] if self._marks and self._has_begun else "load"

    def presumed_owner(self, address: int, size_bytes: int, birth: Mark | None) -> str:
        """Return the owner of a block that is not known by identity."""
        phase, module = birth or ("", None)
        if self._inventory.buckets.get(address) == size_bytes:
            return "gradients"
        if not self._has_begun and phase not in ("resume", "optimizer"):
            return "weights" if module is not None else "data"
        if address in self._cached and 0 <= size_bytes - self._cached[address] < _ROUNDING_BYTES:
            return "cache"
        if birth is None:
            return "data" if address in self._batch or self._data.get(address) == size_bytes else "kept_outputs"
        if phase == "optimizer":
            return "optimizer_state"
        if phase == "resume":
            return "checkpoint"
        if phase == "load":
            return "weights" if module is not None else "data"
        return "kept_outputs" if phase in ("evaluate", "save") and module is None else "activations"

    def take(self, at_peak: bool, device: int | None = None) -> MemoryBreakdown:
        live, born, freed = self._blocks(at_peak, self._allocator.fullest_device() if device is None else device)
        known, idle = self._inventory.owners()
        names, parents = self._module_names()
        owners: Counter[str] = Counter()
        by_module: Counter[str] = Counter()
        scores, logits = [], []
        awaited = self._inventory.awaited_gradients()
        for address, size_bytes in live.items():
            time_us, requested_bytes = born.get(address, Birth())
            birth = self.mark_at(time_us)
            phase, module = birth or ("", None)
            is_known = address in known and address not in freed
            owner = known[address] if is_known else self.presumed_owner(address, size_bytes, birth)
            if phase == "backward" and owner == "activations" and awaited[requested_bytes]:
                awaited[requested_bytes] -= 1
                owner = "gradients"
            owners[owner] += size_bytes
            if owner != "activations":
                continue
            place = "(backward pass)" if phase == "backward" else names.get(module, "(outside the model)")
            by_module[place] += size_bytes
            # A projection's output is no copy of the scores, however large. That of a dropout or a softmax is.
            score = self.scores.get(module) or self.scores.get(parents.get(module)) if module is not None else None
            if score and is_scores(requested_bytes, score[1]):
                scores.append(requested_bytes)
            elif self.logits and (time_us or 0) >= self.logits[0] and is_logits(requested_bytes, self.logits[1]):
                logits.append(requested_bytes)
        return MemoryBreakdown(
            owners=dict(owners),
            by_module=dict(by_module.most_common(_MOST_MODULES)),
            idle_bytes=sum(live.get(address, 0) for address in idle),
            score_bytes=sum(scores),
            score_tensors=len(scores),
            score_shape=max(self.scores.values(), default=(0, None))[1],
            logit_bytes=sum(logits),
            logit_tensors=len(logits),
            logit_shape=self.logits[1] if self.logits else None,
        )

    def made_by(self, model: Any, device: int) -> int:
        """Return the live bytes that the model allocated in this step's forward passes."""
        live, born, _ = self._blocks(False, device)
        marks = {("forward", id(module)) for module in model.modules()}
        return sum(live.get(address, 0) for address, birth in born.items() if self.mark_at(birth.time_us) in marks)
