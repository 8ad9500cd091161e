"""Seeded training scripts whose steps keep two or three things at once, to hold the fast-forward to `--full`.

Each thing has a holder, a pace at which it is added to, and a time at which it is let go. All together fit in 1 GiB.
"""

import random

from generated_loops import Script

START = """
import collections, torch
from torch import nn

model = nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters())

def piece(elements):
    return torch.empty(elements, device="cuda")

def graph(elements):
    return (model.bias[0] * piece(elements)).sum()

class Meter:
    def __init__(self):
        self.values = []
"""
LOOP = """
number = 0
for epoch in range({epochs}):
    for at in range({batches}):
        model(torch.ones(4, 8).cuda()).mean().backward()
        optimizer.step()
        number += 1
"""
# How each begins, and how a step adds to it.
HOLDERS = {
    "list": ("[]", "{x}.append(piece({n}))"),
    "pairs": ("[]", "{x}.append((number, piece({n})))"),
    "dict": ("{}", "{x}[number] = piece({n})"),
    "meter": ("Meter()", "{x}.values.append(piece({n}))"),
    "window": ("collections.deque(maxlen=150)", "{x}.append(piece({n}))"),
    "graphs": ("[]", "{x}.append(graph({n}))"),
    "total": ("0", "{x} = {x} + graph({n})"),
}
PACES = {"each step": "True", "often": "number % 4 == 0", "seldom": "number % 90 == 0", "first batches": "at < 20"}
ENDS = {
    "never": "False",
    "period": "number % 230 == 0",
    "two periods": "number % 300 == 0 or number % 470 == 0",
    "epoch": "at == {batches} - 1",
}


def _most_alive(pace, end, epochs, batches):
    alive = most = 0
    for number in range(1, epochs * batches + 1):
        names = {"number": number, "at": (number - 1) % batches}
        most = max(most, alive := alive + eval(pace, names))
        alive *= not eval(end, names)
    return most


def script(seed):
    draw = random.Random(seed)
    epochs, batches = draw.choice([(1, 3000), (4, 700), (12, 250)])
    kinds, starts, lines = {}, [], []
    for name in "abc"[: draw.choice([2, 2, 3])]:
        holder, pace, end = (draw.choice(list(table)) for table in (HOLDERS, PACES, ENDS))
        (start, add), is_over = HOLDERS[holder], ENDS[end].format(batches=batches)
        count = min(_most_alive(PACES[pace], is_over, epochs, batches), 150 if holder == "window" else epochs * batches)
        total = draw.choice([1 << 10, 1 << 24, 1 << 25]) if count < 1000 else count << 13
        elements = 1 << (total // count).bit_length() - 1
        kinds[name] = f"{holder}/{pace}/{end}"
        starts.append(f"{name} = {start}")
        lines += [f"if {PACES[pace]}: {add.format(x=name, n=elements)}", f"if {is_over}: {name} = {start}"]
    body = "".join(f"        {line}\n" for line in lines)
    return Script(kinds, START + "\n".join(starts) + LOOP.format(epochs=epochs, batches=batches) + body)
