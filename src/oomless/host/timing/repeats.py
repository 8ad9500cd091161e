"""How often the real run goes through each stretch that was rehearsed.

What was skipped is taken to be like the typical ones of its kind that ran: neither the first, which sets things up,
nor a batch that was chosen for being extreme.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from oomless.protocol.events.operators import Stretch

_EVALUATING = ("evaluate", "generate")
_TRAINING = ("forward", "backward", "optimizer")
_SAME_KIND = 0.1  # steps whose launches differ by more do other things, as after layers are unfrozen

Counts = dict[int, float]  # how often, by the index of a mix


def weighted(*parts: tuple[Counts, float]) -> Counts:
    total: defaultdict[int, float] = defaultdict(float)
    for counts, times in parts:
        for mix, count in counts.items():
            total[mix] += count * times
    return dict(total)


def _mean(samples: Sequence[Counts]) -> Counts:
    return weighted(*((sample, 1 / len(samples)) for sample in samples))


def _summed(samples: Iterable[Counts]) -> Counts:
    return weighted(*((sample, 1) for sample in samples))


@dataclass(kw_only=True)
class _Batch:
    counts: Counts = field(default_factory=dict)
    number: int | None = None
    is_probe: bool = False

    def add(self, counts: Counts, is_probe: bool = False) -> None:
        for mix, count in counts.items():
            self.counts[mix] = self.counts.get(mix, 0) + count
        self.is_probe |= is_probe


@dataclass(kw_only=True)
class _Loop:
    """Batches of one kind."""

    batches: list[_Batch] = field(default_factory=list)
    skipped: float = 0
    fewest_samples: int = 2  # that must be left for the first to be put aside

    def samples(self) -> list[Counts]:
        usual = [batch for batch in self.batches if not batch.is_probe] or self.batches
        return [batch.counts for batch in (usual[1:] if len(usual) > self.fewest_samples else usual)]

    def total(self, more: float = 0) -> Counts:
        """A probe is a batch of the real run too, but it stands for no other."""
        ran = _summed(batch.counts for batch in self.batches)
        return weighted((ran, 1), (_mean(self.samples()), self.skipped + more))


@dataclass(kw_only=True)
class _Training:
    """Optimizer updates that do the same things, with their batches."""

    launches: float  # in a batch
    batches: _Loop = field(default_factory=_Loop)
    updates: _Loop = field(default_factory=lambda: _Loop(fewest_samples=1))
    sizes: list[float] = field(default_factory=list)  # the batches of each update that ran

    def batches_per_update(self) -> float:
        return sorted(self.sizes)[len(self.sizes) // 2] if self.sizes else 1  # an epoch's last may have fewer

    def step(self) -> Counts:
        return weighted((_mean(self.batches.samples()), self.batches_per_update()), (_mean(self.updates.samples()), 1))

    def total(self) -> Counts:
        return _summed([self.batches.total(self.updates.skipped * self.batches_per_update()), self.updates.total()])

    def steps(self) -> float:
        return len(self.updates.batches) + self.updates.skipped


@dataclass(frozen=True, kw_only=True)
class Repeats:
    step: Counts  # one update; or one batch, in a run that makes none
    total: Counts
    samples: list[Counts]  # the batches that stand for the others; none if all ran


def _with_skipped_calls(stretches: Sequence[Stretch]) -> list[Counts]:
    """A model's skipped calls cost what lies halfway between the one before them and the one after."""
    counts: list[Counts] = []
    tokens = steps = 0
    before: int | None = None
    for stretch in stretches:
        if skipped := stretch.skipped.get("generated tokens", 0):
            tokens += skipped
            counts.append({})  # all that ran here is our own stand-in
            continue
        parts = [({stretch.mix: 1.0}, 1 + tokens / 2 + steps)]
        counts.append(weighted(*parts, *([({before: 1.0}, tokens / 2)] if tokens and before is not None else [])))
        before, tokens, steps = stretch.mix, 0, stretch.skipped.get("denoising steps", 0)
    return counts


class _Reader:
    """Sorts stretches, in their order, into batches, updates and evaluations."""

    def __init__(self, launches: Sequence[int]) -> None:
        self._launches = launches
        self.trainings: list[_Training] = []
        self.evaluations: list[tuple[int, _Loop]] = []  # each with the updates before it
        self.rest = _Batch()
        self.updates = 0
        self._open = _Batch()
        self._step = _Loop()  # the batches since the last update
        self._is_evaluating = False

    def read(self, stretch: Stretch, counts: Counts, has_backward: bool) -> None:
        if stretch.phase in _EVALUATING or (stretch.phase == "forward" and not has_backward):
            self._evaluate(stretch, counts)
        elif stretch.phase in _TRAINING:
            self._train(stretch, counts)
        else:
            self.rest.add(counts)
        self._skip(stretch.skipped)

    def _evaluate(self, stretch: Stretch, counts: Counts) -> None:
        if not self._is_evaluating:
            self._is_evaluating = True
            self.evaluations.append((self.updates, _Loop()))
        batches = self.evaluations[-1][1].batches
        is_same_call = stretch.batch is not None or stretch.phase == "generate"
        if not (batches and batches[-1].number == stretch.batch and is_same_call):
            batches.append(_Batch(number=stretch.batch))
        batches[-1].add(counts, stretch.is_probe)

    def _train(self, stretch: Stretch, counts: Counts) -> None:
        self._open.add(counts, stretch.is_probe and stretch.ends_backward)
        if stretch.ends_backward:
            self._step.batches.append(self._open)
            self._open, self._is_evaluating = _Batch(), False
        elif stretch.ends_update:
            training = self.close_step()
            training.updates.batches.append(self._open)
            self._open, self.updates = _Batch(), self.updates + 1

    def close_step(self) -> _Training:
        step, self._step = self._step, _Loop()
        usual = _mean([batch.counts for batch in step.batches])
        launches = sum(self._launches[mix] * count for mix, count in usual.items())
        alike = (each for each in self.trainings[::-1] if abs(launches - each.launches) <= _SAME_KIND * each.launches)
        training = next(alike, None) or _Training(launches=launches)
        self.trainings = [*(each for each in self.trainings if each is not training), training]
        training.batches.batches += step.batches
        training.batches.skipped += step.skipped
        training.sizes.append(len(step.batches) + step.skipped)
        return training

    def _skip(self, skipped: dict[str, int]) -> None:
        self._step.skipped += skipped.get("micro-batches", 0) + skipped.get("passes over parts of batches", 0)
        if steps := skipped.get("training steps", 0):
            self.updates += steps
            if self.trainings:
                self._latest_usual_training().updates.skipped += steps
            elif self._step.batches or not self.evaluations:
                self._step.skipped += steps
            else:
                self.evaluations[-1][1].skipped += steps
        if self.evaluations:
            self.evaluations[-1][1].skipped += skipped.get("evaluation batches", 0)

    def _latest_usual_training(self) -> _Training:
        usual = (each for each in self.trainings[::-1] if not all(batch.is_probe for batch in each.batches.batches))
        return next(usual, self.trainings[-1])

    def finish(self) -> None:
        self.rest.add(self._open.counts)
        if self._step.batches and not self.trainings:
            self.trainings.append(_Training(launches=0, batches=self._step))
        elif self._step.batches:
            self.close_step().sizes.pop()

    def skipped_evaluations(self) -> Counts:
        """Those that ran amid the training show their period. All others of that period lay in skipped steps."""
        amid = [(after, loop) for after, loop in self.evaluations if 0 < after < self.updates]
        if not amid or len(self.evaluations) < 2 or not any(each.updates.skipped for each in self.trainings):
            return {}
        points = sorted({after for after, _ in amid})
        gaps = [later - sooner for sooner, later in pairwise(points)]
        if points[0] > 1 and not any(point % points[0] for point in points):
            gaps.append(points[0])
        due = range(points[0], self.updates, min(gaps, default=self.updates))
        return weighted((_mean([loop.total() for _, loop in amid]), max(len(due) - len(points), 0)))


def of(stretches: Sequence[Stretch], launches: Sequence[int]) -> Repeats:
    """`launches` has those of each mix."""
    reader, has_backward = _Reader(launches), any(stretch.ends_backward for stretch in stretches)
    for stretch, counts in zip(stretches, _with_skipped_calls(stretches), strict=True):
        reader.read(stretch, counts, has_backward)
    reader.finish()
    evaluations = [loop for _, loop in reader.evaluations]
    parts = [*map(_Training.total, reader.trainings), *map(_Loop.total, evaluations)]
    total = _summed([*parts, reader.rest.counts, reader.skipped_evaluations()])
    if reader.trainings:
        main = max(reader.trainings[::-1], key=_Training.steps)
        step, loop, skipped = main.step(), main.batches, main.updates.skipped + main.batches.skipped
    else:
        loop = max(evaluations, key=lambda each: len(each.batches) + each.skipped, default=_Loop(batches=[reader.rest]))
        step, skipped = _mean(loop.samples()), loop.skipped
    return Repeats(step=step, total=total, samples=loop.samples() if skipped else [])
