"""flash-attn's attention, padding and rotary embeddings.

PyTorch carries a copy of FlashAttention 2, whose host code makes the same allocations and the same checks of the card
and the types. Masks, windows and scales change no allocation, and are not handed on.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from oomless.runtime.hooks.patching import relay

__all__ = [
    "RotaryEmbedding",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "apply_rotary",
    "apply_rotary_emb",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "pad_input",
    "unpad_input",
]

_HEAD_MULTIPLE = 8
_Lengths = tuple[Tensor | None, Tensor | None, int, int]  # where the queries' and keys' rows start, and their longest
# diffusers imports these for attention that is split over cards.
_wrapped_flash_attn_forward = _wrapped_flash_attn_backward = None


def _with_deterministic_backward(node: Any) -> None:
    """It then keeps several accumulators for the queries' gradient. PyTorch's copy reads a global flag for that."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    node.register_prehook(lambda *_: torch._C._set_deterministic_algorithms(True, warn_only=False))
    node.register_hook(lambda *_: torch._C._set_deterministic_algorithms(before[0], warn_only=before[1]))


@relay
def _attend(
    tensors: tuple[Tensor, ...],
    lengths: _Lengths | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    head_size = tensors[0].shape[-1]
    if head_size % _HEAD_MULTIPLE:
        tensors = tuple(pad(tensor, [0, -head_size % _HEAD_MULTIPLE]) for tensor in tensors)
    q, k, v = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    starts_q, starts_k, longest_q, longest_k = lengths or (None, None, q.shape[1], k.shape[1])
    out, log_sums, _, _, probabilities = torch.ops.aten._flash_attention_forward(
        *(q, k, v, starts_q, starts_k, int(longest_q), int(longest_k)),
        *(dropout_p, bool(causal), return_attn_probs and dropout_p > 0),
    )
    if deterministic and not torch.compiler.is_compiling() and out.grad_fn is not None:
        _with_deterministic_backward(out.grad_fn)
    out = out[..., :head_size] if head_size % _HEAD_MULTIPLE else out
    return (out, log_sums, probabilities) if return_attn_probs else out


def _with_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Show the options in the signature, where transformers looks for those that it may pass."""
    own = list(inspect.signature(function).parameters.values())[:-2]
    options = list(inspect.signature(_attend).parameters.values())[2:]
    vars(function)["__signature__"] = inspect.Signature([*own, *options])
    return relay(function)


@_with_options
def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    return _attend((q, k, v), None, *args, **options)


@_with_options
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    return _attend((q, *kv.unbind(-3)), None, *args, **options)


@_with_options
def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    return _attend(qkv.unbind(-3), None, *args, **options)


@_with_options
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **options: Any,
) -> Any:
    if options.pop("block_table", None) is not None:
        return flash_attn_with_kvcache(q, k, v)
    return _attend((q, k, v), (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *args, **options)


@_with_options
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **options: Any,
) -> Any:
    return _attend((q, *kv.unbind(-3)), (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *args, **options)


@_with_options
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    return _attend(qkv.unbind(-3), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), *args, **options)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: Any, return_softmax_lse: bool = False, **options: Any
) -> Any:
    """The cache is written in place."""
    out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32).transpose(-1, -2)
    return (out, log_sums) if return_softmax_lse else out


def index_first_axis(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """Return the tokens that are no padding, their places, and the rows' starts, greatest length and lengths."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, places = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero()[:, 0]
    starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), places)
    return tokens, places, starts, int(lengths.max()), attention_mask.sum(-1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put_((indices,), hidden_states).unflatten(0, (batch, seqlen))


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, *args: Any, inplace: bool = False, **options: Any) -> Tensor:
    return x if inplace else torch.empty_like(x)


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False, *args: Any, **options: Any
) -> Tensor:
    """Like a change of sign, it makes one tensor in each direction and keeps none for backward."""
    return x if inplace else -x


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """It turns queries and keys in place, so only its two tables take memory."""

    def __init__(self, dim: int, base: float = 10000.0, *args: Any, **options: Any) -> None:
        super().__init__()
        self.dim, self.base, self.scale_base = dim, base, options.get("scale_base")
        self._cos_cached = self._sin_cached = torch.empty(0, device="cpu")

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        if seqlen > len(self._cos_cached) or (device, dtype) != (self._cos_cached.device, self._cos_cached.dtype):
            tables = (torch.empty(seqlen, self.dim // 2, device=device, dtype=dtype) for _ in range(2))
            self._cos_cached, self._sin_cached = tables

    def forward(self, qkv: Tensor, kv: Tensor | None = None, *args: Any, **options: Any) -> Any:
        self._update_cos_sin_cache(options.get("max_seqlen") or qkv.shape[1], qkv.device, qkv.dtype)
        return qkv if kv is None else (qkv, kv)
