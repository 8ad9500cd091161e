"""torch.compile. Dynamo and Inductor trace, fuse and plan their buffers as on a card, and no GPU kernel is built."""

import os
import sys
from typing import Any

import torch

from oomless.child.integrations.compiler import activity, dynamo, inductor, numbers
from oomless.child.tracking.tracker import timeline
from oomless.protocol.channel import channel
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around


def install() -> None:
    activity.use_scratch_caches()
    when_imported("torch._dynamo.convert_frame", dynamo.install)
    when_imported("torch._dynamo", numbers.install)
    when_imported("torch._inductor.compile_fx", inductor.install)

    @around(torch._TorchCompileInductorWrapper, "get_compiler_config")
    def describe(original: Any, backend: Any) -> Any:
        """Libraries mark functions that the script never calls, and this alone would import Inductor for them."""
        return original(backend) if "torch._inductor.compile_fx" in sys.modules else dict(backend.config)

    @around(torch, "compile")
    def compile_model(original: Any, model: Any = None, **settings: Any) -> Any:
        # `generate` compiles one token's step by itself. That takes long, and the step holds next to nothing.
        if timeline.position.phase == "generate" and callable(model):
            return model
        if isinstance(model, torch.nn.Module) and os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            channel.caveat("TORCHDYNAMO_DISABLE is set, so these are the figures of the uncompiled code.")
        return original(model, **settings)
