"""Each script asserts its claims from inside a rehearsal."""

import pytest

SETUP = """
    import warnings
    import torch
    from torch import nn
    from torch.nn import functional as F

    def peak_of(work):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
"""


def test_convolutions_norms_rnns_and_transforms_run_on_nvidias_libraries(project):
    outcome = project.rehearse(
        SETUP,
        """
        images = torch.ones(8, 16, 128, 128, device="cuda", requires_grad=True)
        layer = nn.Conv2d(16, 16, 3, padding=1, bias=False).cuda()
        assert 3 <= peak_of(lambda: layer(images)) / images.nbytes < 3.1  # the result, and a copy of both
        assert "Cudnn" in nn.BatchNorm2d(16).cuda()(images).grad_fn.name()
        torch.backends.cudnn.benchmark = True
        nn.ConvTranspose2d(16, 4, 3).cuda()(images).sum().backward()
        nn.Conv3d(8, 4, 3).cuda()(images).sum().backward()
        grid = F.affine_grid(torch.ones(8, 2, 3, device="cuda"), images.shape, align_corners=True)
        F.grid_sample(images, grid, align_corners=True).sum().backward()

        # The reserves that cuDNN printed on a P100, in pytorch/pytorch#2895.
        steps = torch.ones(250, 100, 123, device="cuda")
        warnings.simplefilter("error")  # PyTorch warns if the weights do not lie where cuDNN says
        for kind, reserve_bytes in ((nn.LSTM, 736e6), (nn.GRU, 864e6)):
            network = kind(123, 320, 4).cuda()
            before = torch.cuda.memory_allocated()
            outputs = network(steps)[0]
            assert 1 <= (torch.cuda.memory_allocated() - before - outputs.nbytes) / reserve_bytes < 1.005
            outputs.sum().backward()
            del outputs
        network = nn.LSTM(123, 32, 2, bidirectional=True, dropout=0.2, proj_size=8).cuda()
        network(nn.utils.rnn.pack_padded_sequence(steps, torch.arange(100, 0, -1)))[0].data.sum().backward()
        nn.RNN(123, 32, bias=False).cuda()(steps)[0].sum().backward()
        warnings.simplefilter("default")

        lengths = torch.full((4,), 10, dtype=torch.int32, device="cuda")
        scores = torch.ones(50, 4, 20, device="cuda", requires_grad=True).log_softmax(2)
        F.ctc_loss(scores, lengths.repeat(10), lengths * 5, lengths).backward()
        sound, window = torch.ones(4, 16000, device="cuda"), torch.hann_window(400, device="cuda")
        assert torch.stft(sound, 400, window=window, return_complex=True).abs().shape == (4, 201, 161)
        assert (2 ** torch.arange(3, device="cuda")).tolist() == [1, 2, 4]
        """,
        gpu="t4",
    )
    assert outcome.fits().notes("cuDNN's workspaces")
    assert outcome.notes("cudnn.benchmark")


def test_convolution_with_no_room_for_its_workspace_goes_on_as_on_a_real_card(project):
    outcome = project.rehearse(
        SETUP, "nn.Conv2d(16, 16, 3).cuda()(torch.ones(64, 16, 256, 256, device='cuda')).sum().backward()"
    )
    assert outcome.fits().notes("slower algorithm")


def test_run_is_tight_without_room_for_its_rnns_workspace_twice(project):
    script = "nn.LSTM(64, 64).cuda()(torch.ones(1000, {}, 64, device='cuda'))"
    project.rehearse(SETUP, script.format(32)).fits()
    report = project.rehearse(SETUP, script.format(80)).report
    assert (report["verdict"], "RNN's workspace" in report["reason"]) == ("tight", True)
    assert "a safe margin takes" in report["findings"][0]["evidence"]


@pytest.mark.parametrize(
    ("gpu", "half", "bfloat"),
    [("t4", "Efficient", "Math"), ("a100-40gb", "Flash", "Flash"), ("h100", "Cudnn|Flash", "Cudnn|Flash")],
)
def test_attention_takes_the_kernel_that_the_card_would(project, gpu, half, bfloat):
    project.rehearse(
        SETUP,
        f"""
        import re
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def kernel(dtype):
            heads = torch.ones(2, 8, 1024, 64, device="cuda", dtype=dtype, requires_grad=True)
            result = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            peak_bytes, name = peak_of(result.sum().backward), result.grad_fn.name()
            assert (peak_bytes > 2 * 8 * 1024 * 1024 * 4) == ("Attention" not in name)  # only one keeps the scores
            return name if "Attention" in name else "Math"

        assert re.search("{half}", kernel(torch.float16))
        assert re.search("{bfloat}", kernel(torch.bfloat16))
        assert "Efficient" in kernel(torch.float32)
        if torch.cuda.get_device_capability() >= (8, 0):
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                assert "Cudnn" in kernel(torch.bfloat16)
        """,
        gpu=gpu,
    ).fits()
