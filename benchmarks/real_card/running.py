"""One case on the real card, or in a rehearsal. Both give readings by name, those of the whole run under `run`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cases import HERE, Case

from oomless.common.units import MIB
from oomless.host.gpus.lookup import find_card

PROBE = HERE / "probe.py"
OOMLESS = [sys.executable, "-m", "oomless"]
Readings = dict[str, dict]


def _readings_in(log: Path) -> Readings:
    lines = (line.partition("READINGS ")[2] for line in log.read_text(errors="replace").splitlines())
    return {name: readings for line in lines if line for name, readings in json.loads(line).items()}


@contextlib.contextmanager
def _folder(case: Case, python: str | None = None) -> Iterator[str]:
    """Checkpoints go with it. The real run needs weights, and a rehearsal only their config."""
    with tempfile.TemporaryDirectory() as folder:
        if "bert-base" in case.command:
            saved = "BertConfig()" if python else "BertModel(BertConfig())"
            program = f"from transformers import BertConfig, BertModel; {saved}.save_pretrained('bert-base')"
            subprocess.run([python or sys.executable, "-c", program], cwd=folder, check=True, capture_output=True)
        yield folder


def measured(case: Case, log: Path, gpu: str) -> Readings:
    command = [*OOMLESS, "run"] if case.is_guarded else [sys.executable]
    left_mib = case.is_crowded * (case.room_mib + find_card(gpu).context_bytes // MIB)
    command += [PROBE, str(0 if left_mib else case.room_mib), str(left_mib), *case.command]
    with _folder(case) as folder, log.open("w") as output:
        subprocess.run(command, cwd=folder, env=case.environment, stdout=output, stderr=output)
    return _readings_in(log)


def rehearsed(case: Case, log: Path, gpu: str, python: str) -> Readings:
    """Fast-forwarded, as a user's check is. The room is left by other processes."""
    card = find_card(gpu)
    command = [*OOMLESS, "check", "--no-verify", "--json", "-", "--gpu", gpu, "--python", python, "--log", log]
    if case.room_mib:
        command += ["--occupied", f"{(card.capacity_bytes - card.context_bytes) // MIB - case.room_mib}MiB"]
    command += ["--guard"] if case.is_guarded else []
    command += ["--full"] if case.group in ("Operators", "Lean Longformer") else []
    uncalibrated = case.environment | {"OOMLESS_CARDS": os.devnull}
    with _folder(case, python) as folder:
        done = subprocess.run([*command, *case.command], cwd=folder, env=uncalibrated, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    run = {
        "verdict": report["verdict"],
        **{f"{name}_mib": round((report["peak"][f"{name}_bytes"] or 0) / MIB, 1) for name in ("allocated", "reserved")},
        "ram_mib": (report["peak"]["host_bytes"] or 0) // MIB,
    }
    if report["failure"]:
        run["request_mib"] = round(report["failure"]["requested_bytes"] / MIB, 1)
    if report["verdict"] in ("error", "inconclusive"):
        run["reason"] = report["reason"] or report["error"]["message"]
    if report["time"]:
        run["step_seconds"] = round(report["time"]["step_seconds"], 5)
    return _readings_in(log) | {"run": run}
