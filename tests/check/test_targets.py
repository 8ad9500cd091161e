"""Scripts, modules and commands; and what becomes of those that cannot be judged."""

import subprocess
import sys

import pytest

USE = """
    import sys, torch
    model = torch.nn.Linear(512, 512).cuda()
    for count in range(100_000):
        model(torch.ones(int(sys.argv[-1]), 512, device="cuda")).sum().backward()
"""
STEP = """
    import torch
    model = torch.nn.Linear(4, 4).cuda()
    loss = model(torch.ones(4, device="cuda")).sum()
    loss.backward()
"""


def test_all_that_follows_the_target_is_its_own(project):
    project.write("sub folder/helper.py", "")
    project.write("sub folder/train it.py", USE, "import helper\nprint(__name__, sys.argv)\n")
    outcome = project.check("sub folder/train it.py", "--gpu", "x", "--help", "--", "8").fits()
    assert "__main__ ['sub folder/train it.py', '--gpu', 'x', '--help', '--', '8']" in outcome.log


@pytest.mark.slow
def test_module_is_rehearsed(project):
    project.write("tuning/__init__.py", "")
    project.write("tuning/__main__.py", USE)
    assert project.check("-m", "tuning", "8").fits().report["skipped"]
    assert project.check("-m", "tuning", "1000000").failure["file"].endswith("__main__.py")


@pytest.mark.slow
def test_command_is_rehearsed_through_a_shell(project):
    project.write("train.py", USE, "open('done', 'w').write('yes')\n")
    project.write("job.sh", 'set -e\npython -u train.py 8\ntest "$(cat done)" = yes\npython train.py "$1" || true\n')
    project.check("--", "bash", "job.sh", "8").fits()
    assert project.check("--", "bash", "job.sh", "1000000").failure["line"] == 4


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("print(loss.item())\nraise ValueError('bad [bold]config')", "ValueError: bad [bold]config"),
        ("value = loss.item()\nprint(value, {}['lr'])", "KeyError: 'lr'"),
        ("value = loss.item()\nraise RuntimeError(f'stop at {value}')", "RuntimeError: stop at"),
        ("value = loss.item()\nprint(valeu, value)", "NameError"),
        ("torch.ones(2, 3, device='cuda') @ torch.ones(5, 7, device='cuda')", "shapes cannot be multiplied"),
        ("torch.nn.functional.nll_loss(loss.expand(1, 5), torch.tensor([5]).cuda())", "label 5 is outside 0 to 4"),
        ("for x in range(3):\n    model(", "SyntaxError"),
        ("print('no such flag')\nraise SystemExit(7)", "no such flag"),
    ],
)
def test_scripts_own_failure_shows_its_own_traceback(project, ending, shown):
    outcome = project.rehearse(STEP, ending)
    assert (outcome.status, outcome.verdict) == (2, "error")
    assert shown in outcome.stderr
    assert "oomless/" not in outcome.stderr


def test_assertion_on_a_multiple_of_a_score_is_taken_to_hold(project):
    project.rehearse(STEP, "score = loss.item()\ngain = score * 2\nassert gain > 5, 'did not learn'\n").fits()


def test_crash_on_a_made_up_value_is_not_blamed_on_the_script(project):
    outcome = project.rehearse(STEP, "grades = {7: 'good', 8: 'better'}\nprint(grades[round(loss.item())])\n")
    assert (outcome.status, outcome.verdict) == (3, "inconclusive")
    assert "does not compute" in outcome.report["reason"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("print('hello')", "never used the GPU"),
        ("import torch\ntorch.cuda.is_available(), torch.cuda.get_device_name()", "never used the GPU"),
        ("try:\n    input('name? ')\nexcept EOFError:\n    pass", "waits for input at train.py:2"),
        ("import sys\nsys.stdin.readline()", "waits for input"),
        (STEP + "    import os\n    os._exit(0)", "ended abruptly"),
        (STEP + "    import os\n    os.abort()", "signal 6"),
    ],
)
def test_script_that_proves_nothing_is_inconclusive(project, script, reason):
    outcome = project.rehearse(script)
    assert (outcome.status, outcome.verdict) == (3, "inconclusive")
    assert reason in outcome.report["reason"]


def test_script_that_never_ends_is_stopped_at_the_limit(project):
    outcome = project.rehearse("while True:\n    pass\n", options=["--timeout", "1"])
    assert outcome.verdict == "inconclusive"
    assert "--timeout" in outcome.report["reason"]


@pytest.mark.cold
def test_another_python_needs_no_oomless_of_its_own(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.folder / "env"], check=True)
    outcome = project.rehearse("import torch", options=["--python", "env"])
    assert outcome.status == 2
    assert "env/bin/python has no torch" in outcome.stderr
    project.write("torch.py", "class version:\n    cuda = None\n__version__ = '2.9.0+cpu'\n")
    outcome = project.check("--python", "env/bin/python", "train.py")
    assert outcome.status == 2
    assert "built without CUDA" in outcome.stderr
    assert "pip install" in outcome.stderr


@pytest.mark.slow
def test_job_whose_training_goes_through_srun_is_not_called_a_fit(project):
    project.write("prepare.py", "import torch\ntorch.ones(9, device='cuda').sum()\n")
    project.write("job.sh", "python prepare.py\nsrun python train.py\n")
    report = project.check("--", "bash", "job.sh").report
    assert report["verdict"] == "inconclusive"
    assert "`srun`" in report["reason"]
