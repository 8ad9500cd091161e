"""Counts for each class or row, which steps add to and the script tests."""

import pytest
from small_loops import SETUP

DATA = """
    import numpy
    torch.manual_seed(0)
    random.seed(0)

    def labels(classes, rows=200_000):
        return DataLoader(torch.randint(classes, (rows,)), 8)
"""
COUNTS = {
    "a tensor": ("torch.zeros(10)", "counts += torch.bincount(batch, minlength=10)", "counts.min()"),
    "a tensor on the card": (
        "torch.zeros(10).cuda()",
        "counts.index_add_(0, batch.cuda(), torch.ones(8).cuda())",
        "counts.min()",
    ),
    "an array": ("numpy.zeros(10, int)", "numpy.add.at(counts, batch.numpy(), 1)", "counts[batch[0]]"),
    "a list": ("[0] * 10", "for label in batch.tolist(): counts[label] += 1", "min(counts)"),
    "a Counter": ("collections.Counter()", "counts.update(batch.tolist())", "min(counts.values())"),
}


@pytest.mark.parametrize(("least", "verdict"), [(14_000, "out_of_memory"), (40_000, "fits")])
@pytest.mark.parametrize(("empty", "counting", "count"), COUNTS.values(), ids=COUNTS)
def test_step_that_waits_for_enough_of_each_class_comes_if_the_data_has_them(
    project, empty, counting, count, least, verdict
):
    script = f"""
        counts = {empty}
        for batch in labels(10):
            {counting}
            step(TOO_LONG if {count} > {least} else 16)
    """
    outcome = project.rehearse(SETUP, DATA, script)
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 400


def test_class_that_never_comes_stays_at_zero(project):
    script = """
        counts = torch.zeros(10)
        for batch in labels(9):
            counts += torch.bincount(batch, minlength=10)
            step(TOO_LONG if counts.min() > 100 else 16)
        assert counts.sum() == 200_000
    """
    assert not project.rehearse(SETUP, DATA, script).fits().notes("Less was skipped")


def test_counts_that_are_reset_do_not_add_up(project):
    script = """
        counts = torch.zeros(10)
        for number, batch in enumerate(labels(10)):
            counts += torch.bincount(batch, minlength=10)
            step(TOO_LONG if counts.min() > 4000 else 16)
            if number % 2000 == 1999:
                counts.zero_()
    """
    project.rehearse(SETUP, DATA, script).fits()


def test_classes_that_the_first_steps_have_not_seen_are_counted_too(project):
    script = """
        counts = numpy.zeros(1000)
        for batch in labels(1000):
            step()
            counts[batch.numpy()] += 1
        prototypes = torch.empty(int((counts > 100).sum()), 1 << 17, device="cuda")
    """
    assert project.rehearse(SETUP, DATA, script).fits().peak_bytes == pytest.approx((500 + 17) << 20, rel=0.01)


def test_visits_of_each_row_go_on_over_skipped_epochs(project):
    script = """
        visits, rows = numpy.zeros(800, int), DataLoader(torch.arange(800), 8, shuffle=True)
        for epoch in range(400):
            for batch in rows:
                visits[batch] += 1
                step(TOO_LONG if (visits[batch] > 300).any() else 16)
    """
    assert project.rehearse(SETUP, DATA, script).failure


def test_pointer_for_each_class_stays_in_its_range(project):
    script = """
        places, bank = torch.zeros(10, dtype=torch.long), torch.zeros(10, 100, 16, device="cuda")
        for batch in labels(10):
            step()
            label = int(batch[0])
            bank[label, places[label]] = 1
            places[label] += 1
            if places[label] == 100:
                places[label] = 0
    """
    assert not project.rehearse(SETUP, DATA, script).fits().notes("Less was skipped")


def test_list_of_counts_is_no_table_of_rows_once_its_first_has_changed(project):
    script = """
        counts = [0] * 10
        for _ in range(100_000):
            counts[random.randrange(10)] += 1
            step(TOO_LONG if min(counts) > 7000 else 16)
    """
    assert project.rehearse(SETUP, DATA, script).failure


QUOTAS = {
    "an array": ("numpy.zeros(20, int)", "if counts[label] < 100: counts[label] += 1; keep()"),
    "a list": ("[0] * 20", "if counts[label] < 100: counts[label] += 1; keep()"),
    "a dict": ("{}", "if counts.get(label, 0) < 100: counts[label] = counts.get(label, 0) + 1; keep()"),
}


@pytest.mark.parametrize(("empty", "adding"), QUOTAS.values(), ids=QUOTAS)
def test_bank_ends_when_each_class_has_its_quota(project, empty, adding):
    script = f"""
        counts, bank = {empty}, []
        def keep():
            bank.append(torch.empty(1 << 14, device="cuda"))
        for batch in labels(20):
            step()
            for label in batch.tolist():
                {adding}
    """
    outcome = project.rehearse(SETUP, DATA, script).fits()
    assert outcome.peak_bytes == pytest.approx((17 << 20) + (20 * 100 << 16), rel=0.02)
    assert outcome.report["steps_run"] < 400


def test_counts_move_though_a_test_of_their_sum_may_leave_the_step(project):
    script = """
        counts = torch.zeros(10)
        for batch in labels(10):
            counts += torch.bincount(batch, minlength=10)
            if counts.sum() == 0:
                continue
            step(TOO_LONG if counts.min() > 14_000 else 16)
    """
    assert project.rehearse(SETUP, DATA, script).failure
