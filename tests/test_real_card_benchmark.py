"""benchmarks/real_card: its runner, its committed readings, and the virtual GPU against those."""

import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from oomless.host.gpus.lookup import find_card
from oomless.host.run.environment import virtual_machine

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "benchmarks" / "real_card" / "run.py"
sys.path.append(str(SCRIPT.parent))
import comparison  # noqa: E402

READINGS = SCRIPT.parent / "results" / "h100-80gb-sxm"


def test_docs_show_the_committed_readings():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert [table for table in comparison.tables(comparison.pairs(READINGS)) if table not in page] == []


def test_no_run_that_ran_out_is_said_to_fit():
    verdicts = {pair.ours["run"]["verdict"] for pair in comparison.pairs(READINGS) if pair.ending == "ran out"}
    assert verdicts == {"out_of_memory"}


def rehearsed(name, folder):
    shutil.copy(READINGS / comparison.MEASURED, folder)
    subprocess.run([sys.executable, SCRIPT, "rehearse", name, "--results", folder], check=True, capture_output=True)
    (pair,) = comparison.pairs(folder)
    return pair


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most_under", "median", "exceptions"),
    [
        ("drawn.py recurrences 3", 0.1, 0.06, 0),
        ("drawn.py convolutions 2", 0.1, 0.02, 0.15),  # PyTorch does without these where there is no room
        ("operators.py counts", 0.02, 0, 0),
        ("operators.py small_matrices", 0.1, 0.01, 0),
    ],
)
def test_operators_take_what_they_took_on_an_h100(tmp_path, name, most_under, median, exceptions):
    errors = list(rehearsed(name, tmp_path).operator_errors())
    assert sum(error <= -most_under for error in errors) <= exceptions * len(errors)
    assert statistics.median(map(abs, errors)) <= median


@pytest.mark.slow
def test_gru_that_ran_out_on_an_h100_runs_out(tmp_path):
    pair = rehearsed("models.py gru, in 2,910 MiB", tmp_path)
    assert (pair.ending, pair.ours["run"]["verdict"]) == ("ran out", "out_of_memory")


@pytest.mark.slow
def test_measured_and_rehearsed_peaks_are_shown_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setenv("OOMLESS_CACHE", str(tmp_path / "cache"))

    def run(action, environment=None):
        command = [sys.executable, SCRIPT, action, "models.py lstm", "--results", tmp_path]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

    run("rehearse")
    assert run("show") == "No case has both readings.\n"
    run("measure", virtual_machine(find_card("h100-80gb-sxm"), tmp_path))
    name, ending, verdict, allocated, _ = run("show").splitlines()[-1].strip("| ").split(" | ")
    assert (name, ending, verdict) == ("`models.py lstm`", "ended", "fits")
    assert allocated.endswith("0.0%)")
