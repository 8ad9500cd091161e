"""The driver, the values and the placeholder weights. Each script asserts its claims from inside a rehearsal."""

import os
import subprocess
import sys

import pytest
from rehearsals import MIB

from oomless.child import device

STEP = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = nn.Sequential(nn.Embedding(5000, 256), layer, nn.Linear(256, 5000)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(enabled=False)
    for size in (8, 3, 11):
        tokens = torch.randint(0, 5000, (size, 200)).cuda()
        with torch.autocast("cuda", torch.float16):
            logits = model(tokens)
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()) + logits.mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("peak", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
"""


def peaks(output):
    return [[int(word) for word in line.split()[1:]] for line in output.splitlines() if line.startswith("peak")]


def test_observing_does_not_change_what_pytorch_allocates(project):
    outcome = project.rehearse(STEP, gpu="t4").fits()
    card = {"CAPACITY_BYTES": 14912 * MIB, "SM": 75, "PROCESSORS": 40}
    bare = {f"OOMLESS_GPU_{name}": str(value) for name, value in card.items()}
    bare |= {"LD_PRELOAD": str(device.LIBRARY), "TORCH_DISABLE_NATIVE_JIT": "1"}
    # Like a rehearsal, it ends without tearing PyTorch down, where autograd's thread can race with Python's end.
    program = "import os, runpy; runpy.run_path('train.py'); os._exit(0)"
    alone = subprocess.run(
        [sys.executable, "-u", "-c", program], cwd=project.folder, env=os.environ | bare, capture_output=True, text=True
    )
    assert alone.returncode == 0, alone.stderr
    assert len(peaks(alone.stdout)) == 3
    for observed, unobserved in zip(peaks(outcome.log), peaks(alone.stdout), strict=True):
        assert observed == pytest.approx(unobserved, rel=0.001)
    assert outcome.peak_bytes == max(allocated for allocated, _ in peaks(outcome.log))


def test_host_memory_is_not_taken_for_the_cards_under_an_unlimited_stack(project):
    """Clusters often set that, and Linux then maps memory at far lower addresses."""
    project.write(
        "pinned.py",
        """
        import torch

        assert torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True).is_pinned()
        torch.nn.Linear(8, 8).cuda()(torch.ones(8, device="cuda")).sum().backward()
        """,
    )
    project.check("--", "bash", "-c", "ulimit -s unlimited; python pinned.py").fits()


def test_card_answers_as_the_catalogue_says(project):
    project.rehearse(
        """
        import torch

        card = torch.cuda.get_device_properties(0)
        assert (card.name, card.major, card.minor, card.multi_processor_count) == ("Tesla T4", 7, 5, 40)
        assert torch.cuda.device_count() == 1
        assert torch.cuda.mem_get_info() == ((14912 - 141 - 1024) << 20, 14912 << 20)
        block = torch.ones(100 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.mem_get_info()[0] == (14912 - 141 - 1024 - 100) << 20
        del block
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == (14912 - 141 - 1024) << 20
        """,
        options=["--occupied", "1GiB"],
        gpu="t4",
    ).fits()


def test_small_tensors_have_the_values_that_the_cpu_gives(project):
    project.rehearse(
        """
        import random
        import torch
        import torch.nn.functional as F

        def assign(x):
            y = x.clone(); y[y > 2] = 0; y[0] += 1; y[:, -1] = torch.arange(len(y), device=y.device)
            return y

        def through_a_huge_mask(x):
            row = x.flatten()[:1].expand(600) + torch.arange(600, device=x.device)
            mask = torch.where((row[:, None] > 3) & (row[None, :] % 2 == 0), 0.0, -1.0).half()
            corner = mask[:5, :6]
            corner[1] = 9
            return mask[1:7, :9].long()

        OPS = [
            assign, through_a_huge_mask, lambda x: x * 2 + 1, lambda x: (x / 2).long(), lambda x: x.t(),
            lambda x: x.cumsum(0), lambda x: x.sort(dim=1).values, lambda x: F.pad(x, (1, 2), value=3),
            lambda x: torch.cat([x, x]), lambda x: (x > 1).nonzero(), lambda x: x.unique()[None], lambda x: x.tril(),
            lambda x: x.masked_fill(x == 1, 7), lambda x: x[x.sum(1).argsort(stable=True)], lambda x: x[x >= 0][None],
            lambda x: x.half().clamp(max=4).long(), lambda x: F.one_hot(x.abs()[0] % 5), lambda x: x.flip(0)[::2],
            lambda x: torch.bincount(x.abs().flatten() % 9)[None], lambda x: x.clone().add_(x).sub_(1),
            lambda x: x.repeat_interleave(x.abs()[:, 0] % 2 + 1, dim=0), lambda x: torch.add(x, 1, out=x.new_empty(0)),
            lambda x: x.new_zeros(x.shape).scatter_(1, x.abs() % x.shape[1], 1), lambda x: (x > 0) & True | (x < -1),
        ]
        random.seed(0)
        for _ in range(100):
            host = torch.randint(0, 5, (random.randint(1, 6), random.randint(1, 6)))
            card = host.cuda()
            for op in random.choices(OPS, k=5):
                if host.numel():
                    host, card = op(host).long(), op(card).long()
                    assert card.tolist() == host.tolist(), OPS.index(op)
                    assert torch.equal(card, host.cuda())
        """
    ).fits()


def test_unknown_values_spread_and_are_taken_to_be_finite(project):
    project.rehearse(
        """
        import torch
        from oomless.child.device.shadows import is_known

        known = torch.ones(4, 4, device="cuda")
        unknown = known @ known
        assert is_known(known) and not is_known(unknown) and not is_known(unknown + known)
        assert not is_known(torch.ones(1 << 20, device="cuda")) and not is_known(torch.empty(3, device="cuda"))
        alias = known[0]
        known[1] = unknown[1]
        assert not is_known(alias)
        assert unknown.isfinite().all() and not unknown.isnan().any() and not unknown.isinf().any()
        assert len(unknown[unknown > 0]) == 16

        weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
        optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.state and scaler.get_scale() == 65536
        """
    ).fits()


def test_weights_take_neither_ram_nor_disk_and_small_tensors_survive(project):
    outcome = project.rehearse(
        """
        import os, resource
        import torch
        from safetensors.torch import load_file, save_file

        model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(16)))
        model.register_buffer("steps", torch.arange(5))
        model.half().cuda()
        torch.save(model.state_dict(), "model.pt")
        save_file(model.state_dict(), "model.safetensors")
        loaders = {"model.pt": lambda path: torch.load(path, map_location="cpu"), "model.safetensors": load_file}
        for path, load in loaders.items():
            assert os.stat(path).st_size > 8 << 30 and os.stat(path).st_blocks * 512 < 50 << 20
            state = load(path)
            assert state["steps"].tolist() == [0, 1, 2, 3, 4]
            model.cpu().float().load_state_dict(state)
        model[0].cuda()(torch.ones(16384, device="cuda"))
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
        """,
        gpu="t4",
    )
    assert outcome.fits().report["peak"]["host_bytes"] > 16 << 30


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("x = torch.eye(9).to_sparse_csr().cuda(); x @ x", "cusparseSpGEMM_createDescr"),
        ("ctypes.CDLL(None).cudaMallocManaged(ctypes.byref(ctypes.c_void_p()), 1 << 30, 1)", "cudaMallocManaged"),
    ],
)
def test_call_that_is_not_modelled_is_named_and_nothing_is_called_a_fit(project, line, call):
    outcome = project.rehearse(f"import ctypes, torch\ntorch.ones(8, device='cuda') + 1\n{line}\n")
    assert (outcome.status, outcome.verdict) == (3, "inconclusive")
    assert call in outcome.report["reason"]


def test_model_that_branches_on_its_own_output_is_inconclusive(project):
    outcome = project.rehearse(
        """
        import torch

        class Gate(torch.nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y.repeat(1000, 1) if (y > 0).any() else y

        Gate(4, 4).cuda()(torch.ones(2, 4, device="cuda")).sum().backward()
        """
    )
    assert outcome.verdict == "inconclusive"
    assert "Gate" in outcome.report["reason"]


def test_check_that_only_raises_or_warns_passes_and_casts_no_doubt(project):
    project.rehearse(
        """
        import torch, warnings

        class Careful(torch.nn.Linear):
            def forward(self, x, strict=False):
                y = super().forward(x)
                assert (y < 9).all()
                assert not (y > 9).any(), "too large"
                if not strict and not (y > -9).all():
                    raise ValueError(y)
                if not torch.jit.is_tracing() and (y > 9).any():
                    raise ValueError(y)
                if 0 in y:
                    text = f"a zero in {y}"
                    warnings.warn(text)
                return y

        warnings.simplefilter("error", UserWarning)
        Careful(4, 4).cuda()(torch.ones(2, 4, device="cuda")).sum().backward()
        """
    ).fits()


@pytest.mark.cold
def test_torch_that_is_too_old_is_refused_by_name(project):
    project.write("torch/__init__.py", "__version__ = '2.8.0'\nclass version: cuda = '12.8'\nclass library: pass\n")
    outcome = project.rehearse("import torch")
    assert outcome.status == 2
    assert "torch 2.8.0 is too old" in outcome.stderr
    assert "2.9 or later" in outcome.stderr


def test_pointer_query_stays_within_the_shorter_record_of_cuda_12():
    script = f"""
import ctypes
record = ctypes.create_string_buffer(b"x" * 200)
ctypes.CDLL({str(device.LIBRARY)!r}).cudaPointerGetAttributes(record, None)
assert record.raw[:200] == bytes(24) + b"x" * 176
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_checkpoint_larger_than_the_ram_is_opened(project):
    project.rehearse(
        """
        import json, torch
        from safetensors import safe_open

        size = 200 << 30
        entries = {"steps": ("U8", 0, 3), "weights": ("F8_E4M3", 3, size)}
        header = {k: {"dtype": t, "shape": [b - a], "data_offsets": [a, b]} for k, (t, a, b) in entries.items()}
        with open("huge.safetensors", "wb") as file:
            text = json.dumps(header).encode()
            file.write(len(text).to_bytes(8, "little") + text + bytes([4, 5, 6]))
            file.truncate(8 + len(text) + size)
        with safe_open("huge.safetensors", "pt") as opened:
            assert opened.get_tensor("steps").cuda().sum().item() == 15
        """
    ).fits()


def test_kernel_that_is_wrapped_twice_runs_while_a_dispatch_mode_is_switched_off(project):
    outcome = project.rehearse(
        """
        import torch
        from torch.utils._mode_utils import no_dispatch
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False), no_dispatch():
            padded = torch.nn.functional.pad(torch.ones(3, device="cuda"), (0, 1), value=5)
        print(padded.tolist())
        """
    )
    assert "[1.0, 1.0, 1.0, 5.0]" in outcome.fits().log
