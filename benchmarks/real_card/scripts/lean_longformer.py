"""Train longformer-base on 2 × 4,096 tokens, stock and lean: the peak, a step's time, and how far gradients differ."""

import copy
import json
import statistics
import time

import torch
from transformers import LongformerConfig, LongformerForSequenceClassification

import oomless


def trained(model, autocast):
    """The first step's gradient, the peak in MiB, and the seconds of a step."""
    optimizer, seconds = torch.optim.AdamW(model.cuda().train().parameters(), lr=1e-5), []
    torch.cuda.reset_peak_memory_stats()
    for step in range(5):
        started = time.perf_counter()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            loss = model(**batch).loss
        loss.backward()
        if not step:
            gradient = torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None])
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return gradient, torch.cuda.max_memory_allocated() >> 20, round(statistics.median(seconds), 3)


torch.manual_seed(0)
sizes = {"vocab_size": 50265, "max_position_embeddings": 4098, "type_vocab_size": 1}
stock = LongformerForSequenceClassification(
    LongformerConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
)
batch = {
    "input_ids": torch.randint(5, 50000, (2, 4096)).cuda(),
    "attention_mask": (torch.arange(4096) < torch.tensor([[4096], [3000]])).long().cuda(),
    "labels": torch.tensor([0, 1]).cuda(),
}
exact = None
for name, autocast in {"float32": None, "bfloat16": torch.bfloat16}.items():
    for form, prepare in {"stock": lambda model: model, "lean": oomless.lean_longformer}.items():
        gradient, peak_mib, seconds = trained(prepare(copy.deepcopy(stock)), autocast)
        exact = gradient if exact is None else exact
        distance = float(f"{float((gradient - exact).norm() / exact.norm()):.2g}")
        print(
            "\nREADINGS",
            json.dumps({f"{form}, {name}": {"peak_mib": peak_mib, "seconds": seconds, "distance": distance}}),
        )
