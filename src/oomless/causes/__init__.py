"""Evidence in, findings out. Each rule is a small function; docs/causes.md lists them."""

from oomless.causes import card, leftovers, model, step
from oomless.causes.evidence import Evidence
from oomless.report.records import Confidence, Finding

# What should not be there at all comes before what is merely large, and the particular before the general.
RULES = (
    card.memory_is_capped,
    card.request_is_absurd,
    card.others_hold_the_card,
    leftovers.checkpoint_is_on_the_card,
    leftovers.earlier_model_is_on_the_card,
    leftovers.evaluation_records_a_graph,
    leftovers.evaluation_keeps_outputs,
    leftovers.steps_leave_tensors,
    step.batch_is_unusually_long,
    step.cache_is_too_large,
    model.optimizer_state_is_too_large,
    model.weights_are_too_large,
    step.evaluation_batch_is_too_large,
    step.logits_are_too_large,
    step.attention_builds_scores,
    card.memory_is_in_pieces,
    step.activations_are_too_large,
)


def diagnose(evidence: Evidence) -> list[Finding]:
    """The findings, best first."""
    findings = [finding for rule in RULES if (finding := rule(evidence)) is not None]
    findings.sort(key=lambda finding: finding.confidence is Confidence.POSSIBLE)
    return findings or [step.tensors_are_too_large(evidence)]
