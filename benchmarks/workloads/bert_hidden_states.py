"""Multi-label BERT on a 24 GB card: trains for an epoch, then dies in evaluation."""

import argparse

import numpy as np
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--no-hidden-states", action="store_true")
parser.add_argument("--times-rows", type=int, default=1)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--output-dir", default="out/bert")
options = parser.parse_args()
LABELS, LENGTH = 20, 180
random = np.random.default_rng(0)


def examples(count):
    count *= options.times_rows
    return Dataset.from_dict(
        {
            "input_ids": random.integers(1000, 30000, (count, LENGTH)),
            "attention_mask": np.ones((count, LENGTH), dtype=int),
            "labels": random.integers(0, 2, (count, LABELS)).astype("float32"),
        }
    )


def metrics(prediction):
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    return {"accuracy": float(((logits > 0) == prediction.label_ids).mean())}


model = AutoModelForSequenceClassification.from_pretrained(
    options.model,
    problem_type="multi_label_classification",
    output_hidden_states=not options.no_hidden_states,
    num_labels=LABELS,
    attn_implementation="eager",
)
arguments = TrainingArguments(
    output_dir=options.output_dir,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    num_train_epochs=options.epochs,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
)
Trainer(model, arguments, train_dataset=examples(5393), eval_dataset=examples(1896), compute_metrics=metrics).train()
