"""Each script's path among the checkouts, and its arguments. Models and data are those of inputs.py."""

_HF = "transformers/examples/pytorch"
_OUT = "--output_dir out"
_TRAINER = f"{_OUT} --do_train --do_eval --report_to none"
_TRL = f"{_OUT} --model_name_or_path llama --report_to none --dataset_name"
_PEFT = f"{_OUT} --base_model llama --cutoff_len 128 --data_path"
_SD = f"{_OUT} --pretrained_model_name_or_path sd --resolution 64 --mixed_precision fp16"
_SUBJECT = f"{_SD} --instance_data_dir subject --instance_prompt cat --train_batch_size 1 --max_train_steps 400"


def _files(name):
    return f"--train_file {name}/train.json --validation_file {name}/validation.json"


# Each of these comes with Trainer and with a loop of its own: the arguments of both, and those of the first alone.
_IN_BOTH_FORMS = {
    "text-classification/run_glue": (f"bert {_files('pairs')}", ""),
    "language-modeling/run_clm": (f"llama {_files('text')} --block_size 128", ""),
    "language-modeling/run_mlm": (f"bert {_files('text')} --max_seq_length 128", ""),
    "question-answering/run_qa": ("bert --dataset_name questions", ""),
    "token-classification/run_ner": (f"bert {_files('tags')}", ""),
    "multiple-choice/run_swag": (f"bert {_files('choices')}", ""),
    "summarization/run_summarization": (
        f"t5 {_files('summaries')} --val_max_target_length 24 --num_beams 1",
        "--predict_with_generate",
    ),
    "translation/run_translation": (
        f"t5 {_files('translations')} --source_lang en --target_lang de --val_max_target_length 24 --num_beams 1",
        "--predict_with_generate",
    ),
    "image-classification/run_image_classification": ("vit --dataset_name images", "--remove_unused_columns False"),
}

CASES = {
    **{
        f"{_HF}/{name}{form}.py": f"--model_name_or_path {both} {more}"
        for name, (both, first) in _IN_BOTH_FORMS.items()
        for form, more in (("", f"{_TRAINER} {first}"), ("_no_trainer", _OUT))
    },
    f"{_HF}/text-classification/run_classification.py": (
        f"--model_name_or_path bert {_files('pairs')} {_TRAINER} --text_column_names sentence1 --metric_name accuracy"
    ),
    f"{_HF}/question-answering/run_seq2seq_qa.py": f"--model_name_or_path t5 --dataset_name questions {_TRAINER}",
    f"{_HF}/image-pretraining/run_mim.py": (
        f"--model_name_or_path vit --dataset_name images {_TRAINER} --remove_unused_columns False"
    ),
    f"{_HF}/image-pretraining/run_mim_no_trainer.py": f"--model_name_or_path vit --dataset_name images {_OUT}",
    f"{_HF}/language-modeling/run_fim.py": f"--model_name_or_path llama {_files('text')} {_TRAINER} --block_size 128",
    "trl/trl/scripts/rloo.py": f"{_TRL} prompts --reward_funcs think_format_reward --max_completion_length 32",
    "trl/examples/scripts/orpo.py": f"{_TRL} preferences",
    "trl/examples/scripts/cpo.py": f"{_TRL} preferences",
    "trl/trl/scripts/sft.py": f"{_TRL} chats --packing --dtype bfloat16 --attn_implementation flash_attention_2",
    "trl/trl/scripts/dpo.py": f"{_TRL} preferences --use_peft --load_in_4bit",
    "trl/trl/scripts/kto.py": f"{_TRL} judgements",
    "trl/trl/scripts/reward.py": f"{_TRL} preferences",
    "trl/trl/scripts/grpo.py": f"{_TRL} prompts --reward_funcs think_format_reward --max_completion_length 32",
    "peft/examples/dora_finetuning/dora_finetuning.py": f"{_PEFT} {{inputs}}/text --use_dora",
    "peft/examples/olora_finetuning/olora_finetuning.py": f"{_PEFT} instructions --val_set_size 100",
    "peft/examples/sft/train.py": f"{_TRL} chats --use_peft_lora --use_4bit_quantization --lora_target_modules q_proj",
    "diffusers/examples/text_to_image/train_text_to_image.py": (
        f"{_SD} --train_data_dir captions --use_ema --enable_xformers_memory_efficient_attention"
    ),
    "diffusers/examples/text_to_image/train_text_to_image_lora.py": f"{_SD} --train_data_dir captions",
    "diffusers/examples/dreambooth/train_dreambooth.py": _SUBJECT,
    "diffusers/examples/dreambooth/train_dreambooth_lora.py": _SUBJECT,
    "diffusers/examples/textual_inversion/textual_inversion.py": (
        f"{_SD} --train_data_dir subject --placeholder_token <cat> --initializer_token a --max_train_steps 3000"
    ),
    "diffusers/examples/custom_diffusion/train_custom_diffusion.py": (
        f"{_SUBJECT} --modifier_token <new> --initializer_token a --no_safe_serialization"
    ),
    "diffusers/examples/unconditional_image_generation/train_unconditional.py": (
        f"{_OUT} --train_data_dir images/train --resolution 32 --model_config_name_or_path unet --num_epochs 20"
    ),
    "pytorch-image-models/train.py": "--data-dir images --model resnet18 --img-size 64 -b 16 -j 1 --amp --epochs 30",
    "nanoGPT/train.py": "--dataset={inputs}/tokens --n_layer=2",
}
# These stop on any GPU with the current libraries. The report must give an error with this word.
BROKEN = {
    f"{_HF}/language-modeling/run_clm_no_trainer.py": "TPU",
    f"{_HF}/language-modeling/run_mlm_no_trainer.py": "TPU",
    f"{_HF}/image-pretraining/run_mim_no_trainer.py": "TPU",
    f"{_HF}/language-modeling/run_fim.py": "mean",
    "peft/examples/dora_finetuning/dora_finetuning.py": "logging_dir",
}
METRICS = ("accuracy", "squad", "seqeval", "rouge", "sacrebleu")
