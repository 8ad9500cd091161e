"""Steps that treat their batches differently, so that the longest row need not make the peak."""

import pytest
from small_loops import SETUP

DATA = """
    random.seed(0)
    torch.manual_seed(0)
    lengths = [{SECOND: 40_000, 1001: 50_000}.get(at) or random.randint(8, 64) for at in range(3000)]
    rows = list(map(ones, lengths))
    loader = DataLoader(rows, collate_fn=padded)

    def loss(tokens, is_heavy):
        return model((tokens.repeat(4, 1) if is_heavy else tokens).cuda()).mean()
"""
EACH_16TH = {
    "a loader": """
        for number, tokens in enumerate(loader):
            loss(tokens, number % 16 == 0).backward()
    """,
    "a generator": """
        for number, tokens in enumerate(row[None] for row in rows):
            loss(tokens, number % 16 == 0).backward()
    """,
    "a while": """
        batches, number = iter(loader), 0
        while number < 3000:
            loss(next(batches), number % 16 == 0).backward()
            number += 1
    """,
    "a loader that fetches ahead": """
        from accelerate import Accelerator
        for number, tokens in enumerate(Accelerator().prepare(loader)):
            loss(tokens, number % 16 == 0).backward()
    """,
}


@pytest.mark.parametrize("loop", EACH_16TH)
@pytest.mark.parametrize(("second", "verdict"), [(2000, "out_of_memory"), (2005, "fits")])
def test_heavy_step_gets_the_longest_row_that_falls_to_it(project, loop, second, verdict):
    outcome = project.rehearse(SETUP, f"SECOND = {second}\n", DATA, EACH_16TH[loop])
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 300


LIKELY_MEETINGS = {
    "a later shuffle": """
        loader = DataLoader(rows[900:2100], 2, shuffle=True, collate_fn=lambda rows: max(rows, key=len)[None])
        for _ in range(100):
            for number, tokens in enumerate(loader):
                loss(tokens, number % 16 == 0).backward()
    """,
    "a step that counts on over epochs": """
        loader, number = DataLoader(rows[:1201], collate_fn=padded), 0
        for _ in range(100):
            for tokens in loader:
                number += 1
                loss(tokens, number % 16 == 0).backward()
    """,
    "a common draw": """
        for tokens in loader:
            penalty = loss(tokens, True) if random.random() < 0.2 else 0
            (loss(tokens, False) + penalty).backward()
    """,
}


@pytest.mark.parametrize("kind", LIKELY_MEETINGS)
def test_heavy_step_gets_the_longest_row_if_that_is_likely(project, kind):
    outcome = project.rehearse(SETUP, "SECOND = None\n", DATA, LIKELY_MEETINGS[kind])
    assert outcome.verdict == "out_of_memory"


@pytest.mark.parametrize("length", ["16 * number", "min(45_000, 16 * number)"])
def test_length_that_rises_cuts_the_longest_row_and_not_a_later_one(project, length):
    script = f"""
        for number, tokens in enumerate(loader, 1):
            loss(tokens[:, : {length}], False).backward()
    """
    fast, full = project.rehearse_both_ways(SETUP, "SECOND = 2700\n", DATA, script)
    assert fast.peak_bytes == pytest.approx(full.peak_bytes, rel=0.01)


# Each length fits by itself, and only the largest does not when it is taken four times.
SIZES = {
    "a draw in each 16th step": ("random.choice([16] * 99 + [30_000])", "number % 16 == 0"),
    "a draw in late steps": ("int(30_000 * random.random() ** 200) + 1", "number > 2000"),
    "two sizes that go round": ("4 + 5000 * (number % 7)", "1 + number % 5 // 4 == 2"),
    "a peak in the middle": ("max(16, 30_000 - 100 * abs(number - 1500))", "number % 64 == 63"),
    "a row that is picked in late steps": ("len(some[random.randrange(len(some))])", "number > 2000"),
}


@pytest.mark.parametrize(("length", "is_heavy"), SIZES.values(), ids=SIZES)
def test_heavy_step_meets_the_largest_size(project, length, is_heavy):
    script = f"""
        some = rows[1500:]
        for number in range(3000):
            loss(ones(1, {length}), {is_heavy}).backward()
    """
    assert project.rehearse(SETUP, "SECOND = 2000\n", DATA, script).verdict == "out_of_memory"


def test_steps_are_skipped_whose_micro_batches_are_picked_at_random(project):
    script = """
        for _ in range(100_000):
            for _ in range(4):
                loss(random.choice(rows)[None], False).backward()
            optimizer.step()
    """
    outcome = project.rehearse(SETUP, "SECOND = 2000\n", DATA, script).fits()
    assert outcome.peak_bytes > 50_000 * 1024 * 8
    assert outcome.report["steps_run"] < 100


def test_each_task_of_an_arrow_dataset_gets_its_longest_row(project):
    script = """
        import datasets
        more = {"tokens": [[1] * 8] * 100_000, "task": [0] * 100_000}
        own = {"tokens": [row.tolist() for row in rows], "task": [int(at % 10 == 0) for at in range(3000)]}
        table = datasets.Dataset.from_dict({name: own[name] + more[name] for name in own})
        for batch in DataLoader(table.with_format("torch")):
            loss(batch["tokens"], batch["task"].item() == 1).backward()
    """
    assert project.rehearse(SETUP, "SECOND = 2010\n", DATA, script).verdict == "out_of_memory"


@pytest.mark.parametrize("tasks", [(0, 1), ("words", "answers")])
def test_each_task_gets_its_longest_row(project, tasks):
    script = f"""
        tasks = {tasks}
        for tokens, (task,) in DataLoader([(row, tasks[at % 10 == 0]) for at, row in enumerate(rows)]):
            loss(tokens, task == {tasks[1]!r}).backward()
    """
    assert project.rehearse(SETUP, "SECOND = 2000\n", DATA, script).verdict == "out_of_memory"
