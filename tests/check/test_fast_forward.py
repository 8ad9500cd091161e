"""The fast-forward against its oracle, `--full`, and on runs that are too long for that."""

import dataclasses

import generated_keepers
import generated_loops
import generated_pairs
import pytest
from small_loops import SETUP

# A bank that cuts itself back or is emptied, beside sizes that rise, are drawn, or are large once.
BANKS = (31, 84, 126, 376, 449, 485)


def both_reports(project, seed, generator=generated_loops):
    script = generator.script(seed)
    return generated_loops.reports(lambda _, words: dataclasses.astuple(project.run(*words)), project.folder, script)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 4, 5, *BANKS))])
def test_generated_script_gets_the_verdict_and_the_peak_of_the_full_run(project, seed):
    fast, full = both_reports(project, seed)
    assert fast["verdict"] == full["verdict"]
    assert abs(generated_loops.peak_error(fast, full)) <= 0.01


@pytest.mark.slow
@pytest.mark.parametrize("seed", [13, 19, 26, 44, 69, 95, 158])
def test_things_with_lifetimes_of_their_own_get_the_peak_of_the_full_run(project, seed):
    assert abs(generated_loops.peak_error(*both_reports(project, seed, generated_keepers))) <= 0.02


@pytest.mark.parametrize("seed", [34, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (8, 54, 61, 72, 209))])
def test_two_things_that_vary_get_the_peak_of_the_full_run(project, seed):
    fast, full = both_reports(project, seed, generated_pairs)
    assert fast["verdict"] == full["verdict"]
    assert abs(generated_loops.peak_error(fast, full)) <= 0.01


@pytest.mark.slow
def test_heaviest_draw_meets_the_fullest_bank_though_the_full_run_may_be_luckier(project):
    assert 0 <= generated_loops.peak_error(*both_reports(project, 324)) <= 0.03


LATE_CHANGES = {
    "a counter in forward": """
        class Late(nn.Module):
            calls = 0
            def forward(self, x):
                self.calls += 1
                return x.repeat(20_000, 1) if self.calls == 1_234_567 else x
        model.insert(1, Late())
        for _ in range(2_000_000):
            step()
    """,
    "a counter in a closure that only a weight's hook holds": """
        def make_hook(calls=0):
            def hook(gradient):
                nonlocal calls
                calls += 1
                gradient.new_empty(1 << 20, 1 << 10 if calls == 70_000 else 1)
            return hook
        model[1].weight.register_hook(make_hook())
        for _ in range(200_000):
            step()
    """,
    "a size from an object that only a cache holds": """
        import functools
        class Progress:
            steps = 0
        progress = functools.cache(lambda: Progress())
        for _ in range(200_000):
            progress().steps += 1
            step(16 + TOO_LONG * (progress().steps // 150_000))
    """,
    "a counter that is local to the thread, in a UserDict": """
        import threading
        own = threading.local()
        own.counts = collections.UserDict(steps=0)
        for _ in range(200_000):
            own.counts["steps"] += 1
            step(16 + TOO_LONG * (own.counts["steps"] // 150_000))
    """,
    "a counter out of reach that a helper tests": """
        import contextvars
        steps = contextvars.ContextVar("steps", default=0)
        def tick():
            steps.set(steps.get() + 1)
            if steps.get() == 70_000:
                step(TOO_LONG)
        for _ in range(200_000):
            step()
            tick()
    """,
    "a quotient of a progress bar's count": """
        from tqdm import tqdm
        bar = tqdm(total=200_000, disable=False, file=open(os.devnull, "w"))
        def length(done):
            return 16 + TOO_LONG * (done // 150_000)
        for _ in range(200_000):
            step(length(bar.n))
            bar.update()
    """,
    "a quotient of an array's element, which stays NumPy's": """
        import numpy
        counts = numpy.zeros(2, int)
        for _ in range(200_000):
            counts[0] += 1
            step(16 + TOO_LONG * (counts[0] // 150_000).item())
    """,
    "a float in an array": """
        import numpy
        progress = numpy.zeros(2)
        for _ in range(200_000):
            progress += 1e-5
            step(16 if progress[0] < 1.5 else TOO_LONG)
    """,
    "counts in a buffer": """
        class Late(nn.Module):
            def forward(self, x):
                self.seen += 1
                return x.repeat(20_000, 1) if self.seen[0] > 100_000 else x
        model.insert(1, Late())
        model[1].register_buffer("seen", torch.zeros(2, device="cuda"))
        for _ in range(200_000):
            step()
    """,
    "an attribute of a dict's subclass": """
        class State(dict):
            steps = 0
        state = State()
        for _ in range(200_000):
            state.steps += 1
            step(min(TOO_LONG, max(16, 100 * (state.steps - 150_000))))
    """,
    "a number that stays the same at first": """
        stages = 0
        for number in range(200_000):
            stages |= 1 << (number // 10_000)
            step(TOO_LONG if stages == 0xFFFF else 16)
    """,
    "a level that rises after many short episodes": """
        moves, episodes, length = 0, 0, 4
        row = ones(length)
        for _ in range(90_000):
            step(row)
            moves += 1
            if moves >= 5:
                moves, episodes = 0, episodes + 1
                if episodes % 4000 == 0:
                    length *= 16
            row = ones(length)
    """,
    "the clock": """
        start = time.time()
        while time.time() - start < 7200:
            step(TOO_LONG if 3000 < time.time() - start < 3001 else 16)
    """,
    "the fifth time that a timer fires": """
        from datetime import datetime
        last, fired = datetime.now(), 0
        for _ in range(3_000_000):
            step()
            if (datetime.now() - last).total_seconds() > 1800:
                last, fired = datetime.now(), fired + 1
                step(TOO_LONG if fired == 5 else 16)
    """,
    "a schedule in JSON": """
        import json
        schedule = json.loads(f'{{"0": 16, "40000": 32, "150000": {TOO_LONG}, "150001": 16}}')
        for number in range(200_000):
            key = str(number)
            length = schedule.get(key) or length
            step(length)
    """,
    "an epoch's name": """
        for epoch in range(300):
            for _ in range(1000):
                step(TOO_LONG if f"epoch_{epoch}" in ("epoch_140", "last") else 16)
    """,
    "conversions, and functions of math": """
        import math
        def is_late(number):
            return 0.6 < float(number) / 400_000 < 0.61 and math.floor(math.log2(int(number))) == 17
        for number in range(400_000):
            step(TOO_LONG if is_late(number) else 16)
    """,
    "a rare path that knew only the first epoch": """
        for epoch in range(3):
            for at in range(8000):
                step()
                if at % 1000 == 999:
                    step(TOO_LONG if (epoch * 8000 + at) == 10_999 else 16)
    """,
    "a count that starts higher in each epoch": """
        for epoch in range(3):
            for number, _ in enumerate(range(8000), epoch * 8000):
                step()
                if number % 100 == 99:
                    step(TOO_LONG if number == 19_999 else 16)
    """,
    "divmod": """
        for number in range(400_000):
            step(TOO_LONG if divmod(number, 100_000) == (2, 77) else 16)
    """,
    "NumPy's numbers and functions": """
        import numpy
        every, milestones = numpy.int64(150_000), numpy.array([1000, 290_000])
        for number in range(400_000):
            rate = numpy.interp(number, [0, 400_000], [1, 0])
            assert rate.dtype == numpy.float64 and (number % every).item() < every
            step(TOO_LONG if milestones[1] <= number and number % every == 149_999 and rate > 0.2 else 16)
    """,
    "milestones in an array": """
        import numpy
        milestones = numpy.linspace(0, 400_000, 7).astype(int)[4:6]
        for number in range(400_000):
            step(TOO_LONG if number in milestones else 16)
    """,
    "the name of a phase": """
        phase = "warm"
        for number in range(300_000):
            if number in (100_000, 200_000):
                phase = {"warm": "main", "main": "last"}[phase]
            step()
            if number % 30_000 == 29_999:
                step(TOO_LONG if phase == "main" else 16)
    """,
    "a counter in a NumPy array": """
        import numpy
        seen = numpy.zeros(2, dtype=int)
        for _ in range(300_000):
            seen[1] += 3
            step(TOO_LONG if seen[1] % 600_000 == 0 else 16)
    """,
    "a counter that a dict gains late": """
        counts = {}
        for number in range(300_000):
            name = "warm" if number > 1 else "cold"
            counts[name] = counts.get(name, 0) + 1
            step([16, TOO_LONG][counts[name] // 200_000])
    """,
    "the optimizer's own count": """
        optimizer, taken = torch.optim.Adam(model.parameters()), 0
        for _ in range(200_000):
            step(TOO_LONG if taken > 150_000 else 16)
            taken = int(optimizer.state[model[0].weight]["step"])
    """,
    "a count that is asked for": """
        import itertools
        numbers = itertools.count()
        while (number := next(numbers)) < 400_000:
            step(TOO_LONG if number == 333_333 else 16)
    """,
    "the date": """
        from datetime import datetime, timedelta
        start = datetime.now()
        while datetime.now() < start + timedelta(hours=2):
            step(TOO_LONG if 3000 < (datetime.now() - start).total_seconds() < 3001 else 16)
    """,
    "a rare draw": "for _ in range(100_000):\n    step(TOO_LONG if torch.rand(1).item() < 0.001 else 16)",
    "a schedule in a list": """
        lengths = [16] * 700 + [TOO_LONG] * 3 + [16] * 297
        for epoch in range(1000):
            for _ in range(50):
                step(lengths[epoch])
    """,
    "a moving threshold": """
        due, turns = 100, 0
        for number in range(500_000):
            if number >= due:
                due, turns = due * 2, turns + 1
                step(TOO_LONG if turns == 11 else 16)
            step()
    """,
    "a method of a NumPy scalar": """
        import numpy as np
        for number in range(2_000_000):
            step(np.clip(TOO_LONG - abs(number - 70_000) * 9000, 16, None).round().astype(int).item())
    """,
    "bits": """
        for number in range(2_000_000):
            step(TOO_LONG if number.bit_length() == 17 and number | 1 == 77_777 else 16)
    """,
    "rounded progress": """
        for number in range(2_000_000):
            step(TOO_LONG if round(number / 2_000_000, 3) == 0.371 else 16)
    """,
    "a span of nanoseconds": """
        from datetime import timedelta
        began = time.monotonic_ns()
        for number in range(2_000_000):
            spent = timedelta(seconds=(time.monotonic_ns() - began) / 1e9)
            step(TOO_LONG if timedelta(minutes=30) < spent < timedelta(minutes=31) else 16)
    """,
    "a step that a stream is told": """
        import multiprocessing
        shared = multiprocessing.Value("i", 0)
        def batches():
            while True:
                yield torch.ones(TOO_LONG if 3000 <= shared.value < 3010 else 16, dtype=torch.long)
        for number, tokens in zip(range(10_000), batches()):
            step(tokens)
            shared.value = number
    """,
    "a generator that trains": """
        def train():
            for number in range(1_000_000):
                yield step(TOO_LONG if number == 654_321 else 16)
        for _ in train():
            pass
    """,
    "a sum of steps": """
        print(sum(step(TOO_LONG if number == 654_321 else 16) or 0 for number in range(1_000_000)))
    """,
    "a thread": """
        import threading
        def train():
            for number in range(1_000_000):
                step(TOO_LONG if number == 654_321 else 16)
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    """,
    "a length in the batch": """
        lengths = torch.full((100_000,), 16).index_fill(0, torch.tensor(54_321), TOO_LONG)
        for (some,) in DataLoader(torch.utils.data.TensorDataset(lengths), 8):
            step(int(some.max()))
    """,
    "a batch that is cut to its mask": """
        masks = torch.zeros(400, 50_000, dtype=torch.bool)
        masks[:, :16] = masks[234] = True
        for (mask,) in DataLoader(torch.utils.data.TensorDataset(masks), 4):
            step(mask[:, : mask.sum(1).max()].long())
    """,
    "an array of offsets": """
        import numpy
        offsets = numpy.arange(0, 800_000, 16)
        offsets[34_567:] += TOO_LONG
        for at in range(len(offsets) - 1):
            step(int(offsets[at + 1] - offsets[at]))
    """,
    "keys of a dict": """
        rows = {f"row{at}": torch.ones(TOO_LONG if at == 4321 else 16, dtype=torch.long) for at in range(9000)}
        for name in rows:
            step(rows[name])
    """,
    "names of files": """
        os.mkdir("rows")
        for at in range(900):
            open(f"rows/{at}.txt", "w").write("w" * (TOO_LONG if at == 432 else 16))
        for name in sorted(os.listdir("rows")):
            step(len(open(os.path.join("rows", name)).read()))
    """,
    "groups of a DataFrame": """
        import pandas
        for _, part in pandas.DataFrame({"group": [*range(2000), *[1234] * TOO_LONG]}).groupby("group"):
            step(len(part))
    """,
    "a buffer of floats, read in a forward pass": """
        class Growing(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model
                self.register_buffer("calls", torch.zeros(1, device="cuda"))
            def forward(self, tokens):
                self.calls += 1
                return self.inner(tokens.repeat(20_000) if int(self.calls.item() / 100) == 777 else tokens)
        growing = Growing()
        for _ in range(1_000_000):
            growing(torch.ones(16, dtype=torch.long).cuda()).mean().backward()
    """,
    "long lists of words": """
        for words in [["word"] * (TOO_LONG if at == 432 else 300) for at in range(900)]:
            step(len(words))
    """,
    "a float on the left": """
        for number in range(1_000_000):
            step(TOO_LONG if 5e4 <= number < 5.1e4 and 0.5 * number > max(number - 9e9, 25_400.0) else 16)
    """,
    "a part of a counter's text": """
        for number in range(200_000):
            tag = "step%d" % number
            step(TOO_LONG if tag[-4:] == "4321" and f"{number:07d}".startswith("005") else 16)
    """,
    "the methods and comparisons of arrays": """
        import numpy
        edges, ends = numpy.array([10_000, 10_100]), torch.tensor([10_050, 10_060])
        for number in range(100_000):
            step([16, TOO_LONG, 16][edges.searchsorted(number)] if (ends <= number).sum() == 1 else 16)
    """,
    "a fraction": """
        from fractions import Fraction
        for number in range(80_000):
            step(TOO_LONG if Fraction(number, 80_000) * 8 == 3 else 16)
    """,
    "the seconds of a span": """
        from datetime import datetime
        began = datetime.now()
        for _ in range(3_000_000):
            step(TOO_LONG if (datetime.now() - began).seconds // 60 == 45 else 16)
    """,
    "a key after several others in a row": """
        schedule = {3: 16, 4: 16, 5: 16, 6: 16, 3e4: TOO_LONG}
        for number in range(1_000_000):
            step(schedule.get(number, 16))
    """,
    "a schedule in an array, read by a helper": """
        import numpy
        flags = numpy.arange(200_000) == 61_234
        def length(at):
            return TOO_LONG if flags[at] else 16
        for number in range(200_000):
            step(length(number))
    """,
    "a schedule in a large dict": """
        lengths = {epoch: TOO_LONG if epoch == 612 else 16 for epoch in range(1000)}
        for epoch in range(1000):
            for _ in range(500):
                step(lengths[epoch])
    """,
    "a schedule in a DataFrame": """
        import pandas
        plan = pandas.DataFrame({"length": [TOO_LONG if epoch == 612 else 16 for epoch in range(1000)]})
        for epoch in range(1000):
            for _ in range(500):
                step(int(plan.loc[epoch, "length"]))
    """,
    "a rate whose formula is lost in a library": """
        from transformers import get_cosine_schedule_with_warmup
        scheduler = get_cosine_schedule_with_warmup(optimizer, 0, 100_000)
        for _ in range(100_000):
            step(TOO_LONG if 4e-4 < scheduler.get_last_lr()[0] < 4.2e-4 else 16)
            scheduler.step()
    """,
    "a file that is named by the counter": """
        for at in range(400):
            open(f"shard{at}.txt", "w").write("w" * (TOO_LONG if at == 271 else 16))
        for at in range(400):
            step(len(open(f"shard{at}.txt").read()))
    """,
    "a list that is emptied": """
        todo = [torch.ones(TOO_LONG if at == 4321 else 16, dtype=torch.long) for at in range(9000)]
        while todo:
            step(todo.pop(0))
    """,
    "a row that only a later shuffle comes to": """
        rows = [torch.ones(TOO_LONG if at == 777 else 16, dtype=torch.long) for at in range(20_000)]
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(20_000), 200, generator=torch.manual_seed(0))
        for epoch in range(2000):
            for tokens in DataLoader(rows, 4, sampler=sampler, collate_fn=padded):
                step(tokens)
    """,
    "a length in a record": """
        for row in [{"name": "clip", "frames": TOO_LONG if at == 4321 else 16} for at in range(9000)]:
            step(row["frames"])
    """,
    "a number beside a tensor": """
        for _, frames in [(torch.zeros(3), TOO_LONG if at == 4321 else 16) for at in range(9000)]:
            step(frames)
    """,
    "lengths that are picked by a permutation": """
        lengths = torch.full((9000,), 16).index_fill(0, torch.tensor(4321), TOO_LONG)
        for rows in torch.randperm(9000).split(4):
            step(int(lengths[rows].max()))
    """,
    "a curriculum that waits for the loss": """
        length = 4096
        for epoch in range(100):
            for _ in range(1000):
                step(length)
            if model(torch.ones(16, dtype=torch.long).cuda()).mean().item() < 0.1:
                length *= 2
    """,
    "a setting in a long sweep": """
        for trial in [{"seed": at, "size": "large" if at == 177 else "small"} for at in range(300)]:
            for _ in range(500):
                step(TOO_LONG if trial["size"] == "large" else 16)
    """,
    "a schedule that is zipped with a loader": """
        lengths = [TOO_LONG if at == 4321 else 16 for at in range(9000)]
        for length, _ in zip(lengths, DataLoader(range(9000))):
            step(length)
    """,
    "a loop over evenly spaced floats": """
        import numpy
        for share in numpy.linspace(0, 1, 100_000):
            step(TOO_LONG if 0.3 < share < 0.31 else 16)
    """,
    **{
        f"a mix of tasks by {pick}": f"""
            rows = [torch.ones(TOO_LONG if at == 4321 else 16, dtype=torch.long) for at in range(9000)]
            tasks = [iter(DataLoader(part, collate_fn=padded)) for part in (rows[:1] * 20_000, rows)]
            for number in range(20_000):
                step(next(tasks[{pick}]))
        """
        for pick in ("random.choice([0, 0, 1])", "[0, 0, 1][number % 3]")
    },
    "a hash of the counter": """
        import hashlib
        for number in range(200_000):
            step(TOO_LONG if int(hashlib.md5(str(number).encode()).hexdigest(), 16) % 50_000 == 7 else 16)
    """,
    "functions of torch": """
        count = torch.zeros((), dtype=torch.long, device="cuda")
        for number in range(200_000):
            count.add_(1)
            warmth = torch.sigmoid(torch.tensor(number / 1e5)).item()
            step(TOO_LONG if 0.7 < warmth < 0.71 and torch.remainder(count, 1000) == 0 else 16)
    """,
    "a loop over a tensor": """
        for number in torch.arange(30_000):
            step(TOO_LONG if number == 4321 else 16)
    """,
    "a float that is scaled in place": """
        for number in range(1_000_000):
            share = 1e-6
            share *= number
            step(TOO_LONG if 0.3 < share < 0.31 else 16)
    """,
    "a prompt that grows": """
        prompt = "a"
        for _ in range(TOO_LONG):
            prompt += " w"
            step(len(prompt))
    """,
    "a cycle of flags": """
        import itertools
        flags = itertools.cycle([False] * 4999 + [True])
        for _ in range(100_000):
            step(TOO_LONG if next(flags) else 16)
    """,
    "the first after a shuffle": """
        lengths = [16] * 999 + [TOO_LONG]
        for _ in range(20_000):
            random.shuffle(lengths)
            step(lengths[0])
    """,
    "another subset in each epoch": """
        rows = [torch.ones(TOO_LONG if at == 777 else 16, dtype=torch.long) for at in range(20_000)]
        torch.manual_seed(0)
        for epoch in range(2000):
            subset = torch.utils.data.Subset(rows, torch.randperm(20_000)[:200])
            for tokens in DataLoader(subset, 4, collate_fn=padded):
                step(tokens)
    """,
    "rows that pandas samples": """
        import pandas
        frame = pandas.DataFrame({"text": ["w" * (TOO_LONG if at == 777 else 16) for at in range(20_000)]})
        for _ in range(100_000):
            step(max(map(len, frame.sample(4).text)))
    """,
    "lengths that are picked by a draw": """
        lengths = torch.full((9000,), 16).index_fill(0, torch.tensor(4321), TOO_LONG)
        for _ in range(100_000):
            step(int(lengths[torch.randint(9000, (4,))].max()))
    """,
    "a count of tokens, many epochs on": """
        rows, seen = [torch.ones(10 + at % 7, dtype=torch.long) for at in range(4000)], 0
        for epoch in range(1000):
            for tokens in DataLoader(rows, 4, shuffle=True, collate_fn=padded):
                seen += int(tokens.sum())
                step(TOO_LONG if 3e7 < seen < 3.1e7 else tokens)
    """,
    "a loader that a thread fetches from": """
        import queue, threading
        rows = [torch.ones(TOO_LONG if at == 1555 else 16, dtype=torch.long) for at in range(2000)]
        def fetched(ready):
            loader = DataLoader(rows, collate_fn=padded)
            threading.Thread(target=lambda: [*map(ready.put, loader), ready.put(None)], daemon=True).start()
            while (tokens := ready.get()) is not None:
                yield tokens
        for tokens in fetched(queue.Queue(2)):
            step(tokens)
    """,
    "the second of two chained loaders": """
        import itertools
        rows = [torch.ones(TOO_LONG if at == 14_321 else 16, dtype=torch.long) for at in range(18_000)]
        for tokens in itertools.chain(*(DataLoader(part, collate_fn=padded) for part in (rows[:9000], rows[9000:]))):
            step(tokens)
    """,
    "rows in no order": """
        rows = [torch.ones(TOO_LONG if at == 4321 else 16, dtype=torch.long) for at in range(9000)]
        order = torch.randperm(9000).tolist()
        for first in range(0, 9000, 4):
            step(padded([rows[at] for at in order[first : first + 4]]))
    """,
    "slices of a list's iterator": """
        from itertools import islice
        rows = iter([[1] * (TOO_LONG if at == 7777 else 16) for at in range(20_000)])
        while some := list(islice(rows, 4)):
            step(padded(map(torch.tensor, some)))
    """,
    "a timer": """
        import threading
        timer = threading.Timer(1800, (due := threading.Event()).set)
        timer.daemon = True
        timer.start()
        for _ in range(2_000_000):
            step(TOO_LONG if due.is_set() else 16)
    """,
    "a thread that sleeps": """
        import threading
        def tick():
            for _ in range(3):
                time.sleep(600)
                ticks.append(1)
        ticks = []
        threading.Thread(target=tick, daemon=True).start()
        for _ in range(2_000_000):
            step(TOO_LONG if len(ticks) == 2 else 16)
    """,
    "an alarm": """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: step(TOO_LONG))
        signal.alarm(1800)
        for _ in range(2_000_000):
            step()
    """,
    "the time of day as text": """
        then = time.strftime("%H:%M", time.localtime(time.time() + 300))
        for _ in range(200_000):
            step(TOO_LONG if time.strftime("%H:%M") == then else 16)
    """,
    "the minute of a date": """
        from datetime import datetime
        then = (datetime.now().minute + 5) % 60
        for _ in range(200_000):
            step(TOO_LONG if datetime.now().minute == then else 16)
    """,
    "a regular expression": """
        import re
        for number in range(100_000):
            step(TOO_LONG if re.fullmatch("7{5}", str(number)) else 16)
    """,
    "a size that passes a test on its way": """
        for number in range(100_000):
            step(max(16, TOO_LONG - 100 * abs(number - 61_234)))
    """,
    "two periods in one test": """
        for number in range(1_000_000):
            step(TOO_LONG if number % 48 == 0 and number % 1000 == 0 and number > 500_000 else 16)
    """,
    "the size of a set": """
        seen = set()
        for number in range(100_000):
            step()
            seen.add(f"row{number}")
        step(2 * len(seen))
    """,
    "the length of a class of the script's, which tests it itself": """
        class Memory:
            def __init__(self):
                self.count = 0
            def __len__(self):
                return self.count
            def add(self):
                self.count += 1
                step(TOO_LONG if len(self) == 50_000 else 16)
        memory = Memory()
        for _ in range(1_000_000):
            step()
            memory.add()
    """,
    "layers that are added again and again": """
        for number in range(1, 1_000_000):
            step(4000)
            if number % 20_000 == 0:
                model.extend([nn.Linear(32, 1024).cuda(), nn.GELU(), nn.Linear(1024, 32).cuda()])
    """,
}


@pytest.mark.parametrize("kind", LATE_CHANGES)
def test_one_late_step_that_differs_is_run(project, kind):
    outcome = project.rehearse(SETUP, LATE_CHANGES[kind])
    assert outcome.verdict == "out_of_memory"
    assert outcome.report["steps_run"] < 100


@pytest.mark.parametrize(
    "is_late", ["0.3 * count <= number < 0.301 * count", "int(float(number) / 1000) == 377", "random.random() < 1e-4"]
)
def test_late_step_of_a_loop_in_an_installed_package_is_run(project, is_late):
    engine = f"""
        import random, torch
        def fit(model, count):
            for number in range(count):
                model(torch.ones(200_000 if {is_late} else 16, dtype=torch.long).cuda()).mean().backward()
    """
    project.write("site-packages/engine.py", engine)
    script = "import sys; sys.path.append('site-packages')\nimport engine\nengine.fit(model, 1_000_000)"
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == "out_of_memory"
    assert outcome.report["steps_run"] < 100


@pytest.mark.parametrize("count", ["own.tick()", "own.Meter().tick()", "own.later()", "tock()"])
def test_counter_in_another_module_of_the_project_moves_with_a_skip(project, count):
    own = """
        calls, counts, shared = 0, [0], {"steps": 0}
        def tick():
            global calls
            calls += 1
            return calls
        class Meter:
            def tick(self, state={"calls": 0}):
                state["calls"] += 1
                return state["calls"]
        later = lambda: counts.__setitem__(0, counts[0] + 1) or counts[0]
    """
    project.write("own.py", own)
    script = f"""
        import own
        def tock():
            own.shared["steps"] += 1
            return own.shared["steps"]
        for _ in range(100_000):
            step()
            number = {count}
        assert {count} == 100_001
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_steps_without_an_optimizer_are_counted(project):
    script = "del optimizer\nfor _ in range(1000):\n    model(ones(4).cuda()).mean().backward()"
    coverage = project.rehearse(SETUP, script).fits().report["coverage"]
    assert coverage["steps_run"] + coverage["steps_skipped"] == 1000 > coverage["steps_run"]


@pytest.mark.parametrize(
    "is_late", ["3.77e5 <= number < 3.771e5", "int(float(number) / 1000) == 377", "numpy.isclose(number, 377_000)"]
)
@pytest.mark.parametrize(
    "call", ["schedules.length(number)", "holder.schedule.length(number)", "counter.next_length()"]
)
def test_late_step_is_run_that_a_helper_in_an_installed_package_decides_on(project, is_late, call):
    schedules = f"""
        import numpy
        def length(number):
            return 200_000 if {is_late} else 16
        class Schedule:
            count = 0
            def length(self, number):
                return length(number)
            def next_length(self):
                self.count += 1
                return length(self.count)
    """
    project.write("site-packages/schedules.py", schedules)
    script = f"""
        import sys, types
        sys.path.append("site-packages")
        import schedules
        holder, counter = types.SimpleNamespace(schedule=schedules.Schedule()), schedules.Schedule()
        for number in range(1_000_000):
            step({call})
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == "out_of_memory"
    assert outcome.report["steps_run"] < 100


def test_timer_ends_a_loop(project):
    script = """
        import threading
        threading.Timer(3600, (stop := threading.Event()).set).start()
        while not stop.is_set():
            step()
    """
    report = project.rehearse(SETUP, script).fits().report
    assert report["steps_run"] < 100
    assert report["skipped"]["training steps"] > 100_000


def test_steps_between_rare_lookups_in_a_table_are_skipped(project):
    script = """
        lengths = [TOO_LONG if at == 61 else 16 for at in range(100)]
        for number in range(100_000):
            step(lengths[number // 1000] if number % 1000 == 999 else 16)
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.failure["step"] == 62_000
    assert outcome.report["steps_run"] < 200  # three for each of the quotient's first 32 values


def test_steps_are_not_skipped_past_a_test_that_cannot_be_foretold(project):
    script = """
        import statistics
        for number in range(100_000):
            step(TOO_LONG if statistics.fmean([number, 0]) == 1050 else 16)
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.failure["step"] == 2101
    assert outcome.notes("cannot be foretold")


def test_mask_that_is_made_on_the_host_from_unknown_values_selects_all(project):
    script = """
        rows = torch.ones(400, 500, dtype=torch.long)
        scores = model(rows[:, 0].cuda()).detach().cpu().numpy().max(1)
        is_sure, is_long = scores > 50, rows.sum(1) > 500
        step(rows[{}])
    """
    outcome = project.rehearse(SETUP, script.format("is_sure"))
    assert outcome.verdict == "out_of_memory"
    assert outcome.notes("largest possible")
    project.rehearse(SETUP, script.format("is_long")).fits()


@pytest.mark.parametrize(
    "is_rare",
    [
        "random.gauss(0, 1) > 3.5",
        "numpy.random.beta(2, 2) < 0.02",
        "legacy.choice([0, 1], p=[0.999, 0.001])",
        "torch.bernoulli(torch.tensor(0.001))",
        "(torch.rand(8) < 0.0002).any()",
        "numpy.random.default_rng().normal(size=4).max() > 3.7",
        "torch.distributions.Categorical(torch.tensor([0.999, 0.001])).sample().item()",
    ],
)
def test_rare_draw_of_any_distribution_is_run(project, is_rare):
    loop = f"for _ in range(1_000_000):\n    step(TOO_LONG if {is_rare} else 16)"
    outcome = project.rehearse(SETUP, "import numpy\nlegacy = numpy.random.RandomState(0)\n", loop)
    assert outcome.verdict == "out_of_memory"
    assert outcome.report["steps_run"] < 100


# What sets each up, and how a step keeps its `piece`. Each holds at most SIZE.
BOUNDED = {
    "ring": ("ring = [None] * SIZE", "ring[number % SIZE] = piece"),
    "queue": ("import queue; last = queue.Queue(SIZE)", "last.full() and last.get(); last.put(piece)"),
    "window": ("last = {}", "last[number] = piece; number >= SIZE and last.pop(number - SIZE)"),
    "by a drawn length": ("masks = {}", "masks[random.randint(0, SIZE)] = piece"),
    "least recently used": (
        "import collections; last = collections.OrderedDict()",
        "last[random.randrange(10**9)] = piece; len(last) > SIZE and last.popitem(False); [*last.values()]",
    ),
    "lru_cache": ("import functools; kept = functools.lru_cache(SIZE)(lambda number: piece)", "kept(number)"),
    "sorted by draws": (
        "import bisect; best = []",
        "bisect.insort(best, (random.random(), piece), key=lambda pair: pair[0]); len(best) > SIZE and best.pop()",
    ),
}


@pytest.mark.parametrize(
    ("kind", "size", "verdict"), [*((kind, 200, "fits") for kind in BOUNDED), ("ring", 2000, "out_of_memory")]
)
def test_bank_with_a_limit_grows_to_it_and_no_further(project, kind, size, verdict):
    start, keep = BOUNDED[kind]
    loop = f"for number in range(50_000):\n    step()\n    piece = torch.empty(1 << 18, device='cuda')\n    {keep}"
    outcome = project.rehearse(SETUP, f"SIZE = {size}\n{start}\n", loop)
    assert outcome.verdict == verdict
    assert outcome.peak_bytes > 200 << 20
    assert outcome.report["steps_run"] < 300


def test_what_a_jump_keeps_is_taken_though_the_loop_ends_at_random_right_after(project):
    outcome = project.rehearse(
        SETUP,
        """
        import itertools
        kept = []
        for episode in range(400):
            for _ in itertools.count():
                step()
                kept.append(torch.empty(1 << 15, device="cuda"))
                if random.random() < 0.02:
                    break
        """,
    )
    assert outcome.verdict == "out_of_memory"
    assert outcome.report["steps_run"] < 2000


def test_what_a_rare_step_leaves_and_the_next_frees_is_no_leak(project):
    outcome = project.rehearse(
        SETUP,
        """
        for number in range(1, 1_000_000):
            sample = None
            step()
            if number % 100 == 0:
                sample = torch.empty(1 << 20, device="cuda")
        """,
    )
    assert outcome.fits().report["steps_run"] < 40


def test_one_loop_through_sets_of_two_lengths_is_skipped_with_its_epochs(project):
    outcome = project.rehearse(
        SETUP,
        """
        lengths = [63, 113]
        def one_pass():
            which = at = 0
            for _ in range(sum(lengths)):
                step()
                at += 1
                if at >= lengths[which]:
                    which, at = which + 1, 0
        for epoch in range(3000):
            one_pass()
        """,
    )
    report = outcome.fits().report
    assert report["steps_run"] < 200
    assert report["steps_run"] + report["skipped"]["training steps"] == 3000 * 176


UNFOLLOWED = """
    import hashlib
    state = hashlib.md5()
    for _ in range(10_000):
        state.update(b"x")
        byte = state.digest()[0]
        step()
        step({})
"""


def test_sizes_that_vary_for_no_reason_that_is_followed_are_run_until_their_largest_comes_back(project):
    assert project.rehearse(SETUP, UNFOLLOWED.format("6000 + 400_000 // (byte + 1)")).failure
    outcome = project.rehearse(SETUP, UNFOLLOWED.format("9000 + 3000 * (byte % 4)"))
    assert outcome.notes("differ in size")
    assert outcome.fits().report["steps_run"] < 200


def test_dict_by_row_is_bounded_by_the_rows_and_has_them_all(project):
    script = """
        cache, loader = {}, DataLoader(range(4000), 8, shuffle=True)
        for epoch in range(50):
            for rows in loader:
                step()
                cache.update({row: torch.empty(1 << 14, device="cuda") for row in rows.tolist()})
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx(4000 << 16, rel=0.15)


def test_cache_by_name_is_full_after_the_first_shuffled_epoch(project):
    script = """
        cache, loader = {}, DataLoader([f"{at}_left.png" for at in range(4000)], 8, shuffle=True)
        for epoch in range(50):
            for names in loader:
                step()
                cache.update({name: torch.empty(1 << 14, device="cuda") for name in names if name not in cache})
    """
    assert project.rehearse(SETUP, script).fits().peak_bytes == pytest.approx(4000 << 16, rel=0.15)


def test_dict_by_name_has_its_true_size_afterwards(project):
    script = """
        import uuid
        features, labels = {}, {}
        for _ in range(5000):
            step()
            labels[name := f"{uuid.uuid4()}.png"] = 0
            features[name] = torch.empty(1 << 10, device="cuda")
        assert len(torch.stack(list(features.values()))) == len([labels[name] for name in features]) == 5000
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_listing_shows_the_checkpoints_of_skipped_epochs_unless_they_were_removed(project):
    script = """
        import glob
        for epoch in range(200):
            for _ in range(1000):
                step()
            torch.save(epoch, f"all{epoch:03}.pt"), torch.save(epoch, f"last{epoch:03}.pt")
            for old in sorted(glob.glob("last*.pt"))[:-2]:
                os.remove(old)
        assert sorted(glob.glob("all*.pt")) == [f"all{epoch:03}.pt" for epoch in range(200)]
        assert len(glob.glob("last*.pt")) == 2
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 60


def test_logs_of_times_and_losses_neither_fail_nor_hold_up_the_script(project):
    script = """
        import datetime
        times, losses = {}, [0.0] * 200
        for epoch in range(200):
            for at in range(5000):
                step()
                times[number := epoch * 5000 + at] = time.time()
                if number > 100 and at % 100 == 0:
                    print(datetime.timedelta(seconds=int((1e6 - number) * 100 / (times[number] - times[number - 100]))))
            losses[epoch] = 0.5
            print(losses[epoch])
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 300


@pytest.mark.parametrize("place", ["number % 10_000", "random.randrange(10_000)"])
def test_full_replay_buffer_neither_grows_nor_shrinks_as_its_items_are_replaced(project, place):
    outcome = project.rehearse(
        SETUP,
        f"""
        buffer = []
        for number in range(200_000):
            step()
            transition = torch.empty(1 << 14, device="cuda"), number
            if len(buffer) < 10_000:
                buffer.append(transition)
            else:
                buffer[{place}] = transition
        assert torch.cuda.memory_allocated() > 10_000 << 16
        """,
    )
    assert outcome.fits().peak_bytes == pytest.approx(10_000 << 16, rel=0.05)


def test_sleep_in_a_step_takes_the_scripts_time_and_not_ours(project):
    script = """
        began, steps = time.time(), 0
        while time.time() - began < 100_000:
            time.sleep(100 if steps > 2 else 0)
            step()
            steps += 1
        assert steps == 1003, steps
    """
    project.rehearse(SETUP, script).fits()


def test_drawing_until_numbers_differ_ends(project):
    outcome = project.rehearse(
        SETUP,
        """
        for _ in range(20_000):
            negatives = set()
            while len(negatives) < 5:
                negatives.add(random.randint(0, 1000))
            step()
        """,
    )
    assert outcome.fits().report["steps_run"] < 500


@pytest.mark.parametrize(("elements", "verdict"), [(1 << 16, "fits"), (1 << 23, "out_of_memory")])
def test_tensors_in_reference_cycles_pile_up_until_the_collector_runs(project, elements, verdict):
    outcome = project.rehearse(
        SETUP,
        f"""
        for _ in range(100_000):
            record = [torch.empty({elements}, device="cuda")]
            record.append(record)
            step()
        """,
    )
    assert outcome.verdict == verdict
    assert outcome.notes("reference cycle")


def test_skipping_fails_no_script_that_rotates_checkpoints_or_keeps_a_dict_by_step(project):
    outcome = project.rehearse(
        SETUP,
        """
        import yaml
        losses = {}
        for number in range(1, 1_000_001):
            step()
            losses[number] = 0.5
            if number % 1000 == 0:
                torch.save({"step": number}, f"step{number}.pt")
                assert yaml.safe_load(yaml.safe_dump({"step": number})) == {"step": type(number)(number + 0)}
                if number > 1000:
                    os.remove(f"step{number - 1000}.pt")
        assert len(losses) == 1_000_000 and losses[777_777]
        assert type(torch.load("step1000000.pt")["step"]) is int
        """,
    )
    assert outcome.fits().report["steps_run"] < 100


def test_neither_an_inner_loop_nor_a_moving_average_hides_the_cycle(project):
    outcome = project.rehearse(
        SETUP,
        """
        mean, began = -1.0, time.time()
        for number in range(3_000_000):
            for _ in range(128):
                model(torch.ones(16, dtype=torch.long).cuda()).mean().backward()
            optimizer.step()
            seconds, began = time.time() - began, time.time()
            mean = 1 / seconds if mean == -1.0 else 0.9 * mean + 0.1 / seconds
        """,
    )
    assert outcome.fits().report["steps_run"] < 40


def test_run_without_epochs_fails_in_none(project):
    outcome = project.rehearse(
        SETUP,
        """
        number = 0
        while number < 5000:
            for _ in range(40):
                model(torch.ones(16, dtype=torch.long).cuda()).mean().backward()
            step(TOO_LONG if number == 2000 else 16)
            number += 1
        """,
    )
    assert (outcome.failure["step"], outcome.failure["epoch"]) == (2001, None)


def test_cache_that_has_filled_is_skipped_through(project):
    script = """
        cache = {}
        for number in range(200_000):
            if (key := number % 50) not in cache:
                cache[key] = torch.zeros(key + 1, device="cuda")
            step()
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 300


SLOW_STREAM = """
    def slowly(length):
        time.sleep(0.001)
        return torch.ones(length, dtype=torch.long)
    def batches():
        {}
    for batch in batches():
        step(batch)
"""
SHORT_READING = """
    from oomless.child.fastforward import sources
    sources._READING_SECONDS = 0.2
"""


@pytest.mark.parametrize(
    "body",
    [
        "for length in (16, 32, TOO_LONG, 16):\n            for _ in range(50_000): yield slowly(length)",
        "n = 0\n        while (n := n + 1) < 400_000: yield slowly(TOO_LONG if 300_000 < n < 320_000 else 16)",
    ],
    ids=["stages", "a counter"],
)
def test_late_stage_of_a_stream_that_is_too_long_to_read_is_found(project, body):
    assert project.rehearse(SETUP, SHORT_READING, SLOW_STREAM.format(body)).verdict == "out_of_memory"


def test_sampling_a_stream_fails_no_script_whose_index_wraps(project):
    script = """
        def batches(at=0):
            while True:
                time.sleep(0.001)
                yield torch.ones([16, 16][at // 20_000], dtype=torch.long)
                at = 0 if at == 39_999 else at + 1
        for _, batch in zip(range(100_000), batches()):
            step(batch)
    """
    project.rehearse(SETUP, SHORT_READING, script).fits()


def test_trainer_runs_few_batches_of_many_epochs(project):
    script = """
        import torch, transformers
        config = transformers.BertConfig(num_hidden_layers=4, hidden_size=48, vocab_size=100)
        model, calls = transformers.BertForSequenceClassification(config), open("calls.txt", "w")
        model.register_forward_pre_hook(lambda *_: print(file=calls, flush=True))
        rows = [{"input_ids": torch.ones(8, dtype=torch.long), "labels": 0}] * 1001
        arguments = transformers.TrainingArguments(
            "out", gradient_accumulation_steps=4, eval_strategy="epoch", logging_steps=10, report_to=[]
        )
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
        assert len(open("calls.txt").read()) < 80, len(open("calls.txt").read())
    """
    project.rehearse(script).fits()


def test_trainer_runs_the_step_at_which_a_pointer_in_a_buffer_is_largest(project):
    script = """
        import torch, transformers
        class Model(torch.nn.Linear):
            pointer = torch.zeros(1, dtype=torch.long, device="cuda")
            def forward(self, x):
                at = int(self.pointer)
                assert at < 4000
                self.pointer[0] = (at + 8) % 4000
                print("pointer", self.pointer.item())
                return {"loss": super().forward(x).sum()}
        arguments = transformers.TrainingArguments("out", max_steps=20_000, save_strategy="no", report_to=[])
        transformers.Trainer(Model(4, 4), arguments, train_dataset=[{"x": torch.ones(4)}] * 56_000).train()
    """
    outcome = project.rehearse(script).fits()
    assert outcome.report["steps_run"] < 100
    assert "pointer 3992" in outcome.log


def test_pointer_that_is_wrapped_in_place_stays_in_range(project):
    script = """
        pointer = torch.zeros((), dtype=torch.long, device="cuda")
        for _ in range(1_000_000):
            step()
            pointer += 8
            pointer %= 4096
        assert pointer.item() == 8_000_000 % 4096
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_crash_on_a_value_that_a_skip_left_behind_is_not_called_the_scripts_own(project):
    script = """
        import numpy
        seen = numpy.zeros(1)
        for _ in range(1_000_000):
            step()
            seen += 1
        assert seen[0] == 1_000_000
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == "inconclusive"
    assert "--full" in outcome.report["reason"]
    assert outcome.report["error"]["message"].startswith("AssertionError")


def test_trainer_skips_evaluations_on_several_sets(project):
    script = """
        import torch, transformers
        config = transformers.BertConfig(num_hidden_layers=2, hidden_size=48, vocab_size=100)
        rows = [{"input_ids": torch.ones(8, dtype=torch.long), "labels": 0}] * 1001
        arguments = transformers.TrainingArguments(
            "out", max_steps=50_000, eval_strategy="steps", eval_steps=100, save_strategy="no", report_to=[]
        )
        model, sets = transformers.BertForSequenceClassification(config), {"a": rows[:300], "b": rows}
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=sets).train()
    """
    assert project.rehearse(script).fits().report["steps_run"] < 100


def test_phases_of_one_loop_keep_their_own_counts(project):
    script = """
        history = {"train": [], "val": []}
        for epoch in range(60):
            for phase in ("train", "val"):
                for _ in range(3000 if phase == "train" else 400):
                    step() if phase == "train" else model(torch.ones(16, dtype=torch.long).cuda())
                history[phase].append(0.5)
        assert [len(losses) for losses in history.values()] == [60, 60]
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 60


def test_function_that_follows_a_counter_still_compiles_as_one_graph(project):
    script = """
        import math
        def scaled(tokens):
            return model(tokens) * math.sqrt(32) / float(tokens.shape[0])
        compiled = torch.compile(scaled, fullgraph=True, backend="eager")
        torch._dynamo.config.error_on_recompile = True
        for number in range(100_000):
            compiled(torch.ones(16, dtype=torch.long).cuda()).mean().backward()
    """
    project.rehearse(SETUP, script).fits()


def test_counters_that_reach_compiled_code_do_not_compile_it_anew(project):
    script = """
        class Scaled(nn.Module):
            def forward(self, tokens, number, rate):
                return model(tokens) * self.warmth * rate + number + later
        scaled = Scaled()
        compiled = torch.compile(scaled, fullgraph=True, backend="eager")
        for number in range(100_000):
            scaled.warmth, later = 1 - number / 1e5, number + 0.5
            rate = torch._as_tensor_fullprec(number / 7)
            compiled(torch.ones(8 + number % 20, dtype=torch.long).cuda(), number, rate).mean().backward()
            step(TOO_LONG if number == 77_777 else 16)
            assert rate.dtype == torch.float64 and torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4
    """
    assert project.rehearse(SETUP, script).verdict == "out_of_memory"


def test_size_without_a_bound_is_followed_out_of_the_function_that_uses_it(project):
    script = """
        def batch(length):
            return torch.ones(length, dtype=torch.long)
        duration = model(batch(16).cuda()).exp().sum()
        step(batch(int(duration * 1000)))
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == "inconclusive"
    assert "no known bound" in outcome.report["reason"]


def test_setting_of_an_object_that_was_handed_a_loss_is_believed(project):
    script = """
        import types
        helper = types.SimpleNamespace(processes=1, log=lambda value: None)
        for _ in range(100):
            step()
            loss = model(torch.ones(16, dtype=torch.long).cuda()).mean().item()
            helper.log(loss)
            if helper.processes > 1:
                model = model.module
    """
    project.rehearse(SETUP, script).fits()


def test_length_of_a_buffer_of_unknown_values_is_believed(project):
    script = """
        buffer = []
        for _ in range(1000):
            action = model(torch.ones(16, dtype=torch.long).cuda()).argmax().item()
            buffer.append(action)
            if len(buffer) >= 128:
                step(len(random.sample(buffer, 128)))
    """
    project.rehearse(SETUP, script).fits()


def test_steps_that_each_train_a_new_copy_of_the_model_are_skipped(project):
    script = """
        import copy
        for _ in range(100_000):
            learner = copy.deepcopy(model)
            for _ in range(8):
                learner(torch.ones(16, dtype=torch.long).cuda()).mean().backward()
            optimizer.step()
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 100


def test_epochs_are_skipped_whose_generator_logs_the_time_left(project):
    script = """
        import collections
        def logged(loader):
            recent, start = collections.deque(maxlen=20), time.time()
            for at, batch in enumerate(loader):
                yield batch
                recent.append(time.time())
                if at % 10 == 0:
                    print(int((time.time() - start) / (at + 1) * (len(loader) - at)), "seconds left")
        loader = DataLoader(torch.ones(16_000, 4).long(), 4)
        for _ in range(300):
            for _, tokens in enumerate(logged(loader)):
                step(tokens)
    """
    assert project.rehearse(SETUP, script).fits().report["steps_run"] < 150


def test_without_numpy_all_steps_are_run_and_a_note_says_why(project):
    project.environment["PYTHONPATH"] = str(
        project.write("hidden/numpy.py", "raise ModuleNotFoundError('numpy')").parent
    )
    outcome = project.rehearse(SETUP, "for _ in range(500):\n    step()").fits()
    assert outcome.report["steps_run"] == 500
    assert outcome.notes("pip install numpy")
