"""Counters that are no plain numbers."""

import pytest
from small_loops import SETUP

IMPORTS = "import array, datetime, decimal, fractions, pandas\n"
# The first value, what each step adds, and a test that holds in a few of 200,000 steps.
AMOUNTS = {
    "a date": ("datetime.date(1900, 1, 1)", "datetime.timedelta(days=1)", "count.year == 2200"),
    "a time": ("datetime.datetime(2020, 1, 1)", "datetime.timedelta(minutes=5)", "count.date() == LEAP_DAY"),
    "a timestamp": ("pandas.Timestamp('2020-02-01')", "pandas.Timedelta(hours=1)", "count.date() == LEAP_DAY"),
    "a span": ("datetime.timedelta()", "datetime.timedelta(seconds=1)", "count.days == 1"),
    "a decimal": ("decimal.Decimal(0)", "decimal.Decimal('0.00001')", "count == decimal.Decimal('1.5')"),
    "a fraction": ("fractions.Fraction(0)", "fractions.Fraction(1, 1000)", "count == 150"),
}


@pytest.mark.parametrize("kind", AMOUNTS)
def test_step_that_an_amount_picks_is_run(project, kind):
    start, stride, test = AMOUNTS[kind]
    script = f"""
        count, LEAP_DAY = {start}, datetime.date(2020, 2, 29)
        for _ in range(200_000):
            count += {stride}
            step(TOO_LONG if {test} else 16)
    """
    assert project.rehearse(SETUP, IMPORTS, script).verdict == "out_of_memory"


def test_loop_over_dates_is_skipped_to_its_last(project):
    script = """
        start = day = datetime.date(1900, 1, 1)
        while day < datetime.date(2100, 1, 1):
            step(1 + (day - start).days // 100)
            day += datetime.timedelta(days=1)
        assert day == datetime.date(2100, 1, 1)
    """
    assert project.rehearse(SETUP, IMPORTS, script).fits().report["steps_run"] < 200


@pytest.mark.parametrize("empty", ["bytearray()", "array.array('i')"])
def test_packed_log_has_the_skipped_steps(project, empty):
    script = f"""
        log = {empty}
        for _ in range(200_000):
            step()
            log.append(1)
        assert len(log) == 200_000
    """
    assert project.rehearse(SETUP, IMPORTS, script).fits().report["steps_run"] < 100
