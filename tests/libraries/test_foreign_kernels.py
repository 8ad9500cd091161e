"""Kernels that are not PyTorch's own: bitsandbytes', Triton's and torchvision's."""

from oomless.child.integrations.triton_kernels import written_names


def test_quantised_layers_and_optimizers_take_their_true_sizes(project):
    outcome = project.rehearse(
        """
        import bitsandbytes as bnb, gc, torch
        from torch import nn

        WEIGHTS = 2048 * 2048

        def bytes_for_each_weight(make):
            gc.collect()
            before = torch.cuda.memory_allocated()
            kept = make()
            return round((torch.cuda.memory_allocated() - before) / WEIGHTS, 1), kept

        size, four = bytes_for_each_weight(lambda: bnb.nn.Linear4bit(2048, 2048, quant_type="nf4").cuda())
        assert size == 0.5
        size, eight = bytes_for_each_weight(
            lambda: bnb.nn.Linear8bitLt(2048, 2048, has_fp16_weights=False, threshold=6.0).cuda()
        )
        assert size == 1.0
        trained = nn.Linear(2048, 2048).half().cuda()
        nn.Sequential(trained, four, eight)(torch.ones(4, 128, 2048, device="cuda").half()).sum().backward()
        for kind, expected in ((bnb.optim.AdamW8bit, 2.0), (bnb.optim.PagedAdamW32bit, 0.0)):
            optimizer = kind(trained.parameters())
            assert bytes_for_each_weight(optimizer.step)[0] == expected
            torch.save(optimizer.state_dict(), "optimizer.pt")
            del optimizer
        """
    )
    assert outcome.fits().notes("outlying")
    assert outcome.notes("paged")


def test_what_a_foreign_kernel_writes_is_unknown_and_what_it_reads_stays_known(project):
    outcome = project.rehearse(
        """
        import torch, torchvision, triton
        import triton.language as tl
        from oomless.child.device.shadows import is_known

        @triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
        @triton.jit
        def count(labels, counts, BLOCK: tl.constexpr):
            at = counts + tl.load(labels + tl.arange(0, BLOCK))
            tl.atomic_add(at, 1)

        labels, counts = torch.arange(128, device="cuda"), torch.zeros(128, dtype=torch.int64, device="cuda")
        count[(1,)](labels, counts)
        assert is_known(labels) and not is_known(counts)

        boxes = torch.arange(400.0, device="cuda").view(100, 4)
        assert len(torchvision.ops.nms(boxes, boxes[:, 0], 0.5)) == 100
        """
    )
    outcome.fits()


def test_pointer_that_a_triton_kernel_hands_on_counts_as_written():
    source = """
def kernel(read, stored, moved, handed, described):
    moved += tl.program_id(0)
    tl.store(stored + tl.load(read), tl.load(read).to(tl.float32))
    tl.store(pointer=moved, value=1)
    helper(handed)
    described.store([0], 1)
"""
    assert written_names(source) >= {"stored", "moved", "handed", "described"}
    assert "read" not in written_names(source)
