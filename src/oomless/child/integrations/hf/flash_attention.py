"""A model that asks for FlashAttention 2 gets the stand-in at once, before transformers looks for it on the Hub."""

import inspect
from typing import Any

from oomless.child.integrations import missing_packages
from oomless.runtime.hooks.patching import around


def _forget_what_is_installed() -> None:
    from transformers.utils import import_utils

    for function in list(vars(import_utils).values()):
        if callable(clear := getattr(function, "cache_clear", None)) and (
            "flash" in function.__name__ or "distribution" in function.__name__
        ):
            clear()
    # Early releases of transformers 5 list the distributions when they are imported.
    getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", {})["flash_attn"] = ["flash-attn"]


def install(module: Any) -> None:
    # Where that name is missing, the script stops for want of the package and is rehearsed again with the stand-in.
    @around(module.PreTrainedModel, "_check_and_adjust_attn_implementation", optional=True)
    def choose(original: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if str(attn_implementation).endswith("flash_attention_2") and missing_packages.provide("flash_attn"):
            if hasattr(inspect.getmodule(type(model)), "is_flash_attn_2_available"):
                # That module looked for it on being imported. This error brings the stand-in from the start.
                raise ImportError("flash_attn is not installed")
            _forget_what_is_installed()
        return original(model, attn_implementation, *args, **kwargs)
