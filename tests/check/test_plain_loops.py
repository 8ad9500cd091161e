"""Loops that the user wrote. A 1 GiB card has about 900 MiB to give."""

import pytest

SETUP = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    def network(width=256, depth=4):
        layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())]
        return nn.Sequential(nn.Embedding(100, width), *layers, nn.Linear(width, 100)).cuda()

    def loader(batches, length=128, **options):
        return DataLoader(TensorDataset(torch.ones(batches * 8, length, dtype=torch.long)), batch_size=8, **options)

    def step(tokens):
        loss = model(tokens.cuda()).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def padded(rows):
        return nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
"""


def test_steady_loop_is_skipped_and_has_the_peak_of_the_full_run(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        seen = 0
        for epoch in range(3):
            for at, (tokens,) in enumerate(loader(100, num_workers=2, shuffle=True)):
                step(tokens)
                seen += len(tokens)
            print("epoch", epoch, "ended at", at, "with", seen)
        """,
    )
    assert fast.fits().report["peak"]["reserved_bytes"] == full.report["peak"]["reserved_bytes"]
    assert fast.peak_bytes == full.peak_bytes
    assert fast.report["steps_run"] < 20
    assert fast.report["steps_run"] + fast.report["skipped"]["training steps"] == full.report["steps_run"] == 300
    project.check("train.py")
    assert "epoch 2 ended at 99 with 2400" in fast.log


@pytest.mark.slow
def test_leak_is_carried_to_the_step_at_which_the_full_run_fails(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        history = []
        for (tokens,) in loader(6000, length=32):
            outputs = model(tokens.cuda())
            outputs.mean().backward()
            optimizer.step()
            history.append(outputs)
        """,
        gpu="600MiB",
    )
    assert fast.finding["cause"] == "graph-retained"
    assert "history.append" in fast.source_at(fast.finding["site"])
    assert fast.failure["step"] == pytest.approx(full.failure["step"], rel=0.03)
    assert fast.report["steps_run"] < full.report["steps_run"] / 2


@pytest.mark.slow
def test_leak_that_is_cleared_each_epoch_is_not_added_up_over_epochs(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        for epoch in range(3):
            total = 0
            for (tokens,) in loader(400, length=80):
                step(tokens)
                total += model(tokens[:1].cuda()).mean()
        """,
        gpu="400MiB",
    )
    assert fast.fits().peak_bytes == pytest.approx(full.peak_bytes, rel=0.05)
    assert fast.report["skipped"]["training steps"] > 200


def test_graph_kept_by_a_running_total_is_found_in_a_loop_with_no_loader(project):
    outcome = project.rehearse(
        SETUP,
        """
        tokens = torch.ones(1, 8, dtype=torch.long)
        drift = 0
        for count in range(1_000_000):
            step(tokens)
            drift += model(tokens.cuda()).std()
        """,
    )
    assert outcome.finding["cause"] == "graph-retained"
    assert "drift +=" in outcome.source_at(outcome.finding["site"])
    assert outcome.failure["step"] > 10_000


def test_missing_no_grad_is_caught(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        def validate():
            model.eval()
            total = 0
            for (tokens,) in loader(400):
                total += model(tokens.cuda()).mean()
            return total.item()

        for epoch in range(2):
            model.train()
            for (tokens,) in loader(50):
                step(tokens)
            validate()
        """,
    )
    assert fast.finding["cause"] == "missing-no-grad"
    assert (fast.failure["phase"], fast.failure["step"]) == ("evaluate", full.failure["step"])
    assert "total +=" in fast.source_at(fast.failure)


@pytest.mark.parametrize(
    "keep", ["kept.append(outputs)", "kept = torch.cat([kept, outputs]) if len(kept) else outputs"]
)
@pytest.mark.slow
def test_outputs_joined_after_evaluation_count_twice(project, keep):
    fast, _ = project.rehearse_both_ways(
        SETUP,
        f"""
        kept = []
        with torch.no_grad():
            for (tokens,) in loader(5000, length=32):
                outputs = model(tokens.cuda())
                {keep}
        joined = torch.cat(list(kept)) if isinstance(kept, list) else kept
        """,
    )
    assert fast.finding["cause"] == "eval-accumulation"
    assert "kept" in fast.source_at(fast.finding["site"])
    assert fast.report["skipped"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_long_row_late_in_the_data_is_found(project, shuffle):
    outcome = project.rehearse(
        SETUP,
        f"""
        rows = [[1] * (20 + at % 30) for at in range(40_000)]
        rows[39_001] = [1] * 30_000
        for tokens in DataLoader(rows, batch_size=8, collate_fn=padded, shuffle={shuffle}):
            step(tokens)
        """,
    )
    assert outcome.finding["cause"] == "long-batch"
    assert "row 39,001" in outcome.finding["evidence"]
    assert shuffle or outcome.failure["step"] == 39_001 // 8 + 1


def test_long_row_beyond_the_last_step_is_no_failure(project):
    project.rehearse(
        SETUP,
        """
        rows = [[1] * 20] * 8000 + [[1] * 30_000] + [[1] * 20] * 100
        for at, tokens in enumerate(DataLoader(rows, batch_size=8, collate_fn=padded)):
            if at == 500:
                break
            step(tokens)
        """,
    ).fits()


LONG_ROW_SOURCES = {
    "made on demand": """
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 20_000
            def __getitem__(self, at): return [1] * (30_000 if at == 17_777 else 16)
        for tokens in DataLoader(Rows(), batch_size=8, collate_fn=padded):
            step(tokens)
    """,
    "streamed": """
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self): return ([1] * (30_000 if at == 7777 else 16) for at in range(9000))
        for tokens in DataLoader(Rows(), batch_size=8, collate_fn=padded):
            step(tokens)
    """,
    "taken with next": """
        batches = iter(DataLoader([[1] * 16] * 90_000 + [[1] * 30_000] * 9, batch_size=8, collate_fn=padded))
        for count in range(11_251):
            step(next(batches))
    """,
    "sliced by hand": """
        rows = [[1] * 16] * 3000 + [[1] * 30_000] + [[1] * 16] * 99
        for start in range(0, len(rows), 8):
            step(padded(rows[start : start + 8]))
    """,
    "a list of batches": """
        batches = [torch.ones(8, 30_000 if at == 4321 else 16, dtype=torch.long) for at in range(5000)]
        for tokens in batches:
            step(tokens)
    """,
}


@pytest.mark.parametrize("source", LONG_ROW_SOURCES)
def test_long_row_is_found_however_the_data_comes(project, source):
    assert project.rehearse(SETUP, LONG_ROW_SOURCES[source]).finding["cause"] == "long-batch"


@pytest.mark.parametrize("epochs", [8, pytest.param(3000, marks=pytest.mark.slow)])
def test_layers_unfrozen_in_a_later_epoch_are_seen(project, epochs):
    outcome = project.rehearse(
        SETUP,
        f"""
        model = network(width=512, depth=24)
        optimizer = torch.optim.AdamW(model.parameters())
        model[:-1].requires_grad_(False)
        for epoch in range({epochs}):
            if epoch == {epochs} * 3 // 4:
                model.requires_grad_(True)
            for (tokens,) in loader(100, length=3000):
                step(tokens)
        """,
    )
    assert outcome.finding["cause"] == "activations"
    assert "unfrozen" in outcome.finding["evidence"]
    assert outcome.failure["step"] == epochs * 3 // 4 * 100 + 1
    assert outcome.failure["epoch"] == epochs * 3 // 4 + 1


def test_branch_on_a_counter_is_reached_through_gradient_accumulation(project):
    outcome = project.rehearse(
        SETUP,
        """
        def evaluate():
            with torch.no_grad():
                model(torch.ones(1000, 1000, dtype=torch.long, device="cuda"))

        updates = 0
        for epoch in range(40):
            for at, (tokens,) in enumerate(loader(400, length=16)):
                model(tokens.cuda()).mean().backward()
                if (at + 1) % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    updates += 1
                    if updates % 3077 == 0:
                        evaluate()
        """,
    )
    assert outcome.finding["cause"] == "eval-batch"
    assert outcome.failure["steps_trained"] == 3077


def test_while_loop_is_brought_to_its_end(project):
    outcome = project.rehearse(
        SETUP,
        """
        def train(last):
            count = 0
            while True:
                if count % 2000 == 0:
                    torch.save(model.state_dict(), "latest.pt")
                step(torch.ones(8, 16, dtype=torch.long))
                count += 1
                if count > last:
                    break
            print("ended at", count)

        train(600_000)
        """,
    )
    assert outcome.fits().report["steps_run"] < 30
    assert "ended at 600001" in outcome.log


def test_no_early_stop_fires_on_a_made_up_score(project):
    outcome = project.rehearse(
        SETUP,
        """
        best, waited = 1.0, 0
        for epoch in range(8):
            for (tokens,) in loader(10, length=30_000 if epoch == 6 else 16):
                loss = step(tokens)
            score = loss.item()
            if score > best:
                best, waited = score, 0
            else:
                waited += 1
            if waited >= 2:
                break
        """,
    )
    assert outcome.failure["epoch"] == 7
    assert outcome.notes("taken to improve")


def test_model_left_on_the_card_is_named(project):
    outcome = project.rehearse(
        SETUP,
        """
        earlier = []
        for fold in range(3):
            model = network(width=2048, depth=6)
            optimizer = torch.optim.AdamW(model.parameters())
            for (tokens,) in loader(50, length=16):
                step(tokens)
            earlier.append(model)
            earlier.append(optimizer)
        """,
    )
    assert outcome.finding["cause"] == "search-leftover"
    assert "`earlier`" in outcome.finding["evidence"]


def test_checkpoint_left_on_the_card_is_named(project):
    script = """
        model = network(width=2048, depth=8)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        step(torch.ones(8, 16, dtype=torch.long))
        torch.save({{"model": model.state_dict(), "optimizer": optimizer.state_dict()}}, "last.pt")
        saved = torch.load("last.pt"{})
        model.load_state_dict(saved["model"])
        for (tokens,) in loader(50, length=400):
            step(tokens)
    """
    outcome = project.rehearse(SETUP, script.format(""))
    assert outcome.finding["cause"] == "resume-duplicate"
    assert "torch.load" in outcome.source_at(outcome.finding["site"])
    assert project.rehearse(SETUP, script.format(', map_location="cpu"')).verdict == "tight"


def test_script_that_counts_on_every_prediction_still_fits(project):
    project.rehearse(
        SETUP,
        """
        import numpy

        class Collector:
            def __init__(self): self.parts = {}
            def take(self, part): self.parts[len(self.parts)] = part

        collector, batches = Collector(), loader(100)
        with torch.no_grad():
            for (tokens,) in batches:
                collector.take(len(tokens))
                model(tokens.cuda())
        assert sum(collector.parts.values()) == len(batches.dataset)
        """,
    ).fits()


def test_loop_in_another_of_the_users_files_is_steered_too(project):
    project.write(
        "engine.py",
        """
        def train_one_epoch(step, batches):
            for at, (tokens,) in enumerate(batches):
                step(tokens.repeat(1, 2000) if at == 4000 else tokens)
        """,
    )
    outcome = project.rehearse(SETUP, "import engine\nengine.train_one_epoch(step, loader(5000, length=16))\n")
    assert outcome.failure["step"] == 4001
    assert outcome.report["steps_run"] < 20


@pytest.mark.parametrize("call", ["chores.maybe_grow(at, step)", "clock.tick(step)"])
def test_counter_tested_inside_a_helper_is_visited(project, call):
    project.write(
        "chores.py",
        """
        import torch

        def maybe_grow(number, step, every=3000):
            if number > 0 and number % every == 0:
                step(torch.ones(8, 30_000, dtype=torch.long))

        class Clock:
            ticks = -1
            def is_due(self):
                return self.ticks % 3000 == 0 and self.ticks > 0
            def tick(self, step):
                self.ticks += 1
                if self.is_due():
                    step(torch.ones(8, 30_000, dtype=torch.long))
        """,
    )
    outcome = project.rehearse(
        SETUP,
        f"""
        import chores
        clock = chores.Clock()
        for at, (tokens,) in enumerate(loader(5000, length=16)):
            step(tokens)
            {call}
        """,
    )
    assert outcome.failure["steps_trained"] == 3001
    assert outcome.report["steps_run"] < 30


def test_schedule_in_a_dict_is_followed(project):
    outcome = project.rehearse(
        SETUP,
        """
        lengths = {0: 16, 1500: 30_000, 1501: 16}
        for epoch in range(2000):
            for (tokens,) in loader(4, length=lengths.get(epoch, 16)):
                step(tokens)
        """,
    )
    assert outcome.failure["epoch"] == 1501


@pytest.mark.parametrize(
    "numbered",
    [
        "tqdm(enumerate(batches), total=5000)",
        "enumerate(tqdm(batches))",
        "zip(range(5000), batches)",
        "map(tuple, enumerate(batches))",
    ],
)
def test_branch_on_a_wrapped_count_is_never_missed(project, numbered):
    outcome = project.rehearse(
        SETUP,
        f"""
        from tqdm import tqdm
        batches = loader(5000, length=16)
        for at, (tokens,) in {numbered}:
            step(tokens.repeat(1, 2000) if at % 4000 == 3999 else tokens)
        """,
    )
    assert outcome.failure["step"] == 4000


def test_numbered_range_with_updates_by_hand_is_skipped(project):
    outcome = project.rehearse(
        """
        import torch

        model = torch.nn.Linear(8, 8).cuda()
        for batch, start in enumerate(range(0, 350_000, 35)):
            model.zero_grad()
            model(torch.ones(4, 8, device="cuda")).sum().backward()
            model.weight.data.add_(model.weight.grad, alpha=-0.1)
        assert (batch, start) == (9999, 349_965)
        """
    )
    assert outcome.fits().report["skipped"]["training steps"] > 9900


@pytest.mark.slow
def test_small_leak_is_not_swollen_by_a_batch_that_has_moved(project):
    fast, full = project.rehearse_both_ways(
        """
        import torch
        from torch import nn

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down, self.norm = nn.Linear(1024, 4096), nn.Linear(4096, 1024), nn.LayerNorm(1024)
            def forward(self, x):
                return x + self.down(torch.relu(self.up(self.norm(x))))

        model = nn.Sequential(*(Block() for _ in range(4)), nn.Linear(1024, 10)).cuda()
        optimizer, kept = torch.optim.AdamW(model.parameters()), []
        for epoch in range(3):
            for step in range(1000):
                x = torch.randn(8192, 1024, device="cuda")
                out = model(x)
                loss = out.square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kept.append(x[:512].clone())
            with torch.no_grad():
                for batch in range(20):
                    model(torch.randn(4096, 1024, device="cuda"))
        """,
        gpu="4GiB",
    )
    assert fast.failure["step"] == pytest.approx(full.failure["step"], rel=0.05)
