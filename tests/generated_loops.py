"""Seeded training scripts, to hold the fast-forward to `--full`.

Each is a form of loop, an owner of the counter, a trigger, a form of data and something that is kept. A 1 GiB card has
about 900 MiB to give, and a token takes 12 KiB.
"""

import json
import random
import textwrap
from dataclasses import dataclass

CARD = "1GiB"
START = """
import collections, itertools, math, os, random, time
import numpy, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
EPOCHS, BATCHES, AT, LARGE, KEPT = {epochs}, {batches}, {at}, {large}, {kept}
STEPS = EPOCHS * BATCHES
model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
lengths = [{long} if row == {long_row} else 16 + row * 7 % {spread} for row in range(BATCHES * 4)]
row = lambda at: torch.ones(lengths[at], dtype=torch.long)
pad = lambda rows: nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
"""
# Each defines `data()`, which is one epoch's batches.
DATA = {
    "list": "loader = DataLoader([row(at) for at in range(len(lengths))], 4, collate_fn=pad)\ndata = lambda: loader",
    "shuffled": """
        loader = DataLoader([row(at) for at in range(len(lengths))], 4, shuffle=True, collate_fn=pad)
        data = lambda: loader
    """,
    "on demand": """
        class Rows(Dataset):
            def __len__(self): return BATCHES * 4
            def __getitem__(self, at): return {"tokens": row(at)}
        data = lambda: DataLoader(Rows(), 4, collate_fn=lambda rows: pad(each["tokens"] for each in rows))
    """,
    "by name": """
        names = [f"row{at}" for at in range(len(lengths))]
        loader = DataLoader(names, 4, collate_fn=lambda some: pad(row(int(name[3:])) for name in some))
        data = lambda: loader
    """,
    "stream": """
        class Rows(IterableDataset):
            def __iter__(self): return map(row, range(BATCHES * 4))
        loader = DataLoader(Rows(), 4, collate_fn=pad)
        data = lambda: loader
    """,
    "generator": """
        def data():
            for first in range(0, BATCHES * 4, 4):
                yield pad(map(row, range(first, first + 4)))
    """,
    "batches": "made = [pad(map(row, range(at, at + 4))) for at in range(0, BATCHES * 4, 4)]\ndata = lambda: made",
}
# What sets each up, what reads it, and what moves it on.
COUNTERS = {
    "loop": ("", "number", "pass"),
    "global": ("done = 0", "done", "globals().update(done=done + 1)"),
    "object": ("class Meter: steps = 0\nmeter = Meter()", "meter.steps", "meter.steps += 1"),
    "class": ("class Meter: steps = 0", "Meter.steps", "Meter.steps += 1"),
    "dict": ("state = {'run': {'step': 0}}", "state['run']['step']", "state['run']['step'] += 1"),
    "scheduler": (
        "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)",
        "scheduler.last_epoch",
        "scheduler.step()",
    ),
    "buffer": (
        "model.register_buffer('seen', torch.zeros((), dtype=torch.long, device='cuda'))",
        "model.seen.item()",
        "model.seen += 1",
    ),
    "history": ("history = []", "len(history)", "history.append(0.0)"),
    "closure": (
        "def counter():\n    count = 0\n    def move(by):\n        nonlocal count\n        count += by\n"
        "        return count\n    return move\nmove = counter()",
        "move(0)",
        "move(1)",
    ),
}
# The tokens of a second pass, at step `n`.
TRIGGERS = {
    "none": "0",
    "once": "LARGE if n == AT else 0",
    "from": "LARGE if n >= AT else 0",
    "window": "LARGE if AT <= n < AT + 9 else 0",
    "periodic": "LARGE if n and n % AT == 0 else 0",
    "nested": "(LARGE if n > AT else 8) if n % 20 == 19 else 0",
    "set": "LARGE if n in {{{at}, 100000}} else 0",
    "dict": "{{{at}: LARGE}}.get(n, 0)",
    "stages": "[8, LARGE, 16, 8][n * 4 // STEPS]",
    "ramp": "8 + LARGE * n // STEPS",
    "triangle": "8 + LARGE * min(n, STEPS - n) * 2 // STEPS",
    "random": "LARGE if n > 5 and random.random() < 0.1 else 0",
    "choice": "int(numpy.random.choice([8, 16, LARGE]))",
}
# What sets each up, what a step does with its `piece`, and what follows the run.
KEPT = {
    "nothing": ("", "pass", ""),
    "floats": ("losses = {}", "losses[number] = loss.item()", "assert sorted(losses) == list(range(STEPS))"),
    "list": ("kept = []", "kept.append(piece())", "assert len(kept) == STEPS"),
    "joined": ("kept = []", "kept.append(piece())", "torch.cat(kept)"),
    "deque": ("kept = collections.deque(maxlen=STEPS // 3)", "kept.append(piece())", ""),
    "queue": ("kept = []", "kept.append(piece())\nif len(kept) > STEPS // 3: kept.pop(0)", ""),
    "slice": ("kept = {'last': []}", "kept['last'] = [*kept['last'], piece()][-(STEPS // 3):]", ""),
    "reset": ("kept = []", "kept.append(piece())\nif number % 50 == 49: kept.clear()", ""),
    "graph": ("total = [0]", "total[0] = total[0] + (piece() * model[1].bias[0]).sum()", ""),
    "checkpoints": (
        "",
        "if number % 10 == 9:\n    torch.save(number, f'{number}.pt')\n"
        "    if number > 10: os.remove(f'{number - 10}.pt')",
        "",
    ),
}
STEP = """
piece = lambda: torch.empty(KEPT, device="cuda")

def step(tokens, number):
    n = {read}
    loss = model(tokens.cuda()).mean()
    if more := {trigger}:
        loss = loss + model(torch.ones(more, dtype=torch.long, device="cuda")).mean()
    loss.backward()
    if {updates}:
        optimizer.step()
        optimizer.zero_grad()
    {move}
{keep}
"""
ENDLESS = "def endless():\n    while True:\n        yield from data()\n"
LOOPS = {
    "epochs": """
        for epoch in range(EPOCHS):
            for at, tokens in enumerate(data()):
                step(tokens, epoch * BATCHES + at)
    """,
    "function": """
        def one_epoch(first):
            for number, tokens in enumerate(data(), first):
                step(tokens, number)
        for epoch in range(EPOCHS):
            one_epoch(epoch * BATCHES)
    """,
    "next": ENDLESS + "batches = endless()\nfor number in range(STEPS):\n    step(next(batches), number)",
    "zip": ENDLESS + "for number, tokens in zip(range(STEPS), endless()):\n    step(tokens, number)",
    "while": """
        number = 0
        while number < STEPS:
            for tokens in data():
                step(tokens, number)
                number += 1
    """,
    "restart": """
        batches, number = iter(data()), 0
        while True:
            try:
                tokens = next(batches)
            except StopIteration:
                batches = iter(data())
                continue
            step(tokens, number)
            number += 1
            if number == STEPS:
                break
    """,
    "engine": """
        class Engine:
            def __init__(self): self.number = 0
            def run(self):
                for _ in range(EPOCHS):
                    [self.advance(tokens) for tokens in data()]
            def advance(self, tokens):
                step(tokens, self.number)
                self.number += 1
        Engine().run()
    """,
}


@dataclass(frozen=True)
class Script:
    kinds: dict[str, str]
    source: str


def script(seed):
    draw = random.Random(seed)
    tables = {"loop": LOOPS, "counter": COUNTERS, "trigger": TRIGGERS, "data": DATA, "kept": KEPT}
    kinds = {name: draw.choice(list(table)) for name, table in tables.items()}
    epochs, batches = draw.choice([(1, 240), (3, 80), (8, 30)])
    # One thing is large, and perhaps too large. The others are small, so that they do not hide it.
    main, size = draw.choice(["trigger", "data", "kept"]), draw.choice([1, 1, 5])
    at = draw.randrange(30, 200)
    start = START.format(
        epochs=epochs,
        batches=batches,
        at=at,
        large=20_000 * size if main == "trigger" else 600,
        kept=(1 << 18) * size if main == "kept" else 256,
        long=5000 * size if main == "data" else 16,
        long_row=draw.randrange(batches * 4),
        spread=draw.choice([1, 13]),
    )
    (counter, read, move), (holder, keep, end) = COUNTERS[kinds["counter"]], KEPT[kinds["kept"]]
    step = STEP.format(
        read=read,
        trigger=TRIGGERS[kinds["trigger"]].format(at=at),
        updates=draw.choice(["True", "True", "number % 4 == 3"]),
        move=move,
        keep=textwrap.indent(keep, "    "),
    )
    parts = [start, DATA[kinds["data"]], counter, holder, step, LOOPS[kinds["loop"]], end]
    return Script(kinds, "\n".join(map(textwrap.dedent, parts)) + "\n")


def reports(run, folder, generated):
    """Return the reports without and with `--full`. `run` takes a folder and the command's words."""
    (folder / "train.py").write_text(generated.source)
    words = ["check", "--gpu", CARD, "--no-verify", "--timeout", "120", "--json", "-"]
    return [json.loads(run(folder, [*words, *more, "train.py"])[1]) for more in ([], ["--full"])]


def is_decided(report):
    """Only such a report can be an oracle: two crashes agree, and prove nothing."""
    return report["verdict"] not in ("error", "inconclusive")


def peak_error(fast, full):
    assert is_decided(full), full["reason"] or full["error"]
    if full["verdict"] == "out_of_memory":  # it was cut short, so only the verdict is compared
        return 0.0
    return fast["peak"]["allocated_bytes"] / full["peak"]["allocated_bytes"] - 1
