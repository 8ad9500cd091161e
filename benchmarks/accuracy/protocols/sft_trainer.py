"""Supervised fine-tuning with IBM's fms-hf-tuning, whose rows all have the full length.

It is a thin layer over TRL's SFTTrainer, which is Trainer with the preparation below. Three steps stand for its 100.
With several cards, each decoder layer is a unit of FSDP1.
"""

import importlib
import os
import tempfile

import models
import torch
import transformers
from reenact import note_peaks, row

STEPS = 3
is_sharded = row.distributed is not None
if is_sharded:  # as `accelerate launch` sets them
    os.environ |= {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_SHARDING_STRATEGY": "FULL_SHARD",
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        "FSDP_BACKWARD_PREFETCH": "BACKWARD_PRE",
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
        "FSDP_SYNC_MODULE_STATES": "true",
        "FSDP_USE_ORIG_PARAMS": "false",
    }
    # The readings are the first rank's, which loads the weights into the host's memory. Here all ranks do.
    importlib.import_module("transformers.modeling_utils").is_local_dist_rank_0 = lambda: True


def prepared_for_4_bits(model):
    """TRL raises what is not quantised to float32, and then takes the embeddings and the head back to bfloat16."""
    import peft

    model = models.with_lora(peft.prepare_model_for_kbit_training(model))
    for name, module in model.named_modules():
        if name.endswith(("lm_head", "embed_tokens")):
            module.to(torch.bfloat16)
    return model


with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=row.batch_size,
        gradient_accumulation_steps=row.accumulation,
        max_steps=STEPS,
        optim=row.optimizer,
        bf16=row.autocast == "bfloat16",
        gradient_checkpointing=row.checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": getattr(row, "checkpoint_reentrant", True)},
        save_strategy="no",
        report_to="none",
    )
    model = models.pretrained()
    if getattr(row, "quantization", None) and not is_sharded:
        model = prepared_for_4_bits(model)
    elif hasattr(row, "lora_rank"):
        model.enable_input_require_grads()
        model = models.with_lora(model)
        if is_sharded:  # FSDP flattens each unit into one type
            for weight in models.trainable(model):
                weight.data = weight.data.to(torch.bfloat16)
    ids = torch.randint(1000, (row.length,))
    count = STEPS * row.batch_size * row.accumulation * row.world_size
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * count)
    if is_sharded and hasattr(row, "lora_rank"):
        from peft.utils.other import fsdp_auto_wrap_policy

        trainer.accelerator.state.fsdp_plugin.auto_wrap_policy = fsdp_auto_wrap_policy(model)
    trainer.train()
note_peaks()
