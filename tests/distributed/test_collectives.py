"""Small values travel between ranks as they would, and no other value outlives a collective."""

import pytest

EVERY_COLLECTIVE = """
    import sys, torch, torch.distributed as dist
    from oomless.child.device import shadows

    dist.init_process_group(sys.argv[1])
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(rank)
    assert dist.get_backend() == sys.argv[1]

    def mine():
        return torch.tensor([rank + 1, 10 * (rank + 1)], device="cuda")

    def blank(count=2):
        return torch.empty(count, dtype=torch.int64, device="cuda")

    dist.barrier()
    dist.all_reduce(total := mine())
    assert total.tolist() == [3, 30]
    dist.all_reduce(most := mine(), dist.ReduceOp.MAX, async_op=True).wait()
    assert most.tolist() == [2, 20]
    dist.reduce(at_root := mine(), dst=1)
    assert rank == 0 or at_root.tolist() == [3, 30]
    dist.broadcast(sent := mine(), src=1)
    assert sent.tolist() == [2, 20]
    dist.all_gather(parts := [blank(), blank()], mine())
    assert [part.tolist() for part in parts] == [[1, 10], [2, 20]]
    dist.all_gather_into_tensor(joined := blank(4), mine())
    assert joined.tolist() == [1, 10, 2, 20]
    dist.gather(mine(), parts := [blank(), blank()] if rank == 0 else None)
    assert rank or [part.tolist() for part in parts] == [[1, 10], [2, 20]]
    dist.scatter(part := blank(), [mine(), mine() + 5] if rank == 0 else None)
    assert part.tolist() == [[1, 10], [6, 15]][rank]
    dist.reduce_scatter_tensor(share := blank(1), mine())
    assert share.tolist() == [[3], [30]][rank]
    dist.reduce_scatter(share := blank(1), list(mine().split(1)))
    assert share.tolist() == [[3], [30]][rank]
    dist.all_to_all_single(swapped := blank(), mine())
    assert swapped.tolist() == [[1, 2], [10, 20]][rank]
    dist.all_gather_object(objects := [None, None], {"rank": "x" * (5_000_000 * rank + 1)})
    assert [len(item["rank"]) for item in objects] == [1, 5_000_001]
    dist.broadcast_object_list(objects := [f"from {rank}", rank])
    assert objects == ["from 0", 0]
    dist.all_reduce(on_host := mine().cpu(), group=dist.new_group(backend="gloo"))
    assert on_host.tolist() == [3, 30]
    from torch.distributed import _functional_collectives as functional
    total = functional.all_reduce(mine(), "sum", dist.group.WORLD).wait()
    assert total.tolist() == [3, 30] or (torch.__version__ < "2.10" and not shadows.is_known(total))
    assert functional.all_gather_tensor(mine(), 0, dist.group.WORLD).tolist() == [1, 10, 2, 20]

    mixed = torch.ones(2, 2, device="cuda")
    dist.all_reduce(mixed := mixed @ mixed if rank else mixed)
    assert not shadows.is_known(mixed)

    if "alike" not in sys.argv:
        letter = mine()
        dist.send(letter, 1) if rank == 0 else dist.recv(letter, 0)
        assert letter.tolist() == [1, 10]
        both_ways = [dist.P2POp(dist.irecv, letter, 1 - rank), dist.P2POp(dist.isend, mine(), 1 - rank)]
        for work in dist.batch_isend_irecv(both_ways):
            work.wait()
        assert not shadows.is_known(letter)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        ("nccl", "all"),
        ("gloo", "all"),
        ("nccl", "alike"),
    ],
)
def test_each_collective_gives_true_values_or_none(job, backend, ranks):
    job.write("train.py", EVERY_COLLECTIVE)
    outcome = job.torchrun(2, backend, ranks, options=["--ranks", ranks]).fits()
    assert outcome.notes("NCCL's own buffers are an estimate") == (backend == "nccl")


def test_gloo_may_free_a_tensor_while_the_next_collective_starts(job):
    job.write(
        "train.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.ones(1, device="cuda")
        for _ in range(300):
            dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1), async_op=True)
        dist.barrier()
        """,
    )
    job.torchrun(2, options=["--ranks", "all", "--full", "--timeout", "60"]).fits()
