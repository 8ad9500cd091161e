"""Loops within a step that take more or fewer turns each time."""

import pytest
from small_loops import SETUP

ROLLOUT = """
    random.seed(0)

    def rollout(pieces):
        torch.stack([model(piece.cuda()).mean() for piece in pieces]).sum().backward()
        optimizer.step()
"""
UNEVEN = {
    "the tokens of a target": """
        lengths = [random.randint(3, 20) for _ in range(20_000)]
        for _ in range(50):
            for target in DataLoader(lengths, 4, shuffle=True, collate_fn=lambda rows: ones(len(rows), max(rows))):
                rollout(target.unbind(1))
    """,
    "the turns of a dialogue": """
        dialogues = [[ones(random.randint(8, 64)) for _ in range(random.randint(3, 12))] for _ in range(1000)]
        for _ in range(500):
            random.shuffle(dialogues)
            for dialogue in dialogues:
                rollout(dialogue)
    """,
    "a depth that is drawn": """
        for _ in range(1_000_000):
            rollout([ones(16)] * random.randint(64, 96))
    """,
    "a game that ends by chance": """
        for _ in range(100_000):
            scores = []
            for _ in range(200):
                scores.append(model(ones(4).cuda()).mean())
                if random.random() < 0.05:
                    break
            torch.stack(scores).sum().backward()
            optimizer.step()
    """,
    "a game that counts its own moves": """
        for _ in range(100_000):
            moves, length, total = 0, random.randint(10, 50), 0
            while moves < length:
                total, moves = total + model(ones(4).cuda()).mean(), moves + 1
            total.backward()
            optimizer.step()
    """,
}
LONG_ONE = {
    "a loader": "for row in DataLoader([ones(length) for length in lengths], None): rollout(row.split(256))",
    "a table": "for at in range(len(lengths)): rollout(ones(lengths[at]).split(256))",
    "a database": """
        import sqlite3
        rows = sqlite3.connect(":memory:")
        rows.execute("create table texts (id integer primary key, length)")
        rows.executemany("insert into texts values (?, ?)", enumerate(lengths))
        for at in range(len(lengths)):
            rollout(ones(rows.execute("select length from texts where id = ?", (at,)).fetchone()[0]).split(256))
    """,
    "one of a few texts in a dict": """
        texts = {f"row {at}": "a" * length for at, length in enumerate(lengths)}
        for first in range(0, len(lengths) - 8, 4):
            for at in range(first, first + 4 + lengths[first] % 4):
                model(ones(len(texts[f"row {at}"])).cuda()).mean().backward()
            optimizer.step()
    """,
}
LENGTHS = """
    random.seed(0)
    lengths = [random.randint(800, 3000) for _ in range(3000)]
"""


@pytest.mark.parametrize("kind", UNEVEN)
def test_steps_with_a_loop_of_uneven_length_are_skipped(project, kind):
    assert project.rehearse(SETUP, ROLLOUT, UNEVEN[kind]).fits().report["steps_run"] < 150


@pytest.mark.parametrize("source", LONG_ONE)
def test_step_with_the_longest_loop_is_run(project, source):
    assert project.rehearse(SETUP, ROLLOUT, LENGTHS, "lengths[2222] = TOO_LONG\n", LONG_ONE[source]).failure


def test_counter_that_goes_on_through_such_loops_is_followed_exactly(project):
    script = """
        seen = 0
        for length in lengths * 20:
            for piece in ones(length).split(256):
                model(piece.cuda()).mean().backward()
                seen += 1
                if seen == 300_001:
                    step(TOO_LONG)
            optimizer.step()
    """
    assert project.rehearse(SETUP, LENGTHS, script).failure


def test_what_such_loops_keep_is_carried(project):
    script = """
        kept = []
        with torch.no_grad():
            for row in [ones(length) for length in lengths]:
                for piece in row.split(256):
                    kept.append(model(piece.cuda()))
        print("true", sum(lengths) * 32 * 4)
    """
    outcome = project.rehearse(SETUP, LENGTHS, script).fits()
    assert outcome.peak_bytes == pytest.approx(int(outcome.log.split("true")[1].split()[0]), rel=0.1)


@pytest.mark.parametrize("seed", [1, 3])
def test_list_of_the_latest_games_moves_is_no_leak(project, seed):
    report = project.rehearse(SETUP, f"random.seed({seed})\n", UNEVEN["a game that ends by chance"]).fits().report
    assert report["steps_run"] < 150


def test_leak_beside_such_a_list_is_carried(project):
    script = """
        random.seed(1)
        total = 0
        for _ in range(100_000):
            scores = [model(ones(4).cuda()).mean() for _ in range(random.randint(1, 40))]
            torch.stack(scores).sum().backward()
            optimizer.step()
            total = total + model(ones(16).cuda()).mean()
    """
    assert project.rehearse(SETUP, script).failure
