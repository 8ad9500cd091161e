"""A classifier that trains well for an epoch on a T4, and then runs out of memory in evaluation.

    oomless check --gpu t4 examples/evaluation_runs_out.py

The model is built from its configuration and the data is random, so nothing is downloaded.
"""

import numpy as np
from datasets import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

LENGTH = 256
random = np.random.default_rng(0)


def examples(count: int) -> Dataset:
    tokens = random.integers(1000, 30000, (count, LENGTH))
    return Dataset.from_dict({"input_ids": tokens, "labels": random.integers(0, 2, count)})


def accuracy(prediction) -> dict[str, float]:
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    return {"accuracy": float((logits.argmax(-1) == prediction.label_ids).mean())}


model = BertForSequenceClassification(BertConfig(output_hidden_states=True))
arguments = TrainingArguments(
    output_dir="checkpoints",
    num_train_epochs=10,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
)
Trainer(model, arguments, train_dataset=examples(8000), eval_dataset=examples(1600), compute_metrics=accuracy).train()
