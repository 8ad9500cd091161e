"""One adapter for each library that reaches the card by a way of its own."""

from oomless.child.integrations import (
    compiler,
    cudnn,
    detection,
    diffusion,
    experts,
    extensions,
    lightning_loops,
    missing_weights,
    quantised,
    triton_kernels,
)
from oomless.runtime.hooks.imports import when_imported


def install() -> None:
    for adapter in (compiler, cudnn, experts, extensions):
        adapter.install()
    when_imported("bitsandbytes.functional", quantised.install)
    when_imported("diffusers.pipelines.pipeline_utils", diffusion.install)
    when_imported("diffusers.models.modeling_utils", missing_weights.follow_diffusers)
    when_imported("torchvision.models.detection.roi_heads", detection.install)
    when_imported("triton.runtime.jit", triton_kernels.follow_kernels)
    when_imported("triton.runtime.autotuner", triton_kernels.follow_tuning)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(name, lightning_loops.install)
