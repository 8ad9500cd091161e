"""cuDNN's workspaces. A real card's depend on the algorithm that cuDNN picks for it, so here they are estimated."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import driver, kernels
from oomless.child.device.kernels import Kernel
from oomless.child.process.lifecycle import lifecycle
from oomless.child.tracking.tracker import allocator
from oomless.common.units import MIB
from oomless.protocol.channel import channel
from oomless.protocol.events.process import EstimatedWorkspace

_PARTIAL_SUMS_BYTES = 4 * MIB  # of the weight's gradient. An H100 mostly took 2 to 16
_ESTIMATED = "cuDNN's workspaces depend on the card. They are estimated from those of an H100."
_SEARCHES = (
    "With cudnn.benchmark, a real run borrows free memory for a moment to try algorithms. "
    "That raises the peak that it shows, and cannot make it fail."
)
_HAS_NO_ROOM = "The card has no room for a convolution's usual workspace, so cuDNN must pick a slower algorithm."


def _borrow(size_bytes: int, like: Tensor) -> None:
    channel.caveat(_ESTIMATED)
    torch.empty(size_bytes, dtype=torch.uint8, device=like.device)


@dataclass(frozen=True)
class _Convolution:
    inputs: Tensor
    weight: Tensor
    outputs: Tensor
    stride: list[int]
    dilation: list[int]
    groups: int

    def _padding(self, operand: Tensor) -> float:
        """By which it grows when each group's channels are filled up to 16 bytes. Depthwise kernels need none."""
        if self.inputs.shape[1] == self.groups > 1:
            return 1
        row_bytes: int = operand.shape[1] // self.groups * operand.element_size()
        return math.ceil(row_bytes / 16) * 16 / row_bytes

    def _has_tensor_cores(self) -> bool:
        generation, size_bytes = torch.cuda.get_device_capability(self.inputs.device)[0], self.inputs.element_size()
        allows_tf32: bool = torch.backends.cudnn.conv.fp32_precision == "tf32"
        return generation >= 7 if size_bytes == 2 else size_bytes == 4 and generation >= 8 and allows_tf32

    def copies_bytes(self, is_backward: bool) -> int:
        """Tensor cores take their operands with the channels last, and padded. Those that are not so are copied."""
        operands = self.inputs, self.outputs
        paddings = [self._padding(each) for each in operands]
        is_last = (
            1 in (self.inputs.stride(1), self.outputs.stride(1))
            and max(self.dilation) == 1
            and (self.groups == 1 or not is_backward)
        )
        is_a_product = math.prod(self.weight.shape[2:]) == max(self.stride) == self.groups == max(paddings) == 1
        is_in_place = (is_last or is_a_product) and self._has_tensor_cores()
        copied = [each.nbytes * by for each, by in zip(operands, paddings, strict=True) if by > 1 or not is_in_place]
        return int(sum(copied) + self.weight.nbytes * math.prod(paddings)) if copied else 0


def _borrow_for(convolution: _Convolution, is_backward: bool) -> None:
    """PyTorch tries a leaner algorithm if that fails."""
    if torch.backends.cudnn.benchmark:
        channel.caveat(_SEARCHES)
    try:
        with allocator.probing():
            _borrow(convolution.copies_bytes(is_backward) + _PARTIAL_SUMS_BYTES * is_backward, convolution.inputs)
    except torch.cuda.OutOfMemoryError:
        channel.caveat(_HAS_NO_ROOM)


def _convolution(result: Tensor, inputs: Tensor, weight: Tensor, *options: Any) -> None:
    *_, stride, dilation, groups, _benchmark, _deterministic, _tf32 = options
    _borrow_for(_Convolution(inputs, weight, result, stride, dilation, groups), is_backward=False)


def _convolution_backward(result: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *options: Any) -> None:
    bias_sizes, *geometry, _wanted = options
    back_end = torch._C._select_conv_backend(inputs, weight, None, *geometry, bias_sizes)
    if back_end.name.startswith("Cudnn"):
        stride, _, dilation, *_, groups = geometry
        _borrow_for(_Convolution(inputs, weight, gradient, stride, dilation, groups), is_backward=True)


def _attention_backward(result: Any, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> None:
    """The queries' gradient is summed in float32, and those of shared keys and values are kept for each head."""
    groups = query.shape[1] // key.shape[1]
    _borrow(4 * query.numel() + (groups > 1) * groups * (key.nbytes + value.nbytes), query)


def _ctc(result: Any, scores: Tensor, *unused: Any) -> None:
    """Two tables, over the frames and the 2 × 256 + 1 places of the longest label that cuDNN takes."""
    _borrow(scores.nbytes + 2 * 513 * 4 * scores.shape[0] * scores.shape[1], scores)


def _note_rnns() -> None:
    """cudnn_rnn.c gives their sizes."""
    if size_bytes := driver.largest_rnn_workspace_bytes():
        channel.caveat(_ESTIMATED)
        channel.emit(EstimatedWorkspace(size_bytes))


_AFTER: dict[str, Callable[..., None]] = {
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": _convolution,
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "_cudnn_ctc_loss": _ctc,
    "_cudnn_ctc_loss.Tensor": _ctc,
}


def _run(after: Callable[..., None], original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(keys, *args, **kwargs)
    after(result, *args)
    return result


def install() -> None:
    lifecycle.at_summary.append(_note_rnns)
    for name, after in _AFTER.items():
        kernels.in_front_of(name)(functools.partial(_run, after))
