"""Time one training step of BERT base at batch 16 × 180: on whichever GPU there is, or on fake tensors."""

import contextlib
import statistics
import sys
import time

import torch
from transformers import BertConfig, BertForSequenceClassification

is_fake = sys.argv[1:] == ["--fake"]
device = "cpu" if is_fake else "cuda"
with contextlib.ExitStack() as stack:
    if is_fake:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.distributed._tools.mem_tracker import MemTracker

        stack.enter_context(FakeTensorMode())
    model = BertForSequenceClassification(BertConfig(attn_implementation="eager"))
    model = model if is_fake else model.cuda()
    # On fake tensors too, and so with as few ops as on a GPU.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    if is_fake:
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        stack.enter_context(tracker)
    seconds = []
    for _ in range(5 if is_fake else 30):
        started = time.perf_counter()
        tokens, labels = torch.randint(1000, (16, 180)).to(device), torch.zeros(16, dtype=torch.long).to(device)
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        if is_fake:
            tracker.reset_mod_stats()
print("step seconds", statistics.median(seconds[2:]))
