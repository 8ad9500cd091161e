"""Graphs that steps keep in a running total or a recurrent state, and banks that are emptied at different times."""

import pytest
from small_loops import SETUP

PIECES = """
    def piece(size_mib):
        return torch.empty(int(size_mib * 2**18), device="cuda")

    def graph(size_mib):
        return (model[1].bias[0] * piece(size_mib)).sum()
"""
EPOCHS = """
    {start}
    number = 0
    for epoch in range(12):
        for at in range(250):
            step()
            number += 1
            {body}
"""


def kept_mib(project, start, *lines):
    """At the peak, beside a step's own memory. The figures that tests expect are those of `--full`."""
    script = EPOCHS.format(start=start, body="\n            ".join(lines))
    outcome = project.rehearse(SETUP, PIECES, script).fits()
    assert outcome.report["steps_run"] < 1000
    return outcome.peak_bytes / 2**20 - 17


def test_truncation_that_grows_keeps_its_longest_graph_and_no_more(project):
    script = """
        cell, state, since = nn.GRUCell(32, 256).cuda(), torch.zeros(64, 256, device="cuda"), 0
        for number in range(3000):
            following = cell(torch.ones(64, 32, device="cuda"), state)
            state, since = following, since + 1
            if since >= 5 + number // 20:
                state.sum().backward()
                optimizer.step()
                state, since = state.detach(), 0
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert fast.fits().peak_bytes == pytest.approx(full.peak_bytes, rel=0.01)


def test_states_that_share_a_graph_count_it_once(project):
    script = """
        cell = nn.LSTMCell(32, 256).cuda()
        hidden = memory = torch.zeros(16, 256, device="cuda")
        for number in range(2000):
            hidden, memory = cell(torch.ones(16, 32, device="cuda"), (hidden, memory))
            if number % (20 if number < 1000 else 500) == 19:
                hidden.sum().backward()
                optimizer.step()
                hidden, memory = hidden.detach(), memory.detach()
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert fast.fits().peak_bytes == pytest.approx(full.peak_bytes, rel=0.03)
    assert fast.report["steps_run"] < full.report["steps_run"]


def test_each_total_lets_go_of_its_own_graphs(project):
    lines = "if number % 4 == 0: often += graph(0.125)", "if at < 20: first += graph(2)", "if at == 249: first = 0"
    assert kept_mib(project, "often = first = 0", *lines) == pytest.approx(133.7, rel=0.01)


def test_total_is_freed_after_uneven_numbers_of_terms(project):
    lines = "sums['loss'] += graph(0.25)", "if number % 300 == 0 or number % 470 == 0: sums['loss'] = 0"
    assert kept_mib(project, "sums = {'loss': 0}", *lines) == pytest.approx(300 * 0.25, rel=0.02)


def test_total_whose_graphs_a_backward_pass_has_freed_keeps_nothing(project):
    lines = (
        "loss = graph(1); total += loss; pending += loss",
        "if number % 10 == 0: pending.backward(); pending = 0",
    )
    assert kept_mib(project, "total = pending = 0", *lines) == pytest.approx(10.8, rel=0.01)


def test_two_lists_keep_graphs_of_their_own(project):
    lines = (
        "if number % 4 == 0: small.append(graph(1 / 64)); large.append(graph(1))",
        "if number % 300 == 0: large = []",
    )
    assert kept_mib(project, "small, large = [], []", *lines) == pytest.approx(87.9, rel=0.02)


def test_step_that_empties_a_list_still_does_after_it_has_found_it_empty(project):
    lines = "total += graph(1 / 8)", "if at == 249: total = 0", "if number % 750 <= 20 and at: bank.append(piece(2))"
    start, emptying = "total, bank = 0, []", "if number % 230 == 0: bank = []"
    assert kept_mib(project, start, *lines, emptying) == pytest.approx(66.7, rel=0.01)


def test_epoch_is_run_in_which_two_banks_are_fullest_together(project):
    lines = "if at < 20: window.append(piece(4)); log.append(piece(0.25))", "if number % 230 == 0: window = []"
    # In the eleventh epoch, `window` is last emptied after all of its 20 steps.
    assert kept_mib(project, "window, log = [], []", *lines) == pytest.approx(20 * 4 + 11 * 20 * 0.25, rel=0.02)


def test_last_of_the_rare_steps_that_keep_something_is_run(project):
    script = """
        total = 0
        for number in range(1, 3001):
            step()
            if number % 90 == 0:
                total = total + graph(8)
                piece(100)
    """
    outcome = project.rehearse(SETUP, PIECES, script).fits()
    assert outcome.peak_bytes == pytest.approx((17 + 33 * 8 + 100) << 20, rel=0.005)
