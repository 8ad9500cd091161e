"""Each mapped function prints its name when it runs, so the output says what was computed."""

import os

import pytest
from stubs.mock_server import File, Repo

PRELUDE = """
        import os
        import datasets
        from datasets import Dataset, load_dataset, load_from_disk
        def lengths(name):
            return lambda rows: os.write(1, f"{name}\\n".encode()) and {"n": [len(text) for text in rows["text"]]}
        def show(rows, name, **options):
            print(list(rows.map(lengths(name), batched=True, **options)["n"]), flush=True)
"""


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"}


@pytest.mark.slow
def test_later_rehearsal_of_a_command_computes_nothing_again(machine, server):
    (machine.work / "rows.csv").write_text("text\na\nbb\n")
    server.repos["datasets/org/data"] = Repo({"train.csv": File(b"text\nccc\n")})
    script = f"""{PRELUDE}
        rows = load_dataset("csv", data_files="rows.csv", split="train", cache_dir="own-cache")
        print(os.stat(rows.cache_files[0]["filename"]).st_mtime_ns, flush=True)
        show(rows, "ran")
        show(rows, "ran", num_proc=2)
        show(rows.shuffle(seed=0).filter(lambda row: os.write(1, b"ran\\n") and row["text"] != "a"), "ran")
        show(Dataset.from_dict({{"text": ["dddd"]}}), "ran")
        show(Dataset.from_pandas(rows.to_pandas()), "ran", num_proc=2, desc="Counting")
        show(load_dataset("org/data", split="train"), "ran")
        Dataset.from_dict({{"text": ["eeeee"]}}).save_to_disk("saved")
        show(load_from_disk("saved"), "ran")
    """
    with machine.one_command():
        first = machine.rehearse(script, sandbox="off")
        results = [line for line in first if line != "ran"]
        assert "ran" in first
        assert results[1:] == ["[1, 2]", "[1, 2]", "[2]", "[4]", "[1, 2]", "[3]", "[5]"]
        assert machine.rehearse(script) == results
        assert server.downloads() == []
    assert not list((machine.cache / "mapped").iterdir())
    assert machine.rehearse(script, HF_HUB_OFFLINE="1") == first
    assert not [*machine.home.rglob("*.arrow"), *machine.work.rglob("cache-*.arrow")]


@pytest.mark.slow
def test_users_cache_is_read_and_left_alone(machine):
    (machine.work / "rows.csv").write_text("text\na\nbb\n")
    script = f"""{PRELUDE}
        rows = load_dataset("csv", data_files="rows.csv", split="train")
        show(rows, "one"), show(rows.shuffle(seed=1).sort("text"), "two", num_proc=2)
        import helper
        rows.map(helper.counted)
    """
    (machine.work / "helper.py").write_text(
        "def size(text): return int(0.5 * len(text))\n"
        "def counted(row): print('counted'); return {'n': [size(text) for text in row['text'].split() if text > '']}"
    )
    machine.really_run(script)
    before = files_in(machine.home)
    more = "    show(rows.shuffle(seed=2).sort('text'), 'new'), show(rows, 'one', load_from_cache_file=False)"
    assert machine.rehearse(script + more, sandbox="off") == ["[1, 2]", "[1, 2]", "new", "[1, 2]", "one", "[1, 2]"]
    assert files_in(machine.home) == before


def test_changed_data_or_code_never_gets_a_stale_result(machine):
    script = f"""{PRELUDE}
        import sys, helper, pyarrow
        helper.SCALE = int(os.environ["SCALE"])
        def generate():
            yield {{"text": open("word.txt").read()}}
        one = Dataset.from_dict({{"text": ["a"]}})
        for rows in (
            load_dataset("csv", data_files="rows.csv", split="train").map(lambda row: {{"n": len(row["text"])}}),
            Dataset.from_generator(generate).map(lambda row: {{"n": len(row["text"])}}),
            one.map(lambda row: {{"n": len(open("word.txt").read())}}),
            one.map(helper.edited),
            one.map(helper.scaled),
            one.map(lambda row: {{"n": int(sys.argv[1])}}),
            one.map(lambda row: {{"n": int(os.environ["SCALE"])}}),
            one.map(lambda row: {{"n": len(os.listdir("folder"))}}),
            one.map(lambda row: {{"n": pyarrow.OSFile("word.txt").size()}}),
            load_dataset("csv", data_files="one.csv", converters={{"n": helper.from_variable}}, split="train"),
        ):
            print(rows[0]["n"])
    """
    (machine.work / "one.csv").write_text("n\n0\n")
    (machine.work / "folder").mkdir()
    for n in (1, 2):
        (machine.work / f"folder/{n}").touch()
        (machine.work / "rows.csv").write_text("text\n" + "a" * n + "\n")
        os.utime(machine.work / "rows.csv", (1e9, 1e9))
        (machine.work / "word.txt").write_text("a" * n)
        helper = f"def edited(row): return {{'n': {n}}}\ndef scaled(row): return {{'n': SCALE}}\n"
        helper += "def from_variable(text): return int(__import__('os').environ['SCALE'])\n"
        (machine.work / "helper.py").write_text(helper)
        assert machine.rehearse_command([*machine.python(script), n], SCALE=str(n)) == [str(n)] * 10


@pytest.mark.slow
def test_one_command_tells_apart_its_arguments_and_the_calls_within_a_rehearsal(machine):
    script = f"""{PRELUDE}
        import sys
        def encode(row):
            print("ran")
            return {{"n": int(os.environ["N"]) * int(sys.argv[1])}}
        for os.environ["N"] in "12":
            print(Dataset.from_dict({{"text": ["a"]}}).map(encode)[0]["n"])
    """
    with machine.one_command():
        assert machine.rehearse_command([*machine.python(script), 1]) == ["ran", "1", "ran", "2"]
        assert machine.rehearse_command([*machine.python(script), 5]) == ["ran", "5", "ran", "10"]
        assert machine.rehearse_command([*machine.python(script), 1]) == ["1", "2"]


@pytest.mark.slow
def test_tainted_data_is_never_kept_and_needed_side_effects_still_happen(machine):
    script = f"""{PRELUDE}
        from oomless.child.process import taint
        rows = Dataset.from_dict({{"text": ["a", "bb"]}})
        seen = []
        rows.map(lambda row: seen.append(row["text"]) or row)
        print(*seen)
        def predict(row):
            taint.mark()
            return {{"n": "TAINTED"}}
        print(rows.map(predict, num_proc=2)[0]["n"], rows.map(predict)[0]["n"])
        rows.map(lambda row: {{"text": "TAINTED"}}).to_csv("made.csv")
        print(load_dataset("csv", data_files="made.csv", split="train").map(lambda row: row)[0]["text"])
    """
    (machine.work / "later.py").write_text("import datasets; datasets.load_dataset('csv', data_files='made.csv')")
    machine.python(script)
    with machine.one_command():
        for _ in range(2):
            assert machine.rehearse_job("python train.py && python later.py") == ["a bb", "TAINTED TAINTED", "TAINTED"]
        assert not [rows for rows in files_in(machine.cache).values() if b"TAINTED" in rows]


@pytest.mark.slow
def test_tokenizer_that_has_been_called_is_still_the_same_tokenizer(machine):
    script = f"""{PRELUDE}
        import tokenizers
        from transformers import PreTrainedTokenizerFast
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({{"a": 0, "b": 1}}, "a"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
        def tokenise(rows):
            print("ran")
            return tokenizer(rows["text"], padding="max_length", truncation=True, max_length=2)
        for side, text in (("right", "b"), ("right", "a"), ("left", "b")):
            tokenizer.padding_side = side
            print(Dataset.from_dict({{"text": [text]}}).map(tokenise, batched=True)[0]["input_ids"])
    """
    with machine.one_command():
        assert machine.rehearse(script) == ["ran", "[1, 0]", "ran", "[0, 0]", "ran", "[0, 1]"]
        assert machine.rehearse(script) == ["[1, 0]", "[0, 0]", "[0, 1]"]


@pytest.mark.slow
def test_killed_and_simultaneous_processes_leave_a_sound_cache(machine):
    (machine.work / "train.py").write_text("""if True:
        import os, signal, datasets
        def double(row):
            if row["n"] == 1500 and "KILL" in os.environ:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"n": 2 * row["n"]}
        print(sum(datasets.Dataset.from_dict({"n": range(2000)}).map(double)["n"]))
    """)
    job = "KILL=1 python train.py || echo $?; python train.py > a & python train.py; wait; cat a"
    with machine.one_command():
        for _ in range(2):
            assert machine.rehearse_job(job) == ["137", "3998000", "3998000"]
