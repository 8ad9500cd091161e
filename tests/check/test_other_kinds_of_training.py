"""Adversarial training, distillation, detection, speech and reinforcement learning."""

import pytest
from rehearsals import MIB

NETS = """
    import collections, copy, random, torch
    from torch import nn

    def net(*widths):
        return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in zip(widths, widths[1:]))).cuda()
"""
GAN = """
    G, D = net(128, 512, 512, 64), net(64, 512, 1)
    average = copy.deepcopy(G).eval()
    for_G, for_D = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
    for step in range(1000):
        z = torch.randn(32, 128, device="cuda")
        for_D.zero_grad()
        D(G(z).detach()).mean().backward()
        for_D.step()
        for_G.zero_grad()
        D(G(z)).mean().backward()
        for_G.step()
        if step == 700:
            samples = {sampler}(torch.randn(300_000, 128, device="cuda"))
"""


@pytest.mark.parametrize("sampler", ["average", pytest.param("G.eval()", marks=pytest.mark.compat)])
def test_gan_that_samples_with_gradients_on_is_told_so_and_counts_one_step_a_batch(project, sampler):
    outcome = project.rehearse(NETS, GAN.format(sampler=sampler))
    assert [finding["cause"] for finding in outcome.report["findings"]] == ["missing-no-grad", "activations"]
    assert "samples =" in outcome.source_at(outcome.finding["site"])
    assert outcome.failure["step"] == 702


@pytest.mark.compat
def test_teacher_is_blamed_for_its_graph_when_the_student_runs_out(project):
    outcome = project.rehearse(
        NETS,
        """
        teacher, student = net(*[512] * 8), net(*[512] * 8)
        optimizer = torch.optim.SGD(student.parameters())
        for x in [torch.ones(40_000, 512)] * 3:
            wanted = teacher(x.cuda())
            (student(x.cuda()) - wanted).sum().backward()
            optimizer.step()
        """,
    )
    assert outcome.finding["cause"] == "missing-no-grad"
    assert "teacher(" in outcome.source_at(outcome.finding["site"])
    assert "student(" in outcome.source_at(outcome.failure)


@pytest.mark.compat
def test_loop_that_goes_on_in_eval_mode_still_needs_its_graph(project):
    outcome = project.rehearse(
        NETS,
        """
        model = net(*[512] * 8)
        optimizer = torch.optim.SGD(model.parameters())
        for rows in [10, 10, 90_000]:
            model(torch.ones(rows, 512, device="cuda")).sum().backward()
            optimizer.step()
            model.eval()
        """,
    )
    assert [finding["cause"] for finding in outcome.report["findings"]] == ["activations"]


REPLAY = """
    policy, memory, kept = net(16, 16), collections.deque(maxlen={limit}), []
    optimizer = torch.optim.SGD(policy.parameters())
    state = torch.ones(1 << 15, device="cuda")
    for step in range(100_000):
        following = torch.ones(1 << 15, device="cuda")
        memory.append((state, following))
        state = following
        if step > 100 and step % 4 == 0:
            policy(random.choice(memory)[0].view(-1, 16)).sum().backward()
            optimizer.step()
            {more}
    last = torch.ones(100 << 20, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.compat
def test_replay_buffer_grows_to_its_limit_and_stays_there(project):
    outcome = project.rehearse(NETS, REPLAY.format(limit=5000, more="")).fits()
    assert outcome.report["owners"]["kept_outputs"] > 600 * MIB
    assert outcome.peak_bytes == pytest.approx((5000 / 8 + 100 + 16) * MIB, rel=0.1)


@pytest.mark.compat
@pytest.mark.parametrize(
    ("limit", "more", "step"), [(50_000, "", 1790), (2000, "kept.append(torch.ones(1 << 14, device='cuda'))", 10_300)]
)
def test_replay_buffer_hides_neither_its_own_size_nor_a_leak(project, limit, more, step):
    outcome = project.rehearse(NETS, REPLAY.format(limit=limit, more=more))
    assert outcome.failure["step"] == pytest.approx(step, rel=0.1)


DETECTOR = """
    import torch, torchvision

    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=3).cuda()
    model.roi_heads.box_head.register_forward_hook(lambda _, inputs, out: print("boxes", len(out)))
    model.roi_heads.mask_head.register_forward_hook(lambda _, inputs, out: print("masks", len(out)))
    images = [torch.rand(3, 240, 320, device="cuda") for _ in range(2)]
    target = dict(boxes=torch.tensor([[1.0, 1, 50, 50]]), labels=torch.tensor([1]), masks=torch.ones(1, 240, 320))
    sum(model(images, [{name: part.cuda() for name, part in target.items()}] * 2).values()).backward()
    with torch.no_grad():
        print(model.eval()(images[:1])[0]["masks"].shape)
"""


@pytest.mark.compat
def test_mask_rcnn_gets_as_many_samples_as_its_sampler_allows(project):
    log = project.rehearse(DETECTOR, gpu="t4").fits().log
    assert log.splitlines()[:2] == ["boxes 1024", "masks 256"]
    assert "[100, 1, 240, 320]" in log
    assert "a list of 2 inputs such as 3 × 240 × 320" in project.check("train.py").finding["evidence"]


@pytest.mark.compat
def test_layerdrop_skips_no_layer(project):
    outcome = project.rehearse(
        """
        import torch, transformers

        sizes = dict(hidden_size=32, num_attention_heads=2, intermediate_size=32, conv_dim=[8] * 7)
        speech = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(layerdrop=0.9, **sizes)).cuda()
        text = transformers.OPTModel(transformers.OPTConfig(layerdrop=0.9, hidden_size=48, ffn_dim=8)).cuda()
        for layer in [*speech.encoder.layers, *text.decoder.layers]:
            layer.register_forward_hook(lambda *_: print("a layer ran"))
        speech(torch.ones(1, 16_000, device="cuda"))
        text(torch.ones(1, 8, dtype=torch.long, device="cuda"))
        """
    )
    assert outcome.fits().log.count("a layer ran") == 24


@pytest.mark.compat
def test_guard_names_the_step_in_which_the_long_clip_comes(project):
    script = """
        import torch, transformers

        sizes = dict(hidden_size=256, num_attention_heads=2, num_hidden_layers=2, conv_dim=[256] * 7)
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes))
        clips = [torch.ones(160_000 if row == 200 else 8000) for row in range(400)]

        def collate(rows):
            audio = torch.nn.utils.rnn.pad_sequence([row["input_values"] for row in rows], batch_first=True)
            return dict(input_values=audio, labels=torch.ones(len(rows), 4, dtype=torch.long))

        settings = transformers.TrainingArguments("out", num_train_epochs=1, report_to="none")
        rows = [dict(input_values=clip) for clip in clips]
        transformers.Trainer(model, settings, collate, rows).train()
    """
    step = project.rehearse(script).failure["step"]
    assert step > 5
    assert project.check("--guard", "train.py").notes(f"ran out of memory in step {step},")


def test_profiled_steps_are_rehearsed(project):
    script = """
        import torch
        from torch.profiler import ProfilerActivity, profile, schedule

        def show(done):
            print(done.key_averages().table(sort_by="cuda_time_total"))
            done.export_chrome_trace("trace.json")

        model, plan = torch.nn.Linear(64, 64).cuda(), schedule(wait=100, warmup=1, active=2, repeat=1)
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        with profile(activities=activities, schedule=plan, on_trace_ready=show, profile_memory=True) as profiler:
            for _ in range(100_000):
                model(torch.ones(8, 64, device="cuda")).sum().backward()
                profiler.step()
    """
    assert "aten::linear" in project.rehearse(script).fits().log


def test_gradients_for_each_row_by_torch_func_are_rehearsed(project):
    script = """
        import torch
        from torch.func import functional_call, grad, vmap

        model = torch.nn.Linear(1024, 1024, bias=False).cuda()
        gradients = grad(lambda weights, row: functional_call(model, weights, row).square().sum())

        def adapted(row):
            weights = dict(model.named_parameters())
            for _ in range(8):
                weights = {name: weights[name] - each.detach() for name, each in gradients(weights, row).items()}
            return weights["weight"].sum()

        for at in range(1000):
            vmap(adapted)(torch.ones(300 if at == 700 else 4, 1024, device="cuda")).sum().backward()
    """
    assert project.rehearse(script).failure["requested_bytes"] == 1200 << 20
