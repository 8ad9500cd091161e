"""Hundreds of steps on rows of varying length, with evaluation: `long_runs.py trainer|accelerate|lightning`."""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel


def rows(count):
    lengths = (torch.randn(count) * 0.6 + 4.6).exp().clamp(8, 1024).long()
    return [{"input_ids": torch.randint(1, 50_000, (length,))} for length in lengths.tolist()]


def padded(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def loader(rows):
    return DataLoader(rows, batch_size=8, collate_fn=padded)


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out/long", num_train_epochs=1, bf16=True, eval_strategy="steps", eval_steps=200, report_to="none"
    )
    Trainer(model, arguments, train_dataset=training, eval_dataset=validation, data_collator=padded).train()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
    prepared, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader(training))
    for batch in batches:
        with accelerator.accumulate(prepared):
            accelerator.backward(prepared(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def lightning():
    from lightning import LightningModule, Trainer

    class Task(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=1, precision="bf16-mixed", **options).fit(Task(), loader(training), loader(validation))


torch.manual_seed(0)
training, validation = rows(4800), rows(160)
model = GPT2LMHeadModel(GPT2Config(n_layer=4, use_cache=False))
{loop.__name__: loop for loop in (trainer, accelerate, lightning)}[sys.argv[1]]()
