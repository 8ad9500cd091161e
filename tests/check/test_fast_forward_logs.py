"""What a script has logged or saved in the steps that were skipped, when it comes back to that."""

import pytest
from small_loops import SETUP

LOGS = {
    "a list of steps": """
        steps = []
        for number in range(100_000):
            step()
            if number % 50 == 0:
                steps.append(number)
        assert steps == list(range(0, 100_000, 50))
    """,
    "records of epochs and batches": """
        records = []
        for epoch in range(300):
            for batch in range(400):
                step()
                records.append({"epoch": epoch, "batch": batch, "split": "train"})
        assert [(each["epoch"], each["batch"]) for each in records] == list(itertools.product(range(300), range(400)))
    """,
    "records with fields of their own": """
        import dataclasses
        Pair, Entry = collections.namedtuple("Pair", "step loss"), dataclasses.make_dataclass("Entry", ["step"])
        pairs, entries = [], []
        for number in range(100_000):
            step()
            pairs.append(Pair(number, 0.5)), entries.append(Entry(number))
        assert [each.step for each in pairs] == [each.step for each in entries] == list(range(100_000))
    """,
    "a dict by epoch and batch, and a list for each epoch": """
        by_both, by_epoch = {}, collections.defaultdict(list)
        for epoch in range(200):
            for batch in range(500):
                step()
                by_both[epoch, batch] = 0.5
                by_epoch[epoch].append(0.5)
        assert list(by_both) == list(itertools.product(range(200), range(500)))
        assert [len(by_epoch[epoch]) for epoch in range(200)] == [500] * 200
    """,
    "weights in safetensors": """
        from safetensors.torch import load_file, save_file
        for epoch in range(200):
            for _ in range(500):
                step()
            save_file(model.state_dict(), f"epoch{epoch}.safetensors")
        for epoch in range(180, 200):
            model.load_state_dict(load_file(f"epoch{epoch}.safetensors"))
    """,
    "labels, which do not count": """
        labels = []
        for number, (label,) in enumerate(DataLoader(TensorDataset(torch.arange(100_000) % 50))):
            step()
            labels.append((label.item(), number % 50))
        assert max(map(max, labels)) < 50
    """,
    "shards of outputs": """
        import pickle
        outputs, shards = [], 0
        for _ in range(50_000):
            outputs.append(model(ones(4).cuda()).sum().item())
            if len(outputs) == 500:
                with open(f"shard{shards:03}.pkl", "wb") as file:
                    pickle.dump(outputs, file)
                outputs, shards = [], shards + 1
        assert sum(len(pickle.load(open(f"shard{at:03}.pkl", "rb"))) for at in range(shards)) == 50_000
    """,
    "folders that are looked for": """
        import pathlib
        for number in range(1, 100_001):
            step()
            if number % 2000 == 0:
                assert not os.path.exists(f"at-{number}")
                os.mkdir(f"at-{number}"), pathlib.Path(f"at-{number}/state.json").write_text("{}")
        assert os.path.isdir("at-50000") and not os.path.exists("at-50001") and not os.path.exists("at-102000")
        assert pathlib.Path("at-70000/state.json").read_text() == "{}" and os.path.getsize("at-72000/state.json") == 2
    """,
    "data that is read until a file is missing": """
        for at in range(3):
            torch.save(at, f"data{at}.pt")
        for _ in range(100_000):
            step()
        try:
            torch.load("data3.pt")
        except FileNotFoundError:
            pass
        else:
            raise AssertionError
    """,
}


@pytest.mark.parametrize("code", LOGS.values(), ids=LOGS)
def test_script_finds_the_skipped_steps(project, code):
    assert project.rehearse(SETUP, code).fits().report["steps_run"] < 100


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("log.execute('select * from losses where step = 500000').fetchone()[0]", "inconclusive"),
        ("log.execute('select * from losses where step = 500000').fetchone().count(0)", "inconclusive"),
        ("log.execute()", "error"),
    ],
)
def test_crash_on_an_entry_that_a_skip_left_out_is_not_the_scripts(project, ending, verdict):
    script = """
        import sqlite3
        log = sqlite3.connect(":memory:")
        log.execute("create table losses (step)")
        for number in range(1_000_000):
            step()
            log.execute("insert into losses values (?)", (number,))
    """
    assert project.rehearse(SETUP, script, ending).verdict == verdict


def test_file_with_a_line_for_each_epoch_is_read_back_whole(project):
    script = """
        with open("log.txt", "w") as log:
            for epoch in range(20):
                for _ in range(100_000):
                    step()
                print(epoch, file=log)
        assert open("log.txt").read().split() == [str(epoch) for epoch in range(20)]
        step(TOO_LONG)
    """
    assert project.rehearse(SETUP, script).failure["steps_trained"] == 2_000_000


@pytest.mark.slow
def test_prediction_of_each_row_of_a_long_evaluation_is_found_by_name(project):
    script = """
        names, found = [f"{random.getrandbits(64):x}.png" for _ in range(4000)], {}
        deep = nn.Sequential(*[nn.GELU() for _ in range(100)], model[3])
        step()
        with torch.no_grad():
            for name in names:
                found[name] = deep(torch.ones(1024, device="cuda"))[0].item()
        assert len([found[name] for name in names]) == 4000
    """
    project.rehearse(SETUP, script).fits()


EMBEDDING = """
    import numpy as np
    random.seed(0)
    names = [f"{{random.getrandbits(64):016x}}" for _ in range({rows})]
    found, marks, file = {{}}, np.zeros(len(names), bool), open("found.bin", "wb")
    with torch.no_grad():
        for at, batch in enumerate(DataLoader(names, 64)):
            rows = model(ones(len(batch)).cuda()).cpu().numpy()
            {keep}
    file.close()
    corpus = torch.as_tensor({fetch}).cuda()
    corpus @ corpus.T
"""
WAYS_BACK = {
    "a file": ("rows.tofile(file)", "np.fromfile('found.bin', 'float32').reshape(-1, 32)"),
    "a dict by name": ("found.update(zip(batch, rows))", "np.stack(list(found.values()))"),
    "marks in an array": ("marks[at * 64 : at * 64 + 64] = True", "np.ones((len(names), 32), 'float32')[marks]"),
}


@pytest.mark.parametrize(("keep", "fetch"), WAYS_BACK.values(), ids=WAYS_BACK)
def test_results_that_come_back_to_the_card_have_all_rows(project, keep, fetch):
    outcome = project.rehearse(SETUP, EMBEDDING.format(rows=16_384, keep=keep, fetch=fetch))
    assert outcome.failure["requested_bytes"] == 16_384**2 * 4


def test_results_of_an_evaluation_that_is_too_long_to_run_are_inconclusive(project):
    script = """
        with open("found.bin", "wb") as file, torch.no_grad():
            for _ in range(5_000_000):
                model(ones(8).cuda()).cpu().numpy().tofile(file)
        torch.from_file("found.bin", size=os.path.getsize("found.bin") // 4).view(-1, 32).cuda()
    """
    outcome = project.rehearse(SETUP, script)
    assert outcome.verdict == "inconclusive"
    assert "batches that were run" in outcome.report["reason"]


def test_other_data_after_an_evaluation_brings_no_second_rehearsal(project):
    script = EMBEDDING.format(rows=16_384, keep="rows.tofile(file)", fetch="np.ones((1001, 32), 'float32')")
    assert project.rehearse(SETUP, script).fits().report["skipped"]["evaluation batches"] > 128
