"""Steps that fetch their own data are run up to the model, and the rest of each is forecast."""

import pytest

SETUP = """
    import os, pickle, random, sqlite3, struct, zipfile, numpy, torch
    from torch import nn

    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    ROWS, TOO_LONG = 3000, 200_000
    ones = lambda length: torch.ones(length, dtype=torch.long)

    def step(length):
        loss = model(ones(length).cuda()).mean()
        loss.backward()
        optimizer.step()
        return loss
"""
ONE_LONG = "LENGTHS = [TOO_LONG if at == 2345 else 16 for at in range(ROWS)]\n"
VARIED = """
    LENGTHS = random.Random(0).choices(range(8, 64), k=ROWS)
    texts = {f"row {at}": "a" * length for at, length in enumerate(LENGTHS)}
"""
PICKLES = """
    with open("rows", "wb") as file:
        for length in LENGTHS:
            pickle.dump("a" * length, file)
    file = open("rows", "rb")
"""
# What makes a store of texts with LENGTHS, and how a step takes number `at`.
STORES = {
    "pickles in one file": (PICKLES, "pickle.load(file)"),
    "records behind their lengths": (
        """
        open("rows", "wb").write(b"".join(struct.pack("i", length) + bytes(length) for length in LENGTHS))
        file = open("rows", "rb")
        """,
        "file.read(*struct.unpack('i', file.read(4)))",
    ),
    "a database": (
        """
        rows = sqlite3.connect(":memory:")
        rows.execute("create table texts (id integer primary key, text)")
        rows.executemany("insert into texts values (?, ?)", ((at, "a" * n) for at, n in enumerate(LENGTHS)))
        """,
        "rows.execute('select text from texts where id = ?', [at]).fetchone()[0]",
    ),
    "an archive": (
        """
        rows = zipfile.ZipFile("rows.zip", "w")
        for at, length in enumerate(LENGTHS):
            rows.writestr(str(at), "a" * length)
        """,
        "rows.read(str(at))",
    ),
    "a dict by pairs": ("rows = {('train', at): 'a' * n for at, n in enumerate(LENGTHS)}\n", "rows['train', at]"),
    "a class of one's own": (
        """
        class Rows:
            __len__ = lambda self: ROWS
            __getitem__ = lambda self, at: "a" * (TOO_LONG if hash((at, 1)) == hash((2345, 1)) else 16)
        rows = Rows()
        """,
        "rows[at]",
    ),
}


@pytest.mark.parametrize("kind", STORES)
def test_long_row_in_any_store_is_run_at_its_own_step(project, kind):
    start, text = STORES[kind]
    outcome = project.rehearse(SETUP, ONE_LONG, start, f"for at in range(ROWS):\n    step(len({text}))")
    assert outcome.failure["step"] == 2346
    assert outcome.report["steps_run"] < 50


LOOPS = {
    "a counter that the rest of the step moves": """
        at = 0
        while at < ROWS:
            step(len(texts[f"row {at}"]))
            at += 1
    """,
    "micro-batches": """
        at = 0
        for _ in range(ROWS // 8):
            for _ in range(8):
                model(ones(len(texts[f"row {at}"])).cuda()).mean().backward()
                at += 1
            optimizer.step()
    """,
    "an evaluation before the step": """
        for at in range(ROWS):
            if at % 469 == 0:
                with torch.no_grad():
                    for _ in range(5):
                        model(ones(16).cuda())
            step(len(texts[f"row {at}"]))
    """,
    "offsets in no order": """
        ends = numpy.cumsum([0, *LENGTHS])
        for at in random.Random(0).sample(range(ROWS), ROWS):
            step(ends[at + 1] - ends[at])
    """,
    "lines that are sought in no order": """
        open("rows", "w").writelines(text + "\\n" for text in texts.values())
        file, starts = open("rows"), [0, *numpy.cumsum([length + 1 for length in LENGTHS[:-1]]).tolist()]
        for start in random.Random(0).sample(starts, ROWS):
            file.seek(start)
            step(len(file.readline()))
    """,
}


@pytest.mark.parametrize("kind", LOOPS)
def test_long_row_is_found_in_any_form_of_loop(project, kind):
    long_row = "LENGTHS[2345], texts['row 2345'] = TOO_LONG, 'a' * TOO_LONG\n"
    outcome = project.rehearse(SETUP, VARIED, long_row, LOOPS[kind])
    assert outcome.failure
    assert outcome.report["steps_run"] < 100


def test_skimmed_steps_leave_all_as_real_ones_would(project):
    script = """
        def train():
            before = after = errors = 0
            lengths, losses, scheduler = [], [], torch.optim.lr_scheduler.StepLR(optimizer, 1000)
            while True:
                try:
                    text = pickle.load(file)
                except EOFError:
                    break
                before += 1
                lengths.append(len(text))
                try:
                    losses.append(step(len(text)).item())
                except:
                    errors += 1
                scheduler.step()
                after += 1
            assert (before, after, errors, len(losses), scheduler.last_epoch) == (ROWS, ROWS, 0, ROWS, ROWS)
            assert lengths == LENGTHS
        train()
    """
    report = project.rehearse(SETUP, VARIED, PICKLES, script).fits().report
    assert report["steps_run"] < 100
    assert report["steps_run"] + report["skipped"]["training steps"] == 3000


def test_bank_that_the_rest_of_the_step_cuts_back_stays_bounded(project):
    script = """
        bank = []
        for name in texts:
            bank.append(torch.empty(1 << 22, device="cuda"))
            step(len(texts[name]))
            del bank[:-8]
    """
    assert project.rehearse(SETUP, VARIED, script).fits().report["peak"]["allocated_bytes"] < 200 << 20


@pytest.mark.parametrize(("first", "later", "verdict"), [(4, 160, "out_of_memory"), (160, 4, "fits")])
def test_outputs_that_skimmed_steps_keep_follow_their_inputs(project, first, later, verdict):
    script = f"""
        texts, kept = {{str(at): "a" * ({first} if at < 800 else {later}) for at in range(ROWS)}}, []
        with torch.no_grad():
            for name in texts:
                kept.append(model[:2](ones(len(texts[name])).cuda()))
    """
    assert project.rehearse(SETUP, script).verdict == verdict


def test_report_says_so_if_the_data_was_not_all_read(project):
    script = """
        for at in range(1_000_000):
            step(len(texts[f"row {at % ROWS}"]))
    """
    assert project.rehearse(SETUP, VARIED, script).fits().notes("What was not read may be larger")
