"""`check` says how long a run takes."""

import re

import pytest

LOOP = """
    import sys, torch
    from torch.utils.data import DataLoader, TensorDataset

    steps, width, dtype, evaluates = int(sys.argv[1]), 4096, getattr(torch, sys.argv[2]), "--evaluate" in sys.argv
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False, device="cuda") for _ in range(4))).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = torch.randn(8192, width, device="cuda", dtype=dtype)
    for step in range(steps):
        model(rows).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if evaluates and (step + 1) % 20 == 0:
            with torch.no_grad():
                for batch in range(30):
                    model(rows)
"""
PRODUCT_TFLOP = 2 * 8192 * 4096 * 4096 / 1e12

TRAINER = """
    import torch, transformers

    class Rows(torch.utils.data.Dataset):
        def __init__(self, count):
            self.count = count
        def __len__(self):
            return self.count
        def __getitem__(self, at):
            length = 512 if at == 77 else 64
            return {"input_ids": torch.ones(length, dtype=torch.long), "labels": 0}

    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "labels": torch.zeros(len(rows), dtype=torch.long)}

    config = transformers.BertConfig(num_hidden_layers=1, hidden_size=1536, vocab_size=100)
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=16, gradient_accumulation_steps=5, num_train_epochs=6, report_to=[],
        eval_strategy="steps", eval_steps=4, per_device_eval_batch_size=64, save_strategy="no",
    )
    model = transformers.BertForSequenceClassification(config)
    transformers.Trainer(model, arguments, collate, Rows(800), Rows(70)).train()
"""


def time_of(project, *arguments, gpu="a100-40gb"):
    return project.check(*arguments, gpu=gpu).fits().report["time"]


def test_large_products_take_what_the_cards_rate_allows(project):
    project.write("train.py", LOOP)
    time = time_of(project, "train.py", "10000", "bfloat16")
    # Four products forward, and seven back. An A100 peaks at 312 TFLOPS, and reaches 220 to 290.
    assert 11 * PRODUCT_TFLOP / 290 < time["step_seconds"] < 11 * PRODUCT_TFLOP / 200
    assert time["total_seconds"] == pytest.approx(10_000 * time["step_seconds"], rel=0.01)
    assert time["low_seconds"] < time["total_seconds"] < time["high_seconds"]
    assert 12 < time_of(project, "train.py", "10000", "float32")["step_seconds"] / time["step_seconds"] < 20


def test_evaluations_that_were_skipped_count_towards_the_total(project):
    project.write("train.py", LOOP)
    time = time_of(project, "train.py", "2000", "bfloat16", "--evaluate")
    products = 2000 * 11 + 100 * 30 * 4
    assert time["total_seconds"] == pytest.approx(time["step_seconds"] * products / 11, rel=0.05)


def test_a_trainers_skipped_steps_add_up_to_the_full_run(project):
    project.write("train.py", TRAINER)
    fast, full = project.check("train.py", gpu="t4").fits().report, time_of(project, "--full", "train.py", gpu="t4")
    assert fast["skipped"]
    assert fast["time"]["total_seconds"] == pytest.approx(full["total_seconds"], rel=0.05)
    # A step's time is that of a usual one. The long row, once in 50 batches, costs as much as eight of them.
    assert 0.85 < fast["time"]["step_seconds"] / full["step_seconds"] < 1


def test_the_terminal_gives_the_time_and_what_it_leaves_out(project):
    project.write("train.py", LOOP)
    shown = project.run("check", "--gpu", "t4", "train.py", "100000", "float16").stdout
    assert re.search(r"Time +About \d h( \d0 min)? \(\d h.* to \d+ h.*\), 0\.\d+ s a step\n", shown), shown
    assert "leaves out starting up, loading data and saving" in shown


def test_no_time_for_a_card_of_unknown_speed_or_a_run_that_does_not_fit(project):
    project.write("train.py", LOOP)
    unknown = project.check("train.py", "10", "float16", gpu="8GiB").fits()
    assert unknown.report["time"] is None
    assert unknown.notes("no source for this card's speed")
    too_large = project.check("--occupied", "14GiB", "train.py", "10", "float32", gpu="t4")
    assert too_large.failure
    assert too_large.report["time"] is None


def test_data_parallel_shares_a_batch_between_the_cards(project):
    project.write(
        "train.py", LOOP.replace("    optimizer =", "    model = torch.nn.DataParallel(model)\n    optimizer =")
    )
    alone, shared = (time_of(project, "--gpus", gpus, "train.py", "4", "float32")["step_seconds"] for gpus in (1, 2))
    assert 0.5 <= shared / alone < 0.6
