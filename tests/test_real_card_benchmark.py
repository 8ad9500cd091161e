"""benchmarks/real_card, with the bare virtual GPU in a real card's place."""

import subprocess
import sys
from pathlib import Path

import pytest

from oomless.host.gpus.lookup import find_card
from oomless.host.run.environment import virtual_machine

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "real_card" / "run.py"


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
