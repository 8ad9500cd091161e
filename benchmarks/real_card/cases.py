"""What is run both on a real card and in a rehearsal."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
# What a card of the founding failures leaves to PyTorch.
TITAN_RTX, T4, V100, RTX_3070 = 23_900, 14_770, 32_100, 7_780
BERT = "bert_hidden_states.py --model bert-base --epochs 1"
CLASSIFIER = "longformer_classifier.py --rows 128 --epochs 1"

# For each script: 2% more than its rehearsed tensors, and about the least room in which it is said to fit.
# Some RNNs also have a room between the two.
EDGES = {
    "long_runs.py accelerate": (8_290, 11_630),
    "long_runs.py lightning": (8_020, 11_250),
    "models.py resnet": (5_800, 6_820),
    "models.py vgg": (4_560, 6_380),
    "models.py efficientnet": (2_970, 3_830),
    "models.py segmentation": (5_000, 5_680),
    "models.py autoencoder": (2_860, 4_010),
    "models.py unet": (8_220, 9_340),
    "models.py wav2vec2": (4_970, 6_840),
    "models.py lstm": (3_280, 4_020),
    "models.py bert": (6_510, 7_370),
    "models.py t5": (5_690, 6_630),
    "models.py llama": (9_740, 11_820),
    "models.py experts": (6_810, 8_010),
    "models.py qlora": (9_950, 11_570),
    "models.py int8_outliers": (10_380, 13_930),
    "models.py beams": (1_720, 2_200),
    "models.py densenet": (4_280, 5_290),
    "models.py mobilenet": (3_010, 4_230),
    "models.py resnext": (5_680, 7_040),
    "models.py volumes": (2_520, 3_540),
    "models.py lstm_small": (1_070, 1_510),
    "models.py gru": (2_370, 2_910, 4_140),
    "models.py lstm_wide": (1_950, 2_820, 3_320),
    "models.py gru_deep": (3_440, 4_070, 5_390),
    "models.py lstm_projected": (1_350, 1_650, 2_180),
    "models.py elman": (910, 1_210, 1_730),
    "models.py deberta": (5_920, 8_010),
    "models.py checkpointed": (4_230, 5_470),
}


@dataclass(frozen=True)
class Case:
    group: str
    script: str  # with its arguments
    room_mib: int = 0  # for PyTorch's allocator; 0 is the whole card
    is_guarded: bool = False
    allocator: str = ""  # PYTORCH_ALLOC_CONF
    is_crowded: bool = False  # the rest of the card is truly taken, so the driver itself refuses

    @property
    def name(self) -> str:
        room = f"in {self.room_mib:,} MiB" if self.room_mib else ""
        words = [self.script, room, "guarded" * self.is_guarded, self.allocator, "crowded" * self.is_crowded]
        return ", ".join(filter(None, words))

    @property
    def runs_alone(self) -> bool:
        return self.is_crowded or self.group in ("Time", "Lean Longformer")

    @property
    def command(self) -> list[str]:
        file, *arguments = shlex.split(self.script)
        folder = HERE / "scripts" if (HERE / "scripts" / file).exists() else HERE.parent / "workloads"
        return [str(folder / file), *arguments]

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | ({"PYTORCH_ALLOC_CONF": self.allocator} if self.allocator else {})


def _models(group: str, names: str) -> list[Case]:
    return [Case(group, f"models.py {name}") for name in names.split()]


CASES = [
    *_models("Compiled code", "compiled cuda_graphs liger"),
    Case("The five failures", BERT, 45_000),
    Case("The five failures", f"{BERT} --no-hidden-states", TITAN_RTX),
    Case("The five failures", BERT, TITAN_RTX),
    Case("The five failures", CLASSIFIER, T4),
    Case("The five failures", f"{CLASSIFIER} --length 1500", T4),
    Case("The five failures", "longformer_regression.py --rows 40 --epochs 1"),
    Case("The five failures", "resume_frozen.py", V100),
    Case("The five failures", "resume_frozen.py --forget-checkpointing", V100),
    Case("The five failures", "ocr_search.py --batch-size 7", RTX_3070),
    Case("The five failures", "ocr_search.py --batch-size 7 --search optuna --trials 3", RTX_3070),
    Case("The guard", BERT, TITAN_RTX, is_guarded=True),
    Case("The guard", CLASSIFIER, T4, is_guarded=True),
    Case("The guard", "resume_frozen.py --forget-checkpointing", V100, is_guarded=True),
    Case("The guard", "ocr_search.py --batch-size 7 --search optuna --trials 3", RTX_3070, is_guarded=True),
    *(Case("Long runs", f"long_runs.py {loop}") for loop in ("trainer", "accelerate", "lightning")),
    *(Case("Long runs", "long_runs.py trainer", room_mib) for room_mib in (8_000, 9_000, 11_000)),
    *(
        Case("Long runs", "long_runs.py trainer", 14_000, allocator=setting)
        for setting in ("expandable_segments:True", "max_split_size_mb:128")
    ),
    *_models("Convolutions", "resnet resnet_half resnet_channels_last vgg efficientnet convnext video segmentation"),
    *_models("Convolutions", "unet autoencoder whisper wav2vec2 mask_rcnn"),
    Case("Convolutions", "models.py resnet_tuned", 12_000),
    *_models("RNNs", "lstm lstm_small gru gru_packed"),
    *_models("Transformers", "vit swin bert t5 gpt2 ddp llama llama_padded experts qlora int8"),
    *_models("Transformers", "int8_outliers beams"),
    *(
        Case("Operators", f"operators.py {name}")
        for name in ("convolutions", "recurrences", "attention", "solvers", "small_matrices", "counts", "others")
    ),
    *(Case("Operators", f"drawn.py {name} {seed}") for name in ("convolutions", "recurrences") for seed in (0, 1)),
    *_models("Held out", "densenet mobilenet regnet resnext volumes deberta clip checkpointed"),
    *_models("Held out", "lstm_wide gru_deep lstm_projected elman"),
    *(Case("Operators", f"drawn.py {name} 2") for name in ("convolutions", "recurrences")),
    Case("Operators", "drawn.py recurrences 3"),
    *(Case("At the edge", script, room_mib) for script, rooms in EDGES.items() for room_mib in rooms),
    Case("A crowded card", "first_use.py", 8_000, is_guarded=True, is_crowded=True),
    Case("A crowded card", "long_runs.py trainer", 14_000, allocator="max_split_size_mb:128", is_crowded=True),
    Case("A crowded card", "resume_frozen.py --forget-checkpointing", V100, is_guarded=True, is_crowded=True),
    Case("A crowded card", "models.py vgg", 4_600, is_crowded=True),
    Case("Lean Longformer", "lean_longformer.py"),
    *(
        Case("Updates", f"same_updates.py {task}", is_guarded=True)
        for task in ("causal", "causal-bf16", "causal-fp16", "contrastive", "contrastive-bf16")
    ),
    *(
        Case("Time", f"models.py {name} 40")
        for name in ("resnet", "resnet_channels_last", "bert", "llama", "unet", "lstm")
    ),
]
