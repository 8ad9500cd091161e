"""Fill the card with PyTorch's cache, and only then use cuDNN and cuBLAS, which need room beside it."""

import contextlib

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Flatten(), nn.Linear(16 * 30 * 30, 10))

    def forward(self, image, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(image), labels)}


class FillsTheCache(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        blocks = []
        for size_bytes in (1 << 28, 1 << 20):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    blocks.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))


rows = [{"image": torch.randn(3, 32, 32), "labels": 1} for _ in range(32)]
arguments = TrainingArguments("out/first", report_to="none", save_strategy="no", dataloader_pin_memory=False)
Trainer(Model(), arguments, train_dataset=rows, callbacks=[FillsTheCache()]).train()
