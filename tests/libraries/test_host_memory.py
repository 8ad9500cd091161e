"""The estimate of the real run's RAM."""

import pytest

GIB = 1 << 30


@pytest.mark.cold  # a fork's own reading leaves out the libraries that it has not touched
def test_ram_that_is_held_at_different_times_is_not_added_up(project):
    outcome = project.rehearse(
        """
        import resource, torch

        model = torch.nn.Linear(20_000, 20_000).cuda()  # 1.5 GiB, on the host until it moves
        model(torch.ones(2, 20_000, device="cuda")).sum().backward()
        print("resident", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        table = torch.ones(1 << 30, dtype=torch.uint8)
        """,
        gpu="t4",
    )
    resident_bytes = int(outcome.fits().log.split("resident")[1].split()[0])
    weights_and_driver_bytes = 4 * 20_000**2 + (500 << 20)
    assert outcome.report["peak"]["host_bytes"] == pytest.approx(resident_bytes + weights_and_driver_bytes, rel=0.05)


def test_outputs_of_skipped_batches_and_the_batches_of_workers_count_against_the_ram(project):
    outcome = project.rehearse(
        """
        import torch

        model = torch.nn.Linear(8, 4096).cuda()
        rows = torch.ones(1, 1 << 18).expand(320_000, -1)
        kept = []
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(rows, batch_size=32, num_workers=16):
                kept.append(model(batch[:, :8].cuda()).cpu().numpy())
        """,
        options=["--ram", "6GiB"],
    )
    assert outcome.report["findings"][0]["cause"] == "host-memory"
    assert outcome.report["skipped"]["evaluation batches"] > 9000
    outputs_bytes, workers_bytes = 320_000 * 4096 * 4, 16 * 3 * 32 << 20
    driver_bytes = 500 << 20
    assert 0 < outcome.report["peak"]["host_bytes"] - outputs_bytes - workers_bytes - driver_bytes < 1.5 * GIB
