"""What makes the batches reads the script's counters, or has counters that the script reads."""

import pytest
from generated_loops import peak_error
from small_loops import SETUP

# Row 20 is the longest, but comes while rows are cut short. The peak is at row 1,000, cut to about 8,000.
DATA = """
    random.seed(0)
    rows = [ones(1, {20: 20_000, 1000: 15_000}.get(at) or random.randint(8, 64)) for at in range(1500)]
    class Rows(torch.utils.data.IterableDataset):
        length = 8
        def __iter__(self):
            for row in rows:
                yield row[:, : self.length]
"""
RISING_CUTS = {
    "a stream's attribute": """
        for number, tokens in enumerate(DataLoader(data := Rows(), None)):
            step(tokens)
            data.length = 8 + 8 * number
    """,
    "a dataset's attribute": """
        class Indexed(torch.utils.data.Dataset):
            length = 8
            def __len__(self): return len(rows)
            def __getitem__(self, at): return ones(1, min(rows[at].shape[1], self.length))
        for number, tokens in enumerate(DataLoader(data := Indexed(), None)):
            step(tokens)
            data.length = int(8 + 12_000 * number / 1500)
    """,
    "an iterator's attribute": """
        class Cut:
            length, at = 8, 0
            def __iter__(self): return self
            def __next__(self):
                if self.at == len(rows): raise StopIteration
                self.at += 1
                return rows[self.at - 1][:, : self.length]
        for tokens in (data := Cut()):
            step(tokens)
            data.length += 8
    """,
    "a global": """
        number = 1
        for tokens in (row[:, : 8 * number] for row in rows):
            step(tokens)
            number += 1
    """,
    "a closure": """
        def train(number=1):
            def batches():
                for row in rows:
                    yield row[:, : 8 * number]
            for tokens in batches():
                step(tokens)
                number += 1
        train()
    """,
    "a rate": """
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.001, 1, 1500)
        for tokens in (row[:, : int(12e6 * schedule.get_last_lr()[0])] for row in rows):
            step(tokens)
            schedule.step()
    """,
    "a list's length": """
        def batches():
            for at in range(len(rows)):
                yield rows[at][:, : 8 + 8 * len(history)]
        history = []
        for tokens in batches():
            step(tokens)
            history.append(0)
    """,
    "what is sent": """
        def batches(length=8):
            for at in range(len(rows)):
                length = yield rows[at][:, :length]
        tokens = next(data := batches())
        for number in range(1, 1500):
            step(tokens)
            tokens = data.send(8 * number)
    """,
}
SAMPLERS = """
    rows = [ones(64)] * 9000
    class Ramp:
        size, consumed = 2, 0
        def __iter__(self):
            while self.consumed + (size := self.size) <= len(rows):
                self.consumed += size
                yield range(self.consumed - size, self.consumed)
    loader = DataLoader(rows, batch_sampler=(sampler := Ramp()))
"""
CHANGING_SAMPLERS = {
    "a ramp": "for number, tokens in enumerate(loader):\n  step(tokens)\n  sampler.size = 2 + number // 100",
    "a stage": "for number, tokens in enumerate(loader):\n  step(tokens)\n  if number == 900: sampler.size = 32",
    "torch's own": """
        for number, tokens in enumerate(loader := DataLoader(rows, 2)):
            step(tokens)
            loader.batch_sampler.batch_size = 2 + number // 100
    """,
    "its own count": "sampler.size = 6\nfor tokens in loader:\n  step(9000 if sampler.consumed == 8400 else tokens)",
}
OWN_COUNTERS = """
    class Counting(torch.utils.data.IterableDataset):
        at = 0
        def __iter__(self):
            while self.at < len(rows):
                self.at += 1
                yield rows[self.at - 1]
    for number, tokens in enumerate(DataLoader(data := Counting(), None), 1):
        assert data.at == number
        step(30_000 if data.at == 1400 else tokens)
        if number % 300 == 0:
            step()
    assert number == len(rows)
"""
STEPS_THAT_KNOW_THE_SIZE = {
    "a ramp": "size = 64 + number // 4",
    "a draw": "size = random.choice([64, 128, 2048]) if number % 50 == 49 else size",
}


def assert_like_the_full_run(project, *parts):
    fast, full = project.rehearse_both_ways(SETUP, *parts)
    assert abs(peak_error(fast.fits().report, full.report)) < 0.01
    assert fast.report["steps_run"] < full.report["steps_run"] / 4


@pytest.mark.parametrize("kind", RISING_CUTS)
def test_row_is_cut_to_the_length_of_its_own_step(project, kind):
    assert_like_the_full_run(project, DATA, RISING_CUTS[kind])


def test_length_that_goes_with_the_tokens_seen_is_followed_by_their_mean(project):
    script = """
        seen = 0
        for tokens in (row[:, : 8 + seen // 5] for row in rows):
            step(tokens)
            seen += tokens.numel()
    """
    fast, full = project.rehearse_both_ways(SETUP, DATA, script)
    assert abs(peak_error(fast.report, full.report)) < 0.1


@pytest.mark.parametrize("kind", CHANGING_SAMPLERS)
def test_sampler_sees_what_the_steps_change(project, kind):
    assert_like_the_full_run(project, SAMPLERS, CHANGING_SAMPLERS[kind])


def test_stream_that_was_read_ahead_counts_its_rows_as_they_are_used(project):
    assert_like_the_full_run(project, DATA, OWN_COUNTERS)


@pytest.mark.parametrize("kind", STEPS_THAT_KNOW_THE_SIZE)
def test_no_other_item_stands_for_one_that_a_counter_has_shaped(project, kind):
    script = f"""
        random.seed(0)
        size = 64
        for number, tokens in enumerate(ones(4 * size) for _ in range(2000)):
            step(tokens.view(4, size))
            {STEPS_THAT_KNOW_THE_SIZE[kind]}
    """
    assert_like_the_full_run(project, script)


def test_samplers_error_comes_in_its_own_step(project):
    script = """
        def keys():
            yield from ([0] for _ in range(1000))
            raise ValueError("no more keys")
        for number, tokens in enumerate(DataLoader([ones(8)], batch_sampler=keys())):
            step(TOO_LONG if number == 999 else tokens)
    """
    assert project.rehearse(SETUP, script).verdict == "out_of_memory"
    assert project.rehearse(SETUP, script.replace("999", "1001")).verdict == "error"


# Only the second of three stages is too long.
STAGES = """
    rows = [ones(16)] * 1000
    class Stage:
        epoch, name = 0, "short"
"""
WHAT_DATA_SETS = {
    "a number": """
        def batches():
            global length
            for length in (16, TOO_LONG, 32):
                yield from rows
        for tokens in batches():
            step(length)
    """,
    "a name": """
        def batches():
            for Stage.name in ("short", "long", "short"):
                yield from rows
        for tokens in batches():
            step(TOO_LONG if Stage.name == "long" else tokens)
    """,
    "a flag for one item": """
        def batches(stage):
            for at, row in enumerate(rows * 3):
                stage.is_last = at == 1999
                yield row
        for tokens in batches(stage := Stage()):
            step(TOO_LONG if stage.is_last else tokens)
    """,
    "the epoch of a stream": """
        class Endless(Stage, torch.utils.data.IterableDataset):
            epoch = 0
            def __iter__(self):
                while True:
                    yield from rows
                    self.epoch += 1
        for tokens in DataLoader(data := Endless(), None):
            step(TOO_LONG if data.epoch == 30 else tokens)
            if data.epoch == 32:
                break
    """,
    "the epoch of an iterable": """
        def endless(stage):
            while True:
                yield from rows
                stage.epoch += 1
        for tokens in endless(stage := Stage()):
            step(TOO_LONG if stage.epoch == 300 else tokens)
            if stage.epoch == 302:
                break
    """,
    "a shard on the card": """
        def batches():
            for size in (1, 700, 2):
                shard = torch.empty(size << 20, dtype=torch.uint8, device="cuda")
                yield from rows
                del shard
        for tokens in batches():
            step(30_000 * TOO_LONG // 200_000)
    """,
}


@pytest.mark.parametrize("kind", WHAT_DATA_SETS)
@pytest.mark.parametrize(("length", "verdict"), [(200_000, "out_of_memory"), (2000, "fits")])
def test_steps_see_what_their_own_batch_has_set(project, kind, length, verdict):
    outcome = project.rehearse(SETUP, f"TOO_LONG = {length}\n", STAGES, WHAT_DATA_SETS[kind])
    assert outcome.verdict == verdict
    assert outcome.report["steps_run"] < 300


def test_step_may_take_from_the_iterator_of_its_own_loop(project):
    script = """
        batches = (ones(TOO_LONG if at == 3950 else 16) for at in range(4000))
        for number, tokens in enumerate(batches):
            step(tokens)
            if number % 100 == 99:
                step(next(batches))
    """
    assert project.rehearse(SETUP, script).verdict == "out_of_memory"
    project.rehearse(SETUP, script.replace("TOO_LONG", "2000")).fits()


def test_slow_ramp_is_not_taken_for_one_that_no_jump_moves(project):
    script = "length = 32\nfor _ in range(2000):\n  step(ones(4, length))\n  length += 1"
    assert project.rehearse(SETUP, script, gpu="t4").fits().report["steps_run"] < 100


def test_prefetcher_keeps_its_place_and_is_not_asked_again_after_its_end(project):
    script = """
        import queue, threading
        class Prefetcher:
            def __init__(self):
                self.at, self.ready = 0, queue.Queue(2)
                threading.Thread(target=self.fetch, daemon=True).start()
            def fetch(self):
                while self.at < len(rows):
                    self.ready.put(rows[self.at])
                    self.at += 1
                self.ready.put(None)
            def __iter__(self): return self
            def __next__(self):
                if (row := self.ready.get()) is None:
                    raise StopIteration
                return row
        for number, tokens in enumerate(Prefetcher(), 1):
            step(tokens)
        assert number == len(rows)
    """
    assert_like_the_full_run(project, DATA, script)
