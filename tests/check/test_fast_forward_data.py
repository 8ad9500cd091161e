"""The fast-forward where the data decides: which batch needs most, and how much the steps keep."""

import textwrap

import pytest
from small_loops import SETUP

TWO_LONG_ROWS = """
    lengths = [{1000: 3 * TOO_LONG, 2000: TOO_LONG}.get(at, 16) for at in range(3000)]
    rows = list(map(ones, lengths))
"""
FILTERS = {
    "dropped": "for tokens in DataLoader(rows):\n    if tokens.shape[1] > LIMIT:\n        continue\n    step(tokens)",
    "cut": "for tokens in rows:\n    step(tokens if LIMIT >= len(tokens) else tokens[:16])",
    "by index": "for at in range(len(rows)):\n    if len(rows[at]) < LIMIT + 1:\n        step(rows[at])",
}


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize(("limit", "verdict"), [(200_000, "out_of_memory"), (199_999, "fits")])
def test_longest_row_that_passes_the_scripts_own_filter_is_run(project, kind, limit, verdict):
    outcome = project.rehearse(SETUP, TWO_LONG_ROWS, f"LIMIT = {limit}\n", FILTERS[kind])
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 100


# A column, its value in a few late rows, and the tokens that a step makes of a batch of 16 from it.
COLUMNS = {
    "labels that count": ("torch.full((ROWS, 64), -100)", "5", "int((batch != -100).sum()) * 200"),
    "padding that is not zero": ("ones(ROWS, 64)", "5", "int((batch != 1).sum(1).max()) * 3200"),
    "a mask of floats": ("torch.zeros(ROWS, 64)", "1", "int(batch.sum(1).max()) * 3200"),
    "a duration": ("torch.rand(ROWS)", "2000", "int(batch.max() * 100)"),
    "a flag": ("torch.zeros(ROWS, dtype=torch.bool)", "True", "TOO_LONG if batch.any() else 0"),
    "a task": ("torch.arange(ROWS) // (ROWS // 2) * 2", "1", "[0, TOO_LONG, 0][batch[0]]"),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_size_that_lies_in_the_values_of_a_batch_is_found(project, kind):
    column, value, tokens = COLUMNS[kind]
    script = f"""
        ROWS = 320_000
        column = {column}
        column[123_456 : 123_472] = {value}
        for (batch,) in DataLoader(TensorDataset(column), 16):
            step(ones(16 + ({tokens})))
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.failure["step"] == 7717
    assert outcome.report["steps_run"] < 100


@pytest.mark.parametrize("tokens", ['int(batch["mask"].sum()) * 4000', 'TOO_LONG if batch["task"][0] == "qa" else 16'])
def test_values_of_an_arrow_dataset_are_read_in_bulk(project, tokens):
    script = f"""
        import datasets, numpy
        mask = numpy.zeros((30_000, 64), dtype="int8")
        mask[:, 0], mask[12_345] = 1, 1
        tasks = ["qa" if at == 23_456 else "lm" for at in range(len(mask))]
        for batch in DataLoader(datasets.Dataset.from_dict({{"mask": mask, "task": tasks}}).with_format("torch")):
            step(ones({tokens}))
    """
    assert project.rehearse(SETUP, script).failure


def test_dataset_that_counts_on_a_worker_gets_one_with_all_its_rows(project):
    script = """
        from torch.utils.data import IterableDataset, get_worker_info
        class Shards(IterableDataset):
            def __iter__(self):
                worker = get_worker_info()
                return iter(rows[worker.id :: worker.num_workers])
        for tokens in DataLoader(Shards(), num_workers=3):
            assert get_worker_info() is None
            step(tokens)
    """
    assert project.rehearse(SETUP, TWO_LONG_ROWS, script).failure["step"] == 1001


def test_epochs_are_skipped_though_each_makes_its_stream_anew(project):
    script = """
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(ones(500, 16))
        for epoch in range(1000):
            for tokens in DataLoader(Rows()):
                step(tokens)
    """
    report = project.rehearse(SETUP, script).fits().report
    assert report["steps_run"] < 100
    assert report["steps_run"] + report["skipped"]["training steps"] == 500_000


def test_longest_row_is_run_of_a_dataset_that_makes_rows_on_demand_for_the_scripts_own_index(project):
    script = """
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 9000
            def __getitem__(self, at):
                return ones(TOO_LONG if at == 4321 else 16)
        rows = Rows()
        for at in torch.randperm(9000).tolist():
            step(rows[at])
    """
    assert project.rehearse(SETUP, script).failure


def test_stream_of_a_generator_that_was_only_sampled_gets_the_longest_length_that_fits(project):
    script = """
        from oomless.child.fastforward import sources
        sources._READING_SECONDS = 0.2
        def batches():
            while True:
                yield ones(64, random.randrange(400, 500))
        for _, tokens in zip(range(1_000_000), batches()):
            step(tokens)
    """
    (data,) = project.rehearse(SETUP, script).fits().report["coverage"]["data"]
    assert 800 < data["longest_that_fits"] < 1300


def test_trainer_that_moves_its_outputs_to_the_host_now_and_then_keeps_few_and_returns_all(project):
    script = """
        from transformers import Trainer, TrainingArguments
        class Scores(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = model
            def forward(self, tokens):
                return {"logits": self.body(tokens).mean(1).repeat(1, 500)}
        arguments = TrainingArguments("out", eval_accumulation_steps=13, per_device_eval_batch_size=7, report_to="none")
        assert len(Trainer(Scores(), arguments).predict([{"tokens": ones(4)}] * 40_000).predictions) == 40_000
    """
    outcome = project.rehearse(SETUP, script).fits()
    assert outcome.peak_bytes < 40 << 20
    assert outcome.report["skipped"]["evaluation batches"] > 5000


def test_batch_of_a_wider_type_is_run(project):
    script = """
        rows = [torch.zeros(64, dtype=torch.float64 if at == 1234 else torch.float16) for at in range(3000)]
        for batch in DataLoader(rows):
            step()
            batch.cuda().repeat(1 << 22, 1)
    """
    assert project.rehearse(SETUP, script).failure["step"] in (1235, 1236)


def test_batch_that_was_looked_at_can_still_be_resized(project):
    script = "for (batch,) in DataLoader(TensorDataset(ones(8000, 4)), 4):\n    step(batch.resize_(64).fill_(1))"
    project.rehearse(SETUP, script).fits()


LENGTHS = {
    "in no order": "[random.randrange(20, 400) for _ in range(4000)]",
    "shortest first": "[20] * 3000 + [800] * 1000",
    "longest first": "[800] * 200 + [20] * 3800",
    "sorted": "[20 + at // 10 for at in range(4000)]",
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_outputs_that_are_kept_follow_the_sizes_of_the_skipped_batches(project, kind):
    script = f"""
        random.seed(0)
        outputs = []
        with torch.no_grad():
            for tokens in DataLoader(list(map(ones, {LENGTHS[kind]})), 2, collate_fn=padded):
                outputs.append(model(tokens.cuda()).flatten(0, 1).repeat(1, 2))
        torch.cat(outputs)
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert fast.report["skipped"]["evaluation batches"] > 1500
    # The list repeats an item that was made, and where lengths rise, none is as long as those that are skipped.
    assert fast.peak_bytes == pytest.approx(full.peak_bytes, rel=0.08 if kind == "sorted" else 0.03)


@pytest.mark.parametrize("length", ["8 + number // 200", "107 - number // 200"])
def test_outputs_that_are_kept_follow_a_length_that_moves_with_a_counter(project, length):
    script = f"""
        outputs = []
        with torch.no_grad():
            for number in range(20_000):
                outputs.append(model(ones(4, {length}).cuda()))
    """
    kept_bytes = sum(512 * eval(length, {"number": number}) for number in range(20_000))
    assert project.rehearse(SETUP, script).peak_bytes == pytest.approx(kept_bytes + (14 << 20), rel=0.03)


@pytest.mark.parametrize("length", ["8 + number // 100", "9000 if 500_000 < number < 600_000 else 8"])
def test_full_bank_fills_with_the_larger_items_of_later_steps(project, length):
    script = f"""
        bank = collections.deque(maxlen=1000)
        with torch.no_grad():
            for number in range(1_000_000):
                bank.append(model(ones({length}).cuda()))
    """
    assert project.rehearse(SETUP, script).failure


# What sets up a source of LENGTHS, and how a step takes the next of them.
PULLS = {
    "next of a file": ("source = open('lengths.txt')", "len(next(source))"),
    "readline": ("source = open('lengths.txt')", "len(source.readline())"),
    "islice": ("source = open('lengths.txt')", "len(*itertools.islice(source, 1))"),
    "next of a dict's values": ("source = iter(dict(enumerate(LENGTHS)).values())", "next(source)"),
    "a producer's queue": (
        "source = queue.Queue(2); threading.Thread(target=lambda: [*map(source.put, LENGTHS)], daemon=True).start()",
        "source.get()",
    ),
    "a memory map": (
        "numpy.save('lengths.npy', LENGTHS); source = numpy.load('lengths.npy', mmap_mode='r')",
        "source[at]",
    ),
}
SOURCE = """
    import itertools, numpy, queue, threading
    LENGTHS = [TOO_LONG if at == 4321 else 16 for at in range(6000)]
    with open("lengths.txt", "w") as file:
        file.writelines("a" * length + "\\n" for length in LENGTHS)
"""


@pytest.mark.parametrize("kind", PULLS)
def test_data_that_a_step_takes_for_itself_is_read_ahead(project, kind):
    start, length = PULLS[kind]
    outcome = project.rehearse(SETUP, SOURCE, f"{start}\nfor at in range(6000):\n    step(ones({length}))")
    assert outcome.failure["step"] == 4322
    assert outcome.report["steps_run"] < 100


@pytest.mark.parametrize(
    "script",
    [
        "while line := file.readline():\n    step(ones(len(line[:16])))",
        "for _ in range(6000):\n    with open('lengths.txt') as file:\n        step(ones(len(file.readline())))",
        "for _ in range(6000):\n    asked.put(16)\n    step(ones(made.get()))",
    ],
    ids=["to the end of a file", "from a new file each time", "from a worker that waits for the step"],
)
def test_steps_that_take_their_own_data_are_skipped_and_counted(project, script):
    start = """
        file, asked, made = open("lengths.txt"), queue.Queue(1), queue.Queue(1)
        threading.Thread(target=lambda: [made.put(asked.get()) for _ in itertools.count()], daemon=True).start()
    """
    report = project.rehearse(SETUP, SOURCE, start, script).fits().report
    assert report["steps_run"] < 100
    assert report["steps_run"] + report["skipped"]["training steps"] == 6000


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ("islice(cycle(loader), 7777)", 7777),
        ("islice(loader, 10, 2000, 2)", 995),
        ("chain.from_iterable(repeat(loader, 30))", 90_000),
        ("pairwise(loader)", 2999),
        ("tee(loader, 1)[0]", 3000),
        ("filter(len, loader)", 3000),
        ("repeat(None, 55_555)", 55_555),
    ],
)
def test_loop_over_an_iterator_of_itertools_is_skipped_to_its_true_end(project, items, count):
    script = f"""
        from itertools import *
        loader, steps = DataLoader(ones(3000, 16)), 0
        for _ in {items}:
            step(ones(16))
            steps += 1
        assert steps == {count}
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


@pytest.mark.parametrize("source", ["iter(DataLoader(rows))", "(row for row in rows)"])
@pytest.mark.parametrize(("epochs", "verdict"), [(8, "fits"), (9, "out_of_memory")])
def test_epochs_that_slice_one_iterator_reach_its_rows_and_no_more(project, source, epochs, verdict):
    script = f"""
        rows = list(map(ones, LENGTHS))
        source, steps = {source}, 0
        for epoch in range({epochs}):
            for tokens in itertools.islice(source, 500):
                step(tokens)
                steps += 1
        assert steps == 4000
    """
    outcome = project.rehearse(SETUP, SOURCE, script)
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 100


BATCHES = {
    "a loader": "DataLoader(rows)",
    "a generator": "(ones(length) for length in lengths)",
}
HOLDERS = {
    "one graph": """
        held.append(model(tokens.cuda()).mean())
        if len(held) == 16:
            sum(held).backward()
            held.clear()
    """,
    "a bank": """
        step(tokens)
        held.append(model[:2](tokens.cuda()).detach())
        del held[:-32]
    """,
}


@pytest.mark.parametrize("batches", BATCHES)
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("count", "verdict"), [(40, "out_of_memory"), (4, "fits")])
def test_run_of_long_batches_that_is_held_together_is_run(project, batches, holder, count, verdict):
    script = f"""
        lengths = [16] * 500 + [12_000] + [16] * 1500 + [10_000] * {count} + [16] * 1000
        rows, held = list(map(ones, lengths)), []
    """
    body = textwrap.indent(textwrap.dedent(HOLDERS[holder]), "    ")
    assert project.rehearse(SETUP, script, f"for tokens in {BATCHES[batches]}:{body}").verdict == verdict


def test_run_of_long_rows_that_the_script_indexes_and_holds_together_is_run(project):
    script = """
        rows, total = list(map(ones, [16] * 500 + [12_000] + [16] * 1500 + [10_000] * 40 + [16] * 1000)), 0
        for at in range(len(rows)):
            total = total + model(rows[at].cuda()).mean()
            if at % 16 == 15:
                total.backward()
                total = 0
    """
    assert project.rehearse(SETUP, script).failure


@pytest.mark.parametrize(
    ("text", "tokens"), [("'a ' * TOO_LONG", "len(text.split())"), ("'語' * 70_000", "len(text.encode())")]
)
def test_text_with_most_tokens_is_run_though_another_has_more_characters(project, text, tokens):
    script = f"""
        texts = ["a few words"] * 3000
        texts[1000], texts[2000] = "a" * (len({text}) + 1), {text}
        for at in range(len(texts)):
            text = texts[at]
            step(ones({tokens}))
    """
    assert project.rehearse(SETUP, script).failure["step"] == 2001


@pytest.mark.parametrize(
    "chunks",
    [
        "pandas.read_csv('rows.csv', chunksize=16)",
        "map(pyarrow.Table.from_pandas, pandas.read_csv('rows.csv', chunksize=16))",
    ],
)
def test_long_text_in_a_chunk_of_a_table_is_found(project, chunks):
    script = f"""
        import pandas, pyarrow
        pandas.DataFrame({{"text": ["a" * (TOO_LONG if at == 4321 else 16) for at in range(6400)]}}).to_csv("rows.csv")
        for chunk in {chunks}:
            step(ones(max(len(str(text)) for text in chunk["text"])))
    """
    assert project.rehearse(SETUP, script).failure["step"] == 271


def test_model_that_each_step_slices_anew_does_not_stop_the_skipping(project):
    script = "for _ in range(100_000):\n    model[:2](ones(16).cuda()).mean().backward()\n    optimizer.step()"
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_iterator_may_call_the_next_of_its_base_class(project):
    script = """
        class Lengths:
            def __next__(self):
                return 16
        class Doubled(Lengths):
            def __next__(self):
                return 2 * super().__next__()
        lengths = Doubled()
        for _ in range(100_000):
            step(ones(next(lengths)))
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_long_row_in_a_late_shard_is_run(project):
    script = """
        def shard(number):
            lengths = random.Random(number).choices(range(8, 32), k=400)
            return list(map(ones, [*lengths, TOO_LONG if number == 17 else 8]))
        for number in range(30):
            for tokens in DataLoader(shard(number), 4, collate_fn=padded):
                step(tokens)
    """
    assert project.rehearse(SETUP, script).failure["epoch"] == 18


def test_largest_of_many_loaders_is_run_though_rounds_pick_them_at_random(project):
    script = """
        rows = [ones(1, TOO_LONG if at == 83 else 8).expand(400, -1) for at in range(100)]
        clients = [DataLoader(TensorDataset(each), 4) for each in rows]
        for _ in range(500):
            for client in random.sample(range(100), 3):
                for tokens, in clients[client]:
                    step(tokens)
    """
    assert project.rehearse(SETUP, "random.seed(0)\n", script).failure


def test_long_row_that_only_a_late_epoch_would_draw_is_made_and_run(project):
    script = """
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 20_000
            __getitem__ = lambda self, at: ones(TOO_LONG if at == 4242 else 16)
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(20_000), 400, generator=torch.manual_seed(0))
        loader = DataLoader(Rows(), 4, sampler=sampler, collate_fn=padded)
        for _ in range(1000):
            for tokens in loader:
                step(tokens)
    """
    assert project.rehearse(SETUP, script).failure


@pytest.mark.parametrize("order", ["random.shuffle(rows)", "rows.sort(key=len)"])
def test_row_that_is_longer_than_the_one_before_is_no_list_that_grows(project, order):
    script = f"""
        random.seed(0)
        rows = [[1] * random.randint(8, 200) for _ in range(300)]
        for _ in range(300):
            {order}
            for row in rows:
                step(len(row))
        assert max(map(len, rows)) <= 200
    """
    assert not project.rehearse(SETUP, script).fits().notes("Less was skipped")


@pytest.mark.parametrize(
    ("change", "test"),
    [
        ("numbers[7777] = 1", "batch.min() < 5"),
        ("numbers[7776:7784] = torch.arange(50, 58)", "len(batch.unique()) > 6"),
        ("numbers[7776] = 55", "batch[0] == 55"),
    ],
)
def test_batch_that_a_step_picks_by_its_numbers_is_run(project, change, test):
    script = f"""
        numbers = torch.tensor([40, 70] * 8000)
        {change}
        for tokens, batch in DataLoader(TensorDataset(ones(16_000, 4), numbers), 8):
            step(TOO_LONG if {test} else tokens)
    """
    assert project.rehearse(SETUP, script).failure


VARIED = """
    torch.manual_seed(1)
    lengths = (torch.randn(1600) * 0.6 + 8).exp().clamp(8, 30_000).long()
    rows = [ones(length) for length in lengths]
    for batch in {}:
        step(batch)
"""
SHUFFLED = "DataLoader(rows, 2, shuffle=True, collate_fn=padded)"


@pytest.mark.parametrize(
    "batches", [SHUFFLED, "[row[None] for row in rows[:800]]", "(row[None] for row in rows[:800])"]
)
def test_batches_that_are_larger_than_all_before_set_the_reserve_as_in_a_full_run(project, batches):
    skipping, full = project.rehearse_both_ways(SETUP, VARIED.format(batches), gpu="t4")
    assert skipping.report["steps_run"] < 60
    assert skipping.report["peak"]["reserved_bytes"] == full.report["peak"]["reserved_bytes"]


def test_varied_batches_that_fill_the_card_with_cache_are_tight(project):
    report = project.rehearse(SETUP, VARIED.format(SHUFFLED), gpu="850MiB").report
    assert (report["verdict"], "giving it back" in report["reason"]) == ("tight", True)


@pytest.mark.parametrize("rises", [9, 10, 11])  # one of these ends just where the first jump begins
def test_batch_that_is_fetched_ahead_does_not_grow_because_the_last_was_padded_to_its_length(project, rises):
    script = f"""
        lengths = [4000, *(100 + 20 * min(at, {rises}) for at in range(20_000))]
        ahead = ones(1, 8)
        for tokens in DataLoader([ones(1).expand(length) for length in lengths]):
            step(torch.cat([ahead, ones(1, 20)], dim=1))
            ahead = tokens
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes < 80 << 20
