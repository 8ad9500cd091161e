"""What a script is told of values that a rehearsal does not compute, and what the report then says."""

import pytest
import small_loops

SETUP = """
    import torch
    import torch.nn.functional as F

    model = torch.nn.Sequential(torch.nn.Embedding(10, 8), torch.nn.Linear(8, 4096)).cuda()
    ids = torch.ones(1100, 4096, dtype=torch.long).cuda()  # too large to carry its values
    batch, scores = ids[:32], model(ids[:4, :50]).detach()
"""
TRIMS = {
    "a name": "longest = int((batch != 0).sum(1).max())\nmodel(batch[:, :longest])",
    "a record": "def look():\n    return 1, (batch != 0).sum(1).max().item()\n_, n = look()\nd = {'n': n}\n"
    "model(batch[:, : d['n']])",
    "a tensor as the bound": "model(batch[:, : (batch != 0).sum(1).max()])",
    "a list": "lengths = batch.ne(0).long().sum(1).tolist()\nmodel(batch[:, : max(lengths)])",
    "padding on the left": "pads = (batch == 0).sum(1).min().item()\ncut = batch[:, pads:]\nmodel(cut)",
    "a function's result": "def trim(x):\n    return x[:, : (x != 0).sum(1).max().item()]\nx = trim(batch)\nmodel(x)",
    "an argument": "def run(n):\n    model(batch.narrow(1, 0, n))\nrun((batch == 0).int().argmax(1).max().item() + 1)",
    "a class as a size": "torch.zeros(scores[0, 0].argmax().item(), 1 << 17, device='cuda')",
    "the classes of one_hot": "F.one_hot(scores[0, 0].argmax().expand(1 << 17))",
    "repeats": "torch.ones(32, 4096, device='cuda').repeat_interleave((batch != 0).sum(1), dim=0)",
}


@pytest.mark.parametrize("code", TRIMS.values(), ids=TRIMS)
def test_size_from_an_unknown_value_is_its_bound(project, code):
    assert project.rehearse(SETUP, code).failure["requested_bytes"] > 1900 << 20


def test_bound_that_was_taken_is_stated(project):
    assert project.rehearse(SETUP, TRIMS["a name"], gpu="t4").fits().notes("that needs most was taken, 4,096")


@pytest.mark.parametrize(
    "code",
    [
        "length = int(scores.mean().item() * 10)\nmodel(batch[:, :length])",
        "class Cropper:\n    def learn(self):\n        self.n = int(scores.sum().long())\n"
        "    def run(self):\n        model(batch[:, : self.n])\nc = Cropper()\nc.learn()\nc.run()",
        "scores[0].repeat_interleave(scores[0, :, 0].long(), dim=0)",
        "scores.repeat(int(scores.mean().item() * 10), 1, 1) * 2",
        "F.pad(scores, (0, int(scores.mean().item() * 10)))",
        "scores.topk(int(scores.mean().item() * 10))[0] * 2",
        "torch.cat([scores] * int(scores.mean().item() * 10))",
    ],
    ids=["from a float", "through an attribute", "repeats", "copies", "padding", "the best few", "a list"],
)
def test_size_from_a_value_without_a_bound_is_inconclusive(project, code):
    outcome = project.rehearse(SETUP, code)
    assert outcome.verdict == "inconclusive"
    assert "no known bound" in outcome.report["reason"]


def test_metrics_and_decoded_spans_cast_no_doubt(project):
    outcome = project.rehearse(
        SETUP,
        """
        def train():
            return scores.mean().item(), 2

        loss, steps = train()
        state = {"loss": loss, "length": 9}
        for _ in range(steps):
            model(batch[:2, : state["length"]])
            start, end = scores[0, :, 0].argmax(), scores[0, :, 1].argmax()
            print(batch[0, start : end + 1].tolist())
            correct = (scores.argmax(-1) == 1).sum().item()
            scale = scores.std().item()
            (model(batch[:2, :9]) / scale * correct).view(2, -1).sum().backward()
            model(batch[:2, start : start + 9])
        assert correct == 200 and len(scores.argmax(-1).clamp(max=2).unique()) == 3
        """,
    )
    assert not outcome.fits().notes("no known bound")


def test_test_of_an_unknown_tensor_lets_the_work_go_on(project):
    project.rehearse(
        SETUP,
        """
        seen, mask = [], scores > 0.9
        def step():
            if not mask.any():
                return
            if mask.any():
                seen.append("any")
            if mask.sum() == 0:
                seen.append("none")
            else:
                seen.append("some")
        step(), step(), step()
        assert seen == ["any", "some", "none", "any", "some"], seen
        assert mask.any().item() and mask[0, 0].cpu().all()
        turns = 0
        while mask.any() and turns < 40:
            turns += 1
        while (scores > 1).any():
            turns += 1
        print("turns", turns)
        """,
    ).fits()
    assert "turns 43" in (project.folder.parent / "output.log").read_text()


def test_drawn_mask_selects_its_share_and_a_margin(project):
    outcome = project.rehearse(
        """
        import torch

        for shape in ((64, 512), (1024, 512), (4096, 1024)):
            x = torch.empty(shape, device="cuda")
            for mask in (
                torch.rand(shape, device="cuda") < 0.15,
                torch.rand_like(x) > 0.85,
                ~(torch.rand_like(x) >= 0.15),
                torch.bernoulli(torch.full(shape, 0.15, device="cuda")).bool(),
                torch.empty(shape, dtype=torch.bool, device="cuda").bernoulli_(0.15),
                (torch.rand_like(x) < 0.15) & (x > 0),
            ):
                print("share", len(x[mask]) / x.numel(), len(x[mask]) == mask.sum().item())
        """
    )
    rows = [line.split()[1:] for line in outcome.fits().log.splitlines() if line.startswith("share")]
    assert [0.15 < float(share) < 0.165 and agrees == "True" for share, agrees in rows] == [True] * 18, rows


@pytest.mark.parametrize(("steps", "vectors"), [(1, 19), (3, 30)])
def test_history_of_lbfgs_fills(project, steps, vectors):
    outcome = project.rehearse(
        f"""
        import torch

        weight = torch.nn.Parameter(torch.ones(1 << 20, device="cuda"))
        optimizer = torch.optim.LBFGS([weight], history_size=30, line_search_fn="strong_wolfe")
        def closure():
            optimizer.zero_grad()
            loss = weight.square().sum()
            loss.backward()
            return loss
        for _ in range({steps}):
            optimizer.step(closure)
        """
    )
    assert 2 * vectors <= outcome.fits().peak_bytes >> 22 <= 2 * vectors + 20


@pytest.mark.parametrize(
    "code",
    [
        "scores[scores > 0].view(4, 7)",
        "for label in (predicted := scores.argmax(-1)[0].tolist()):\n    pass\nraise_if = {7: 0}[predicted[0]]",
        "labels = scores.argmax(-1)[0].tolist()\nfor label in labels:\n    {7: 0}[label]",
    ],
    ids=["a guessed shape", "an assignment expression", "a loop's variable"],
)
def test_crash_after_a_tainted_value_is_not_the_scripts(project, code):
    outcome = project.rehearse(SETUP, code)
    assert outcome.verdict == "inconclusive"
    assert "does not compute" in outcome.report["reason"]


def test_generate_returns_the_prompt_and_tokens_that_end_nothing(project):
    project.rehearse(
        """
        import torch, transformers

        sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=50)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, eos_token_id=25)).cuda()
        rows = model.generate(torch.tensor([[7, 8]]).cuda(), max_new_tokens=3, do_sample=True, num_return_sequences=2)
        assert rows.tolist() == [[7, 8, 26, 26, 26]] * 2
        """
    ).fits()


def test_probabilities_add_up_and_an_order_has_each_place(project):
    script = """
        import numpy as np
        rows = scores[0, :, :10]
        np.random.choice(10, p=rows.softmax(1)[3].cpu().numpy())
        joined = torch.cat([rows.softmax(1), rows[:7].softmax(1)])
        for found in (joined, rows.log_softmax(1).exp(), rows.t().softmax(0).t()):
            assert (found := found.cpu()).min() >= 0 and found.sum(1).allclose(torch.tensor(1.0))
        assert 0 < rows.sigmoid().cpu().min() < rows.sigmoid().cpu().max() < 1
        assert sorted(rows[0].argsort().tolist()) == list(range(10))
        assert len(set(rows[0].topk(5).indices.tolist())) == 5
    """
    project.rehearse(SETUP, script).fits()


def test_mask_of_the_best_few_selects_so_many(project):
    script = """
        best = scores[..., 0].topk(5).indices
        scattered, put = torch.zeros(2, 4, 50, dtype=torch.bool, device="cuda").unbind()
        scattered, put = scattered.clone().scatter_(1, best, True), put.clone()
        put[torch.arange(4)[:, None], best] = True
        assert len(scores[scattered]) == len(scores[put]) == 20
    """
    project.rehearse(SETUP, script).fits()


def test_empty_tensor_that_a_permutation_fills_is_known(project):
    script = """
        order, places = torch.tensor([2, 0, 3, 1]).cuda(), torch.arange(4).cuda()
        scattered, put = torch.empty_like(order).scatter_(0, order, places), torch.empty_like(order)
        put[order] = places
        assert scattered.tolist() == put.tolist() == [1, 3, 0, 2]
    """
    project.rehearse(SETUP, script).fits()


OFFSETS = {
    "a statement": "if score > 0:\n        start = 0\n    else:\n        start = TOO_LONG - 8",
    "an expression": "start = TOO_LONG - 8 if score > 0 else 0",
    "a function": "start = offset(score)",
}


@pytest.mark.parametrize("choice", OFFSETS.values(), ids=OFFSETS)
def test_branch_that_gives_a_zero_is_run_where_that_is_an_offset(project, choice):
    script = f"""
def offset(score):
    if score > 0:
        return 0
    return TOO_LONG - 8

for _ in range(100):
    score = model(ones(4).cuda()).mean()
    {choice}
    step(ones(TOO_LONG)[start:])
"""
    assert project.rehearse(small_loops.SETUP, script).report["verdict"] == "out_of_memory"
