"""The wording of each fix that is the same whatever the evidence, for every command to share."""

from oomless.records.report import Fix

# The card and the allocator
EMPTY_THE_CACHE = Fix("Call torch.cuda.empty_cache() just before that line.", False)
FREE_THE_CARD = Fix(
    "Stop what holds the card (nvidia-smi lists it; often a notebook), or use another GPU.", False, frees_the_card=True
)
TAKE_TURNS = Fix("Run the job's own processes one after the other, or give each a card of its own.", False)
GUARD_THE_MAIN_MODULE = Fix('Load the model under `if __name__ == "__main__":`.', False)
RAISE_THE_CAP = Fix("Raise or remove the memory fraction (torch.cuda.set_per_process_memory_fraction).", False)
CHECK_THE_SHAPES = Fix(
    "Check the shapes on that line for a broadcast or a size that was not meant, or do the work in chunks.", False
)
EXPANDABLE_SEGMENTS = Fix(
    "Start the script with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in its environment.", False
)
SPLIT_LESS = Fix(
    "Start the script with PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128 in its environment. From PyTorch 2.1, "
    "expandable_segments:True does better.",
    False,
)
RAISE_THE_WATERMARK = Fix("Raise PYTORCH_MPS_HIGH_WATERMARK_RATIO, at the risk of freezing the machine.", False)
RESTRAIN_LIBRARIES = Fix(
    "Keep other libraries in this process off the card: TF_FORCE_GPU_ALLOW_GROWTH=true for TensorFlow, "
    "XLA_PYTHON_CLIENT_PREALLOCATE=false for JAX, a lower gpu_memory_utilization for vLLM.",
    False,
)
ONE_TRIAL_A_CARD = Fix("Give each trial a whole GPU (resources_per_trial), or run fewer at once.", False)

# The host
MORE_SHM = Fix("Enlarge /dev/shm: docker run --shm-size=8g or --ipc=host, or an emptyDir in memory.", False)
FEWER_TASKS = Fix("Run fewer tasks or trials at once, by giving each more CPUs.", False)
NO_PINNING = Fix("Set pin_memory=False, or pin less at a time.", False)
MORE_RAM = Fix("Ask for more RAM.", False)
LESS_ON_THE_HOST = Fix(
    'Load weights straight onto the card (device_map="cuda"), and keep fewer outputs in evaluation.', False
)

# Several cards
CHOOSE_THE_CARD = Fix("Choose the card in the shell, before Python starts: CUDA_VISIBLE_DEVICES=1 python …", False)
BIND_EACH_RANK = Fix(
    "Give each rank its own card before anything else: torch.cuda.set_device(local_rank). "
    'Then use "cuda", not "cuda:0", and device_map={"": local_rank}, not "auto".',
    False,
)
DISTRIBUTED_DATA_PARALLEL = Fix("Start one process for each card, with torchrun and DistributedDataParallel.", False)
LOSS_IN_FORWARD = Fix("Compute the loss inside forward, and return only that, so that little is gathered.", False)
SHARD_THE_OPTIMIZER = Fix("Shard the state over several cards or offload it, with FSDP or ZeRO.", False)
SAVE_THROUGH_THE_HOST = Fix(
    "Gather on the host of one rank: StateDictOptions(full_state_dict=True, cpu_offload=True), or "
    "FullStateDictConfig(offload_to_cpu=True, rank0_only=True).",
    False,
)
SAVE_SHARDS = Fix("Save each rank's shard with torch.distributed.checkpoint (SHARDED_STATE_DICT).", False)

# The model
HALF_PRECISION = Fix("Load the weights in half precision (dtype=torch.bfloat16, or float16 before Ampere).", True)
QUANTISE = Fix(
    "Load the model with BitsAndBytesConfig(load_in_4bit=True) and train LoRA adapters, or shard it (FSDP).", True
)
ADAPTERS = Fix(
    "Train adapters (peft.get_peft_model), or freeze layers: only what trains has gradients and optimizer state.", True
)
LIGHTER_OPTIMIZER = Fix(
    "Use an optimizer with less state: bitsandbytes.optim.AdamW8bit, or torch.optim.Adafactor.", True
)
FUSED_OPTIMIZER = Fix(
    "Give the optimizer fused=True or foreach=False: the default makes a copy of its state in each step.", False
)

# One batch
SMALLER_BATCH = Fix(
    "Lower the batch size (the DataLoader's batch_size), and add up the gradients of several for each step.", False
)
CALL_SDPA = Fix("Call torch.nn.functional.scaled_dot_product_attention, which keeps no such matrix.", False)
ALLOW_FUSED_ATTENTION = Fix(
    "Give attention four-dimensional inputs in half precision, and no mask of floats, so that a fused kernel runs.",
    True,
)
LEAN_LONGFORMER = Fix(
    "oomless.lean_longformer(model), which computes the same attention without keeping its scores",
    False,
    settings={"lean_longformer": True},
)
SHORTER_CACHE = Fix("Lower max_model_len, or raise gpu_memory_utilization (mem_fraction_static in SGLang).", False)
FEWER_SEQUENCES = Fix("Lower max_num_seqs, or leave more room beside the cache: lower gpu_memory_utilization.", False)
DATA_ON_THE_HOST = Fix("Keep the data on the host, and move it to the card a part at a time.", False)

# What is left over
NO_GRAD = Fix("Put the evaluation under `with torch.no_grad():`.", False)
NO_GRAD_FOR_THE_CALL = Fix("Put that call under `with torch.no_grad():`.", False)
OUTPUTS_TO_THE_HOST = Fix(
    "Reduce each batch's outputs to what the metric needs, and move them to the host with .cpu().", False
)
REDUCE_LOGITS = Fix(
    "Pass preprocess_logits_for_metrics to Trainer, and return only what the metric needs, such as the argmax.", False
)
KEEP_NUMBERS = Fix("Keep numbers and not tensors: .item() for a loss, .detach().cpu() for outputs.", False)
DROP_THE_GRAPH = Fix("Drop retain_graph=True, and .detach() whatever one step hands to the next.", False)
RESTART_THE_KERNEL = Fix("Restart the notebook's kernel, and run each cell once.", False)
FRESH_PROCESS = Fix("Run the script in a fresh process. In a notebook, restart the kernel.", False)
PROCESS_FOR_EACH = Fix("Run each trial or model in a process of its own, which gives all back when it ends.", False)

# Not memory
MEND_THE_ERROR = Fix("Mend that error. Using less memory will not help.", False)
NO_WORKERS = Fix("Run with num_workers=0, to see the real error.", False)
MORE_TIME = Fix("Check the job's time limit, and resume from a checkpoint.", False)
SMALLER_KERNEL = Fix("Give the kernel smaller blocks or fewer stages, or use another implementation of it.", False)
MATCH_VERSIONS = Fix("Unset LD_LIBRARY_PATH, so that PyTorch uses the cuBLAS and cuDNN that it came with.", False)
SPLIT_THE_TENSOR = Fix("Pass a contiguous tensor of under 2³¹ elements, or turn torch.backends.cudnn off.", False)
FIND_THE_FIRST_RANK = Fix("Look for the first error in the other ranks' logs, and run with NCCL_DEBUG=INFO.", False)
CHECK_INDICES = Fix(
    "Keep token ids, positions and labels within their tables. A run on the CPU names the one that is not.", False
)
FIND_THE_REAL_ERROR = Fix(
    "Run it on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to see the real error and its line.", False
)


def checkpoint_through_the_host(name: str = "the loaded checkpoint") -> Fix:
    return Fix(f'Load it with map_location="cpu", and delete {name} once its state is restored.', False)


def release_model(name: str = "the earlier model") -> Fix:
    return Fix(f"Delete {name} and its optimizer or Trainer, then call gc.collect(); or move it to the CPU.", False)


def ignore_outputs(names: list[str]) -> Fix:
    change = f"trainer.train(ignore_keys_for_eval={names!r}); compute_metrics then gets the logits alone"
    return Fix(change.replace("'", '"'), False, settings={"ignore_keys_for_eval": ",".join(names)})
