"""How often the real run does what was rehearsed. Each mix here is known by its number."""

import pytest

from oomless.host.timing import repeats
from oomless.protocol.events.operators import Stretch

FORWARD, BACKWARD, UPDATE, LONG, EVALUATE, PROMPT, EARLY_TOKEN, LATE_TOKEN, UNFROZEN = range(9)
LAUNCHES = [100] * UNFROZEN + [300]


def batch(forward=FORWARD, backward=BACKWARD, is_probe=False):
    return [
        Stretch(mix=forward, phase="forward", is_probe=is_probe),
        Stretch(mix=backward, phase="backward", is_probe=is_probe, ends_backward=True),
    ]


def update(**skipped):
    skipped = {what.replace("micro_", "micro-").replace("_", " "): count for what, count in skipped.items()}
    before = [Stretch(mix=UPDATE, phase="optimizer", skipped={"micro-batches": skipped.pop("micro-batches", 0)})]
    return [*before, Stretch(mix=UPDATE, phase="optimizer", ends_update=True, skipped=skipped)]


def step(then_skips=0, **options):
    return batch(**options) + update(training_steps=then_skips)


def evaluation(batches):
    ran = [Stretch(mix=EVALUATE, phase="evaluate", batch=number) for number in (1, 2)]
    return [*ran, Stretch(mix=EVALUATE, phase="evaluate", batch=3, skipped={"evaluation batches": batches - 3})]


def counted(*parts):
    return repeats.of([stretch for part in parts for stretch in part], LAUNCHES)


def test_skipped_steps_are_like_the_usual_ones_and_not_like_a_probe():
    found = counted(step(), step(), step(), step(then_skips=96, forward=LONG, is_probe=True))
    assert found.step == {FORWARD: 1, BACKWARD: 1, UPDATE: pytest.approx(2)}
    assert found.total == pytest.approx({FORWARD: 99, LONG: 1, BACKWARD: 100, UPDATE: 200})


def test_step_has_its_skipped_micro_batches_and_the_last_may_have_fewer():
    whole = batch() + batch() + update(micro_batches=6)
    found = counted(whole, whole, batch() + batch() + update(micro_batches=6, training_steps=7), step())
    assert found.step[FORWARD] == pytest.approx(8)
    assert found.total[FORWARD] == pytest.approx(81)


def test_steps_skipped_after_a_change_are_like_those_after_it():
    found = counted(step(), step(then_skips=8), step(backward=UNFROZEN), step(then_skips=88, backward=UNFROZEN))
    assert (found.total[BACKWARD], found.total[UNFROZEN]) == pytest.approx((10, 90))
    assert BACKWARD not in found.step


@pytest.mark.parametrize(
    ("after", "count"),
    [([20, 100], 5), ([20, 80], 4), ([1, 21, 81], 5), ([0, 25, 100], 5), ([100], 1), ([50], 1), ([1, 100], 2)],
)
def test_evaluations_that_ran_show_how_many_there_are_in_100_steps(after, count):
    parts, done = [], 0
    for point in after:
        parts += [step(then_skips=point - done - 1)] if point else []
        parts.append(evaluation(10))
        done = point
    parts += [step(then_skips=99 - done)] if done < 100 else []
    assert counted(*parts).total[EVALUATE] == pytest.approx(10 * count)


def test_step_of_a_run_that_does_not_train_is_a_batch():
    found = counted(evaluation(50))
    assert (found.step, found.total) == ({EVALUATE: 1}, {EVALUATE: 50})


def test_skipped_tokens_lie_between_the_early_and_the_late_ones():
    ran = [Stretch(mix=mix, phase="generate") for mix in (PROMPT, EARLY_TOKEN, LATE_TOKEN)]
    skipped = [Stretch(mix=UPDATE, phase="generate", skipped={"generated tokens": 1})] * 100
    assert counted(ran[:2], skipped, ran[2:]).total == {PROMPT: 1, EARLY_TOKEN: 51, LATE_TOKEN: 51}
