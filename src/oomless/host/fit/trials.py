"""What one rehearsal tells a search."""

from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum

from oomless.common.source_line import SourceLine
from oomless.host import timing
from oomless.host.analysis.oom_event import spelling_of
from oomless.host.analysis.transcript import Transcript
from oomless.host.diagnosis.spelling import Spelling
from oomless.host.request.request import Request
from oomless.protocol import keys
from oomless.protocol.events.compiler import CompilingBegan
from oomless.protocol.events.tunables import EvaluationOutputs, Flags, LargestBatch, StepProfile, TrainerSeen
from oomless.records.report import TIGHT_MARGIN, Cause, Confidence, Phase, Report, Verdict
from oomless.records.timing import Timing

BATCH, WINDOWS, EVAL_BATCH = "per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"
_LEAST_RESERVED = 1.05  # over the tensors, that the allocator's settings are hoped to bring it down to
_MANY_LAUNCHES = 100_000  # from which a rehearsal takes longer than its imports
_KEPT_SHARE = 0.2  # of a tight evaluation's peak, for its kept outputs to be the thing to remove


class Obstacle(Enum):
    LOAD = "load"  # no setting of a step helps
    STEP = "step"
    EVALUATION = "evaluation"
    HOST = "host"
    UNKNOWN = "unknown"  # the script failed, or the rehearsal could not tell


class Training(TrainerSeen):
    """A Trainer as its training began, with what a search asks of it."""

    @property
    def batch(self) -> int:
        return int(self.settings[BATCH])

    @property
    def window_rows(self) -> int:
        """The effective batch on one device."""
        return self.batch * int(self.settings[WINDOWS])

    @property
    def checkpointing_key(self) -> str:
        return next(name for name in keys.CHECKPOINTING if name in self.settings)

    @property
    def uses_checkpointing(self) -> bool:
        return bool(self.settings[self.checkpointing_key] or self.is_checkpointed)

    def site(self, *names: str) -> SourceLine | None:
        return next((place for name in names if (place := self.sites.get(name))), None)


@dataclass(frozen=True)
class Trial:
    request: Request
    report: Report
    _: KW_ONLY
    trainings: list[Training] = field(default_factory=list)
    profile: StepProfile | None = None  # once an optimizer step was reached
    pace: Timing | None = None  # to put trials in order: on a card without rates, those of a similar one stand in
    flags: dict[str, int | None] = field(default_factory=dict)  # its parser's, with their values if integers
    spelling: Spelling = field(default_factory=Spelling)
    is_slow: bool = False  # to rehearse
    rows: int = 0  # in the largest batch that was trained on
    tokens: int = 0  # in the longest row that a Trainer was given
    outputs: dict[str, int] = field(default_factory=dict)  # bytes by name, of an evaluation batch
    kept_bytes: int = 0  # that those come to on the card by an evaluation's end. Joining them takes twice their size

    @property
    def fits(self) -> bool:
        """With a safe margin."""
        return self.report.verdict is Verdict.FITS

    @property
    def has_ended(self) -> bool:
        """So its peaks are those of the whole run."""
        return self.report.verdict in (Verdict.FITS, Verdict.TIGHT) or self.obstacle is Obstacle.HOST

    @property
    def peak_bytes(self) -> int:
        return self.report.peak.allocated_bytes or 0

    def peak_in(self, *phases: Phase) -> int:
        return max((each.allocated_bytes for each in self.report.phases if each.phase in phases), default=0)

    @property
    def phase(self) -> Phase | None:
        """In which it ran out, or else was fullest."""
        if self.report.failure is not None:
            return self.report.failure.phase
        return max(self.report.phases, key=lambda each: each.allocated_bytes).phase if self.report.phases else None

    @property
    def obstacle(self) -> Obstacle | None:
        if self.fits:
            return None
        if self.report.verdict in (Verdict.ERROR, Verdict.INCONCLUSIVE):
            return Obstacle.UNKNOWN
        if self.report.verdict is Verdict.OUT_OF_MEMORY and self.report.failure is None:
            return Obstacle.HOST
        if self.phase is Phase.LOAD and self.profile is None:
            return Obstacle.LOAD
        return Obstacle.EVALUATION if self.phase in (Phase.EVALUATE, Phase.GENERATE) else Obstacle.STEP

    @property
    def saw_a_step(self) -> bool:
        """Return whether a whole training step was made, with the worst batches."""
        return self.profile is not None and (self.has_ended or self.obstacle is Obstacle.EVALUATION)

    @property
    def keeps_outputs(self) -> bool:
        if self.report.failure is None:
            return self.report.owners.get("kept_outputs", 0) > _KEPT_SHARE * self.peak_bytes
        found = (each for each in self.report.findings if each.confidence is not Confidence.POSSIBLE)
        return any(each.cause is Cause.EVAL_ACCUMULATION for each in found)

    @property
    def is_fragmented(self) -> bool:
        """Return whether its tensors would fit if no reserved memory lay unallocated."""
        if self.report.verdict is Verdict.TIGHT:
            return self.peak_bytes * _LEAST_RESERVED <= safe_bytes(self.request)
        return any(finding.cause is Cause.FRAGMENTATION for finding in self.report.findings)


def room_bytes(request: Request) -> int:
    return request.card.capacity_bytes - request.card.context_bytes - request.occupied_bytes


def safe_bytes(request: Request) -> float:
    """Return the most that tensors can take in a run that is not tight."""
    return room_bytes(request) / (1 + TIGHT_MARGIN)


def _weight(profile: StepProfile) -> int:
    return profile.resident_bytes + profile.gradient_bytes + profile.state_bytes + profile.kept_bytes


def trial_of(request: Request, report: Report, transcript: Transcript) -> Trial:
    outputs, batches = transcript.last(EvaluationOutputs), transcript.of(LargestBatch)
    trainings = [Training(**vars(event)) for event in transcript.of(TrainerSeen)]
    profiles = transcript.of(StepProfile)
    heaviest = max(profiles[::-1], key=_weight, default=None)
    has_ended = report.fits or (report.verdict is Verdict.OUT_OF_MEMORY and report.failure is None)
    return Trial(
        request,
        report,
        trainings=[training for training in trainings if training.trains] or trainings,
        profile=heaviest and replace(heaviest, updated=max(profile.updated for profile in profiles)),
        pace=report.time or (timing.for_ranking(request.card, transcript.events, request.gpus) if has_ended else None),
        flags={flag: value for event in transcript.of(Flags) for flag, value in event.values.items()},
        spelling=spelling_of(request, transcript),
        is_slow=bool(transcript.last(CompilingBegan)) or sum(s.launches for s in transcript.summaries) > _MANY_LAUNCHES,
        rows=max((event.rows for event in batches), default=0),
        tokens=max((event.tokens for event in batches), default=0),
        outputs=outputs.output_bytes if outputs else {},
        kept_bytes=2 * sum(outputs.output_bytes.values()) * outputs.kept_batches if outputs else 0,
    )
