"""Which card a check without --gpu rehearses. Names and sizes are those that real machines have shown in public."""

import subprocess
import types
import uuid

import nvml_library
import psutil
import pytest
from nvml_library import Device

from oomless.common.errors import OomlessError
from oomless.common.units import GIB, MIB
from oomless.host.busy_card import against_the_card_now
from oomless.host.doctor.examine import examine
from oomless.host.gpus import own_card, saved
from oomless.records.report import Gpu, Peak, Report, Verdict


def device(number, name, total_mib, prefix="GPU", **more):
    return Device(f"{prefix}-{uuid.UUID(int=number)}", name, total_mib and total_mib * MIB, **more)


RTX_3060 = device(1, "NVIDIA GeForce RTX 3060", 12_288, capability=(8, 6))
RTX_4090 = device(2, "NVIDIA GeForce RTX 4090", 24_564, capability=(8, 9))
SMALL_SLICE = device(3, "NVIDIA A100 80GB PCIe MIG 1g.10gb", 9_728, "MIG", processors=14)
LARGE_SLICE = device(4, "NVIDIA A100 80GB PCIe MIG 3g.40gb", 40_192, "MIG", processors=42)
SLICED = device(5, "NVIDIA A100 80GB PCIe", 81_920, capability=(8, 0), instances=[LARGE_SLICE, SMALL_SLICE])
SPARK = device(6, "NVIDIA GB10", None, capability=(12, 1))

# A libcuda that counts the cards whose numbers ORDER lists, and fails without it.
LIBCUDA = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return getenv("ORDER") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("ORDER")); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { uuid[15] = getenv("ORDER")[device] - '0'; return 0; }
"""


@pytest.fixture(scope="module")
def libcuda_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libcuda")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    return folder


@pytest.fixture
def card_of(monkeypatch, libcuda_folder):
    def read(*devices, gpus=1, **options):
        monkeypatch.delenv("ORDER", raising=False)
        nvml_library.install(monkeypatch, *devices, LD_LIBRARY_PATH=str(libcuda_folder), **options)
        return own_card(gpus)

    return read


@pytest.mark.parametrize(
    ("shown", "total_mib", "name", "capacity_mib"),
    [
        ("Tesla T4", 15_360, "Tesla T4", 14_912),
        ("Tesla T4", 16_384, "Tesla T4 no ECC", 15_936),
        ("NVIDIA A100-SXM4-40GB", 40_960, "A100 40GB", 40_339),
        ("NVIDIA RTX A6000", 46_068, "RTX A6000", 45_416),
        ("NVIDIA RTX A6000", 49_140, "RTX A6000 no ECC", 48_676),
        ("NVIDIA RTX A4000", 15_352, "RTX A4000", 14_961),
        ("NVIDIA RTX 6000 Ada Generation", 49_140, "RTX 6000 Ada no ECC", 48_622),
        ("NVIDIA GeForce RTX 4090", 23_028, "RTX 4090 ECC", 22_548),
        ("NVIDIA GeForce RTX 4060 Ti", 8_188, "NVIDIA GeForce RTX 4060 Ti", 7_942),
    ],
)
def test_name_and_total_tell_the_card_and_its_ecc(card_of, shown, total_mib, name, capacity_mib):
    card = card_of(device(1, shown, total_mib))
    assert (card.name, card.capacity_bytes // MIB) == (name, capacity_mib)
    assert not any("ECC was taken" in caveat for caveat in card.caveats)


def test_what_the_driver_keeps_is_not_offered(card_of):
    assert card_of(device(1, "Tesla T4", 15_360, reserved=600 * MIB)).capacity_bytes == 14_760 * MIB


@pytest.mark.parametrize("visible", [{}, {"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": SMALL_SLICE.uuid}])
def test_mig_slice_is_not_the_whole_card(card_of, visible):
    card = card_of(SLICED, **visible)
    assert (card.name, card.compute_capability, card.processors) == (SMALL_SLICE.name, "8.0", 14)
    assert 9_400 * MIB < card.capacity_bytes <= 9_728 * MIB
    assert card.rates is None


def test_cuda_tells_which_slice_comes_first(card_of):
    assert card_of(SLICED, driver="570.86.15", ORDER="43").name == LARGE_SLICE.name


def test_mig_without_an_instance_is_no_card(card_of):
    with pytest.raises(OomlessError, match="MIG is on, and no instance is yours"):
        card_of(device(5, "NVIDIA A100 80GB PCIe", 81_920, instances=[]))


def test_mixed_cards_are_counted_as_cuda_counts_them(card_of):
    assert card_of(RTX_3060, RTX_4090, CUDA_VISIBLE_DEVICES="1", ORDER="1").name == "RTX 3060 12GB"
    assert card_of(RTX_3060, RTX_4090, ORDER="21").name == "RTX 4090"
    assert [card.cuda_index for card in examine().cards] == [1, 0]
    assert card_of(RTX_3060, RTX_4090, ORDER="21", gpus=2).name == "RTX 3060 12GB"
    assert card_of(RTX_3060, RTX_4090, CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID").name == "RTX 4090"
    assert card_of(RTX_3060, RTX_4090, CUDA_VISIBLE_DEVICES=RTX_4090.uuid).name == "RTX 4090"


def test_without_cudas_order_the_smallest_is_rehearsed(card_of):
    card = card_of(RTX_3060, RTX_4090, CUDA_VISIBLE_DEVICES="1")
    assert card.name == "RTX 3060 12GB"
    assert "CUDA did not tell which comes first" in card.caveats[-1]


def test_unified_memory_is_what_other_programs_leave_and_holds_the_scripts_ram_too(card_of, monkeypatch):
    ram = types.SimpleNamespace(total=127_600_748 * 1024, available=118_566_368 * 1024)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    card = card_of(SPARK)
    assert (card.name, card.compute_capability, card.capacity_bytes) == ("NVIDIA GB10", "12.1", ram.available)
    assert "no memory of its own" in card.caveats[-1]

    def reason(host_gib):
        peak = Peak(100 * GIB, 100 * GIB, host_gib * GIB)
        report = Report(Verdict.FITS, Gpu(card.name, card.capacity_bytes, card.context_bytes), peak)
        return against_the_card_now(report, is_named=False).reason

    assert reason(5) is None
    assert "but not GPU 0 as it is now" in reason(20)


def test_card_whose_name_is_garbled_is_known_by_its_size(card_of):
    card = card_of(device(1, "\udcf8\udc95\udca0\udc81", 24_576, capability=(8, 6)), driver="555.85")
    assert (card.compute_capability, card.capacity_bytes // MIB) == ("8.6", 23_838)


@pytest.mark.parametrize(
    ("name", "total_mib", "capacity_mib"),
    [("Tesla T4", 15_360, 15_000), ("Quadro RTX 5000", 15_360, 15_000), (SMALL_SLICE.name, 9_728, 9_728)],
)
def test_machines_own_card_is_the_calibrated_one(card_of, name, total_mib, capacity_mib):
    saved.save(saved.Measured(name, "7.5", 40, capacity_mib * MIB, 333 * MIB, "2.14.1", "2026-03-01"))
    assert card_of(device(1, name, total_mib)).context_bytes == 333 * MIB


def test_check_reports_the_machines_card(card_of, project):
    card_of(device(1, "NVIDIA A100-SXM4-40GB", 40_960, capability=(8, 0)))
    project.write("train.py", "import torch\ntorch.ones(1, device='cuda')")
    assert project.run("check", "--json", "-", "train.py").fits().report["gpu"]["name"] == "A100 40GB"


@pytest.mark.parametrize(("devices", "variables"), [([], {}), ([RTX_3060], {"CUDA_VISIBLE_DEVICES": ""})])
def test_check_without_a_card_asks_for_one(monkeypatch, project, devices, variables):
    nvml_library.install(monkeypatch, *devices, **variables)
    project.write("train.py", "print(1)")
    outcome = project.run("check", "train.py")
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
    assert "shows no GPU" in outcome.stderr
