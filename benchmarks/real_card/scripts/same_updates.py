"""Train once with the whole card and once with too little of it: `same_updates.py TASK`, under `oomless run`.

Prints how far the second run's change of the weights is from the first's, as a share of that change. `repeat` is the
same for a second run with the whole card, and `other_batch` for one with the batch halved and accumulated. In 16
bits, `float32` and `guarded_from_float32` are how far the first and the second run are from one in float32.
"""

import gc
import json
import sys

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, BertConfig, BertModel, LlamaConfig, Trainer, TrainingArguments

task, _, precision = sys.argv[1].partition("-")
SIZES = {
    "vocab_size": 8000,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}


class Contrastive(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **unused):
        left, right = (model(half).last_hidden_state.mean(1) for half in inputs["input_ids"].chunk(2, dim=1))
        return functional.cross_entropy(left @ right.T / 20, torch.arange(len(left), device=left.device))


def trained(room_bytes=None, accumulate=1, precision=precision):
    """The change of the weights, and the peak."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(room_bytes / torch.cuda.mem_get_info()[1] if room_bytes else 1.0)
    torch.manual_seed(0)
    lengths = torch.randint(100, 513, (128, 1))
    ids = torch.randint(1, 8000, (128, 512))
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(512) >= length, -100)}
        for row, length in zip(ids, lengths, strict=True)
    ]
    if task == "contrastive":
        model = BertModel(BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    else:
        model = AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False, **SIZES))
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    arguments = TrainingArguments(
        f"out/{sys.argv[1]}",
        per_device_train_batch_size=32 // accumulate,
        gradient_accumulation_steps=accumulate,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.05,
        save_strategy="no",
        report_to="none",
        **({precision: True} if precision else {}),
    )
    (Contrastive if task == "contrastive" else Trainer)(model, arguments, train_dataset=rows).train()
    peak_bytes = torch.cuda.max_memory_allocated()
    return torch.nn.utils.parameters_to_vector(model.cpu().parameters()).detach() - before, peak_bytes


whole, peak_bytes = trained()
others = {"repeat": trained(), "other_batch": trained(accumulate=2), "guarded": trained(peak_bytes // 3)}
if precision:
    others["float32"] = trained(precision="")
shares = {name: float((change - whole).norm() / whole.norm()) for name, (change, _) in others.items()}
if precision:
    shares["guarded_from_float32"] = float((others["guarded"][0] - others["float32"][0]).norm() / whole.norm())
print("\nREADINGS", json.dumps({"updates": {name: float(f"{share:.2g}") for name, share in shares.items()}}))
