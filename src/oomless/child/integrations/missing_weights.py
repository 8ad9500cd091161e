"""A model's folder with a config and no weights gets a checkpoint of placeholders, which is loaded as usual."""

import contextlib
import copy
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from oomless.protocol.channel import channel
from oomless.runtime.hooks.patching import around, relay

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".distcp", ".h5", ".msgpack")
_LFS_POINTER = b"version https://git-lfs"  # what `git clone` leaves in a large file's place
_CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def _holds_weights(path: Path) -> bool:
    if path.suffix not in _WEIGHTS or path.name == "training_args.bin" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) != _LFS_POINTER


def has_only_a_config(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not any(map(_holds_weights, folder.iterdir()))


def write_placeholders(model: torch.nn.Module, dtype: torch.dtype) -> str:
    """Return the name of a sparse safetensors file with this model's parameters. It goes with the rehearsal."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, weight in model.named_parameters():
        span = [end, end := end + weight.numel() * dtype.itemsize]
        header[name] = {"dtype": _CODES[dtype], "shape": list(weight.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with tempfile.NamedTemporaryFile(suffix=".safetensors", dir=channel.folder(), delete=False) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return file.name


class MissingWeights:
    """Stands before one library's `from_pretrained`."""

    def __init__(self, build: Callable[..., torch.nn.Module]) -> None:
        """`build(cls, folder, *model_args, **options)` returns the model that such a call would load into."""
        self._build = build
        self._checkpoint: str | None = None  # for the load that is under way

    def take_checkpoint(self) -> str | None:
        """Return the file to load in the place of those that the library is about to look for."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    @contextlib.contextmanager
    def supplied(
        self, cls: Any, /, pretrained_model_name_or_path: Any = None, *model_args: Any, **options: Any
    ) -> Iterator[None]:
        """Around `cls.from_pretrained`, with its arguments."""
        folder = Path(str(pretrained_model_name_or_path), options.pop("subfolder", None) or "")
        stored = json.loads((folder / "config.json").read_bytes()) if has_only_a_config(folder) else None
        # What a quantised checkpoint holds is the quantiser's own affair.
        if stored is not None and not stored.get("quantization_config"):
            with torch.device("meta"):
                model = self._build(cls, folder, *model_args, **options)
            named = stored.get("dtype") or stored.get("torch_dtype") or "float32"
            channel.caveat(f"{folder} has a config and no weights. Placeholders in {named} stood in for them.")
            self._checkpoint = write_placeholders(model, getattr(torch, named))
        try:
            yield
        finally:
            self._checkpoint = None


def _build_for_transformers(cls: Any, folder: Path, /, *model_args: Any, **options: Any) -> Any:
    config = copy.deepcopy(options.pop("config", None))
    if not hasattr(config, "model_type"):
        of_loading = ("quantization_config", "dtype", "torch_dtype")
        changes = {name: value for name, value in options.items() if name not in of_loading}
        config = cls.config_class.from_pretrained(config or folder, **changes)
    return cls(config, *model_args)


def follow_transformers(modeling_utils: Any) -> MissingWeights:
    weights = MissingWeights(_build_for_transformers)

    # Where that name is missing, a folder without weights is the script's error, as in the real run.
    @around(modeling_utils, "_get_resolved_checkpoint_files", optional=True)
    def resolve(original: Any, *args: Any, **kwargs: Any) -> Any:
        return ([checkpoint], None) if (checkpoint := weights.take_checkpoint()) else original(*args, **kwargs)

    return weights


def follow_diffusers(modeling_utils: Any) -> None:
    def build(cls: Any, folder: Path, /, **options: Any) -> Any:
        config = cls.load_config(folder)
        return cls.from_config(config | {name: value for name, value in options.items() if name in config})

    weights, original_load = MissingWeights(build), modeling_utils.ModelMixin.from_pretrained.__func__

    @around(modeling_utils, "_get_model_file")
    def resolve(original: Any, *args: Any, **kwargs: Any) -> Any:
        return weights.take_checkpoint() or original(*args, **kwargs)

    @functools.wraps(original_load)
    @relay
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with weights.supplied(cls, *args, **kwargs):
            return original_load(cls, *args, **kwargs)

    modeling_utils.ModelMixin.from_pretrained = classmethod(from_pretrained)
