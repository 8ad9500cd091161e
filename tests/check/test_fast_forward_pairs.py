"""Two things vary from step to step, and the peak lies where they meet."""

import math
import textwrap

import pytest
from small_loops import SETUP

# Level 8 alone fits, and so does each row alone. Row 2,001 is the longest, and row 1,000 fails only at level 8.
DATA = """
    import math, numpy
    random.seed(0)
    lengths = [{1000: 15_000, 2001: 30_000}.get(at) or random.randint(8, 64) for at in range(3000)]
    rows = [ones(1, length) for length in lengths]
    loader = DataLoader(rows, None)
    levels = [8 if at == MEETING or (at not in (1000, 2001) and random.random() < 0.05) else 1 for at in range(3000)]
"""
LEVELS_BESIDE_ROWS = {
    "a list": "for number, tokens in enumerate(loader):\n  step(tokens.repeat(levels[number], 1))",
    "an array": """
        levels = numpy.array(levels)
        for number, tokens in enumerate(loader):
            step(tokens.repeat(int(levels[number]), 1))
    """,
    "a tensor in an attribute": """
        model.levels = torch.tensor(levels)
        for number, tokens in enumerate(row for row in rows):
            step(tokens.repeat(model.levels[number].item(), 1))
    """,
    "flags": """
        flags = [level > 1 for level in levels]
        for number, tokens in enumerate(loader):
            step(tokens.repeat(8, 1) if flags[number] else tokens)
    """,
    "a zip": "for tokens, level in zip(loader, levels):\n  step(tokens.repeat(level, 1))",
    "rows by number": "for number in range(3000):\n  step(rows[number].repeat(levels[number], 1))",
    "two lists": "for number in range(3000):\n  step(ones(levels[number], lengths[number]))",
    "a second loader": """
        for tokens, other in zip(loader, DataLoader([ones(level) for level in levels], None)):
            step(tokens.repeat(len(other), 1))
    """,
}


@pytest.mark.parametrize("kind", LEVELS_BESIDE_ROWS)
@pytest.mark.parametrize(("meeting", "verdict"), [(1000, "out_of_memory"), (1003, "fits")])
def test_level_that_is_looked_up_gets_the_longest_row_that_falls_to_it(project, kind, meeting, verdict):
    outcome = project.rehearse(SETUP, f"MEETING = {meeting}\n", DATA, LEVELS_BESIDE_ROWS[kind])
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 300


LEVELS_THAT_GO_ROUND = {
    "a cycle": "for tokens, level in zip(loader, itertools.cycle([1] * 6 + [8])):",
    "the next of a cycle": "cycle = itertools.cycle([1] * 6 + [8])\nfor tokens in loader:\n    level = next(cycle)",
    "shapes": """
        for number, tokens in enumerate(loader):
            level = [(1, 1), (2, 2), (1, 1), (1, 1), (1, 1), (1, 1), (8, 8)][number % 7][0]
    """,
    "a wave": """
        for number, tokens in enumerate(loader):
            level = round(4.5 + 3.5 * math.cos((number - 1000) / 100))
    """,
}


@pytest.mark.parametrize("kind", LEVELS_THAT_GO_ROUND)
def test_level_that_goes_round_meets_a_long_row(project, kind):
    loop = textwrap.dedent(LEVELS_THAT_GO_ROUND[kind]).rstrip() + "\n    step(tokens.repeat(level, 1))\n"
    rows = "rows[1314], rows[2001] = rows[2001], rows[1314]\n"  # the longest falls to a low level
    assert project.rehearse(SETUP, "MEETING = None\n", DATA, rows, loop).verdict == "out_of_memory"


def test_row_by_number_meets_a_periodic_step(project):
    script = """
        for number in range(3000):
            step(rows[number].repeat(8, 1) if number % 25 == 0 else rows[number])
    """
    assert project.rehearse(SETUP, "MEETING = None\n", DATA, script).verdict == "out_of_memory"


PASSES = {
    "epochs": "number = 0\nfor _ in range(12):\n  for tokens in loader:\n    work(tokens, number := number + 1)",
    "one loop": """
        def endless():
            while True:
                yield from loader
        for number, tokens in zip(range(1, 36_001), endless()):
            work(tokens, number)
    """,
}


@pytest.mark.parametrize("loop", PASSES)
@pytest.mark.parametrize(("phase", "verdict"), [(22_001 % 997, "out_of_memory"), (22_002 % 997, "fits")])
def test_rare_step_meets_a_long_row_in_the_one_pass_that_has_both(project, loop, phase, verdict):
    work = f"work = lambda tokens, number: step(tokens.repeat(8, 1) if number % 997 == {phase} else tokens)\n"
    outcome = project.rehearse(SETUP, "MEETING = None\n", DATA, work, PASSES[loop])
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 2000


def test_size_that_goes_round_comes_again_after_a_layer_is_unfrozen(project):
    script = """
        model[:2].requires_grad_(False)
        for number in range(5000):
            if number == 3000:
                model.requires_grad_(True)
            step(16 + number % 97 // 96 * 30_000)
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert fast.peak_bytes == pytest.approx(full.peak_bytes, rel=0.01)


def test_numbers_of_a_cycle_are_not_counted_on(project):
    script = """
        levels = (level for level in itertools.cycle([1] * 7 + [8, 2]))
        for epoch in range(12):
            for _ in range(100):
                step(16 * next(levels))
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes < 30 << 20


def test_buffer_that_is_larger_in_some_steps_is_no_growth(project):
    script = """
        for number in range(100_000):
            buffer = torch.empty((8 if number % 16 == 0 else 1) << 20, device="cuda")
            step()
    """
    outcome = project.rehearse(SETUP, script).fits()
    assert outcome.peak_bytes < 60 << 20
    assert outcome.report["steps_run"] < 200


@pytest.mark.parametrize("level", ["8 if number % 3 == 2 else 1", "round(4.5 + 3.5 * math.sin(number / 25))"])
def test_items_that_are_kept_have_the_sizes_of_their_steps(project, level):
    script = f"""
        import math
        kept = []
        for number in range(5000):
            step()
            kept.append(torch.empty(({level}) << 12, device="cuda"))
    """
    kept_bytes = sum(eval(level, {"number": number, "math": math}) << 14 for number in range(5000))
    assert project.rehearse(SETUP, script).peak_bytes == pytest.approx(kept_bytes + (17 << 20), rel=0.03)


LOOKUPS_THAT_SET_NO_SIZE = {
    "a log that is read back": "log[number] = random.random()\n    assert log[number - 1] >= 0",
    "a length that is compared with its row": "assert min(lengths[number], len(rows[number]) - 1) > 0",
    "a sum of entries": "total += lengths[number]\n    if total > 1_000_000: break",
}


@pytest.mark.parametrize("kind", LOOKUPS_THAT_SET_NO_SIZE)
def test_steps_with_lookups_are_skipped(project, kind):
    script = f"""
random.seed(0)
lengths, log, total = [random.randint(8, 64) for _ in range(50_000)], [0.0] * 50_000, 0
rows = list(map(ones, lengths))
for number in range(50_000):
    step()
    {LOOKUPS_THAT_SET_NO_SIZE[kind]}
"""
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 200


def test_numbers_that_are_only_printed_bring_no_more_steps(project):
    script = """
        number = 0
        for epoch in range(30):
            for at, tokens in enumerate(DataLoader(rows, None, shuffle=True)):
                step(tokens)
                number += 1
                if number % 50 == 0:
                    print(number // 4, 100 * at // 3000)
    """
    assert project.rehearse(SETUP, "MEETING = None\n", DATA, script).fits().report["steps_run"] < 400


EPOCHS_THAT_NEED_MORE = {
    "a loader": "for tokens in loader:\n    step(tokens.repeat(1 + epoch, 1))",
    "a generator": "for tokens in (row for row in rows):\n    step(tokens.repeat(1 + epoch, 1))",
    "a dataset that cuts later": """
        Cut.length = 100 * 4**epoch
        for tokens in DataLoader(Cut(), None, shuffle=True):
            step(tokens.repeat(5, 1))
    """,
}


@pytest.mark.parametrize("kind", EPOCHS_THAT_NEED_MORE)
def test_longest_row_is_run_again_when_an_epoch_needs_more(project, kind):
    cut = """
        class Cut(torch.utils.data.Dataset):
            def __len__(self): return 3000
            def __getitem__(self, at): return ones(1, min(lengths[at], self.length))
        lengths[1000], lengths[500] = 64, 10_000
    """
    loop = "for epoch in range(5):\n" + textwrap.indent(textwrap.dedent(EPOCHS_THAT_NEED_MORE[kind]), "  ")
    assert project.rehearse(SETUP, "MEETING = None\n", DATA, cut, loop).verdict == "out_of_memory"
