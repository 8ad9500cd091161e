"""What comes round again: phases, numbers in a stream's items that start anew, and tables that a loop goes round."""

import pytest
from small_loops import SETUP

PHASES = {"a flag": ("True", "False"), "a text": ("'long'", "'short'"), "an enum": ("Phase.LONG", "Phase.SHORT")}
PHASES |= {"a number": ("2", "1"), "a function": ("max", "min"), "a model or none": ("model", "None")}


@pytest.mark.parametrize(("period", "verdict"), [(777, "out_of_memory"), (500, "fits")])
@pytest.mark.parametrize("kind", PHASES)
def test_rare_step_is_run_in_each_phase_that_it_meets(project, kind, period, verdict):
    long, short = PHASES[kind]
    script = f"""
        import enum
        Phase = enum.Enum("Phase", "LONG SHORT")
        phase = {short}
        for number in range(200_000):
            if number % 1000 == 100:
                phase = {long}
            if number % 1000 == 120:
                phase = {short}
            step()
            if number % {period} == 0:
                step(TOO_LONG if phase == {long} else 32)
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 200


PAIRS = {
    "a product": "itertools.product(range(50), range(400))",
    "a list": "[(epoch, at) for epoch in range(50) for at in range(400)]",
    "a generator": "((epoch, at) for epoch in range(50) for at in range(400))",
    "named tuples": "itertools.starmap(collections.namedtuple('At', 'a b'), itertools.product(range(50), range(400)))",
    "epochs of uneven length": "[(epoch, at) for epoch in range(50) for at in range(300 + epoch * 7 % 90)]",
}


@pytest.mark.parametrize(("epoch", "verdict"), [(31, "out_of_memory"), (50, "fits")])
@pytest.mark.parametrize("kind", PAIRS)
def test_one_pair_of_epoch_and_step_is_run_if_the_items_have_it(project, kind, epoch, verdict):
    script = f"""
        for epoch, at in {PAIRS[kind]}:
            step()
            assert at < 400
            if at == 277 and epoch == {epoch}:
                step(TOO_LONG)
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 1000


def test_one_step_of_three_nested_counters_is_run(project):
    script = """
        for counters in itertools.product(range(5), range(10), range(400)):
            step()
            if counters == (3, 7, 200):
                step(TOO_LONG)
    """
    assert project.rehearse(SETUP, script).failure


@pytest.mark.parametrize("items", ["itertools.cycle(rows)", "itertools.chain(*[rows] * 60)"])
def test_steps_beside_a_list_that_is_repeated_are_skipped_to_their_end(project, items):
    script = f"""
        rows = [ones(16 + at % 7) for at in range(100)]
        for number, tokens in zip(range(6000), {items}):
            step(tokens)
        assert number == 5999
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 200


def test_counters_in_a_dict_beside_the_batch_are_followed(project):
    script = """
        def items():
            for epoch in range(30):
                for at in range(400):
                    yield {"epoch": epoch, "at": at, "tokens": ones(16)}

        for item in items():
            step(item["tokens"])
            if item["at"] == 0 and item["epoch"] % 20 == 19:
                step(TOO_LONG)
    """
    assert project.rehearse(SETUP, script).failure


def test_epoch_that_comes_with_each_batch_is_followed_from_the_first_jump(project):
    script = """
        last = 0
        for _, (epoch, tokens) in enumerate((epoch, ones(16)) for epoch in range(150) for _ in range(200)):
            if epoch != last:
                last = epoch
                step(TOO_LONG if epoch == 100 else 16)
            step(tokens)
    """
    assert project.rehearse(SETUP, script).failure


def test_long_rows_of_two_tables_are_run_together_when_they_meet(project):
    script = """
        first, second = ([ones(50_000 if at == 7 else 16) for at in range(size)] for size in (31, 37))
        second = second[5:] + second[:5]
        for number in range(100_000):
            (model(first[number % 31].cuda()).mean() + model(second[number % 37].cuda()).mean()).backward()
            optimizer.step()
    """
    assert project.rehearse(SETUP, script).failure["step"] > 100


@pytest.mark.parametrize(("steps", "verdict"), [(100_000, "out_of_memory"), (2000, "fits")])
@pytest.mark.parametrize(
    ("kind", "turn"), [("list", "ring.append(ring.pop(0))"), ("collections.deque", "ring.rotate(-1)")]
)
def test_largest_item_of_a_round_robin_is_run_if_the_loop_comes_to_it(project, kind, turn, steps, verdict):
    script = f"""
        ring = {kind}(ones(TOO_LONG if at == 3000 else 16) for at in range(4000))
        for _ in range({steps}):
            step(ring[0])
            {turn}
    """
    assert project.rehearse(SETUP, script).verdict == verdict


def test_skimmed_steps_do_not_drain_a_round_robin(project):
    script = """
        ring = [ones(16 + at * 37 % 101) for at in range(120)]
        for _ in range(100_000):
            tokens = ring.pop(0)
            step(tokens)
            ring.append(tokens)
    """
    assert not project.rehearse(SETUP, script).fits().notes("Less was skipped")


TABLES = {"lengths": "[16 + at * 7 % 20 for at in range(20)]", "rows": "[ones(16 + at * 7 % 200) for at in range(200)]"}


@pytest.mark.parametrize("kind", TABLES)
def test_loop_that_goes_round_a_table_is_skipped_after_one_lap(project, kind):
    script = f"""
        table = {TABLES[kind]}
        for number in range(500_000):
            step(table[number % len(table)])
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


@pytest.mark.parametrize(
    "keeping",
    ["if number == 40_000: kept.append(card(600 << 20))", "kept.append(card(12 << 10))"],
    ids=["once", "always"],
)
def test_long_row_of_such_a_table_is_run_again_when_more_is_kept(project, keeping):
    script = f"""
        card = lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")
        table, kept = [ones(16)] * 100 + [ones(40_000)] + [ones(16)] * 100, []
        for number in range(50_000):
            step(table[number % len(table)])
            {keeping}
    """
    assert project.rehearse(SETUP, script).failure["step"] > 20_000
