"""Seeded training scripts in which two things vary, so that the peak lies where they meet.

Each is a level from 1 to 8 that follows the step in its own way, or the length of the data's rows.
"""

import random
import textwrap

import generated_loops
from generated_loops import COUNTERS, DATA, LOOPS, Script

LENGTHS = """
lengths = (torch.randn(BATCHES * 4) * {spread} + 4).exp().clamp(8, 600).long().tolist()
"""
# What sets each up, and its level at step `n`. `{x}` tells the two apart.
LEVELS = {
    "periodic": ("", "8 if n % {period} == {phase} else 1"),
    "duty": ("", "8 if n % {long_period} < {period} else 1"),
    "window": ("", "8 if {at} <= n < {at} + {long_period} else 1"),
    "from": ("", "8 if n >= {at} else 1"),
    "until": ("", "8 if n < {at} else 1"),
    "ramp": ("", "1 + 8 * n // STEPS"),
    "decay": ("", "8 - 8 * n // STEPS"),
    "triangle": ("", "1 + 14 * min(n, STEPS - n) // STEPS"),
    "saw": ("", "1 + n % {long_period} * 8 // {long_period}"),
    "wave": ("", "round(4.5 + 3.5 * math.sin(n / {period}))"),
    "stages": ("stages_{x} = {stages}", "stages_{x}[n * 5 // STEPS]"),
    "cycle": ("cycle_{x} = [1] * {period} + [8] + [2] * {period}", "cycle_{x}[n % len(cycle_{x})]"),
    "iterator": ("levels_{x} = itertools.cycle([1] * {period} + [8, 2])", "next(levels_{x})"),
    "table": ("table_{x} = (torch.rand(STEPS) ** 12 * 8 + 1).long().tolist()", "table_{x}[n]"),
    "array": ("array_{x} = (numpy.random.rand(STEPS) ** 12 * 8 + 1).astype(int)", "int(array_{x}[n])"),
    "milestones": ("", "8 if n in {milestones} else 1"),
    "epoch": ("", "8 if n // BATCHES % 3 == 2 or EPOCHS < 3 else 1"),
    "countdown": (
        "wait_{x} = {period}\ndef due_{x}():\n    global wait_{x}\n    wait_{x} -= 1\n    if wait_{x} > 0: return 1\n"
        "    wait_{x} = {period}\n    return 8",
        "due_{x}()",
    ),
    "set once": (
        "held_{x} = [1]\ndef now_{x}(n):\n    if n == {at}: held_{x}[0] = 8\n    return held_{x}[0]",
        "now_{x}(n)",
    ),
    "shapes": ("shapes_{x} = [(1, 1), (8, 8), (2, 2), (1, 1), (3, 3)]", "shapes_{x}[n // {period} % 5][0]"),
    "loader": (
        "other_{x} = iter(DataLoader([torch.ones(int(size)) for size in torch.rand(STEPS) ** 12 * 8 + 1], None))",
        "len(next(other_{x}))",
    ),
    "draw": ("", "8 if random.random() < 0.3 else 1"),
}
# What a step does with its level.
USES = {
    "rows": "tokens = tokens.repeat({x}, 1)",
    "passes": "passes *= {x}",
    "cut": "tokens = tokens[:, : tokens.shape[1] * {x} // 8]",
    "branch": "if {x} > 6: tokens = torch.cat([tokens] * 4)",
    "kept": "kept_{x}.append(torch.empty({x} << 12, device='cuda'))",
    "buffer": "buffer_{x} = torch.empty({x} << 20, device='cuda')",
}
STEP = """
def step(tokens, number):
    n, passes = {read}, 1
{uses}
    sum(model(tokens.cuda()).mean() for _ in range(passes)).backward()
    optimizer.step()
    optimizer.zero_grad()
    {move}
"""
BY_NUMBER = """
    for number in range(STEPS):
        step(made[number % BATCHES], number)
"""


def _level(draw, name):
    """Return its kinds, what sets it up, and the lines of a step."""
    kind, use, period = draw.choice(list(LEVELS)), draw.choice(list(USES)), draw.choice([3, 4, 7, 10, 16, 25])
    numbers = {"x": name, "period": period, "phase": draw.randrange(period), "long_period": draw.randrange(40, 130)}
    numbers |= {"at": draw.randrange(200, 1000), "milestones": tuple(sorted(draw.sample(range(1200), 6)))}
    setup, level = (each.format(stages=draw.sample([1, 2, 3, 4, 8], 5), **numbers) for each in LEVELS[kind])
    return f"{kind} {use}", f"{setup}\nkept_{name} = []", f"{name} = {level}\n{USES[use].format(x=name)}"


def script(seed):
    draw, loops = random.Random(seed), LOOPS | {"by number": BY_NUMBER}
    kinds = {
        name: draw.choice(list(table)) for name, table in {"loop": loops, "counter": COUNTERS, "data": DATA}.items()
    }
    kinds |= {"data": "batches"} if kinds["loop"] == "by number" else {}
    is_data_varied = draw.random() < 0.5
    levels = [_level(draw, name) for name in "ab"[is_data_varied:]]
    kinds |= {"pair": " × ".join(["lengths"] * is_data_varied + [kind for kind, _, _ in levels])}
    epochs, batches = draw.choice([(1, 1200), (4, 300), (12, 100)])
    unused = dict.fromkeys(["at", "large", "kept", "long", "long_row"], 0)
    counter, read, move = COUNTERS[kinds["counter"]]
    parts = [
        generated_loops.START.format(epochs=epochs, batches=batches, spread=1, **unused),
        LENGTHS.format(spread=0.7 * is_data_varied),
        DATA[kinds["data"]],
        counter,
        *(setup for _, setup, _ in levels),
        STEP.format(read=read, move=move, uses=textwrap.indent("\n".join(lines for _, _, lines in levels), "    ")),
        loops[kinds["loop"]],
    ]
    return Script(kinds, "\n".join(map(textwrap.dedent, parts)) + "\n")
