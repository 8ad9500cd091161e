"""A `forward` that tests or reads a value which a rehearsal does not compute."""

import textwrap

import pytest

SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

def huge(x):
    return x + torch.empty(2 << 30, dtype=torch.uint8, device="cuda")[0]

class Metric(nn.Module):
    def forward(self, scores):
        self.sign = 1 if scores.mean() > 0 else -1

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.layers = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range({layers}))

    def forward(self, x):
        scores = self.gate(x)
        mask = scores[:, 0] > 0.9
{body}

model = nn.Sequential(nn.Linear(8, 8), Block()).cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(1000):
    x = torch.ones(64, 8, device="cuda")
    (checkpoint(model, x, use_reentrant=False) if {recomputes} else model(x)).sum().backward()
    optimizer.step()
"""
GUARDED = {
    "a return of nothing": "if mask.sum() == 0:\n    return x.sum() * 0\nreturn WORK(x)",
    "a zero in one branch": "if scores.max() < 1:\n    y = torch.tensor(0.0).cuda()\nelse:\n    y = WORK(x)\nreturn y",
    "a zero in an expression": "return WORK(x) if scores.max() > 1 else x.new_zeros(())",
    "work on a mask": "if mask.any():\n    x = WORK(x)\nreturn x",
    "an early exit": "for at in range(5):\n    if (x > 0).all():\n        break\n"
    "    x = WORK(x) if at == 4 else x\nreturn x",
    "a clamp": "if x.abs().max() > 1e4:\n    x = x / 10\nreturn WORK(x)",
    "a count for a log": "self.right = (scores.argmax(1) == 0).sum().item()\nreturn WORK(x)",
    "a count of codes": "assert len(torch.bincount(scores.argmax(1))) == 4\nreturn WORK(x)",
    "a decomposition": "self.factor = torch.linalg.cholesky(scores.T @ scores)\nreturn WORK(x)",
    "lengths to pack by": "rnn = nn.utils.rnn\n"
    "rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, (x > 0).sum(1).cpu(), True, False))\nreturn WORK(x)",
    "a metric within": "Metric()(scores)\nreturn WORK(x)",
    "a list of tags": "self.tags = [[tag] for tag in scores.argmax(1).tolist()]\nreturn WORK(x)",
    "a token that ends decoding": "for at in range(5):\n    if x[:, 0].argmax().item() == 1:\n        break\n"
    "    x = WORK(x) if at == 4 else x\nreturn x",
    "a path read back": "best = scores.argmax(1)\nself.path = best[best[0].item()].item()\nreturn WORK(x)",
}
CHOICES = {
    "two branches": "if scores.mean() > 0:\n    x = huge(x)\nelse:\n    x = self.layers[0](x)\nreturn x",
    "a cut": "if scores.mean() > 0:\n    x = x[:2]\nreturn x",
    "a layer by an index": "layer = self.layers[scores[0, :3].argmax().item()]\nreturn layer(x)",
    "a test of a count": "few = mask.sum().item() < 5\nreturn huge(x) if few else x",
    "a test of a float": "if scores.mean().item() > 0.7:\n    x = huge(x)\nreturn x",
    "rows by class": "groups = [[0] for _ in range(4)]\nfor at, kind in enumerate(scores.argmax(1).tolist()):\n"
    "    groups[kind].append(at)\nreturn x[groups[0]]",
    "a list of classes": "return x[list(set(scores.argmax(1).tolist()))]",
}


def script(body, layers=3, recomputes=False):
    return SCRIPT.format(body=textwrap.indent(body, " " * 8), layers=layers, recomputes=recomputes)


@pytest.mark.parametrize("body", GUARDED.values(), ids=GUARDED)
def test_guard_lets_the_work_go_on(project, body):
    project.rehearse(script(body.replace("WORK", "self.layers[0]"), recomputes=True)).fits()
    assert project.rehearse(script(body.replace("WORK", "huge"))).failure["requested_bytes"] == 2 << 30


@pytest.mark.parametrize("body", CHOICES.values(), ids=CHOICES)
def test_choice_of_layers_is_inconclusive(project, body):
    outcome = project.rehearse(script(body))
    assert outcome.verdict == "inconclusive"
    assert "which way it goes on" in outcome.report["reason"]


def test_list_of_as_many_layers_as_scores_is_a_mixture_of_experts(project):
    body = (
        "rows = [x[(scores.topk(2).indices == at).any(1)] for at in range(4)]\n"
        "assert sum(map(len, rows)) == 128\n"
        "return torch.cat([layer(each) for layer, each in zip(self.layers, rows)])"
    )
    assert project.rehearse(script(body, layers=4)).fits().notes("Which experts")


@pytest.mark.parametrize("sign", ["<", ">"])
def test_long_batch_gets_the_branch_of_a_loss_that_does_more(project, sign):
    outcome = project.rehearse(
        f"""
        import torch

        class Loss(torch.nn.Module):
            def forward(self, x):
                if {"not " * (sign == "<")}x.mean() {sign} 0.7:
                    x = torch.cdist(x, x)
                else:
                    x = x[:16]
                return x.mean()

        model = torch.nn.Linear(8, 8).cuda()
        for x in [torch.ones(20_000 if at == 700 else 500, 8) for at in range(1000)]:
            Loss()(model(x.cuda())).backward()
        """
    )
    assert outcome.failure["requested_bytes"] > 1 << 30
