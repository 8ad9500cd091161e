"""A stage that passes, found from a counter by way of a library, or with more done to it than to use it."""

import pytest
from small_loops import SETUP

STAGES = """
    import numpy, pandas

    sizes = [16, 64, TOO_LONG, 32]
    starts = [0, 9000, 18_000, 18_005]
    plan = pandas.DataFrame({"start": starts, "end": [*starts[1:], 10**9], "size": sizes})
    by_start = pandas.Series(sizes, index=starts)
    edges = torch.tensor(starts[1:])
    model.register_buffer("edges", edges.cuda())
"""
LOOKUPS = {
    "the rows that a mask selects": "plan[plan.start <= number].iloc[-1]['size']",
    "the row that two masks select": "plan[(plan['start'] <= number) & (number < plan['end'])].iloc[0]['size']",
    "a search in an index": "by_start.iloc[by_start.index.searchsorted(number, side='right') - 1]",
    "the latest label": "by_start.asof(number)",
    "a slice of labels": "by_start.loc[:number].iloc[-1]",
    "a row by its place": "plan.iloc[number // 9000 % 4]['size'] if number % 3000 == 7 else 16",
    "buckets": "sizes[torch.bucketize(torch.tensor(number), edges)]",
    "a search with an option": "sizes[torch.searchsorted(edges, number, right=True).item()]",
    "a sum by torch": "sizes[torch.sum(edges <= number)]",
    "a buffer on the card": "sizes[int((model.edges <= number).sum())]",
    "a polynomial": "TOO_LONG if parabola(number) > 0 else 16",
}


@pytest.mark.parametrize("size", LOOKUPS.values(), ids=LOOKUPS)
def test_stage_is_run_that_a_library_looks_up(project, size):
    script = f"""
        parabola = -numpy.poly1d([18_000, 18_005], r=True)
        for number in range(100_000):
            step(int({size}))
    """
    assert 18_000 <= project.rehearse(SETUP, STAGES, script).failure["step"] <= 18_010


def test_steps_between_such_stages_are_skipped(project):
    script = """
        plan.loc[2, "size"] = 128
        for number in range(1_000_000):
            step(int(plan[plan.start <= number].iloc[-1]["size"]) + int(torch.bucketize(torch.tensor(number), edges)))
    """
    assert project.rehearse(SETUP, STAGES, script).fits().report["steps_run"] < 100


USES = {
    "checked": "assert size > 0; step(size)",
    "compared": "step(size); assert size != 0",
    "summed": "step(size); seen += size",
    "divided by": "optimizer.param_groups[0]['lr'] = 1 / size; step(size)",
    "the end of a draw": "step(random.randint(1, size))",
    "given to a layer": "assert size > 0; up.size = size; up(torch.ones(1, 3000, 2, device='cuda')); step()",
    "a part of a name": "assert size > 0; step(getattr(named, f'size_{size}'))",
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_largest_size_is_run_whatever_else_is_done_with_it(project, use):
    script = f"""
        import types
        seen, up = 0, nn.Upsample(size=2)
        named = types.SimpleNamespace(**{{f"size_{{size}}": size for size in range(16, 100_000, 15_500)}})
        for number in range(24_000):
            size = 16 + 15_500 * (number // 3000 % 6)
            {use}
    """
    assert 15_000 <= project.rehearse(SETUP, script).failure["step"] <= 18_000


MAPS = {
    "a list": "list(map(train, sizes))",
    "a sum": "sum(map(lambda size: train(size), sizes))",
    "a loop": "for loss in map(train, sizes): pass",
}


@pytest.mark.parametrize("loop", MAPS.values(), ids=MAPS)
def test_map_of_steps_is_skipped_through(project, loop):
    script = f"""
        def train(size):
            step(size)
            return 0.5
        sizes = [TOO_LONG if at == 150_000 else 16 for at in range(200_000)]
        {loop}
    """
    assert project.rehearse(SETUP, script).failure["step"] == 150_001


def test_scripts_own_map_is_called(project):
    script = """
        def map(function, items):
            return [function(each * 10_000) for each in items]
        map(step, [1, 20])
    """
    assert project.rehearse(SETUP, script).failure


SWITCHES = {
    "a method": ("model[0].requires_grad_(not is_due)", "not model[0].weight.requires_grad"),
    "a helper": ("freeze(is_due)", "not model[0].weight.requires_grad"),
    "a mode": ("model.train(not is_due)", "not model.training"),
}


@pytest.mark.parametrize(("switch", "is_switched"), SWITCHES.values(), ids=SWITCHES)
def test_stage_is_run_that_a_generator_of_batches_switches_the_model_to(project, switch, is_switched):
    script = f"""
        def freeze(is_frozen):
            model[0].weight.requires_grad = not is_frozen
        def batches():
            for number in range(10_000):
                is_due = 1500 <= number < 1600
                {switch}
                yield ones(16)
        for batch in batches():
            step(TOO_LONG if {is_switched} else batch)
    """
    assert project.rehearse(SETUP, script).failure["step"] == 1501


CHOICES = {
    "other options": "random.choice([16, 32, TOO_LONG if is_due else 8, 8])",
    "other weights": "random.choices([16, TOO_LONG], [1, 0.02 if is_due else 0])[0]",
    "the values of a dict": "random.choices([16, TOO_LONG], {'short': 1, 'long': 0.02 * is_due}.values())[0]",
    "other probabilities": "int(numpy.random.choice([16, TOO_LONG], p=[0.98, 0.02] if is_due else [1, 0]))",
}


@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_option_is_run_that_only_one_stage_can_draw(project, choice):
    script = f"""
        import numpy
        for number in range(100_000):
            is_due = 15_000 <= number < 20_000
            step({choice})
    """
    assert 15_000 < project.rehearse(SETUP, script).failure["step"] <= 20_000


def test_steps_are_skipped_whose_options_grow_all_the_time(project):
    script = """
        for number in range(20_000):
            step(random.choice([16 + number, 16 + 2 * number]))
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100
