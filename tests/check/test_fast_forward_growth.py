"""What grows by other ways than one like item in each step: weights, caches by size, and lists with two names."""

import pytest
from small_loops import SETUP

OUTGROWING = {
    "a weight that is replaced by a larger one": """
        points = nn.Parameter(torch.zeros(1, 1 << 22, device="cuda"))
        for number in range(1, 100_000):
            step()
            if number % 1000 == 0:
                points = nn.Parameter(torch.cat([points, points[:1]]).detach())
    """,
    "layers that are unfrozen one by one": """
        frozen = nn.ParameterList(torch.zeros(1 << 22) for _ in range(40)).cuda().requires_grad_(False)
        waiting = iter(frozen)
        for number in range(1, 40_000):
            (model(torch.ones(16, dtype=torch.long).cuda()).mean() + sum(each[0] for each in frozen)).backward()
            if number % 1000 == 0:
                next(waiting).requires_grad_(True)
    """,
    "a cache by a length that rises": """
        masks = {}
        for number in range(100_000):
            step(tokens := torch.ones(16 + number // 500, dtype=torch.long))
            if len(tokens) not in masks:
                masks[len(tokens)] = torch.zeros(len(tokens), len(tokens), 256, device="cuda")
    """,
    "a cache by a length that is drawn": """
        masks = {}
        for _ in range(100_000):
            step(tokens := torch.ones(random.randint(16, 1000), dtype=torch.long))
            if len(tokens) not in masks:
                masks[len(tokens)] = torch.zeros(len(tokens), len(tokens), 2, device="cuda")
    """,
    "a tensor that is joined now and then": """
        joined = torch.empty(0, 1 << 14, device="cuda")
        for number in range(1_000_000):
            step()
            if number % 100 == 0:
                joined = torch.cat([joined, joined.new_empty(1, 1 << 14)])
    """,
    "a log whose lists have items of several sizes": """
        log = collections.defaultdict(list)
        for epoch in range(150):
            for number in range(1000):
                step()
                log["loss"].append(torch.empty(1, device="cuda"))
                if number % 100 == 0:
                    log["attention"].append(torch.empty(3 << 16, device="cuda"))
            log["validation"].append(0.5)
    """,
    "a buffer that doubles when it is full": """
        buffer = torch.empty(2, 4096, device="cuda")
        for number in range(100_000):
            step()
            if number == len(buffer):
                buffer = torch.cat([buffer, buffer])
    """,
    "a list that the dataset holds too": """
        rows, labelled = torch.utils.data.TensorDataset(torch.ones(100_000, 4).long()), list(range(1000))
        for _ in range(40):
            for tokens, in DataLoader(torch.utils.data.Subset(rows, labelled), 32):
                step(tokens)
            step(len(labelled))
            labelled += range(len(labelled), len(labelled) + 2400)
    """,
    "graphs over a sequence that gets longer in each pass": """
        for epoch in range(30):
            tokens, total = torch.ones(8, 1, dtype=torch.long).cuda(), 0
            for _ in range(10 + 10 * epoch):
                total = total + model(tokens).mean()
                tokens = torch.cat([tokens, tokens[:, :1]], dim=1)
            total.backward()
    """,
}


@pytest.mark.parametrize("kind", OUTGROWING)
def test_growth_reaches_its_true_size(project, kind):
    assert project.rehearse(SETUP, "random.seed(0)\n", OUTGROWING[kind]).failure


def test_outputs_of_drawn_lengths_are_kept_at_their_mean_size(project):
    script = """
        random.seed(0)
        kept = []
        for _ in range(10_000):
            kept.append(model(torch.ones(random.randint(8, 600), dtype=torch.long).cuda()).detach())
    """
    mean_bytes = 304 * 32 * 4
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx(10_000 * mean_bytes, rel=0.25)


@pytest.mark.parametrize("addition", ["log.loc[epoch] = [0.5]", "log = pandas.concat([log, row], ignore_index=True)"])
def test_data_frame_that_logs_each_epoch_has_all_its_rows(project, addition):
    script = f"""
        import pandas
        log, row = pandas.DataFrame(columns=["loss"]), pandas.DataFrame({{"loss": [0.5]}})
        for epoch in range(3000):
            for _ in range(1000):
                step()
            {addition}
        assert log.index.tolist() == list(range(3000))
    """
    assert not project.rehearse(SETUP, script).fits().notes("Less was skipped")


BANKS = {
    "deques in a dict": ("collections.defaultdict(lambda: collections.deque(maxlen=SIZE))", "True"),
    "lists that the script limits": ("[[] for _ in range(100)]", "len(banks[label]) < SIZE"),
}


@pytest.mark.parametrize(("size", "verdict"), [(100, "fits"), (400, "out_of_memory")])
@pytest.mark.parametrize("kind", BANKS)
def test_bank_for_each_class_grows_to_its_limit_and_no_further(project, kind, size, verdict):
    banks, has_room = BANKS[kind]
    script = f"""
        torch.manual_seed(0)
        SIZE, banks = {size}, {banks}
        for labels in DataLoader(torch.randint(100, (200_000,)), 16):
            step()
            for label in labels.tolist():
                if {has_room}:
                    banks[label].append(torch.empty(8192, device="cuda"))
    """
    assert project.rehearse(SETUP, script).verdict == verdict


@pytest.mark.parametrize(("size", "verdict"), [(300, "fits"), (1200, "out_of_memory")])
@pytest.mark.parametrize("label", ["number % 10", "random.randrange(10)"])
def test_few_banks_that_take_turns_all_fill(project, label, size, verdict):
    script = f"""
        random.seed(0)
        banks = [collections.deque(maxlen={size}) for _ in range(10)]
        for number in range(100_000):
            step()
            banks[{label}].append(torch.empty(1 << 15, device="cuda"))
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == verdict
    assert verdict != "fits" or outcome.peak_bytes == pytest.approx((375 + 17) << 20, rel=0.02)


@pytest.mark.parametrize(
    "sizes",
    [
        "numpy.array([16, 16])",
        "numpy.ones(4)",
        "torch.full((5000,), 16)",
        "[16] * 100",
        "dict.fromkeys(range(2000), 16)",
    ],
)
def test_size_that_rises_now_and_then_in_a_table_reaches_its_last_value(project, sizes):
    script = f"""
        import numpy
        sizes = {sizes}
        for number in range(30_000):
            if number % 1000 == 999:
                sizes[1] += 3000
            step(int(sizes[1]))
    """
    assert project.rehearse(SETUP, script).failure


@pytest.mark.parametrize(
    ("start", "rise", "size"),
    [
        ("size = numpy.array([16, 16])", "size = size + 3000", "size[1]"),
        ("size = numpy.array([1, 1])", "size = size * 2 if number < 17_000 else size * 0 + 1", "size[1]"),
        ("size = range(16)", "size = range(len(size) + 3000)", "len(size)"),
        (
            "size = Path('size'); size.write_text('x')",
            "size.write_text(size.read_text() + 'x' * 3000)",
            "len(size.read_text())",
        ),
    ],
)
def test_size_that_rises_where_no_jump_moves_it_reaches_its_largest_value(project, start, rise, size):
    script = f"""
        import numpy
        from pathlib import Path
        {start}
        for number in range(30_000):
            if number % 1000 == 999:
                {rise}
            step(int({size}))
    """
    assert project.rehearse(SETUP, script).failure


@pytest.mark.parametrize("start", ["16", "numpy.int32(16)", "numpy.float64(16)"])
def test_size_that_rises_now_and_then_in_a_variable_is_skipped_through(project, start):
    script = f"""
        import numpy
        size = {start}
        for number in range(3_000_000):
            if number % 1000 == 999:
                size += 4
            step(int(size))
        assert size == 12_016 and getattr(size, "dtype", None) == getattr({start}, "dtype", None)
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 60


def test_epochs_that_write_a_count_into_a_table_are_skipped(project):
    script = """
        counts = torch.zeros(2000, dtype=torch.long)
        for epoch in range(2000):
            for _ in range(500):
                step()
            counts[epoch] = 7
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


@pytest.mark.parametrize("sizes", ["numpy.full(100, 16)", "torch.tensor([16, 16])"])
def test_size_that_rises_in_an_array_is_not_skipped_past(project, sizes):
    script = f"""
        import numpy
        sizes = {sizes}
        for _ in range(100):
            for _ in range(500):
                step(int(sizes.max()))
            sizes += 1000
    """
    assert project.rehearse(SETUP, script).failure


def test_size_that_rises_with_the_epoch_is_still_skipped_through(project):
    script = """
        for epoch in range(5000):
            for _ in range(500):
                step(16 + epoch)
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 200


def test_rare_step_keeps_as_rarely_in_an_epoch_whose_count_starts_higher(project):
    script = """
        rare = []
        for epoch in range(3):
            for number, _ in enumerate(range(8000), epoch * 8000):
                step()
                if number % 100 == 99:
                    rare.append(number)
        assert len(rare) == 240, len(rare)
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_what_steps_keep_at_random_is_kept_as_often(project):
    script = """
        random.seed(0)
        kept = []
        for _ in range(100_000):
            step()
            if random.random() < 0.004:
                kept.append(torch.empty(1 << 18, device="cuda"))
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx(400 << 20, rel=0.25)


BUDGETS = {
    "a sum": "number % 50 == 0 and sum(map(len, kept)) > 1 << 27",
    "a sum in each step": "sum(each.numel() for each in kept) > 1 << 27",
    "the card": "torch.cuda.memory_allocated() > 1 << 29",
}


@pytest.mark.parametrize("kind", BUDGETS)
def test_bank_that_is_emptied_at_a_budget_stays_within_it(project, kind):
    script = f"""
        kept = []
        for number in range(50_000):
            step()
            kept.append(torch.empty(1 << 14, device="cuda"))
            if {BUDGETS[kind]}:
                kept.clear()
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx(1 << 29, rel=0.1)


def test_variable_that_a_rare_step_keeps_is_kept_as_often(project):
    script = """
        kept = []
        for number in range(120_000):
            step()
            output = torch.empty(1 << 18, device="cuda")
            if number % 300 == 0:
                kept.append(output)
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((400 + 17) << 20, rel=0.01)


@pytest.mark.parametrize("trim", ["kept = kept[-5000:]", "del kept[:-5000]"])
def test_bank_that_is_cut_back_after_each_epoch_grows_to_that_length_and_keeps_it(project, trim):
    script = f"""
        kept = []
        for _ in range(2000):
            for _ in range(100):
                step()
                kept.append(torch.empty(1 << 14, device="cuda"))
            {trim}
        last = torch.empty(1 << 26, device="cuda")
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((312 + 256 + 17) << 20, rel=0.03)


KEEPING = {
    "a loss in each step and a sample now and then": (
        "small.append(card(4))",
        "if number % 500 == 499: large.append(card(8 << 20))",
        60 * 8 + 15,
    ),
    "outputs that are stacked now and then": (
        "small.append(card(1 << 14))",
        "if len(small) == 500: large.append(torch.stack(small)); small = []",
        469 + 8,
    ),
    "an output in each step and many scores now and then": (
        "large.append(card(1 << 14))",
        "if number % 10 == 9: small += [card(4) for _ in range(20)]",
        469 + 29,
    ),
    "a loss in each step and a graph now and then": (
        "small.append(card(4))",
        "if number % 500 == 499: large.append(model(ones(1024).cuda()))",
        60 * 8.25 + 15,
    ),
    "a loss in each step and a term that is added up now and then": (
        "small.append(card(4))",
        "if number % 500 == 499: by_step['sum'] = by_step.get('sum', 0) + model(ones(1024).cuda()).mean()",
        60 * 8.13 + 15,
    ),
    "graphs that a list and a window share": (
        "loss = model(ones(1).cuda()).mean(); large.append(loss * 1); small.append(loss * 2)",
        "if number % 700 == 0: small = []",
        279,
    ),
    "a window that a key slides": ("by_step[number] = card(1 << 16)", "by_step.pop(number - 3000, None)", 188),
    "closures that are dropped now and then": (
        "small.append(lambda kept=card(1 << 16): kept)",
        "if len(small) == 4000: small = []",
        250,
    ),
    "two buffers that swap": ("small.append(card(1 << 15))", "if len(small) == 7000: large, small = small, []", 437),
}


@pytest.mark.parametrize("kind", KEEPING)
def test_each_container_grows_by_items_of_its_own_size(project, kind):
    always, sometimes, size_mib = KEEPING[kind]
    script = f"""
        card = lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")
        small, large, by_step = [], [], {{}}
        for number in range(30_000):
            step()
            {always}
            {sometimes}
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((size_mib + 17) * 2**20, rel=0.03)


def test_dict_by_step_with_uneven_gaps_keeps_all(project):
    script = """
        kept = {}
        for number in range(7000):
            step()
            if number % 7:
                kept[number] = torch.empty(1 << 14, device="cuda")
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((375 + 17) << 20, rel=0.01)


def test_tensor_that_each_epoch_joins_anew_is_no_longer_after_skipped_epochs(project):
    script = """
        for _ in range(50):
            joined = torch.empty(0, 1 << 16, device="cuda")
            for _ in range(400):
                step()
                joined = torch.cat([joined, joined.new_empty(1, 1 << 16)])
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((200 + 17) << 20, rel=0.02)


def test_first_batches_of_each_hundred_are_not_taken_for_all(project):
    script = """
        kept, rows = [], [torch.ones(8 + at * 7 % 57, dtype=torch.long) for at in range(3000)]
        for _ in range(3):
            for number, tokens in enumerate(DataLoader(rows, 1)):
                step(tokens)
                if number % 100 < 20:
                    kept.append(torch.empty(tokens.numel(), 1024, device="cuda"))
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((253 + 17) << 20, rel=0.25)


def test_small_and_large_blocks_that_steps_keep_both_count(project):
    script = """
        outputs, labels = [], []
        for number in range(4000):
            loss = model(torch.ones(16, dtype=torch.long).cuda()).mean()
            if number > 1000:
                outputs.append(torch.empty(1 << 15, device="cuda"))
                labels.append(torch.ones(4).cuda())
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx((375 + 10) << 20, rel=0.02)


def test_blocks_of_drawn_sizes_are_not_taken_to_leave_gaps(project):
    script = """
        random.seed(0)
        kept = []
        for _ in range(500):
            step(length := random.choice([32, 64, 128, 256, 1024]))
            kept.append(torch.empty(length, 1024, device="cuda"))
    """
    project.rehearse(SETUP, script).fits()


@pytest.mark.parametrize("is_due", ["number % 1000 == 0", "number % 1000 == 0 or number % 1777 == 0"])
def test_bank_that_is_filled_and_emptied_again_needs_no_more_than_the_first_time(project, is_due):
    script = f"""
        kept = []
        for number in range(100_000):
            step()
            kept.append(torch.empty(8 << 18, device="cuda"))
            if {is_due}:
                kept.clear()
    """
    outcome = project.rehearse(SETUP, script, gpu="t4").fits()
    assert outcome.peak_bytes == pytest.approx((8000 + 17) << 20, rel=0.01)


@pytest.mark.parametrize(("period", "tokens"), [(1, 1), (1000, 1000)])
def test_graphs_in_a_total_outlive_a_list_that_is_emptied(project, period, tokens):
    script = f"""
        losses, total = [], 0
        for number in range(200_000):
            step()
            losses.append(torch.empty(1, device="cuda"))
            if number % {period} == 0:
                total = total + model(ones({tokens}).cuda()).mean()
            if number % 177 == 0:
                losses.clear()
    """
    assert project.rehearse(SETUP, script).failure


EPOCH_ENDS = {  # and the MiB that --full gives
    "a sum of the list": ("history.append(sum(losses) / len(losses))", 275),
    "a stack of the list": ("history.append(torch.stack(losses).mean())", 275),
    "a plain number": ("history.append(torch.stack(losses).mean().item())", 49),
    "room that is needed at once": ("del losses; torch.empty(100 << 20, dtype=torch.uint8, device='cuda')", 116),
}


@pytest.mark.parametrize("kind", EPOCH_ENDS)
def test_graphs_of_an_epochs_list_stay_for_as_long_as_anything_holds_them(project, kind):
    end, size_mib = EPOCH_ENDS[kind]
    script = f"""
        history = []
        for epoch in range(8):
            losses = []
            for _ in range(1000):
                step()
                losses.append(model(ones(4).cuda()).mean())
            {end}
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx(size_mib * 2**20, rel=0.03)


def test_total_beside_a_full_window_grows_by_whole_graphs_of_uneven_batches(project):
    script = """
        random.seed(0)
        torch.manual_seed(0)
        rows = [ones(random.randint(4, 24)) for _ in range(2400)]
        window, total = collections.deque(maxlen=20), 0
        for batch in DataLoader(rows, 4, shuffle=True, collate_fn=padded):
            step(batch)
            window.append(model(batch.cuda()).mean())
            total += window[-1]
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert fast.peak_bytes == pytest.approx(full.peak_bytes, rel=0.03)


def test_list_that_is_deleted_from_its_dict_begins_anew(project):
    script = """
        stored = collections.defaultdict(list)
        for at in range(1, 100_000):
            step()
            stored["train"].append(torch.empty(1 << 18, device="cuda"))
            if at % 400 == 0:
                del stored["train"]
    """
    assert 400 <= project.rehearse(SETUP, script).fits().peak_bytes >> 20 <= 430


TUPLES = {
    "a slice": ("past = (*past, item(1 << 20))[-400:]", 400),
    "rising sizes": ("past = (*past, item((1 << 20) + 32 * at))[-100:]", 400),
    "a test": ("past = (past[1:] if len(past) >= 400 else past) + (item(1 << 20),)", 400),
    "a reset": ("past = (past if at % 400 else ()) + (item(1 << 20),)", 400),
    "a record": ("past = item(100 << 20), item(1), item(1), item(100 << 20)", 400),
}


@pytest.mark.parametrize(("keep", "mib"), TUPLES.values(), ids=TUPLES)
def test_tuple_is_a_bank_like_a_list(project, keep, mib):
    script = f"""
        past, item = (), lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")
        for at in range(100_000):
            step()
            {keep}
    """
    outcome = project.rehearse(SETUP, script).fits()
    assert mib <= outcome.peak_bytes >> 20 <= mib * 1.1
    assert outcome.report["steps_run"] < 300


def test_hook_that_each_step_adds_again_is_carried(project):
    script = """
        kept = []
        for _ in range(100_000):
            model[1].register_forward_hook(lambda *unused: kept.append(torch.empty(1 << 20, device="cuda")))
            kept.clear()
            step()
    """
    assert 150 < project.rehearse(SETUP, script).failure["steps_trained"] < 256


def test_log_of_ten_items_in_each_round_is_no_buffer_that_doubles(project):
    script = """
        for _ in range(100_000):
            losses = []
            for epoch in range(4):
                for batch in range(4):
                    step()
                    losses.append(0.0)
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 300


@pytest.mark.parametrize("seed", [2, 15, 29, 35])
def test_full_banks_for_each_class_are_no_leak_whichever_fills_last(project, seed):
    script = f"""
        torch.manual_seed({seed})
        banks = collections.defaultdict(lambda: collections.deque(maxlen=100))
        for labels in DataLoader(torch.randint(100, (200_000,)), 16):
            step()
            for label in labels.tolist():
                banks[label].append(torch.empty(8192, device="cuda"))
    """
    assert 312 < project.rehearse(SETUP, script).fits().peak_bytes >> 20 < 380


MARKS = {
    "labels on the card": ("torch.full((65_536,), -1).cuda()", "marks >= 0"),
    "flags on the host": ("torch.zeros(65_536, dtype=torch.bool)", "marks"),
    "rows of NaN": ("numpy.full((65_536, 2), numpy.nan)", "marks[:, 0] > 0"),
}


@pytest.mark.parametrize(("marks", "mask"), MARKS.values(), ids=MARKS)
def test_marks_of_a_bank_are_set_by_skipped_steps_too(project, marks, mask):
    script = f"""
        import numpy
        bank, marks, at = torch.zeros(65_536, 32).cuda(), {marks}, 0
        for _ in range(1000):
            step()
            marks[at : at + 16] = 1
            at = (at + 16) % 65_536
        print("rows", len(bank[{mask}]))
    """
    assert "rows 16000" in project.rehearse(SETUP, script).fits().log


@pytest.mark.parametrize(
    "loops",
    [
        "for _ in range(100):\n  random.shuffle(rows)\n  for row in rows:",
        "for _ in range(100):\n  for row in DataLoader(rows, None, shuffle=True, collate_fn=lambda row: row):",
        "for _ in range(200_000):\n    row = random.choice(rows)",
    ],
    ids=["shuffled epochs", "a loader", "draws"],
)
def test_rows_that_are_moved_to_the_card_in_place_are_there_once(project, loops):
    rows = """
        class Graph:
            def __init__(self):
                self.parts = {"tokens": ones(16), "features": torch.zeros(1 << 16)}
            def to(self, device):
                self.parts = {name: part.to(device) for name, part in self.parts.items()}
                return self
        random.seed(0)
        rows = [Graph() for _ in range(1000)]
    """
    outcome = project.rehearse(SETUP, rows, f"{loops}\n    step(row.to('cuda').parts['tokens'])").fits()
    assert 250 < outcome.peak_bytes >> 20 < 280
    assert outcome.report["steps_run"] < 200


@pytest.mark.parametrize("keep", ["[number] = kept", "['history'].append(kept)"])
def test_rows_that_get_more_at_each_visit_go_on_growing(project, keep):
    script = f"""
        random.seed(0)
        rows = [{{"history": []}} for _ in range(200)]
        for number in range(50_000):
            step()
            kept = torch.empty(1 << 13, device="cuda")
            random.choice(rows){keep}
    """
    assert project.rehearse(SETUP, script).verdict == "out_of_memory"


def test_cache_by_a_remainder_is_full_after_one_round(project):
    script = """
        cache = {}
        for number in range(50_000):
            step()
            if (key := number % 2000) not in cache:
                cache[key] = torch.empty(1 << 16, device="cuda")
    """
    assert 500 < project.rehearse(SETUP, script).fits().peak_bytes >> 20 < 540


def test_list_whose_older_items_go_to_the_host_keeps_only_the_latest_on_the_card(project):
    script = """
        kept = []
        for _ in range(20_000):
            step()
            kept.append(torch.empty(1 << 18, device="cuda"))
            if len(kept) > 100:
                kept[-101] = kept[-101].cpu()
        assert len(kept) == 20_000
    """
    assert 100 < project.rehearse(SETUP, script).fits().peak_bytes >> 20 < 125
