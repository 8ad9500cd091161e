"""What the trials so far say of the points that have not been tried: which may fit, and with which repairs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from oomless.host.analysis import margin
from oomless.host.fit import estimates
from oomless.host.fit.space import KEEPING, QUANTISED, Point, Space, Switch
from oomless.host.fit.trials import Obstacle, Trial, room_bytes
from oomless.records.report import TIGHT_MARGIN, Phase, Verdict

T = TypeVar("T")
_BEYOND_A_FAILURE = 1.1  # how much more a run that failed is taken to need than the card has
_USUAL_OVERHEAD = 1.2  # the most room for each byte of tensors that is expected before a trial shows more
_LEAST_OVERHEAD = (1 + TIGHT_MARGIN) * 1.02
_SMALLER_EVALUATION = 0.7  # where it shares the training batch, and ran out
_OF_LOADING = frozenset({Switch.HALF, Switch.SHARD, *QUANTISED})
_OF_TRAINING_ALONE = frozenset({Switch.CHUNKED_LOSS, Switch.OFFLOAD, Switch.FUSED})
_RESHAPING = frozenset({Switch.ATTENTION, Switch.PRECISION, Switch.HALF, Switch.LORA, *QUANTISED})
_MOST_ERRORS = 3


def nearest(point: Point, known: Iterable[tuple[Point, T]]) -> tuple[Point, T] | None:
    """Return the entry whose point is most like this one; of several, the last."""

    def distance(entry: tuple[Point, T]) -> tuple[float, ...]:
        other = entry[0]
        differing = point.levers ^ other.levers
        layers = abs(point.layers - other.layers) / max(point.layers, other.layers, 1)
        return len(differing & _RESHAPING), len(differing) + layers, abs(math.log(point.batch / other.batch))

    return min(reversed(list(known)), key=distance, default=None)


@dataclass(frozen=True)
class _Miss:
    """A step that did not fit. Only one that is estimated to take less is worth a trial."""

    point: Point
    step_bytes: float


class Outlook:
    def __init__(self, space: Space) -> None:
        self._space, self._room_bytes = space, room_bytes(space.request)
        self._factors: list[tuple[Point, float]] = []  # what the soft part of an estimate had to be multiplied by
        self._overheads: list[tuple[Point, float]] = []  # room that was needed for each byte of tensors
        self._misses: list[_Miss] = []
        self._exclusions: list[Callable[[Point], bool]] = []
        self._proven: set[object] = set()  # changes with which the script was seen to run
        self._repairs: frozenset[Switch] = frozenset()
        self._eval_batch = space.origin.eval_batch
        self._errors = 0
        self.is_fragmented = False
        needed_bytes = margin.room_needed_bytes(space.survey.report.peak, space.survey.report.margin)
        self._first_overhead = min(needed_bytes / (space.survey.peak_bytes or 1), _USUAL_OVERHEAD)
        self._note_step(space.origin, space.survey)

    def _overhead(self, point: Point) -> float:
        is_expandable = Switch.ALLOCATOR in point.switches
        alike = (entry for entry in self._overheads if (Switch.ALLOCATOR in entry[0].switches) == is_expandable)
        found = nearest(point, alike)
        return found[1] if found else _LEAST_OVERHEAD if is_expandable else max(self._first_overhead, _LEAST_OVERHEAD)

    def _factor(self, point: Point) -> float:
        found = nearest(point, self._factors)
        return found[1] if found else 1

    def needed_bytes(self, point: Point) -> float:
        """Return the room on the card that a training step is expected to need for a safe margin."""
        footprint = estimates.footprint(self._space, point)
        return max(footprint.firm + footprint.soft * self._factor(point), footprint.update) * self._overhead(point)

    def is_possible(self, point: Point) -> bool:
        """Return whether neither a trial nor the size of the weights rules this point out."""
        if self._errors >= _MOST_ERRORS or any(excludes(point) for excludes in self._exclusions):
            return False
        footprint = estimates.footprint(self._space, point)
        misses = (miss for miss in self._misses if miss.point.levers == point.levers)
        is_less = all(footprint.firm + footprint.soft < miss.step_bytes for miss in misses)
        return is_less and footprint.least <= self._room_bytes

    def may_fit(self, point: Point) -> bool:
        return self.needed_bytes(point) <= self._room_bytes and self.is_possible(point)

    def repaired(self, point: Point) -> Point:
        """Return the point with the repairs that trials, or the survey, show it to need."""
        space, switches = self._space, point.switches | self._repairs
        footprint, room = estimates.footprint(space, point), self._room_bytes / _LEAST_OVERHEAD
        if footprint.update * self._overhead(point) > self._room_bytes and Switch.FUSED in space.switches:
            switches |= {Switch.FUSED}
        if Switch.OPTIMIZER in switches:
            switches -= {Switch.FUSED}
        batch_bytes, eval_batch = estimates.evaluation_bytes(space) / space.origin.eval_batch, self._eval_batch
        while space.batching.eval_key and eval_batch > 1 and footprint.standing + batch_bytes * eval_batch > room:
            eval_batch //= 2
        is_overflowing = footprint.standing + batch_bytes * eval_batch + space.survey.kept_bytes > room
        if space.survey.kept_bytes and is_overflowing and switches.isdisjoint(KEEPING):
            switches |= self._way_of_keeping(switches)
        return replace(point, switches=switches, eval_batch=eval_batch)

    def _way_of_keeping(self, used: frozenset[Switch]) -> frozenset[Switch]:
        """Return the next thing to do about an evaluation's outputs, if they are on the card at all."""
        open_to = [switch for switch in KEEPING if switch in self._space.switches and switch not in used]
        return frozenset(open_to[:1] if Switch.OUTPUTS_TO_HOST in open_to else [])

    def _features(self, point: Point) -> set[object]:
        extras = {"layers": point.layers > 0, "batch": point.batch != self._space.origin.batch}
        return {*point.switches, *(name for name, is_changed in extras.items() if is_changed)}

    def reject(self, point: Point) -> None:
        """Rule out the changes with which the script fails, or trains something else."""
        suspects = self._features(point) - self._proven or self._features(point)
        self._exclusions.append(lambda other: self._features(other) >= suspects)

    def note(self, point: Point, trial: Trial) -> None:
        if trial.obstacle is Obstacle.UNKNOWN:
            self._errors += 1
            self.reject(point)
            return
        self.is_fragmented |= trial.is_fragmented
        self._note_step(point, trial)
        if trial.has_ended and trial.peak_bytes:
            self._note_overhead(point, trial)
        if trial.obstacle is Obstacle.LOAD:
            self._note_loading(point)
        elif trial.obstacle is Obstacle.HOST:
            self._note_host(point)
        elif trial.obstacle is Obstacle.EVALUATION:
            self._note_evaluation(point, trial)
        elif trial.obstacle is Obstacle.STEP:
            self._note_miss(point, trial)

    def note_sound(self, point: Point) -> None:
        self._proven |= self._features(point)

    def _note_step(self, point: Point, trial: Trial) -> None:
        footprint = estimates.footprint(self._space, point)
        if trial.saw_a_step and footprint.soft:
            measured_bytes = trial.peak_in(Phase.FORWARD, Phase.BACKWARD) - footprint.firm
            self._factors.append((point, max(measured_bytes / footprint.soft, 0.1)))

    def _note_overhead(self, point: Point, trial: Trial) -> None:
        needed_bytes: float = margin.room_needed_bytes(trial.report.peak, trial.report.margin)
        if trial.report.verdict is Verdict.TIGHT:
            needed_bytes = max(needed_bytes, self._room_bytes + 1)
            # A cache that fills any card is tight until the tensors alone prove a fit.
            if any(overhead > _USUAL_OVERHEAD for _, overhead in self._overheads):
                needed_bytes = max(needed_bytes, trial.peak_bytes * (1 + margin.MOST_OVERHEAD))
        self._overheads.append((point, needed_bytes / trial.peak_bytes))

    def _note_loading(self, point: Point) -> None:
        def how(each: Point) -> frozenset[Switch]:
            return each.switches & (_OF_LOADING | {Switch.LORA} if Switch.HALF in each.switches else _OF_LOADING)

        self._exclusions.append(lambda other: how(other) == how(point))

    def _note_host(self, point: Point) -> None:
        can_ignore = Switch.IGNORE_OUTPUTS in self._space.switches.keys() - point.switches
        if can_ignore and Switch.OUTPUTS_TO_HOST in point.switches:
            self._repairs |= {Switch.IGNORE_OUTPUTS}
        elif Switch.OFFLOAD in point.switches:
            self._exclusions.append(lambda other: Switch.OFFLOAD in other.switches and other.batch >= point.batch)
        else:
            self._exclusions.append(lambda other: other.switches & _OF_LOADING == point.switches & _OF_LOADING)

    def _note_evaluation(self, point: Point, trial: Trial) -> None:
        batching = self._space.batching
        if trial.keeps_outputs and (way := self._way_of_keeping(point.switches)):
            self._repairs |= point.switches.intersection(KEEPING) | way
        elif batching.eval_key and point.eval_batch > 1:
            self._eval_batch = min(self._eval_batch, point.eval_batch // 2)
        else:
            is_batch_shared = not self._space.survey.trainings and batching.eval_key is None
            least_batch = point.batch * _SMALLER_EVALUATION if is_batch_shared else 0
            helps = _OF_TRAINING_ALONE.union(() if trial.is_fragmented else [Switch.ALLOCATOR])
            self._exclusions.append(
                lambda other: other.switches - helps <= point.switches and other.batch > least_batch
            )

    def _note_miss(self, point: Point, trial: Trial) -> None:
        footprint = estimates.footprint(self._space, point)
        can_fuse = Switch.FUSED in self._space.switches and not point.switches & {Switch.FUSED, Switch.OPTIMIZER}
        if trial.phase is Phase.OPTIMIZER and can_fuse:
            self._repairs |= {Switch.FUSED}
            return
        self._misses.append(_Miss(point, footprint.firm + footprint.soft))
        if trial.phase in (Phase.FORWARD, Phase.BACKWARD) and not trial.has_ended and footprint.soft:
            least_factor = (self._room_bytes - footprint.firm) / footprint.soft * _BEYOND_A_FAILURE
            self._factors.append((point, max(least_factor, self._factor(point))))
        elif trial.phase not in (Phase.FORWARD, Phase.BACKWARD) and not trial.is_fragmented:
            # The optimizer's step, saving and resuming take what they take whatever the batch.
            self._exclusions.append(lambda other: estimates.footprint(self._space, other).update >= footprint.update)
