"""Causes that lie in what a single batch needs."""

import math
import statistics

from oomless.common.units import MIB, size
from oomless.host.diagnosis import fixes, phrases, remedies
from oomless.host.diagnosis.causes import CAUSES
from oomless.host.diagnosis.evidence import IN_A_STEP, IN_EVALUATION, LIKELY, POSSIBLE, Clue
from oomless.host.diagnosis.from_rehearsal.measured import Measured, weigh
from oomless.protocol.events.memory import is_logits, is_scores
from oomless.protocol.keys import CHECKPOINTING
from oomless.records.report import Cause, Fix, Phase

_TRAINING_SETTINGS = (*CHECKPOINTING, fixes.BATCH, "fp16", "bf16", "optim", "use_liger_kernel")
_ROUNDING_BYTES = 2 * MIB  # of a large request
_BATCH = (fixes.BATCH, "batch_size")


def request_is_scores(run: Measured) -> bool:
    facts, shape = run.facts, run.breakdown.score_shape
    in_attention = any("attention" in name.lower() or "attn" in name.lower() for name in facts.modules)
    operands = max(map(math.prod, facts.operand_shapes), default=0)
    if facts.operation in ("bmm", "baddbmm"):  # queries by keys: far larger than either
        return run.requested_bytes > 8 * operands and run.phase is not Phase.LOAD
    if shape is None:
        is_square = any(len(operand) >= 3 and operand[-1] == operand[-2] for operand in facts.operand_shapes)
        return in_attention and (is_square or facts.operation == "_softmax")
    return (in_attention or not facts.modules) and is_scores(run.requested_bytes, shape)


def request_is_logits(run: Measured) -> bool:
    shape = run.breakdown.logit_shape
    return shape is not None and is_logits(run.requested_bytes, shape, _ROUNDING_BYTES)


def _step_bytes(run: Measured) -> int:
    return run.held("activations", and_request=run.phase is not Phase.OPTIMIZER and not run.is_restoring)


def _batch(run: Measured) -> str:
    largest = max(run.facts.input_shapes, key=len, default=None)
    if largest and run.facts.listed_inputs > 1:
        return f"a list of {run.facts.listed_inputs:,} inputs such as {phrases.shape(largest)}"
    return f"a batch of {phrases.shape(largest)}" if largest else "one batch"


def _sequences(run: Measured) -> str:
    """Return the batch of a generation, whose model sees a row for each beam."""
    rows = next((shape[0] for shape in run.facts.input_shapes if shape), 0)
    batch = run.config.settings.get(fixes.EVAL_BATCH) if run.config.has_trainer else None
    if batch and rows > batch and rows % batch == 0:
        return f"a batch of {batch:,} with {rows // batch} beams"
    return f"{rows:,} sequences at once" if rows > 1 else "one sequence"


def _tensors(run: Measured, held_bytes: int, count: int, with_request: bool) -> tuple[int, str]:
    """Return the bytes of these tensors, with the request if that is one of them, and the same in words."""
    held_bytes, count = (held_bytes + run.requested_bytes, count + 1) if with_request else (held_bytes, count)
    return (
        held_bytes,
        f"{count:,} such tensors take {size(held_bytes)}" if count > 1 else f"it takes {size(held_bytes)}",
    )


def _since_checkpoint(run: Measured) -> tuple[str, list[Fix]]:
    """Return what was set otherwise in the run that wrote the checkpoint, which got through its steps."""
    now, then, sites = run.facts.settings or {}, run.facts.checkpoint_settings or {}, run.facts.setting_sites
    changed = {name: then[name] for name in _TRAINING_SETTINGS if name in then and now.get(name) != then[name]}
    if not changed:
        return "", []
    parts = []
    for name, value in changed.items():
        spelt = next((alias for alias in CHECKPOINTING if name in CHECKPOINTING and alias in sites), name)
        also = f" (also called {name})" if spelt != name else ""
        parts.append(f"{spelt}={value!r}{also}, and this one has {now.get(name)!r}{phrases.at(sites.get(spelt))}")
    fix = fixes.setting(changed, ", as before", config=run.config)
    return f" The run that wrote the checkpoint had {'; '.join(parts)}.", [fix]


def batch_is_unusually_long(run: Measured) -> Clue | None:
    rows, length, earlier = run.facts.rows, run.facts.input_length, run.facts.earlier_lengths
    if rows is not None and rows.longest == length:
        usual, row = rows.usual, f", from row {rows.longest_row:,} of the data,"
    elif run.phase is Phase.GENERATE:  # its mask grows with each token
        return None
    else:
        usual, row = round(statistics.median(earlier)) if earlier else length, ""
    if not usual or length < 1.5 * usual or run.share(_step_bytes(run)) < 0.2:
        return None
    text = (
        f"This batch{phrases.at(run.site)} has a length of {length:,}{row} where most have up to {usual:,}. "
        f"It takes more than {size(_step_bytes(run))}."
    )
    return Clue(Cause.LONG_BATCH, LIKELY, text, run.line_of("max_length"))


def cache_is_too_large(run: Measured) -> Clue:
    site = run.line_of(*CAUSES[Cause.KV_CACHE].settings)
    text = (
        f"For {_sequences(run)}{phrases.at(site)}, the key-value cache has grown to {size(run.held('cache'))}. "
        "Generation is taken to run to its length limit."
    )
    return Clue(Cause.KV_CACHE, weigh(run.share(run.held("cache")), possible=0.15, likely=0.3), text, site)


def evaluation_batch_is_too_large(run: Measured) -> Clue | None:
    if run.phase not in IN_EVALUATION:
        return None
    site = run.line_of(fixes.EVAL_BATCH) if run.facts.is_in_trainers_evaluation else run.facts.call_site
    what = f"Generating {_sequences(run)}" if run.phase is Phase.GENERATE else f"Evaluating {_batch(run)}"
    text = f"{what}{phrases.at(site)} takes more than {size(_step_bytes(run))}."
    return Clue(Cause.EVAL_BATCH, weigh(run.share(_step_bytes(run)), possible=0.1, likely=0.2), text, site)


def _weigh_in_step(run: Measured, part_bytes: int) -> int:
    is_large = run.share(_step_bytes(run)) >= 0.15
    return weigh(part_bytes / max(_step_bytes(run), 1), possible=0.25, likely=0.45) if is_large else 0


def logits_are_too_large(run: Measured) -> Clue | None:
    if (shape := run.breakdown.logit_shape) is None:
        return None
    held_bytes, taken = _tensors(run, run.breakdown.logit_bytes, run.breakdown.logit_tensors, request_is_logits(run))
    site = run.line_of(*_BATCH)
    text = (
        f"The tensor of logits is {phrases.shape(shape)}, tokens by vocabulary{phrases.at(site)}. "
        f"The loss makes copies, and so far {taken}."
    )
    return Clue(Cause.VOCAB_LOGITS, _weigh_in_step(run, held_bytes), text, site)


def attention_builds_scores(run: Measured) -> Clue:
    shape = run.breakdown.score_shape
    held_bytes, taken = _tensors(run, run.breakdown.score_bytes, run.breakdown.score_tensors, request_is_scores(run))
    site = run.line_of("attn_implementation", *_BATCH) if run.config.attention == "eager" else run.line_of(*_BATCH)
    is_largest = (shape and is_scores(min(held_bytes, run.requested_bytes), shape)) or not request_is_scores(run)
    matrix = f", up to {phrases.shape(shape)} in a layer" if shape and is_largest else ""
    change, as_before = _since_checkpoint(run)
    text = (
        f"For {_batch(run)}{phrases.at(site)}, attention builds its matrix of scores{matrix}. So far {taken}.{change}"
    )
    return Clue(Cause.ATTENTION_SCORES, _weigh_in_step(run, held_bytes), text, site, as_before)


def activations_are_too_large(run: Measured) -> Clue | None:
    if run.phase not in IN_A_STEP:
        return None
    facts = run.facts
    site = run.line_of(*_BATCH) if facts.settings else facts.call_site
    change, as_before = _since_checkpoint(run)
    if facts.trained_before:
        change += (
            f" Training began with {phrases.count(facts.trained_before)} parameters unfrozen, and now has "
            f"{phrases.count(facts.trained_parameters)}{phrases.at(facts.setting_sites.get('requires_grad'))}."
        )
    text = (
        f"For {_batch(run)}{phrases.at(site)}, the activations kept for the backward pass take more than "
        f"{size(_step_bytes(run))}.{change}"
    )
    return Clue(
        Cause.ACTIVATIONS, weigh(run.share(_step_bytes(run)), possible=0.05, likely=0.25), text, site, as_before
    )


def tensors_are_too_large(run: Measured) -> Clue:
    """Return what can be said when no other rule applies."""
    largest = max(run.facts.referrers, key=lambda referrer: referrer.size_bytes, default=None)
    held = f" `{largest.name}`{phrases.at(largest.site)} holds {size(largest.size_bytes)}." if largest else ""
    text = (
        f"The script asks for {size(run.requested_bytes)}{phrases.at(run.site)} with "
        f"{size(run.figures.allocated_bytes or 0)} on the card already.{held}"
    )
    return Clue(Cause.ACTIVATIONS, POSSIBLE, text, fixes=[remedies.DATA_ON_THE_HOST])
