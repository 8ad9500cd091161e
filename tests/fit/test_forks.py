"""A rehearsal that is forked after the imports must not differ from one that starts afresh."""

import ast
import contextlib
import subprocess
import sys
from dataclasses import replace

import pytest

from oomless.child import forking
from oomless.host.gpus import find_card
from oomless.host.request import call, target
from oomless.host.run.attempt import attempt
from oomless.host.run.launch import Runner

SCRIPT = """
    import os, sys
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    import torch
    import early

    assert open("kept.txt").read() == "the user's" and os.listdir("old") == ["a"] and not os.path.exists("new")
    assert open(early.NOTE).read() == "from the import"
    os.rename("old", "new"), os.remove(early.NOTE), open("kept.txt", "w").write("changed")
    if os.fork() == 0:
        __import__("time").sleep(600)
    weight = torch.ones(int(sys.argv[1]) << 18, device="cuda", requires_grad=True)
    weight.sum().backward()
    print(os.getppid(), torch.cuda.get_device_name(), file=sys.stderr)
    raise SystemExit(int(sys.argv[2]))
"""


@pytest.fixture
def rehearse(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("OOMLESS_CACHE", project.environment["OOMLESS_CACHE"])

    def rehearse(stage, *words, gpu="t4"):
        request = call.request_for(target.parse(["train.py", *map(str, words)]), gpu="t4")
        return attempt(stage, replace(request, card=find_card(gpu)), lambda event: None)

    return rehearse


def test_each_fork_has_fresh_files_an_empty_card_and_its_own_arguments(project, rehearse):
    project.write("train.py", SCRIPT)
    # A library, so that it is imported before the process waits.
    early = "import torch\ntorch.cuda.is_available()\nNOTE = 'note'\nopen(NOTE, 'w').write('from the import')\n"
    project.write("site-packages/early.py", early)
    project.write("kept.txt", "the user's")
    project.write("old/a", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(project.folder / "site-packages"))
        with contextlib.closing(Runner(may_fork=True)) as stage:
            runs = [rehearse(stage, 2000, 0, gpu="1GiB"), rehearse(stage, 100, 5), rehearse(stage, 200, 0, gpu="l4")]
        with contextlib.closing(Runner(may_fork=False)) as stage:
            afresh, _ = rehearse(stage, 200, 0, gpu="l4")
    assert [report.verdict for report, _ in runs] == ["out_of_memory", "error", "fits"]
    assert "exit status 5" in runs[1][0].error.message
    (parent, *first), (same_parent, *second) = (transcript.output_tail.split() for _, transcript in runs[1:])
    assert (parent, first, second) == (same_parent, ["Tesla", "T4"], ["L4"])
    forked = runs[-1][0]
    assert forked.peak.host_bytes == pytest.approx(afresh.peak.host_bytes, rel=0.25)
    assert replace(forked, peak=None) == replace(afresh, peak=None)
    assert sorted(path.name for path in project.folder.iterdir()) == ["kept.txt", "old", "site-packages", "train.py"]
    assert (project.folder / "kept.txt").read_text() == "the user's"


@pytest.mark.parametrize(
    ("library", "is_forked"),
    [
        ("torch.cuda.get_device_capability(); MIB = int(sys.argv[1])", True),
        ("MIB = int(sys.argv[1])", True),
        pytest.param("threading.Timer(1, int).start(); MIB = int(sys.argv[1])", False, marks=pytest.mark.compat),
    ],
)
def test_library_may_start_cuda_or_read_the_arguments_as_it_is_imported(
    project, rehearse, monkeypatch, library, is_forked
):
    project.write("site-packages/early.py", f"import sys, threading, torch\n{library}\n")
    use = "assert type(sys.argv) is list\nprint(os.getppid())\ntorch.ones(early.MIB << 18, device='cuda').sum()\n"
    project.write("train.py", "import early, os, sys, torch\n", use)
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "site-packages"))
    with contextlib.closing(Runner(may_fork=True)) as stage:
        runs = [rehearse(stage, 1), rehearse(stage, 20_000)]
    assert [report.verdict for report, _ in runs] == ["fits", "out_of_memory"]
    assert (runs[0][1].output_tail.split()[0] == runs[1][1].output_tail.split()[0]) == is_forked


def test_import_that_sets_openmp_to_work_does_not_hang_the_rehearsal(project):
    work = "torch.arange(1 << 20).float().sin()\n"
    project.write("site-packages/early.py", "import torch\ntorch.set_num_threads(2)\n", work)
    project.write("train.py", "import early, torch\n", work, "torch.ones(9, device='cuda').sum()\n")
    project.environment["PYTHONPATH"] = str(project.folder / "site-packages")
    project.check("--timeout", 60, "train.py").fits()


@pytest.mark.parametrize(
    ("start", "held"),
    [
        ("log = open('log', 'a'); noise = open('/dev/urandom', 'rb')", []),
        ("data = open(sys.executable, 'rb')", ["files"]),
        ("ends = os.pipe()", ["files"]),
        ("os.spawnlp(os.P_NOWAIT, 'true', 'true')", ["children"]),
        ("_thread.start_new_thread(time.sleep, (9,))", ["threads"]),
    ],
)
def test_what_a_fork_would_lose_or_share_is_noticed(tmp_path, start, held):
    code = (
        f"import _thread, os, sys, time; from oomless.child.process.fork_safety import *; {start}\n"
        "print(*['files'] * has_open_files(), *['children'] * has_children(), *['threads'] * has_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == held


@pytest.mark.parametrize(
    "line",
    [
        "size = int(sys.argv[1])",
        "first = argv[1]",
        "from sys import argv as words",
        "flags = parse()",
        "@hydra.main()\ndef main(): pass",
        "for x in y: pass",
    ],
)
def test_process_waits_before_whatever_may_differ_between_rehearsals(monkeypatch, line):
    monkeypatch.setattr(forking._server, "_folder", "anywhere")
    start = (
        "import os\nos.environ['A'] = os.path.join('a')\nwarnings.simplefilter('ignore')\ndef f(): g()\nimport torch\n"
    )
    statements = forking.with_waiting_point(ast.parse(start + line)).body
    assert [at for at, statement in enumerate(statements) if ".after_imports()" in ast.unparse(statement)] == [5]


def test_fork_that_has_read_the_keyboard_leaves_the_next_one_unsuspected(project):
    project.rehearse("import os\nos.read(0, 1)")
    outcome = project.rehearse("import time, torch\ntime.sleep(2.5)\ntorch.ones(9, device='cuda').sum()")
    assert outcome.verdict == "fits", outcome.summary
