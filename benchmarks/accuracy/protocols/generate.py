"""One call of `generate` to a fixed length, as optimum-benchmark and Qwen's speed benchmark measured it.

optimum-benchmark measures a forward pass first, and empties the cache and resets the peaks before each.
Qwen's peak covers loading, and its models sample with a penalty on repetition.
"""

import models
import torch
from reenact import note, note_peaks, row


def start_afresh():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


is_greedy = row.sampling == "greedy"
model = models.pretrained(device_map={"": 0})
ids = torch.randint(1000, (row.batch_size, row.prompt_length)).cuda()
inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
if is_greedy:
    start_afresh()
    with torch.no_grad():
        model(**inputs)
    note(forward_allocated=torch.cuda.max_memory_allocated(), forward_reserved=torch.cuda.max_memory_reserved())
    start_afresh()
if not hasattr(model.config, "get_text_config"):  # transformers 4.35, which oomless does not support
    type(model.config).get_text_config = lambda config, decoder: config
sampling = {} if is_greedy else {"do_sample": True, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
model.generate(**inputs, max_new_tokens=row.new_tokens, pad_token_id=0, **sampling)
note_peaks()
