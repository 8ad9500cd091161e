"""What doctor finds on machines that the virtual GPU is not."""

import os
import platform
import re
import subprocess
import sys

import nvml_library
import psutil
import pynvml
import pytest
from nvml_library import Device
from rich.console import Console
from schemas import validated

from oomless.common.units import GIB
from oomless.host.busy_card import against_the_card_now
from oomless.host.doctor import processes, terminal
from oomless.host.doctor.examine import examine
from oomless.records import as_json
from oomless.records.report import Gpu, Peak, Report, Verdict

NO_SUCH_PID = 1 << 30
NOT_AVAILABLE = (1 << 64) - 1


@pytest.fixture
def machine(monkeypatch):
    def install(*cards, **options):
        nvml_library.install(monkeypatch, *cards, **options)
        diagnosis = examine()
        validated(as_json.render(diagnosis))
        return diagnosis

    return install


@pytest.fixture
def sleeper():
    started = []

    def start(*words, program=sys.executable, **options):
        code = "print(flush=True); input()"
        process = subprocess.Popen(
            [program, "-c", code, *words], executable=sys.executable, stdin=-1, stdout=-1, **options
        )
        process.stdout.readline()
        started.append(process)
        return process.pid

    yield start
    for process in started:
        process.kill()
        process.communicate()


def shown(diagnosis):
    console = Console(width=200, color_system=None)
    with console.capture() as captured:
        console.print(terminal.render(diagnosis))
    return captured.get()


def warns(diagnosis, text):
    return any(text in warning for warning in diagnosis.warnings)


@pytest.mark.parametrize(
    ("value", "cuda_indices", "warning"),
    [
        ("2,0", [1, None, 0], None),
        (" 1 , 2", [None, 0, 1], None),
        ("0,2,-1,1", [0, None, 1], None),
        ("1,7,0", [None, 0, None], "'7' in CUDA_VISIBLE_DEVICES names no card"),
        ("cuda:0", [None] * 3, "'cuda:0'"),
        ('"0"', [None] * 3, "names no card"),
        ("", [None] * 3, "sees no card"),
        ("1,1", [None] * 3, "twice"),
        ("GPU-b,GPU-a1", [1, None, 0], None),
        ("GPU-a", [None] * 3, "names no card"),
        ("9" * 5000, [None] * 3, "names no card"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_visible_devices_are_read_as_cuda_reads_them(machine, value, cuda_indices, warning):
    diagnosis = machine(Device("GPU-a1"), Device("GPU-a2"), Device("GPU-b1"), CUDA_VISIBLE_DEVICES=value)
    assert [card.cuda_index for card in diagnosis.cards] == cuda_indices
    assert warns(diagnosis, warning) if warning else not diagnosis.warnings


def test_order_is_in_doubt_only_for_unlike_cards_chosen_by_number(machine):
    cards = Device("GPU-a"), Device("GPU-b", "NVIDIA A10")
    assert warns(machine(*cards, CUDA_VISIBLE_DEVICES="0"), "CUDA_DEVICE_ORDER=PCI_BUS_ID")
    assert not machine(*cards, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID").warnings
    assert not machine(*cards, CUDA_VISIBLE_DEVICES="GPU-b").warnings


def test_mig_instances_stand_in_place_of_their_card(machine, sleeper):
    parts = [Device("MIG-x", total=10 * GIB), Device("MIG-y", total=5 * GIB, used=GIB, compute={sleeper(): GIB})]
    card = Device("GPU-a", instances=parts)
    for value in ("MIG-y", "MIG-GPU-a/2/0", "MIG-y,MIG-x"):
        first, second = machine(card, CUDA_VISIBLE_DEVICES=value).cards
        assert (first.cuda_index, second.cuda_index, second.free_bytes, len(second.holders)) == (None, 0, 4 * GIB, 1)
    assert "GPU 0, MIG 2/0" in shown(machine(card))
    assert warns(machine(card), "one MIG instance")
    assert "no instance" in shown(machine(Device("GPU-a", instances=[])))


def test_from_driver_570_a_process_has_one_compute_instance_of_each_gpu_instance(machine):
    parts = [Device(f"MIG-{at}", gpu_instance=number) for at, number in enumerate((1, 1, 2))]
    card = Device("GPU-a", instances=parts)

    def marks(**options):
        return [each.cuda_index for each in machine(card, **options).cards]

    assert marks(driver="565.57.01") == [0, None, None]
    assert marks(driver="570.86.15") == [0, None, 1]
    assert marks(driver="570.86.15", CUDA_VISIBLE_DEVICES="MIG-2,MIG-1") == [None, 1, 0]
    assert marks(driver="570.86.15", CUDA_VISIBLE_DEVICES="1") == [None, None, 0]
    assert not machine(card, driver="570.86.15").warnings


def test_unified_memory_is_shown_as_the_machines(machine):
    diagnosis = machine(Device("GPU-a", "NVIDIA GB10", total=None))
    assert (diagnosis.cards[0].total_bytes, diagnosis.cards[0].error) == (psutil.virtual_memory().total, None)
    assert "no memory of its own" in shown(diagnosis)


def test_name_that_is_not_utf8_leaves_the_figures(machine):
    assert "NVIDIA GPU  16.0 GiB free" in shown(machine(Device("GPU-a", name="\udcf8\udc95\udca0\udc81")))


def test_desktop_does_not_take_an_exclusive_card(machine, sleeper):
    assert not machine(Device("GPU-a", used=GIB, graphics={sleeper(): GIB}, compute_mode=3)).warnings


def test_container_says_that_ids_are_hidden_and_looks_for_open_cards(machine, sleeper, monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "is_in_container", lambda: True)
    monkeypatch.setattr(processes, "DEVICE_FILE", re.compile(re.escape(str(tmp_path / "nvidia0"))))
    with open(tmp_path / "nvidia0", "w") as device_file:
        user = sleeper(pass_fds=[device_file.fileno()])
    namesake = sleeper()
    diagnosis = machine(Device("GPU-a", used=9 * GIB, compute={NO_SUCH_PID: 5 * GIB, namesake: GIB}))
    hidden, doubtful = diagnosis.cards[0].holders
    assert (hidden.kind, hidden.advice, diagnosis.cards[0].unlisted_bytes) == ("hidden", None, 3 * GIB)
    assert doubtful.advice.startswith("This process has not loaded CUDA")
    assert [suspect.pid for suspect in diagnosis.suspects] == [user]
    assert warns(diagnosis, "container")


def test_wsl_tells_no_sizes(machine, sleeper, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    diagnosis = machine(Device("GPU-a", used=6 * GIB, compute={sleeper(): NOT_AVAILABLE}))
    assert (diagnosis.cards[0].holders[0].used_bytes, diagnosis.cards[0].unlisted_bytes) == (None, 6 * GIB)
    assert "Task Manager" in shown(diagnosis)


def test_desktop_ray_worker_and_strangers_are_not_to_be_killed(machine, sleeper, monkeypatch):
    screen, worker, job = sleeper(), sleeper(program="ray::ImplicitFunc.train"), sleeper()
    card = Device("GPU-a", used=6 * GIB, compute={worker: 3 * GIB, job: 2 * GIB}, graphics={screen: GIB, job: 2 * GIB})
    holders = machine(card).cards[0].holders
    assert [holder.kind for holder in holders] == ["ray-worker", "process", "desktop"]
    assert ["kill" in holder.advice for holder in holders] == [False, True, False]
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert "kill" not in shown(machine(card))


def test_command_line_is_shown_as_text(machine, sleeper):
    text = shown(machine(Device("GPU-a", used=GIB, compute={sleeper("[red]x[/]\x1b[2J", "caf\udce9"): GIB})))
    assert "[red]x[/]" in text
    assert "\x1b" not in text


def test_lost_card_does_not_hide_the_others_and_a_freer_one_is_offered(machine, sleeper):
    busy = Device("GPU-a", used=15 * GIB, compute={sleeper(): 15 * GIB}, compute_mode=3)
    diagnosis = machine(busy, Device("GPU-b", is_lost=True), Device("GPU-c"))
    assert "cannot reach" in diagnosis.cards[1].error
    assert warns(diagnosis, "CUDA_VISIBLE_DEVICES=GPU-c")
    assert warns(diagnosis, "one process at a time")


def test_driver_that_does_not_answer_is_explained(machine):
    assert "Reboot" in machine(status=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH).reason
    assert "no NVIDIA driver" in machine(status=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND).reason
    assert "shows no card" in machine().reason


def test_fit_is_set_against_the_card_only_if_that_is_the_one_rehearsed(machine):
    machine(Device("GPU-a"), Device("GPU-b", used=9 * GIB), CUDA_VISIBLE_DEVICES="1")

    def now(name, allocated_gib, reserved_gib):
        report = Report(Verdict.FITS, Gpu(name, 15 * GIB, GIB // 2), Peak(allocated_gib * GIB, reserved_gib * GIB))
        return against_the_card_now(report, is_named=True).reason

    assert "but not GPU 1" in now("Tesla T4", 8, 9)
    assert "perhaps not GPU 1" in now("Tesla T4", 6, 9)
    assert now("Tesla T4", 5, 6) is None
    assert now("Tesla T4", 3, 14) is None  # nearly all is cache
    assert now("Tesla P100", 8, 9) is None
