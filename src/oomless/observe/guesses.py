"""Say where the rehearsal had to guess, and how far that can be trusted."""

from typing import Any

import torch
from torch import Tensor

from oomless.child import events
from oomless.child.patching import around
from oomless.observe import modules, timeline, unknown_flow, user_code
from oomless.virtual_gpu import assumptions, driver, kernels, reads
from oomless.virtual_gpu.kernels import Kernel

launches_at_last_read: int | None = None


def _place() -> str:
    return type(modules.running[-1]).__name__ if modules.running else user_code.describe(user_code.here())


def _on_read(tensor: Tensor) -> None:
    global launches_at_last_read
    if timeline.position.phase == "save":
        return
    launches_at_last_read = driver.launches()
    unknown_flow.note_read()
    if modules.running and not tensor.is_floating_point():
        what = "tests a value" if tensor.dtype is torch.bool else "reads a count or an index"
        events.doubt(f"{_place()} {what} that a rehearsal does not compute, so it is not known which way it goes on.")


def _on_largest_shape(name: str) -> None:
    if modules.running:
        events.caveat(
            f"In {_place()}, the size of what `{name}` returns depends on values that a rehearsal does not compute. "
            "The largest possible was taken, so the real run may need less."
        )


def _leave_out_cudnn() -> None:
    """cuDNN is not modelled. PyTorch has its own kernels for all that it does, which keep nearly the same tensors."""
    torch._C._set_cudnn_enabled(False)
    torch._C._set_sdp_use_cudnn(False)
    for setter in ("_set_cudnn_enabled", "_set_sdp_use_cudnn"):
        around(torch._C, setter)(lambda stock, wanted: None)
    vars(type(torch.backends.cudnn))["enabled"].setter = torch._C._set_cudnn_enabled

    def note(stock: Kernel, *args: Any, **kwargs: Any) -> Any:
        events.caveat(
            "cuDNN is not modelled. Convolutions and RNNs ran on PyTorch's own kernels, whose workspaces differ."
        )
        return stock(*args, **kwargs)

    for name in ("_slow_conv2d_forward", "_conv_depthwise2d", "slow_conv_dilated2d", "slow_conv_dilated3d"):
        kernels.in_front_of(name)(note)
    for name in ("slow_conv_transpose2d", "slow_conv_transpose3d", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"):
        kernels.in_front_of(name)(note)


def _leave_out_compilation() -> None:
    @around(torch, "compile")
    def compile_model(stock: Any, *args: Any, **kwargs: Any) -> Any:
        events.caveat("torch.compile was passed over. A compiled model mostly needs less, but more with CUDA graphs.")
        return stock(*args, **kwargs)


def install() -> None:
    reads.listeners.append(_on_read)
    assumptions.listeners.append(_on_largest_shape)
    _leave_out_cudnn()
    _leave_out_compilation()
