"""What makes the batches keeps state of its own: a buffer, buckets, a queue or the size of the next rows."""

import pytest
from generated_loops import peak_error
from small_loops import SETUP

# Each yields about 20,000 batches, with 12,000 tokens in one of the later ones.
STREAMS = {
    "buckets": """
        class Rows(torch.utils.data.IterableDataset):
            buckets = collections.defaultdict(list)
            def __iter__(self):
                for at in range(80_000):
                    length = 3000 if at == 60_000 else random.randint(10, 300)
                    (bucket := self.buckets[length % 3]).append(ones(length))
                    if len(bucket) == 4:
                        batch = padded(bucket)
                        bucket.clear()
                        yield batch
    """,
    "a packer": """
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                self.tokens = []
                for at in range(20_000):
                    self.tokens += [1] * 122
                    batch, self.tokens = self.tokens[:120], self.tokens[120:] if len(self.tokens) < 500 else []
                    yield torch.tensor(batch).repeat(100 if at == 15_000 else 1)
    """,
    "a queue that it empties": """
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                self.lengths = collections.deque(12_000 if at == 15_000 else 16 for at in range(20_000))
                while self.lengths:
                    yield ones(self.lengths.popleft())
    """,
}
LOOPS = {
    "a loader": "for tokens in DataLoader(rows, None): step(tokens)",
    "for": "for tokens in rows: step(tokens)",
    "next": "batches = iter(rows)\nfor _ in range(19_000): step(next(batches))",
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("stream", STREAMS)
def test_stream_with_a_buffer_of_its_own_is_read_ahead(project, stream, loop):
    outcome = project.rehearse(SETUP, STREAMS[stream], "random.seed(0); rows = Rows()\n", LOOPS[loop]).fits()
    assert outcome.peak_bytes > 150 * 2**20
    assert outcome.report["steps_run"] < 100


def test_sampler_with_buckets_of_its_own_is_drawn_ahead(project):
    script = """
        random.seed(0)
        lengths = [2500 if at == 9001 else random.randint(10, 300) for at in range(12_000)]
        class Buckets:
            def __init__(self): self.buckets = [[] for _ in range(4)]
            def __iter__(self):
                for at, length in enumerate(lengths):
                    (bucket := self.buckets[length % 4]).append(at)
                    if len(bucket) == 6:
                        yield list(bucket)
                        bucket.clear()
        sampler = Buckets()
        for tokens in DataLoader(list(map(ones, lengths)), batch_sampler=sampler, collate_fn=padded):
            step(tokens)
    """
    outcome = project.rehearse(SETUP, script).fits()
    assert outcome.peak_bytes > 190 * 2**20
    assert outcome.report["steps_run"] < 100


@pytest.mark.parametrize("kind", ["list", "collections.deque"])
def test_queue_that_the_steps_feed_is_not_drained_ahead_of_them(project, kind):
    script = f"""
        def take(lengths):
            while lengths:
                length = lengths[0]
                del lengths[0]
                yield ones(length)
        def train():
            waiting = {kind}([16] * 50)
            for number, tokens in enumerate(take(waiting)):
                step(tokens)
                if number < 400:
                    waiting.append(TOO_LONG if number == 300 else 16)
        train()
    """
    assert project.rehearse(SETUP, script).failure["step"] == 351


def test_size_that_a_sampler_sets_goes_with_its_batch(project):
    script = """
        class Rows(torch.utils.data.Dataset):
            size = 16
            def __len__(self): return 1500
            def __getitem__(self, at): return ones(self.size)
        class Scales:
            def __iter__(self):
                for at in range(1500):
                    rows.size = 4000 if at == 900 else 16 + at % 5
                    yield [at] * 4
        rows = Rows()
        for tokens in DataLoader(rows, batch_sampler=Scales()):
            step(tokens)
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert abs(peak_error(fast.report, full.report)) < 0.01
    assert fast.report["steps_run"] < 100


def test_size_that_a_collator_draws_is_not_counted_on_past_its_range(project):
    script = """
        class Scales:
            count, size = 0, 32
            def __call__(self, rows):
                self.count += 1
                if self.count % 10 == 0:
                    self.size = random.choice(range(32, 3200, 32))
                return ones(len(rows), self.size)
        random.seed(0)  # whose first two sizes rise
        scales = Scales()
        for tokens in DataLoader(range(6000), 4, collate_fn=scales):
            step(tokens)
    """
    fast, full = project.rehearse_both_ways(SETUP, script)
    assert abs(peak_error(fast.report, full.report)) < 0.01
    assert fast.report["steps_run"] < 300


COUNTING = """
    class Rows(torch.utils.data.IterableDataset):
        documents, tokens, by_source = 0, 0, collections.Counter()
        def __iter__(self):
            self.documents = self.tokens = 0
            for at in range(20_000):
                for _ in range(random.randint(1, 3)):
                    self.documents += 1
                    self.tokens += random.randint(10, 300)
                    self.by_source[random.choice(["web", "code", "books"])] += 1
                yield ones(12_000 if at == 15_000 else 16)
    random.seed(0)
    rows = Rows()
"""


def test_statistics_of_a_stream_do_not_keep_steps_from_being_skipped(project):
    script = """
        for number, tokens in enumerate(DataLoader(rows, None)):
            step(tokens)
            if number % 1000 == 0:
                print(rows.documents, rows.tokens, rows.by_source)
    """
    outcome = project.rehearse(SETUP, COUNTING, script).fits()
    assert outcome.peak_bytes > 150 * 2**20
    assert outcome.report["steps_run"] < 200
