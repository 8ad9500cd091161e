"""PyTorch's profiler sees only the host. CUPTI has no kernel to time, and asks for the driver's private tables."""

from typing import Any

from torch.autograd import ProfilerActivity, ProfilerState, profiler

from oomless.runtime.hooks.patching import around


def install() -> None:
    @around(profiler.profile, "__init__")
    def construct(original: Any, profile: Any, *args: Any, **kwargs: Any) -> None:
        original(profile, *args, **kwargs)
        profile.kineto_activities, profile.profiler_kind = {ProfilerActivity.CPU}, ProfilerState.KINETO
